"""Bytes to pixels, strictly.

Training scripts often set Pillow's `LOAD_TRUNCATED_IMAGES` or lift its `MAX_IMAGE_PIXELS`. Those belong to
the whole process, so nothing here changes them, and nothing here relies on them to refuse a file.
"""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin

from gradward._base.errors import ArtefactError
from gradward._base.text import printable
from gradward._data.intake import png

MAX_PIXELS = 89_478_485  # Where Pillow begins to warn.

# Rasters only: some of Pillow's other formats, such as EPS, run a program on the file.
_OTHER_FORMATS = ("BMP", "GIF", "PPM", "TIFF", "WEBP")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_CheckSize = Callable[[int, int], None]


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
        "JPEG" if data.startswith(b"\xff\xd8\xff") else "PNG" if data.startswith(png.SIGNATURE) else "image"
    )
    try:
        if kind == "JPEG":
            source, image = _jpeg(data, check_size, draft)
        else:
            source = image = _png(data, check_size) if kind == "PNG" else _other(data, check_size)
        turn = _turn(source)
        image = _eight_bits(image)
        return image if turn is None else image.transpose(turn)
    except (ArtefactError, MemoryError):
        raise
    except Exception as error:  # Pillow's readers raise a dozen types on damaged files.
        cause = printable(str(error)[:200] or type(error).__name__).rstrip(".")
        raise ArtefactError(f"The {kind} cannot be decoded: {cause}.") from error


def _jpeg(data: bytes, check_size: _CheckSize, draft: int | None) -> tuple[Image.Image, Image.Image]:
    try:
        source = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
    except (OSError, SyntaxError):
        raise ValueError("its header is damaged or cut short") from None
    check_size(*source.size)
    if draft:
        source.draft(None, (draft, draft))
    return source, _decoded(source, data)


def _decoded(source: ImageFile.ImageFile, data: bytes) -> Image.Image:
    """The first tile. Unlike `load`, `frombytes` reports every error, whatever the globals say."""
    tile: Any = source.tile[0]
    decoder, (left, top, right, bottom), offset, arguments = tile
    image = Image.new(source.mode, (right - left, bottom - top), None)
    try:
        image.frombytes(data[offset:], decoder, *arguments, *source.decoderconfig)
    except ValueError as error:
        short = "not enough" in str(error)
        raise ValueError("it is cut short" if short else "its pixel data is damaged") from None
    return image


def _png(data: bytes, check_size: _CheckSize) -> Image.Image:
    image = PngImagePlugin.PngImageFile(io.BytesIO(png.checked(data, check_size)))
    image.load()
    return image


def _other(data: bytes, check_size: _CheckSize) -> Image.Image:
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
        _decoded(image, data)

    def read(count: int) -> bytes:
        if not (block := file.read(count)):
            raise ValueError("it is cut short")
        return block

    if name != "WEBP":  # It reads from a buffer of its own, and is strict already.
        vars(image)["load_read"] = read
    image.load()
    vars(image).pop("load_read", None)
    return image


def _turn(source: Image.Image) -> Image.Transpose | None:
    if "exif" not in source.info:  # Pillow turns a TIFF itself.
        return None
    try:
        return _UPRIGHT.get(source.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged metadata does not spoil the pixels.
        return None


def _eight_bits(image: Image.Image) -> Image.Image:
    image.info = {}  # Or the orientation could be applied twice.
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
