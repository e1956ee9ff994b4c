"""Reading the files that people save, writing files whole or not at all, and taking their digests."""

import codecs
import errno
import hashlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from gradward._errors import ConfigError
from gradward._text import printable

_LARGEST_TYPED = 1 << 20


def read_typed(path: Path, what: str) -> bytes:
    """A file that a person has written, and so a small one. `what` it holds is for the error."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_TYPED + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {printable(path)}: {error.strerror}.") from None
    if len(data) > _LARGEST_TYPED:
        raise ConfigError(f"{printable(path)} is over {_LARGEST_TYPED >> 20} MiB, too large for {what}.")
    return data


def decoded(data: bytes, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that PowerShell's `>` writes, without its byte order mark."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors)


def write_atomically(path: Path, data: bytes) -> None:
    """Replace `path` with `data`. If that fails or is interrupted, `path` is as it was."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def digest_of(path: Path) -> tuple[str, int]:
    """The SHA-256 and the size. A folder's is that of a line `DIGEST  NAME` for each file, in byte order."""
    if not path.is_dir():
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise OSError(errno.EINVAL, "not a regular file", str(path))
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest(), file.tell()
    whole, total = hashlib.sha256(), 0
    for name in sorted(os.fsencode(each.relative_to(path).as_posix()) for each in _files_in(path)):
        digest, size = digest_of(path / os.fsdecode(name))
        whole.update(digest.encode() + b"  " + name + b"\n")
        total += size
    return whole.hexdigest(), total


def _files_in(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir():
        if entry.is_file():
            yield entry
        elif entry.is_dir() and not entry.is_symlink():
            yield from _files_in(entry)
