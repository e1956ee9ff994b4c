"""The `gradward` command: parses arguments, calls the other areas, prints results and chooses exit codes.

A command imports what is slow, such as torch, inside its function, so that `--help` answers at once.
"""

import contextlib
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated

import typer

from gradward._base.errors import ConfigError, GradwardError
from gradward._base.version import __version__
from gradward._cli.arena import arena
from gradward._cli.attest import attest
from gradward._cli.ca import ca
from gradward._cli.data import data, keygen
from gradward._cli.demo import demo
from gradward._cli.deploy import check, wireguard
from gradward._cli.evidence import audit, report
from gradward._cli.groups import HELP, Group
from gradward._cli.output import COULD_NOT_GO_ON, WRONG_USAGE, fail_safe, say
from gradward._cli.server import admin, serve

_PURPOSE = """Keep PyTorch distributed training learning when some workers send bad gradients.

Results go to standard output, and progress and errors to standard error. With --json, standard output is one
JSON document, or empty if there is no result.

Exit codes: 0 fine; 1 findings or failed verification; 2 wrong usage or configuration; 3 the run could not go
on; 130 Ctrl-C.
"""

app = Group(
    "gradward",
    _PURPOSE,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": HELP},
)
app.command()(demo)
app.command()(check)
app.command()(arena)
app.command()(report)
app.command()(keygen)
app.command()(serve)
app.command()(wireguard)
app.add_typer(admin)
app.add_typer(audit)
app.add_typer(attest)
app.add_typer(data)
app.add_typer(ca)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gradward {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit with its code."""
    with (
        fail_safe(sys.stdout) as out,
        fail_safe(sys.stderr) as errors,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(errors),
    ):
        code = _run(arguments)
        if out.failure and not isinstance(out.failure, BrokenPipeError):
            say(f"Error: Cannot write to standard output: {out.failure.strerror}.")
            code = COULD_NOT_GO_ON
    sys.exit(code)


def _run(arguments: Sequence[str] | None) -> int | str | None:
    try:
        app(args=arguments, prog_name="gradward")
    except SystemExit as end:
        return end.code
    except (GradwardError, OSError) as error:
        say(f"Error: {error}")
        return WRONG_USAGE if isinstance(error, ConfigError) else COULD_NOT_GO_ON
    except Exception:  # Python would exit with 1, which a script would take for findings.
        traceback.print_exc()
        return COULD_NOT_GO_ON
    return 0
