"""Writing files so that nobody ever reads half of one, and taking their digests."""

import errno
import hashlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path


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
