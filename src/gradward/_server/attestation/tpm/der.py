"""Splitting DER into its elements, without the rules of form that TPM makers break."""

from typing import NamedTuple

BOOLEAN, INTEGER, UTC_TIME = 0x01, 0x02, 0x17


class Element(NamedTuple):
    tag: int
    content: bytes
    whole: bytes

    def parts(self) -> list["Element"]:
        found, rest = [], self.content
        while rest:
            found.append(first(rest))
            rest = rest[len(found[-1].whole) :]
        return found


def first(data: bytes) -> Element:
    """The element that `data` starts with, or a `ValueError`."""
    tag, length = data[:2]
    start = 2
    if length & 0x80:
        start += length & 0x7F
        length = int.from_bytes(data[2:start])
    if start + length > len(data):
        raise ValueError("an element is cut short")
    return Element(tag, data[start : start + length], data[: start + length])


def certificates_in(data: bytes) -> list[bytes]:
    """The certificates at the start of `data`, without the padding that fills the rest of an NV index."""
    found = []
    while data.startswith(b"\x30\x82"):
        found.append(first(data).whole)
        data = data[len(found[-1]) :]
    return found
