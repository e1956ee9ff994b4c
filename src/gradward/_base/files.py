"""Reads small text files, writes files atomically and durably, and takes their digests.

The file calls that differ on Windows are here too, so that no other module needs to know.
"""

import codecs
import contextlib
import errno
import hashlib
import os
import secrets
import stat
import threading
from collections.abc import Iterator
from pathlib import Path

from gradward._base.errors import ConfigError, explaining_os_errors
from gradward._base.text import printable

_LARGEST_TYPED = 1 << 20

# Flags for `os.open`. BINARY keeps line ends as they are, NO_WAIT opens a named pipe that has no other end,
# and NO_FOLLOW refuses a link. Windows has no pipes in folders, and only privileged users make links there.
BINARY: int = getattr(os, "O_BINARY", 0)
NO_WAIT: int = BINARY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOCTTY", 0)
NO_FOLLOW: int = BINARY | getattr(os, "O_NOFOLLOW", 0)
_SEEKING = threading.RLock()  # The garbage collector may close a log on a thread that holds it.


def without_waiting(name: str, flags: int) -> int:
    """An `opener` for `open` that does not wait for a named pipe's other end. Reads and writes do wait."""
    descriptor = os.open(name, flags | NO_WAIT, 0o666)
    if NO_WAIT != BINARY:
        os.set_blocking(descriptor, True)
    return descriptor


def read_at(descriptor: int, count: int, offset: int) -> bytes:
    """As `os.pread`, except that on Windows it moves the descriptor's position."""
    if hasattr(os, "pread"):
        return os.pread(descriptor, count, offset)
    with _SEEKING:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, count)


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> int:
    """As `os.pwrite`, except that on Windows it moves the descriptor's position."""
    if hasattr(os, "pwrite"):
        return os.pwrite(descriptor, data, offset)
    with _SEEKING:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.write(descriptor, data)


def read_typed(path: Path, what: str) -> bytes:
    """Read a configuration file of at most 1 MiB, or raise ConfigError. `what` names its content there."""
    with explaining_os_errors(f"Cannot read {printable(path)}"), path.open("rb") as file:
        data = file.read(_LARGEST_TYPED + 1)
    if len(data) > _LARGEST_TYPED:
        raise ConfigError(f"{printable(path)} is over {_LARGEST_TYPED >> 20} MiB, too large for {what}.")
    return data


def decoded(data: bytes, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 if a byte order mark says so, as PowerShell's `>` writes it. Nothing is guessed."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors)


def pem_text(data: bytes) -> str:
    """The text of a PEM or OpenSSH file, with each line stripped.

    Tools write comments beside a key in any encoding, so a byte that is not text becomes U+FFFD. Inside the
    key's base64 that character is an error, so a damaged key is never read as another key.
    """
    return "\n".join(line.strip() for line in decoded(data, "replace").strip().splitlines())


def write_atomically(path: Path, data: bytes, mode: int | None = None) -> None:
    """Replace `path` with `data`. If that fails or is interrupted, `path` is as it was.

    Without a `mode` it keeps its permissions. A link is replaced, not followed. A device or pipe is refused.
    """
    with _staged(path, mode) as (partial, first_mode):
        _create(partial, data, first_mode)


@contextlib.contextmanager
def replacing(path: Path, mode: int | None = None) -> Iterator[Path]:
    """As `write_atomically`, for a library that writes to a path itself.

    Yields an empty temporary file, which replaces `path` if the block ends without an error.
    """
    with _staged(path, mode) as (partial, first_mode):
        _create(partial, b"", first_mode | stat.S_IWUSR)
        yield partial
        with partial.open("r+b") as file:
            sync_file(file.fileno())


def write_new(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Write a file that must never replace another, such as a key. If that fails, none is left."""
    _create(path, data, mode)
    sync_folder(path.parent)


def sync_file(descriptor: int) -> None:
    """Make the bytes written to an open file outlast a power cut, where the file system has a way to."""
    try:
        getattr(os, "fdatasync", os.fsync)(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def sync_folder(folder: Path) -> None:
    """Make new and renamed files outlast a power cut. Windows and some file systems have no way to."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _staged(path: Path, mode: int | None) -> Iterator[tuple[Path, int]]:
    """Yields a temporary name and the mode to create it with, then renames that file to `path`."""
    partial = path.with_name(f".{path.name[:48]}.{secrets.token_hex(4)}.partial")  # Within 255 bytes.
    try:
        kept = _permissions_to_keep(path)
        mode = kept if mode is None else mode
        try:
            yield partial, 0o666 if mode is None else mode
            if mode is not None:
                with contextlib.suppress(OSError):  # Undoes the umask, where the file system has modes.
                    partial.chmod(mode)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    sync_folder(path.parent)


def _create(path: Path, data: bytes, mode: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | BINARY, mode)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _permissions_to_keep(path: Path) -> int | None:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):  # The system itself refuses to replace a folder.
        raise OSError(errno.EINVAL, "not a regular file")
    return None if path.is_symlink() else mode & 0o777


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
