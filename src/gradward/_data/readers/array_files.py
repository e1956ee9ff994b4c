"""Reads .npz, .npy and MNIST's IDX files, without pickle and without trusting the sizes that they declare."""

import contextlib
import math
import re
import struct
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from gradward._base.errors import ArtefactError, ConfigError, unknown
from gradward._base.text import printable
from gradward._data.readers.arrays import from_array
from gradward._data.readers.files import check_unpacked, open_data, unreadable
from gradward._data.readers.source import NO_LABEL, ReadOptions, Source

_X_NAMES = ("x", "x_train", "train_x", "train_images", "images", "data", "features", "embeddings", "arr_0")
_Y_NAMES = ("y", "y_train", "train_y", "train_labels", "labels", "label", "targets", "target", "arr_1")


IDX_NAME = re.compile(r"(idx\d|ubyte|\.idx)", re.IGNORECASE)
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK = 1 << 22


def read_npz(path: Path, options: ReadOptions) -> Source:
    with _reading(path), ZipFile(path) as archive:
        members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
        names = _choose_arrays(members, options)
        check_unpacked(path, sum(members[name].file_size for name in names))
        arrays = []
        for name in names:
            with archive.open(members[name]) as file:
                arrays.append(_load_npy(file, members[name].file_size, f"Array {name!r}"))
    notes = [f"{role}: array {name!r}." for role, name in zip(("Samples", "Labels"), names, strict=False)]
    if others := [name for name in members if name not in names]:
        notes.append(f"Not read: {', '.join(others[:10])}.")
    return from_array(arrays[0], arrays[1] if len(arrays) > 1 else None, notes)


def read_npy(path: Path, options: ReadOptions) -> Source:
    with _reading(path), path.open("rb") as file:
        array = _load_npy(file, path.stat().st_size, printable(path))
    return from_array(array, None)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns what zipfile and NumPy raise on a damaged file into an ArtefactError."""
    try:
        yield
    except (ArtefactError, ConfigError):
        raise
    # RuntimeError is what zipfile raises for a password or an unknown compression.
    except (OSError, EOFError, ValueError, RuntimeError, BadZipFile, zlib.error, TokenError) as error:
        raise unreadable(path, error) from None


def _choose_arrays(names: Collection[str], options: ReadOptions) -> list[str]:
    for name in (*options.text, options.label):
        if name is not None and name not in names and name != NO_LABEL:
            raise unknown("array", name, map(printable, names))
    lower = {name.lower(): name for name in names}
    samples = [*options.text, *(lower[name] for name in _X_NAMES if name in lower)]
    if not samples and len(names) != 1:
        held = printable(", ".join(list(names)[:10])) or "nothing"
        raise ConfigError(f"The archive holds {held}. Save it with numpy.savez(path, x=samples, y=labels).")
    labels = [options.label] if options.label else [lower[name] for name in _Y_NAMES if name in lower]
    return [(samples or list(names))[0], *(name for name in labels[:1] if name in names)]


def _load_npy(file: IO[bytes], size: int, name: str) -> NDArray[Any]:
    header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = header(file)
    if dtype.hasobject:
        raise ArtefactError(
            f"{name} holds pickled objects, which could run code when loaded. "
            "Save it as numbers or strings, for example with array.astype(str)."
        )
    if math.prod(max(side, 1) for side in shape) * max(dtype.itemsize, 1) > size and all(shape):
        raise ArtefactError(f"{name} declares the shape {shape} but has only {size:,} bytes. It is damaged.")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def idx_dimensions(path: Path) -> int:
    """0 if it is not an IDX file."""
    with open_data(path) as file:
        magic = file.read(4)
    return magic[3] if len(magic) == 4 and magic[:2] == b"\0\0" and magic[2] in _IDX_DTYPES else 0


def read_idx(path: Path, options: ReadOptions) -> Source:
    if idx_dimensions(path) == 1:
        raise ConfigError(f"{printable(path)} holds labels. Give the file of images, or their folder.")
    labels = None
    if options.label != NO_LABEL:
        labels = Path(options.label) if options.label else _find_idx_labels(path)
    if labels is None:
        return from_array(_load_idx(path), None, ["No file of labels was read. Name one with --label FILE."])
    return from_array(_load_idx(path), _load_idx(labels), [f"Labels: {labels.name}."])


def _find_idx_labels(images: Path) -> Path | None:
    def stem(path: Path) -> str:
        return re.sub(r"images?|labels?|idx\d?|ubyte|gz$|[-_.]", "", path.name.lower())

    beside = sorted(images.parent.iterdir())
    alike = (each for each in beside if each != images and stem(each) == stem(images) and each.is_file())
    return next((each for each in alike if idx_dimensions(each) == 1), None)


def _load_idx(path: Path) -> NDArray[Any]:
    if not path.is_file() or not (count := idx_dimensions(path)):
        raise ConfigError(f"{printable(path)} is not an IDX file.")
    with open_data(path) as file:
        header = file.read(4 + 4 * count).ljust(4 + 4 * count, b"\0")
        dtype, shape = np.dtype(_IDX_DTYPES[header[2]]), struct.unpack(f">{count}I", header[4:])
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
