"""Reads a signed file once, and returns its bytes only if they are those that were signed."""

import functools
import hashlib
import os
import stat
import unicodedata

from gradward._base.errors import ArtefactError
from gradward._base.files import NO_WAIT
from gradward._data.provenance.names import canonical, to_bytes

# A larger file is hashed once before it is read, so that a planted one cannot fill the memory.
_TRUSTED_SIZE = 256 << 20
_FLAGS = os.O_RDONLY | NO_WAIT
_CHANGED = "The file is not the one that was signed: its SHA-256 differs from the manifest's."


def read_signed(root: bytes, name: str, digest: bytes) -> bytes:
    """`root` ends in a slash. Links may lead anywhere: only the signed bytes pass."""
    try:
        descriptor = _opened(root, name)
        try:
            data = _content(descriptor, digest)
        finally:
            os.close(descriptor)
    except FileNotFoundError:
        raise ArtefactError("The file is in the manifest, but not in the folder.") from None
    except OSError as error:
        raise ArtefactError(f"The file cannot be read: {error.strerror}.") from error
    if hashlib.sha256(data).digest() != digest:
        raise ArtefactError(_CHANGED)
    return data


def _content(descriptor: int, digest: bytes) -> bytes:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise ArtefactError("The file has been replaced by a folder, a pipe or a device.")
    if status.st_size > _TRUSTED_SIZE:
        with open(descriptor, "rb", closefd=False) as file:
            if hashlib.file_digest(file, "sha256").digest() != digest:
                raise ArtefactError(_CHANGED)
        os.lseek(descriptor, 0, os.SEEK_SET)
    data = os.read(descriptor, status.st_size)
    while len(data) < status.st_size and (more := os.read(descriptor, status.st_size - len(data))):
        data += more
    return data


def _opened(root: bytes, name: str) -> int:
    try:
        return os.open(root + to_bytes(name), _FLAGS)
    except FileNotFoundError:
        if name.isascii():
            raise
    try:  # As a copy from macOS spells it.
        return os.open(root + to_bytes(unicodedata.normalize("NFD", name)), _FLAGS)
    except FileNotFoundError:
        path = root[:-1]
    for part in name.split("/"):
        spelling = to_bytes(part)
        if not os.path.lexists(path + b"/" + spelling):
            spelling = _odd_spellings(path, os.stat(path).st_mtime_ns).get(part, spelling)
        path += b"/" + spelling
    return os.open(path, _FLAGS)


@functools.lru_cache(maxsize=1024)
def _odd_spellings(folder: bytes, _modified: int) -> dict[str, bytes]:
    found = ((canonical(os.fsdecode(entry)), entry) for entry in os.listdir(folder))
    return {name: entry for name, entry in found if to_bytes(name) != entry}
