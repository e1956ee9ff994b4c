"""The log's files: their names, and ways to read them that a hostile file cannot stall."""

import errno
import fcntl
import os
import stat
from pathlib import Path
from typing import BinaryIO

from gradward._audit.lines import LONGEST_LINE, SEAL

_BLOCK = 2**16


def log_name(rank: int | None) -> str:
    return "audit.jsonl" if rank is None else f"audit-rank{rank}.jsonl"


def head_name(log: str) -> str:
    return log.removesuffix(".jsonl") + ".head"


def open_plain(path: Path) -> BinaryIO:
    """Open a regular file to read. A pipe, a device or a folder is an OSError, at once."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    return open(path, "rb", _BLOCK, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def line_start(descriptor: int, position: int) -> int | None:
    """The offset after the last newline before `position`. None if no line can be that long."""
    floor = position - LONGEST_LINE
    while position > max(floor, 0):
        start = max(position - _BLOCK, 0)
        if (found := os.pread(descriptor, position - start, start).rfind(b"\n")) >= 0:
            return start + found + 1
        position = start
    return 0 if position == 0 else None


def seal_before(descriptor: int, offset: int) -> bytes:
    return os.pread(descriptor, min(SEAL, offset), max(offset - SEAL, 0))


def write_at(descriptor: int, data: bytes, offset: int) -> None:
    # After a short write, the next one raises the cause.
    while (count := os.pwrite(descriptor, data, offset)) < len(data):
        if count == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        data, offset = data[count:], offset + count


def sync(descriptor: int) -> None:
    try:
        getattr(os, "fdatasync", os.fsync)(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def has_writer(path: Path) -> bool:
    try:
        with open_plain(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            # Closing would not release it if another thread had forked meanwhile.
            fcntl.flock(file, fcntl.LOCK_UN)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
