"""What every subcommand prints with."""

import json
import sys
from collections.abc import Iterable

from rich.console import Console


def console(*, stderr: bool = False) -> Console:
    """A console on which strings are text: brackets and colons in a user's words are never markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_lines(lines: Iterable[str]) -> None:
    """Write them unwrapped, with escapes for what the terminal's encoding lacks."""
    out = console()
    out.print("\n".join(lines).encode(out.encoding, "backslashreplace").decode(out.encoding), soft_wrap=True)


def print_json(document: object) -> None:
    """Write the one document that `--json` promises on standard output."""
    print(json.dumps(document, indent=2, allow_nan=False))


def print_error(error: Exception) -> None:
    """Write an error to standard error, unwrapped so that paths in it can be copied."""
    print(f"Error: {error}", file=sys.stderr)
