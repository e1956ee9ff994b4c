"""Checks all of a PNG's pixel data. Pillow skips their checksums, and pads an image that ends early."""

import struct
import zlib
from collections.abc import Callable, Iterator

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
# Each pass of an interlaced image: its first column and row, and the strides between them.
_ADAM7 = ((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2))
_LAST_FILTER = 4


def checked(data: bytes, check_size: Callable[[int, int], None]) -> bytes:
    """The same picture as a bare, uncompressed PNG, so that nothing is inflated twice. Or a ValueError."""
    kept: dict[bytes, bytes] = {}
    pixels: list[bytes] = []
    for kind, body in _chunks(data):
        if not kept:
            if kind != b"IHDR":
                raise ValueError("its header is missing")
            check_size(*struct.unpack_from(">II", body))
        if kind == b"IDAT":
            pixels.append(body)
        elif kind in (b"IHDR", b"PLTE", b"eXIf"):
            kept.setdefault(kind, body)
    if not kept:
        raise ValueError("it is cut short")
    kept[b"IDAT"] = zlib.compress(_rows(kept[b"IHDR"], b"".join(pixels)), 0)
    kept[b"IEND"] = b""
    parts = [SIGNATURE]
    for kind, body in kept.items():
        parts += [len(body).to_bytes(4), kind, body, _checksum(kind, body)]
    return b"".join(parts)


def _checksum(kind: bytes, body: bytes) -> bytes:
    return zlib.crc32(body, zlib.crc32(kind)).to_bytes(4)


def _chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = len(SIGNATURE)
    while at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"IEND":
            return
        end = at + 8 + length
        if end + 4 > len(data):
            raise ValueError("it is cut short")
        body = data[at + 8 : end]
        if _checksum(kind, body) != data[end : end + 4]:
            what = "pixel data" if kind == b"IDAT" else f"chunk {kind.decode('latin-1')!a}"
            raise ValueError(f"the checksum of its {what} is wrong")
        yield kind, body
        at = end + 4


def _rows(header: bytes, compressed: bytes) -> bytes:
    width, height, depth, colour, _, _, interlaced = struct.unpack(">IIBBBBB", header)
    if colour not in _CHANNELS or depth not in (1, 2, 4, 8, 16):
        raise ValueError("its header is invalid")
    passes = []
    for x, y, across, down in _ADAM7 if interlaced else ((0, 0, 1, 1),):
        if columns := len(range(x, width, across)):
            passes.append((1 + (columns * depth * _CHANNELS[colour] + 7) // 8, len(range(y, height, down))))
    size = sum(length * count for length, count in passes)
    try:
        # One byte more lets zlib reach its own checksum.
        rows = zlib.decompressobj().decompress(compressed, size + 1)
    except zlib.error:
        raise ValueError("its pixel data is damaged") from None
    if len(rows) < size:
        raise ValueError("its pixel data is cut short")
    at = 0
    for length, count in passes:
        if max(rows[at : at + length * count : length], default=0) > _LAST_FILTER:
            raise ValueError("its pixel data is damaged")
        at += length * count
    return rows[:size]
