"""Standard streams on which a write cannot end a command.

After `| head` a command must still save its files, and exit with its verdict. Left to themselves, typer and
rich would exit with 1, which means findings.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, TextIO


class Sturdy:
    """Escapes what the encoding lacks. After the first `failure`, it drops everything."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        with self._noting_failure():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._noting_failure():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = error
            with open(os.devnull, "wb") as nowhere:  # Also for Python's own flush, at the exit.
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def sturdy(stream: TextIO | None) -> Iterator[Sturdy]:
    """`stream` is None where the process was started without it."""
    with contextlib.nullcontext(stream) if stream else open(os.devnull, "w") as opened:
        yield Sturdy(opened)
