"""Files that one writer holds, and that its forked children do not."""

import contextlib
import fcntl
import functools
import os
import secrets
import stat
import time
from pathlib import Path

from gradward._errors import ConfigError

# Long enough for a verifier's glance, or for a killed job's last process to go.
PATIENCE = 2.0

_held: set[int] = set()


def take(path: Path) -> tuple[int, bool]:
    """Open `path` to write, creating it. Returns the descriptor, and whether it could be locked."""
    _watch_forks()
    _clear_the_way(path)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    _held.add(descriptor)
    try:
        return descriptor, _lock(descriptor, path)
    except BaseException:
        release(descriptor)
        raise


def release(descriptor: int) -> None:
    _held.discard(descriptor)
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    with contextlib.suppress(OSError):
        os.close(descriptor)


def aside(path: Path, why: str) -> Path:
    """A new name beside `path`, which no verifier takes for a log or a head."""
    return path.with_name(f"{path.name}.{why}-{secrets.token_hex(4)}")


def _clear_the_way(path: Path) -> None:
    """Writing through a planted link would overwrite its target, and a pipe would block."""
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(path.lstat().st_mode):
            path.rename(aside(path, "found"))


def _lock(descriptor: int, path: Path) -> bool:
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"Another guard is writing the audit log {path.with_suffix('.jsonl')}. Give each guard "
                    "its own run_dir, or close() the other one first."
                ) from None
            time.sleep(0.02)
        except OSError:
            return False
        else:
            return True


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(after_in_child=_let_go)


def _let_go() -> None:
    """A child shares its parent's locks until it closes its copies. Unlocking would free the parent's too."""
    while _held:
        with contextlib.suppress(OSError):
            os.close(_held.pop())
