"""Converts a node's arrays to a flat update and buffers, and an update back to arrays.

Flower's own `Array.numpy` allocates whatever a header claims, so it is used on the server's arrays alone.
"""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.lib import format as npy
from numpy.typing import NDArray

from gradward._base.errors import ConfigError

Values = dict[str, NDArray[Any]]

# A mean that is only a little off can make a variance negative, and then the model's output is NaN.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked", "moving_mean", "moving_variance")
_HEADERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_LONGEST_HEADER = 1024


class MalformedError(Exception):
    """What is wrong with a reply. It may quote the reply."""


@dataclass(frozen=True)
class Part:
    """One array of the model, and its place in a flat update."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    columns: slice | None  # A buffer has none.


@dataclass(frozen=True)
class Layout:
    """The names, shapes and types of the global model's arrays, which every reply must match."""

    parts: Mapping[str, Part]

    @classmethod
    def of(cls, arrays: ArrayRecord) -> Self:
        parts, width = {}, 0
        for name, value in _own(arrays).items():
            if not _plain(value.dtype) or np.isnan(value).any():
                what = "holds NaN" if _plain(value.dtype) else f"is of type {value.dtype}"
                raise ConfigError(
                    f"The initial array {name!r} {what}. Give real numbers of up to 64 bits, or booleans."
                )
            # An array with infinities is a mask or a running extreme, and has no finite update.
            trained = value.dtype.kind == "f" and not name.endswith(_STATISTICS) and np.isfinite(value).all()
            parts[name] = Part(
                value.shape, value.dtype, slice(width, width + value.size) if trained else None
            )
            width += value.size if trained else 0
        if not width:
            raise ConfigError(
                "The initial arrays hold no floating-point weights, so there is no update to judge. Pass the "
                "model, as in initial_arrays=ArrayRecord(model.state_dict())."
            )
        return cls(parts)

    @property
    def sizes(self) -> dict[str, int]:
        return {name: math.prod(part.shape) for name, part in self.parts.items() if part.columns}

    def blank_rows(self, count: int) -> NDArray[Any]:
        dtype = np.result_type(np.float32, *{part.dtype for part in self.parts.values() if part.columns})
        return np.zeros((count, sum(self.sizes.values())), dtype)

    def values(self, arrays: ArrayRecord) -> Values:
        """Of the server's own arrays."""
        values = _own(arrays)
        for name in {**self.parts, **values}:
            if name not in values or name not in self.parts or values[name].shape != self.parts[name].shape:
                raise ConfigError(
                    f"The global array {name!r} has come, gone or changed its shape since the first round. "
                    "Give each model a Guarded of its own."
                )
        return values

    def read(self, arrays: ArrayRecord, model: Values, row: NDArray[Any]) -> Values:
        """Write a node's change of `model` into `row`, and return its buffers. Raises `MalformedError`."""
        if odd := arrays.keys() ^ self.parts.keys():
            name = min(odd)
            raise MalformedError(f"array {name[:80]!r} is {'missing' if name in self.parts else 'unknown'}")
        buffers = {}
        with np.errstate(all="ignore"):  # What overflows is the guard's to judge.
            for name, part in self.parts.items():
                value = _decoded(name, arrays[name], part)
                if part.columns:
                    np.subtract(
                        value, model[name], out=row[part.columns].reshape(part.shape), dtype=row.dtype
                    )
                    continue
                buffers[name] = value.astype(part.dtype)
                if model[name].dtype.kind != "f" and not np.array_equal(buffers[name], value):
                    raise MalformedError(f"array {name!r} has values that are no {part.dtype}")
        return buffers

    def moved(self, model: Values, update: NDArray[Any]) -> Values:
        """The weights after `update`."""
        return {
            name: model[name] + update[part.columns].reshape(part.shape)
            for name, part in self.parts.items()
            if part.columns
        }

    def record(self, values: Values) -> ArrayRecord:
        """In the model's own order and types."""
        return ArrayRecord(
            {name: Array(np.asarray(values[name], part.dtype)) for name, part in self.parts.items()}
        )


def median_buffers(sent: Sequence[Values]) -> Values:
    """The lower median of each value, which some node really sent. NaN sorts last."""
    return {name: np.sort([each[name] for each in sent], axis=0)[(len(sent) - 1) // 2] for name in sent[0]}


def _own(arrays: ArrayRecord) -> Values:
    try:
        return {name: array.numpy() for name, array in arrays.items()}
    except (AttributeError, TypeError, ValueError, EOFError) as error:
        raise ConfigError(
            f"The global model must be an ArrayRecord of NumPy arrays or of tensors ({error})."
        ) from error


def _plain(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fiub" and dtype.itemsize <= 8


def _decoded(name: str, array: Array, part: Part) -> NDArray[Any]:
    """A view of the reply's bytes. The type and shape that Flower lists beside them prove nothing."""
    stream = io.BytesIO(array.data)
    try:
        shape, fortran, dtype = _HEADERS[npy.read_magic(stream)](stream, _LONGEST_HEADER)
    except Exception as error:  # NumPy lets the errors of Python's tokenizer and parser through.
        raise MalformedError(f"array {name!r} is not in NumPy's format") from error
    if shape != part.shape:
        raise MalformedError(f"array {name!r} has shape {str(shape)[:80]}, not {part.shape}")
    if not _plain(dtype) or (part.columns and dtype.kind != "f"):
        raise MalformedError(f"array {name!r} is of type {dtype.name}, not {part.dtype}")
    if len(array.data) - stream.tell() != math.prod(part.shape) * dtype.itemsize:
        raise MalformedError(f"array {name!r} is not as long as its header says")
    return np.frombuffer(array.data, dtype, offset=stream.tell()).reshape(
        part.shape, order="F" if fortran else "C"
    )
