"""What the commands print with, and their exit codes.

The result goes to standard output. Progress, hints and errors go to standard error.
"""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TextIO

import typer

from gradward._base.text import printable

if TYPE_CHECKING:
    from rich.console import Console


FAILED, WRONG_USAGE, COULD_NOT_GO_ON = 1, 2, 3
SIGNALLED = 128  # Plus the signal's number, as in a shell.


def console(*, stderr: bool = False) -> "Console":
    """A console on which strings are text: brackets and colons in a user's words are never markup."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(document: object) -> None:
    """Write the one document that `--json` promises on standard output."""
    print(json.dumps(document, indent=2, allow_nan=False), flush=True)


def print_result(as_json: bool, document: object, lines: Iterable[str], *, ok: bool = True) -> None:
    """Write the result in the form that was asked for. Unless it is `ok`, the command then exits with 1."""
    if as_json:
        print_json(document)
    else:  # Unwrapped, so that paths can be copied.
        print(_escaped("\n".join(lines)), flush=True)
    if not ok:
        raise typer.Exit(FAILED)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table whose columns are padded to one width each."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def say(text: str) -> None:
    """Write progress, a hint or an error to standard error."""
    print(_escaped(text), file=sys.stderr, flush=True)


def _escaped(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


class FailSafeStream:
    """A standard stream on which no write raises, so that a closed pipe cannot end a command.

    After `| head` a command must still save its files and exit with its own code. Typer and rich would exit
    with 1, which means findings. Text that the encoding lacks is escaped, and after a `failure` all is lost.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        with self._recording_failure():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._recording_failure():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = error
            with open(os.devnull, "wb") as nowhere:  # Also for Python's own flush, at the exit.
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def fail_safe(stream: TextIO | None) -> Iterator[FailSafeStream]:
    """`stream` is None where the process was started without it."""
    with contextlib.nullcontext(stream) if stream else open(os.devnull, "w") as opened:
        yield FailSafeStream(opened)
