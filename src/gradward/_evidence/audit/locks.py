"""A log's lock file: who writes the log, and whether it has records that it cannot write.

The log and its head are not locked themselves, since on Windows nobody could then read them.
"""

import contextlib
import os
import time
from pathlib import Path

from filelock import lock_descriptor, unlock_descriptor

from gradward._base.errors import ConfigError
from gradward._base.files import NO_FOLLOW, NO_WAIT
from gradward._evidence.audit import files

# Long enough for a verifier's glance, or for a killed job's last process to go.
LOCK_TIMEOUT = 2.0

_held: set[int] = set()


class WriterLock:
    """The exclusive lock of the process that writes a log.

    Forked children do not hold it. `locked` is false on a file system without locks.
    """

    def __init__(self, log: Path) -> None:
        self._descriptor = files.open_to_write(_path(log))
        _held.add(self._descriptor)
        try:
            self.locked = _lock(self._descriptor, log)
        except BaseException:
            self.release()
            raise

    def mark(self, behind: bool) -> None:
        """The mark is the file's length, which a full disk can still change."""
        with contextlib.suppress(OSError):
            os.ftruncate(self._descriptor, int(behind))

    def release(self) -> None:
        _held.discard(self._descriptor)
        with contextlib.suppress(OSError):
            unlock_descriptor(self._descriptor)
        with contextlib.suppress(OSError):
            os.close(self._descriptor)


def has_writer(log: Path) -> bool:
    path = _path(log)
    with contextlib.suppress(OSError):
        # NFS locks only what is open for writing.
        access = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY
        descriptor = os.open(path, access | NO_WAIT | NO_FOLLOW)
        try:
            if not lock_descriptor(descriptor, blocking=False):
                return True
            unlock_descriptor(descriptor)  # Closing would not, if another thread had forked meanwhile.
        finally:
            os.close(descriptor)
    return False


def is_behind(log: Path) -> bool:
    """Whether the log's latest writer has, or ended with, records that it could not write."""
    with contextlib.suppress(OSError):
        return _path(log).stat().st_size == 1
    return False


def _path(log: Path) -> Path:
    return log.with_name(f".{log.stem}.lock")


def _lock(descriptor: int, log: Path) -> bool:
    deadline = time.monotonic() + LOCK_TIMEOUT
    try:
        while not lock_descriptor(descriptor, blocking=False):
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"Another guard is writing the audit log {log}. Give each guard its own run_dir, or "
                    "close() the other one first."
                )
            time.sleep(0.02)
    except OSError:
        return False
    return True


def _close_in_child() -> None:
    """A child shares its parent's locks until it closes its copies. Unlocking would free the parent's too."""
    while _held:
        with contextlib.suppress(OSError):
            os.close(_held.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
