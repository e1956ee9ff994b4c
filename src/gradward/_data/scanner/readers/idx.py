"""IDX, the format of MNIST and its relatives."""

import math
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.text import printable
from gradward._data.scanner.arrays import from_array
from gradward._data.scanner.readers.opening import check_unpacked, opened
from gradward._data.scanner.source import NO_LABEL, Source, Wishes

NAME = re.compile(r"(idx\d|ubyte|\.idx)", re.IGNORECASE)
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK = 1 << 22


def dimensions(path: Path) -> int:
    """0 if it is not an IDX file."""
    with opened(path) as file:
        magic = file.read(4)
    return magic[3] if len(magic) == 4 and magic[:2] == b"\0\0" and magic[2] in _DTYPES else 0


def read_idx(path: Path, wishes: Wishes) -> Source:
    if dimensions(path) == 1:
        raise ConfigError(f"{printable(path)} holds labels. Give the file of images, or their folder.")
    labels = None if wishes.label == NO_LABEL else Path(wishes.label) if wishes.label else _labels_for(path)
    if labels is None:
        return from_array(_array(path), None, ["No file of labels was read. Name one with --label FILE."])
    return from_array(_array(path), _array(labels), [f"Labels: {labels.name}."])


def _labels_for(images: Path) -> Path | None:
    def stem(path: Path) -> str:
        return re.sub(r"images?|labels?|idx\d?|ubyte|gz$|[-_.]", "", path.name.lower())

    beside = sorted(images.parent.iterdir())
    alike = (each for each in beside if each != images and stem(each) == stem(images) and each.is_file())
    return next((each for each in alike if dimensions(each) == 1), None)


def _array(path: Path) -> NDArray[Any]:
    if not path.is_file() or not (count := dimensions(path)):
        raise ConfigError(f"{printable(path)} is not an IDX file.")
    with opened(path) as file:
        header = file.read(4 + 4 * count).ljust(4 + 4 * count, b"\0")
        dtype, shape = np.dtype(_DTYPES[header[2]]), struct.unpack(f">{count}I", header[4:])
        size, data = math.prod(shape) * dtype.itemsize, bytearray()
        while len(data) <= size and (chunk := file.read(_CHUNK)):
            data += chunk
            check_unpacked(path, len(data))
    if len(data) != size or not size or count > 4:
        raise ArtefactError(
            f"{printable(path)} declares the shape {shape[:4]}, or {size:,} bytes, but has "
            f"{'more' if len(data) > size else format(len(data), ',')}. Fetch it again."
        )
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
