"""Opens files that may be gzipped, and refuses those that unpack without end."""

import contextlib
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from gradward._base.errors import ArtefactError
from gradward._base.text import printable

_ALWAYS_ALLOWED = 128 << 20
_MOST_RATIO = 250  # Deflate reaches 1,032 on zeros. Real images and tables stay far below.


def check_unpacked(path: Path, size: int, allowed: int | None = None) -> None:
    packed = path.stat().st_size
    if size > max(allowed or _ALWAYS_ALLOWED, _MOST_RATIO * packed):
        raise ArtefactError(
            f"{printable(path)} has {packed:,} bytes and unpacks to over {_MOST_RATIO} times that, as a zip "
            "bomb does. If the data is real, save it without compression."
        )


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            packed = file.peek(2).startswith(b"\x1f\x8b")
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if packed else file
    except (OSError, EOFError, zlib.error) as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, error: Exception) -> ArtefactError:
    cause = printable(getattr(error, "strerror", None) or error).rstrip(".")[:300]
    return ArtefactError(f"Cannot read {printable(path)}: {cause}.")


def suffix_of(path: Path) -> str:
    """In lower case, and the one before `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
