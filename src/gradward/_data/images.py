"""Strict image decoding: a truncated, damaged or oversized file is an error.

Training scripts often set Pillow's `LOAD_TRUNCATED_IMAGES` or lift its `MAX_IMAGE_PIXELS`. Those belong to
the whole process, so nothing here changes them, and nothing here relies on them to refuse a file.
"""

import io
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, JpegImagePlugin, PngImagePlugin

from gradward._base.errors import ArtefactError
from gradward._base.text import printable

MAX_PIXELS = 89_478_485  # Where Pillow begins to warn.

# Rasters only: some of Pillow's other formats, such as EPS, run a program on the file.
_OTHER_FORMATS = ("BMP", "GIF", "PPM", "TIFF", "WEBP")
_CheckSize = Callable[[int, int], None]

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

_PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
# Each pass of an interlaced image: its first column and row, and the strides between them.
_ADAM7 = ((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2))
_LAST_PNG_FILTER = 4


def decode_image(data: bytes, *, max_pixels: int = MAX_PIXELS, draft: int | None = None) -> Image.Image:
    """The whole picture, upright, in mode "L" or "RGB". Alpha is dropped. The content decides the format.

    With `draft`, a JPEG may come out smaller, though with no side under that many pixels.
    Raises ArtefactError with the cause.
    """

    def check_size(width: int, height: int) -> None:
        if width * height > max_pixels:
            raise ArtefactError(
                f"The image declares {width} x {height} pixels, over the limit of {max_pixels:,}. "
                "If it is really that large, raise the limit on pixels."
            )

    if not data:
        raise ArtefactError("The file is empty.")
    kind = (
        "JPEG" if data.startswith(b"\xff\xd8\xff") else "PNG" if data.startswith(_PNG_SIGNATURE) else "image"
    )
    try:
        if kind == "JPEG":
            source, image = _decode_jpeg(data, check_size, draft)
        else:
            source = image = (_decode_png if kind == "PNG" else _decode_other)(data, check_size)
        orientation = _orientation(source)
        image = _to_eight_bits(image)
        if orientation in range(2, 9):
            image.getexif()[ExifTags.Base.Orientation] = orientation
            ImageOps.exif_transpose(image, in_place=True)
        return image
    except (ArtefactError, MemoryError):
        raise
    except Exception as error:  # Pillow's readers raise a dozen types on damaged files.
        cause = printable(str(error)[:200] or type(error).__name__).rstrip(".")
        raise ArtefactError(f"The {kind} cannot be decoded: {cause}.") from error


def _decode_jpeg(data: bytes, check_size: _CheckSize, draft: int | None) -> tuple[Image.Image, Image.Image]:
    try:
        source = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
    except (OSError, SyntaxError):
        raise ValueError("its header is damaged or cut short") from None
    check_size(*source.size)
    if draft:
        source.draft(None, (draft, draft))
    return source, _decode_first_tile(source, data)


def _decode_first_tile(source: ImageFile.ImageFile, data: bytes) -> Image.Image:
    """Decodes with `frombytes`, which unlike `load` reports every error, whatever Pillow's globals say."""
    tile: Any = source.tile[0]
    decoder, (left, top, right, bottom), offset, arguments = tile
    image = Image.new(source.mode, (right - left, bottom - top), None)
    try:
        image.frombytes(data[offset:], decoder, *arguments, *source.decoderconfig)
    except ValueError as error:
        short = "not enough" in str(error)
        raise ValueError("it is cut short" if short else "its pixel data is damaged") from None
    return image


def _decode_png(data: bytes, check_size: _CheckSize) -> Image.Image:
    image = PngImagePlugin.PngImageFile(_verified_png(data, check_size))
    image.load()
    return image


