"""Folders of images, with the faults that real ones have."""

import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from gradward import ConfigError
from tests.data.scanner.sets import blobs, corrupt, encoded, read, write

IMAGES, _ = blobs(12, side=40)
GOOD = {f"{'cat' if at < 6 else 'dog'}/{at:02}.png": encoded(image) for at, image in enumerate(IMAGES)}


def png(width, height, data):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0), b"IDAT" + data, b"IEND")
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_exactly_the_bad_files_are_reported(tmp_path):
    jpeg, before = (
        encoded(IMAGES[0], "JPEG", quality=95),
        (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
    )
    bad = {
        "cat/cut.jpg": jpeg[: len(jpeg) * 6 // 10],
        "cat/pixels.png": png(40, 40, b"not deflate" * 9),
        "dog/empty.jpg": b"",
        "dog/huge.png": png(30000, 30000, zlib.compress(bytes(30001))),
    }
    write(tmp_path, GOOD | bad)
    (tmp_path / "dog/gone.png").symlink_to("nowhere")
    os.mkfifo(tmp_path / "dog/pipe.png")
    found, samples = read(tmp_path)
    assert corrupt(found).keys() == {*bad, "dog/gone.png", "dog/pipe.png"}
    assert "30000 x 30000" in corrupt(found)["dog/huge.png"]
    assert np.array_equal(samples.images[..., 0], IMAGES)
    assert before == (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES)


def test_the_limit_on_pixels_is_an_option(tmp_path):
    found, samples = read(write(tmp_path, GOOD), max_pixels=40 * 40 - 1)
    assert (len(corrupt(found)), samples) == (12, None)
    assert read(tmp_path, max_pixels=40 * 40)[0].clean


def test_every_mode_and_size_gives_the_same_picture(tmp_path):
    grey, exif = Image.fromarray(IMAGES[0]), Image.Exif()
    exif[0x0112] = 6
    files = {
        "cmyk.jpg": encoded(grey.convert("CMYK"), "JPEG", quality=95),
        "palette.png": encoded(grey.convert("P")),
        "alpha.png": encoded(grey.convert("RGBA")),
        "deep.png": encoded(IMAGES[0].astype(np.uint16) * 257),
        "turned.jpg": encoded(grey.rotate(90), "JPEG", quality=95, exif=exif),
        "misnamed.JPEG": encoded(grey),
        "large.jpg": encoded(grey.resize((600, 400)), "JPEG"),
    }
    found, samples = read(write(tmp_path, files))
    assert (found.clean, len(samples), samples.labels) == (True, 7, None)
    assert np.abs(samples.images - IMAGES[0, ..., None].astype(int)).mean(axis=(1, 2, 3)).max() < 4


def test_litter_is_passed_over_with_a_warning_where_it_would_shift_labels(tmp_path):
    litter = {".ipynb_checkpoints/a.png": GOOD["cat/00.png"], ".DS_Store": b"\0", "cat/._a.jpg": b"\0\5"}
    found, samples = read(write(tmp_path, GOOD | litter))
    assert found.clean
    assert samples.labels.tolist() == [0] * 6 + [1] * 6
    assert "shift the labels" in found.warnings[0]


@pytest.mark.parametrize(
    ("tops", "classes"),
    [
        (["train", "test"], ["cat", "dog"]),
        (["Training", "val_set", "extra"], ["cat", "dog"]),
        (["seg_train/seg_train", "seg_test/seg_test"], ["cat", "dog"]),
        (["PetImages"], ["cat", "dog"]),
        (["pets/train", "pets/valid"], ["cat", "dog"]),
        (["freight_train", "night_train"], ["freight_train", "night_train"]),
        (["car", "train"], ["car", "train"]),
    ],
)
def test_splits_and_a_lone_folder_are_not_classes(tops, classes, tmp_path):
    files = {f"{tops[at % len(tops)]}/{name}": data for at, (name, data) in enumerate(GOOD.items())}
    found, _ = read(write(tmp_path, files | {"annotations/a.json": "{}"}))
    assert found._previews.collection.classes.names == classes


def test_a_folder_without_one_data_set_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="nothing to scan"):
        read(tmp_path)
    with pytest.raises(ConfigError, match=r"one of: a\.csv, b\.jsonl"):
        read(write(tmp_path, {"a.csv": "", "b.jsonl": ""}))
    os.mkfifo(tmp_path / "pipe.csv")
    with pytest.raises(ConfigError, match="not a regular file"):
        read(tmp_path / "pipe.csv")
