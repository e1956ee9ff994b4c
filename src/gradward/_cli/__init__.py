"""The `gradward` command: one module a subcommand.

A subcommand imports torch inside its function, so that `--help` and `--version` answer at once.
"""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from gradward._cli.admin import admin
from gradward._cli.arena import arena
from gradward._cli.attest import attest
from gradward._cli.audit import audit
from gradward._cli.ca import ca
from gradward._cli.check import check
from gradward._cli.data import data
from gradward._cli.demo import demo
from gradward._cli.keygen import keygen
from gradward._cli.output import print_error
from gradward._cli.report import report
from gradward._cli.serve import serve
from gradward._cli.wireguard import wireguard
from gradward._errors import ConfigError, GradwardError
from gradward._version import __version__

_WRONG_USAGE = 2
_COULD_NOT_GO_ON = 3

app = typer.Typer(
    name="gradward",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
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
    """Keep PyTorch distributed training learning when some workers send bad gradients.

    Exit codes: 0 fine; 1 findings or failed verification; 2 wrong usage or configuration; 3 the run could
    not go on.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit with its code."""
    try:
        app(args=arguments, prog_name="gradward")
    except GradwardError as error:
        print_error(error)
        sys.exit(_WRONG_USAGE if isinstance(error, ConfigError) else _COULD_NOT_GO_ON)
