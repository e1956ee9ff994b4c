"""A temporary file that a DataLoader's workers share, whether they are forked or spawned."""

import multiprocessing.context
import multiprocessing.reduction
import os
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any

from filelock import FileLock

from gradward._base.errors import GradwardError, explaining_os_errors
from gradward._base.files import BINARY, read_at

# With O_TEMPORARY, Windows deletes the file when its last user closes it.
_FLAGS = os.O_RDWR | os.O_APPEND | BINARY | getattr(os, "O_TEMPORARY", 0)
_MAKE_ROOM = "Set TMPDIR to a folder with room."


class SharedFile:
    """An append-only temporary file that a process shares with its DataLoader workers.

    It is read piece by piece, so it adds nothing to a worker's memory. Unlike a shared tensor it needs no
    /dev/shm, which is small in containers, and it vanishes with its last user, however that one ends. A copy,
    or a pickle outside a process's start, gets a file of its own.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        # Not at exit, when a loader's threads may still be reading.
        weakref.finalize(self, os.close, descriptor).atexit = False

    def read(self, at: int, count: int) -> bytes:
        return read_at(self._descriptor, count, at)

    def read_from(self, at: int) -> bytes:
        parts = []
        while part := self.read(at, 1 << 20):
            parts.append(part)
            at += len(part)
        return b"".join(parts)

    def append(self, data: bytes) -> None:
        """Appends in one write, so that it is not mixed with what other processes append."""
        if os.write(self._descriptor, data) != len(data):
            raise GradwardError(f"Cannot write a temporary file. {_MAKE_ROOM}")

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() is None:
            return create_shared_file, ([self.read_from(0)],)
        return self._for_a_worker()

    def _for_a_worker(self) -> tuple[Any, ...]:
        return _inherited, (multiprocessing.reduction.DupFd(self._descriptor),)


class _NamedSharedFile(SharedFile):
    """A SharedFile for Windows, which has no atomic append, and whose workers must open it by name."""

    def __init__(self, path: str) -> None:
        super().__init__(os.open(path, _FLAGS))
        self._path = path

    def append(self, data: bytes) -> None:
        with FileLock(f"{self._path}.lock", timeout=60):
            super().append(data)

    def _for_a_worker(self) -> tuple[Any, ...]:
        return _NamedSharedFile, (self._path,)


def create_shared_file(parts: Iterable[bytes] = ()) -> SharedFile:
    with explaining_os_errors("Cannot write a temporary file", _MAKE_ROOM, GradwardError):
        descriptor, path = tempfile.mkstemp(prefix="gradward-")
        os.close(descriptor)
        if hasattr(os, "pread"):
            made = SharedFile(os.open(path, _FLAGS))
            os.unlink(path)
        else:
            made = _NamedSharedFile(path)
        with open(made._descriptor, "ab", closefd=False) as file:  # noqa: SLF001
            file.writelines(parts)
    return made


def _inherited(handle: Any) -> SharedFile:
    return SharedFile(handle.detach())
