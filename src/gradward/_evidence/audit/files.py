"""The log's files: their names, and ways to read them that a hostile file cannot stall."""

import contextlib
import errno
import os
import secrets
import stat
from pathlib import Path
from typing import BinaryIO

from gradward._base.files import NO_FOLLOW, read_at, without_waiting, write_at
from gradward._evidence.audit.lines import LONGEST_LINE, SEAL

_BLOCK = 2**16


def log_name(rank: int | None) -> str:
    return "audit.jsonl" if rank is None else f"audit-rank{rank}.jsonl"


def head_name(log: str) -> str:
    return log.removesuffix(".jsonl") + ".head"


def head_path(log: Path) -> Path:
    return log.with_name(head_name(log.name))


def open_plain(path: Path) -> BinaryIO:
    """Open a regular file to read. A pipe, a device or a folder is an OSError, at once."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    return open(path, "rb", _BLOCK, opener=without_waiting)


def open_to_write(path: Path, flags: int = 0) -> int:
    """Makes the file if need be. Anything else in its place is moved aside.

    Writing through a planted link would overwrite its target, and a pipe would block.
    """
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(path.lstat().st_mode):
            path.rename(aside(path, "found"))
    return os.open(path, flags | os.O_RDWR | os.O_CREAT | NO_FOLLOW, 0o666)


def aside(path: Path, why: str) -> Path:
    """A new name beside `path`, which no verifier takes for a log or a head."""
    return path.with_name(f"{path.name}.{why}-{secrets.token_hex(4)}")


def is_within(path: str | os.PathLike[str], folder: Path) -> bool:
    """Whether someone who can write to `folder` could replace that file, or a link on the way to it."""
    written = Path(os.path.abspath(path))
    return folder.resolve() in map(Path.resolve, (*written.parents, *written.resolve().parents))


def is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def line_start(descriptor: int, position: int) -> int | None:
    """The offset after the last newline before `position`. None if no line can be that long."""
    floor = position - LONGEST_LINE
    while position > max(floor, 0):
        start = max(position - _BLOCK, 0)
        if (found := read_at(descriptor, position - start, start).rfind(b"\n")) >= 0:
            return start + found + 1
        position = start
    return 0 if position == 0 else None


def seal_before(descriptor: int, offset: int) -> bytes:
    return read_at(descriptor, min(SEAL, offset), max(offset - SEAL, 0))


def overwrite(descriptor: int, data: bytes) -> None:
    """Write at the start of the file."""
    done = 0
    while done < len(data):
        done += _progress(write_at(descriptor, data[done:], done))


def append(descriptor: int, data: bytes) -> None:
    """The file must be open with O_APPEND: one that was cut meanwhile then gets no hole of zeros."""
    while data:
        data = data[_progress(os.write(descriptor, data)) :]


def _progress(count: int) -> int:
    # After a short write, the next one raises the cause.
    if count == 0:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return count