def _decode_other(data: bytes, check_size: _CheckSize) -> Image.Image:
    Image.init()
    for name in _OTHER_FORMATS:
        reader, accepts = Image.OPEN.get(name, (None, None))
        if reader and accepts and accepts(data[:16]) is True:
            break
    else:
        raise ArtefactError(
            f"The file is no image in a known format: JPEG, PNG, {', '.join(_OTHER_FORMATS)}."
        )
    file = io.BytesIO(data)
    image = reader(file, "")
    check_size(*image.size)
    if name == "GIF":
        _decode_first_tile(image, data)

    def read(count: int) -> bytes:
        if not (block := file.read(count)):
            raise ValueError("it is cut short")
        return block

    if name != "WEBP":  # It reads from a buffer of its own, and is strict already.
        vars(image)["load_read"] = read
    image.load()
    vars(image).pop("load_read", None)
    return image


def _orientation(source: Image.Image) -> Any:
    """The EXIF orientation that is still to be applied. Pillow turns a TIFF as it loads it."""
    if "exif" not in source.info:
        return None
    try:
        return source.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Damaged metadata does not spoil the pixels.
        return None


def _to_eight_bits(image: Image.Image) -> Image.Image:
    image.info = {}  # Drops the EXIF data, so that the orientation cannot be applied twice.
    if image.mode in ("L", "RGB"):
        return image if type(image) is Image.Image else image.copy()
    if not image.mode.startswith(("I", "F")):
        return image.convert("L" if image.mode in ("1", "LA") else "RGB")
    # Pillow's own conversion clips at 255, which turns a 16-bit picture white.
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), copy=True, posinf=0, neginf=0)
    low = min(float(values.min()), 0)
    high = max(float(values.max()), 1 if image.mode == "F" else 65535)
    values *= 255 / (high - low)
    values += 0.5 - low * 255 / (high - low)
    return Image.fromarray(values.astype(np.uint8))


def _verified_png(data: bytes, check_size: _CheckSize) -> io.BytesIO:
    """A copy of the PNG with only its essential chunks, or a ValueError if any part is damaged.

    Pillow skips the checksums of pixel data and pads an image that ends early, so both are checked here. The
    copy is not compressed, so nothing is inflated twice.
    """
    kept: dict[bytes, bytes] = {}
    pixels: list[bytes] = []
    for kind, body in _png_chunks(data):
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
    kept[b"IDAT"] = zlib.compress(_png_scanlines(kept[b"IHDR"], b"".join(pixels)), 0)
    kept[b"IEND"] = b""
    copy = io.BytesIO()
    copy.write(_PNG_SIGNATURE)
    for kind, body in kept.items():
        PngImagePlugin.putchunk(copy, kind, body)
    copy.seek(0)
    return copy


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = len(_PNG_SIGNATURE)
    while at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"IEND":
            return
        end = at + 8 + length
        if end + 4 > len(data):
            raise ValueError("it is cut short")
        body = data[at + 8 : end]
        if zlib.crc32(body, zlib.crc32(kind)).to_bytes(4) != data[end : end + 4]:
            what = "pixel data" if kind == b"IDAT" else f"chunk {kind.decode('latin-1')!a}"
            raise ValueError(f"the checksum of its {what} is wrong")
        yield kind, body
        at = end + 4


def _png_scanlines(header: bytes, compressed: bytes) -> bytes:
    """The inflated rows of pixels, once they are known to be all there and to have valid filters."""
    width, height, depth, colour, _, _, interlaced = struct.unpack(">IIBBBBB", header)
    if colour not in _PNG_CHANNELS or depth not in (1, 2, 4, 8, 16):
        raise ValueError("its header is invalid")
    passes = []
    for x, y, across, down in _ADAM7 if interlaced else ((0, 0, 1, 1),):
        if columns := len(range(x, width, across)):
            row_bytes = 1 + (columns * depth * _PNG_CHANNELS[colour] + 7) // 8
            passes.append((row_bytes, len(range(y, height, down))))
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
        if max(rows[at : at + length * count : length], default=0) > _LAST_PNG_FILTER:
            raise ValueError("its pixel data is damaged")
        at += length * count
    return rows[:size]
