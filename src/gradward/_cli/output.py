"""What every subcommand prints with, and its exit codes.

The result goes to standard output. Progress, hints and errors go to standard error.
"""

import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradward._base.text import printable

if TYPE_CHECKING:
    from rich.console import Console

FAILED, WRONG_USAGE, COULD_NOT_GO_ON = 1, 2, 3
SIGNALLED = 128  # Plus the signal's number, as in a shell.


def console(*, stderr: bool = False) -> "Console":
    """A console on which strings are text: brackets and colons in a user's words are never markup."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_lines(lines: Iterable[str]) -> None:
    """Write the result unwrapped, so that paths in it can be copied."""
    print(_escaped("\n".join(lines)), flush=True)


def print_json(document: object) -> None:
    """Write the one document that `--json` promises on standard output."""
    print(json.dumps(document, indent=2, allow_nan=False), flush=True)


def say(text: str) -> None:
    """Write what is no part of the result."""
    print(_escaped(text), file=sys.stderr, flush=True)


def _escaped(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
