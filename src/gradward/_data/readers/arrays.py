"""Turns an array into samples, and tells images from vectors in whatever order of axes they come."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._base.errors import ArtefactError, ConfigError
from gradward._data.readers.source import Form, Item, Source, check_count, sample_rows

_CHANNELS = (1, 3, 4)
_MIN_SIDE = 4
_MIN_FLAT_SIDE = 8
_MNIST = 28 * 28


@dataclass(frozen=True)
class Layout:
    """How the values of one sample are arranged: as a vector, or as an image with some order of axes."""

    form: Form
    size: int
    unflattened: tuple[int, ...] = ()
    channels_first: bool = False

    def arrange(self, value: Any) -> NDArray[Any]:
        """A vector, or an image with its channels last."""
        array = as_numbers(value)
        if self.form == "table" or self.unflattened:
            if array.size != self.size:
                raise ArtefactError(f"It has {array.size:,} values where the others have {self.size:,}.")
            array = array.reshape(self.unflattened or -1)
            if self.form == "table":
                return array
        given = array.shape
        if array.ndim == 2:
            array = array[..., None]
        elif array.ndim == 3 and self.channels_first:
            array = array.transpose(1, 2, 0)
        if array.ndim != 3 or array.shape[2] not in _CHANNELS or not array.size:
            raise ArtefactError(f"Its shape is {given}, unlike the other images'.")
        return array[..., :3]

    def notes(self) -> list[str]:
        if not self.unflattened:
            return []
        shape = "x".join(map(str, self.unflattened))
        return [f"Each row of {self.size:,} values is read as a {shape} image."]


def is_tensor(value: object) -> bool:
    """Whether it is a torch tensor, told without importing torch."""
    return hasattr(value, "detach") and hasattr(value, "cpu")


def as_array(value: Any) -> NDArray[Any]:
    if is_tensor(value):
        value = value.detach().cpu()
        # NumPy has no bfloat16.
        value = (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    return np.asarray(value)


def as_numbers(value: Any) -> NDArray[Any]:
    try:
        array = as_array(value)
        if array.dtype == object and value is not None:  # A list with a null in it.
            array = array.astype(np.float64)
    except (ValueError, TypeError, OverflowError):
        raise ArtefactError("It is not a regular array of numbers.") from None
    if array.dtype.kind not in "biuf":
        raise ArtefactError("It is not an array of real numbers.")
    return array


def infer_layout(examples: Sequence[NDArray[Any]]) -> Layout:
    """The layout that most of the examples have."""
    shapes = [each.shape for each in examples]
    shape = max(dict.fromkeys(shapes), key=shapes.count)
    size = math.prod(shape)
    if not size:
        raise ConfigError(f"The samples are empty: their shape is {shape}.")
    if len(shape) == 2 and min(shape) >= _MIN_SIDE:
        return Layout("images", size)
    if len(shape) == 3 and shape[2] in _CHANNELS and min(shape[:2]) >= max(_MIN_SIDE, shape[2]):
        return Layout("images", size)
    if len(shape) == 3 and shape[0] in _CHANNELS and min(shape[1:]) >= _MIN_SIDE:
        return Layout("images", size, channels_first=True)
    if 2 * shapes.count(shape) <= len(shapes) > 2:
        some = ", ".join(map(str, sorted(set(shapes))[:3]))
        raise ConfigError(
            f"The samples are not images, and differ in shape: {some}. "
            "Scan an array of their features, or their text."
        )
    if len(shape) == 1:
        return _flat_layout(np.stack([each for each in examples if each.shape == shape]))
    return Layout("table", size)


def _flat_layout(rows: NDArray[Any]) -> Layout:
    """Tells flattened images from vectors. A square width is no proof: embeddings have 256 or 1,024."""
    size = rows.shape[1]
    with np.errstate(all="ignore"):
        rows = rows[(np.abs(rows) < 1e15).all(axis=1)].astype(np.float32)
    grey, colour = math.isqrt(size), math.isqrt(size // 3)
    shapes: list[tuple[tuple[int, ...], bool]] = [
        ((grey, grey), False),
        ((colour, colour, 3), False),
        ((3, colour, colour), True),
    ]
    fitting = [each for each in shapes if math.prod(each[0]) == size and each[0][1] >= _MIN_FLAT_SIDE]
    if not fitting or len(rows) < 3:
        return Layout("table", size)
    layouts = [Layout("images", size, *each) for each in fitting]
    centred = rows - rows.mean(axis=0)
    centred /= centred.std(axis=0) + 1e-12
    likeness = [_row_correlation(np.stack([layout.arrange(row) for row in centred])) for layout in layouts]
    are_bytes = rows.min() >= 0 and 127 < rows.max() <= 255 and (rows == rows.round()).all()
    if max(likeness) > 0.15 or (size == _MNIST and are_bytes):
        return layouts[int(np.argmax(likeness))]
    return Layout("table", size)


def _row_correlation(images: NDArray[np.float32]) -> float:
    """How much more a pixel is like the one below it than like the one half a row on.

    In a signal that is merely smooth the nearer value is the more alike, and this is negative.
    """
    flat = images.transpose(0, 3, 1, 2).reshape(len(images), images.shape[3], -1)
    width = images.shape[2]
    below, between = (float((flat[..., lag:] * flat[..., :-lag]).mean()) for lag in (width, width // 2))
    return below - between


def from_array(x: NDArray[Any], y: NDArray[Any] | None, notes: Sequence[str] = ()) -> Source:
    """Streams the samples `x` with the labels `y`. `notes` say where they came from."""
    if x.ndim == 0 or not x.size:
        raise ConfigError(f"There are no samples in an array of shape {x.shape}.")
    check_count(len(x))
    if y is not None and y.ndim == 2 and y.shape == (1, len(x)):
        y = y[0]
    if y is not None and (y.ndim == 0 or len(y) != len(x)):
        raise ConfigError(f"There are {len(x):,} samples, but the labels have the shape {y.shape}.")
    labels = [None] * len(x) if y is None else y
    if x.dtype.kind in "US" and x.size == len(x):
        texts = x.reshape(-1).tolist()
        if x.dtype.kind == "S":
            texts = [each.decode(errors="surrogateescape") for each in texts]
        return Source("text", len(x), map(Item, range(len(x)), texts, labels), notes)
    if x.dtype.kind not in "biuf":
        raise ConfigError(f"The samples have the dtype {x.dtype} and the shape {x.shape}. Give real numbers.")
    layout = infer_layout([x[at] for at in sample_rows(len(x))])
    items = (Item(at, layout.arrange(x[at]), labels[at], given=x[at]) for at in range(len(x)))
    return Source(layout.form, len(x), items, [*notes, *layout.notes()])
