import io
import random
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from gradward import ArtefactError
from gradward._data.images import decode_image
from tests.data.pictures import cut, encoded, flipped, grey_png, noise

PICTURE = noise(size=(64, 48))
FORMATS = ["JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP"]


@pytest.fixture(autouse=True, params=[False, True], ids=["stock", "lenient"])
def _globals_neither_matter_nor_change(request, monkeypatch):
    state = (True, None) if request.param else (False, Image.MAX_IMAGE_PIXELS)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", state[0])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", state[1])
    yield
    assert state == (ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [(kind, "RGB") for kind in FORMATS]
    + [("JPEG", "CMYK"), ("JPEG", "L"), ("TIFF", "CMYK"), ("GIF", "L")]
    + [("PNG", mode) for mode in ("1", "L", "LA", "P", "RGBA")],
)
def test_whole_images_equal_pillows(kind, mode):
    data = encoded(PICTURE.convert(mode), kind)
    image = decode_image(data)
    assert image.mode in ("L", "RGB")
    assert image.convert("RGB").tobytes() == Image.open(io.BytesIO(data)).convert("RGB").tobytes()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_and_not_clipped(kind):
    image = Image.fromarray(np.array([[0, 257, 128 * 257, 65535]], np.uint16))
    assert list(decode_image(encoded(image, kind)).tobytes()) == [0, 1, 128, 255]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_each_orientation_is_applied_once(kind):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = encoded(noise(), kind, exif=exif)
        image = ImageOps.exif_transpose(decode_image(data))
        assert image.size == ((16, 24) if orientation > 4 else (24, 16))
        assert image.tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).tobytes()


def test_an_interlaced_png_is_read():
    rows = bytes([0, 1, 0, 2, 0, 3, 4])
    assert list(decode_image(grey_png(2, 2, zlib.compress(rows), interlaced=1)).tobytes()) == [1, 2, 3, 4]


@pytest.mark.parametrize("kind", FORMATS)
def test_an_image_that_is_cut_short_is_refused(kind):
    with pytest.raises(ArtefactError, match="cannot be decoded"):
        decode_image(cut(encoded(PICTURE, kind)))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (cut(encoded(PICTURE, progressive=True)), "JPEG .* cut short"),
        (encoded(PICTURE)[:30], "header"),
        (flipped(encoded(PICTURE, "PNG"), 500), "checksum of its pixel data"),
        (grey_png(4, 4, b"not deflate"), "pixel data is damaged"),
        (grey_png(4, 4, flipped(zlib.compress(bytes(20), 0), 10)), "pixel data is damaged"),
        (grey_png(4, 4, zlib.compress(bytes(10))), "pixel data is cut short"),
        (grey_png(4, 4, zlib.compress(b"\x09" * 20)), "pixel data is damaged"),
        (grey_png(30000, 30000, zlib.compress(bytes(100))), "30000 x 30000 pixels"),
        (encoded(PICTURE, "EPS"), "no image in a known format"),
        (b"<html>404</html>", "no image in a known format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(data, cause):
    with pytest.raises(ArtefactError, match=cause):
        decode_image(data)


@pytest.mark.parametrize("kind", FORMATS)
def test_the_limit_on_pixels_is_the_callers(kind):
    data = encoded(PICTURE, kind)
    assert decode_image(data, max_pixels=64 * 48).size == (64, 48)
    with pytest.raises(ArtefactError, match="64 x 48 pixels"):
        decode_image(data, max_pixels=64 * 48 - 1)


def test_a_draft_is_smaller_but_not_too_small():
    assert decode_image(encoded(PICTURE), draft=10).size == (16, 12)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FORMATS)
def test_damage_anywhere_gives_a_picture_or_the_one_error(kind):
    data, rng = encoded(noise(), kind), random.Random(0)
    for _ in range(30):
        try:
            image = decode_image(flipped(data, rng.randrange(min(len(data), 200))), max_pixels=10_000)
        except ArtefactError:
            continue
        assert image.mode in ("L", "RGB")
