"""Reading and writing the small files that identities are kept in."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock

from gradward._base.errors import ConfigError, explaining_os_errors
from gradward._base.files import without_waiting, write_atomically, write_new
from gradward._base.text import printable

MIB = 1024 * 1024
_LOCK_TIMEOUT = 10.0

Stamp = tuple[int, int, int, int] | None


class UnreadableError(ConfigError):
    """The operating system refused to read a file. That can pass without the file changing."""


def absolute(folder: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(folder)).absolute()


def stamp(path: str | Path) -> Stamp:
    """A value that changes when the file does."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def read(path: Path, *, limit: int = MIB, fix: str = "Check the path and its permissions.") -> bytes:
    with (
        explaining_os_errors(f"Cannot read {printable(path)}", fix, UnreadableError),
        open(path, "rb", opener=without_waiting) as file,
    ):
        if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
            raise OSError(errno.EINVAL, "not a regular file")
        data = file.read(min(status.st_size, limit) + 1)
    if len(data) > limit:
        raise ConfigError(f"{printable(path)} is over the limit of {limit // MIB} MiB. Is it the right file?")
    return data


def writing(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Turn an OSError in the block into a ConfigError that names the folder."""
    return explaining_os_errors(
        f"Cannot write in {printable(folder)}", "It must be a folder that you can write."
    )


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    with writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, data in files.items():
            write_atomically(folder / name, data)


@contextlib.contextmanager
def new_key(path: Path, pem: bytes) -> Iterator[None]:
    """Write a private key where there is none, and take it back if the block fails."""
    with writing(path.parent):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            write_new(path, pem)
        except FileExistsError:
            raise key_exists(path) from None
    try:
        yield
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def key_exists(path: Path) -> ConfigError:
    return ConfigError(
        f"{printable(path)} exists, and keys are never overwritten. Choose another folder, or keep that key "
        "and run `gradward ca renew`."
    )


def locked(folder: Path) -> contextlib.AbstractContextManager[object]:
    """Hold the CA's file lock. It keeps out other threads too, since each opens the file anew."""
    with writing(folder):
        try:
            return filelock.FileLock(folder / "lock", mode=0o600).acquire(_LOCK_TIMEOUT, 0.002)
        except filelock.Timeout:
            raise ConfigError(
                f"Another process has held the CA in {printable(folder)} for {_LOCK_TIMEOUT:g} s. "
                "End it if it hangs, and try again."
            ) from None
