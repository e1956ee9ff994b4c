"""One canonical spelling for each relative path, on every system."""

import contextlib
import os
import re
import unicodedata

_MAX_LENGTH = 4096

_NOT_RELATIVE = re.compile(r"(?:^|/)\.{0,2}(?:/|\Z)|\0")


def canonical(path: str) -> str:
    """UTF-8 in the composed form (NFC), whatever the locale. Other bytes stay, as lone surrogates."""
    if path.isascii():
        return path
    with contextlib.suppress(UnicodeEncodeError):  # Then it came from a text, and not from the disk.
        path = from_bytes(os.fsencode(path))
    return unicodedata.normalize("NFC", path)


def to_bytes(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def from_bytes(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def is_safe(name: str) -> bool:
    """Whether `name` is canonical, and stays inside its folder."""
    if not 0 < len(name) <= _MAX_LENGTH:
        return False
    # The pattern is slow, and few names get as far.
    doubtful = name[0] in "./" or name[-1] == "/" or "/." in name or "//" in name or "\0" in name
    if doubtful and _NOT_RELATIVE.search(name):
        return False
    try:
        return name.isascii() or name == unicodedata.normalize("NFC", from_bytes(to_bytes(name)))
    except UnicodeEncodeError:
        return False
