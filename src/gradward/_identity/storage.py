"""Reading and writing the small files that identities are kept in."""

import contextlib
import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from gradward._errors import ConfigError
from gradward._files import write_atomically
from gradward._text import printable

MIB = 1024 * 1024
_PATIENCE = 10.0

Stamp = tuple[int, int, int, int] | None


class UnreadableError(ConfigError):
    """The system would not give the file, whatever it holds."""


def stamp(path: str | Path) -> Stamp:
    """A value that changes when the file does."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def read(path: Path, *, limit: int = MIB, fix: str = "Check the path and its permissions.") -> bytes:
    try:
        # Not blocking, since opening a named pipe would wait for ever.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise OSError(errno.EINVAL, "not a regular file")
            data = file.read(min(os.fstat(file.fileno()).st_size, limit) + 1)
    except OSError as error:
        raise UnreadableError(f"Cannot read {printable(path)}: {error.strerror}. {fix}") from None
    if len(data) > limit:
        raise ConfigError(f"{printable(path)} is over the limit of {limit // MIB} MiB. Is it the right file?")
    return data


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot write in {printable(folder)}: {error.strerror}. It must be a folder that you can write."
        ) from None


def replace(folder: Path, files: Mapping[str, bytes]) -> None:
    with writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, data in files.items():
            write_atomically(folder / name, data)
        _sync(folder)


@contextlib.contextmanager
def new_key(path: Path, pem: bytes) -> Iterator[None]:
    """Write a private key where there is none, and take it back if the block fails."""
    with writing(path.parent):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            raise key_exists(path) from None
    try:
        with writing(path.parent), open(descriptor, "wb") as file:
            file.write(pem)
            file.flush()
            os.fsync(descriptor)
        yield
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def key_exists(path: Path) -> ConfigError:
    return ConfigError(
        f"{printable(path)} exists, and keys are never overwritten. Choose another folder, or keep that key "
        "and run `gradward ca renew`."
    )


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep out other processes, and other threads, since each opens the file anew."""
    with writing(folder):
        descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        deadline = time.monotonic() + _PATIENCE
        while not _taken(descriptor, folder):
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"Another process has held the CA in {printable(folder)} for {_PATIENCE:g} s. "
                    "End it if it hangs, and try again."
                )
            time.sleep(0.002)
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if a fork shares the descriptor.
    finally:
        os.close(descriptor)


def _taken(descriptor: int, folder: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise ConfigError(
            f"Cannot lock {printable(folder)}: {error.strerror}. Keep the CA on a file system with flock."
        ) from None
    return True


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
