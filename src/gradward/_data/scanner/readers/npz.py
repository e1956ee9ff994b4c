"""NumPy archives, read without pickle and without trusting the sizes that they declare."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

from numpy.lib import format as npy
from numpy.typing import NDArray

from gradward._base.errors import ArtefactError, ConfigError, unknown
from gradward._base.text import printable
from gradward._data.scanner.arrays import from_array
from gradward._data.scanner.readers.opening import check_unpacked, unreadable
from gradward._data.scanner.source import NO_LABEL, Source, Wishes

_SAMPLES = ("x", "x_train", "train_x", "train_images", "images", "data", "features", "embeddings", "arr_0")
_LABELS = ("y", "y_train", "train_y", "train_labels", "labels", "label", "targets", "target", "arr_1")
# RuntimeError is zipfile's word for a password or an unknown compression.
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)


def read_npz(path: Path, wishes: Wishes) -> Source:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
            names = _choose(members, wishes)
            check_unpacked(path, sum(members[name].file_size for name in names))
            arrays = []
            for name in names:
                with archive.open(members[name]) as file:
                    arrays.append(_array(file, members[name].file_size, f"Array {name!r}"))
    except (ArtefactError, ConfigError):
        raise
    except _DAMAGE as error:
        raise unreadable(path, error) from None
    chosen = [f"{role}: array {name!r}." for role, name in zip(("Samples", "Labels"), names, strict=False)]
    if others := [name for name in members if name not in names]:
        chosen.append(f"Not read: {', '.join(others[:10])}.")
    return from_array(arrays[0], arrays[1] if len(arrays) > 1 else None, chosen)


def read_npy(path: Path, wishes: Wishes) -> Source:
    try:
        with path.open("rb") as file:
            array = _array(file, path.stat().st_size, printable(path))
    except ArtefactError:
        raise
    except _DAMAGE as error:
        raise unreadable(path, error) from None
    return from_array(array, None)


def _choose(names: Collection[str], wishes: Wishes) -> list[str]:
    for wish in (*wishes.text, wishes.label):
        if wish is not None and wish not in names and wish != NO_LABEL:
            raise unknown("array", wish, map(printable, names))
    lower = {name.lower(): name for name in names}
    samples = [*wishes.text, *(lower[name] for name in _SAMPLES if name in lower)]
    if not samples and len(names) != 1:
        held = printable(", ".join(list(names)[:10])) or "nothing"
        raise ConfigError(f"The archive holds {held}. Save it with numpy.savez(path, x=samples, y=labels).")
    labels = [wishes.label] if wishes.label else [lower[name] for name in _LABELS if name in lower]
    return [(samples or list(names))[0], *(name for name in labels[:1] if name in names)]


def _array(file: IO[bytes], size: int, name: str) -> NDArray[Any]:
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
