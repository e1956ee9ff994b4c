"""A nameless file that a job's loader workers share, whether they are forked or spawned."""

import fcntl
import multiprocessing.context
import multiprocessing.reduction
import os
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any

from gradward._errors import GradwardError


class Scratch:
    """It is read with `pread`, so it adds nothing to a worker's memory. Unlike a shared tensor it needs no
    /dev/shm, which is small in containers, and it vanishes with its last user, however that one ends.

    A copy, or a pickle outside a process's start, gets a file of its own.
    """

    def __init__(self, parts: Iterable[bytes] = (), descriptor: int | None = None) -> None:
        try:
            if descriptor is None:
                with tempfile.TemporaryFile(prefix="gradward-") as file:
                    file.writelines(parts)
                    descriptor = os.dup(file.fileno())
                fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        except OSError as error:
            raise GradwardError(
                f"Cannot write a temporary file: {error.strerror}. Set TMPDIR to a folder with room."
            ) from None
        self._descriptor = descriptor
        # Not at exit, when a loader's threads may still be reading.
        weakref.finalize(self, os.close, descriptor).atexit = False

    def read(self, at: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, at)

    def read_from(self, at: int) -> bytes:
        parts = []
        while part := self.read(at, 1 << 20):
            parts.append(part)
            at += len(part)
        return b"".join(parts)

    def append(self, data: bytes) -> None:
        """In one piece, though other processes append too."""
        if os.write(self._descriptor, data) != len(data):
            raise GradwardError("Cannot write a temporary file. Set TMPDIR to a folder with room.")

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() is None:
            return Scratch, ([self.read_from(0)],)
        return _inherited, (multiprocessing.reduction.DupFd(self._descriptor),)


def _inherited(handle: Any) -> Scratch:
    return Scratch(descriptor=handle.detach())
