"""Specs that say what a sample should be like, and the check of a whole sample against them."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from gradward._base.errors import ConfigError
from gradward._data.characters import hidden_character

_Sizes = Sequence[int | None]

_SEQUENCES = (tuple, list)
_ALWAYS_FINE = {int, str}


class Spec:
    """The base of the specs, each of which says what one part of a sample should be like."""

    def _fault(self, value: Any) -> str | None:
        """What is wrong with `value`, worded to follow "sample". None if nothing is."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class TensorSpec(Spec):
    """A finite tensor, array or number. In `shape`, None is any length. `low` and `high` are allowed."""

    dtype: Any = None
    shape: _Sizes | None = None
    low: float | None = None
    high: float | None = None

    def __post_init__(self) -> None:
        _check_sizes("shape", self.shape)
        bounds = [-math.inf if self.low is None else self.low, math.inf if self.high is None else self.high]
        are_numbers = all(isinstance(bound, int | float | np.number) for bound in bounds)
        if not (are_numbers and bounds[0] <= bounds[1]):
            raise ConfigError(f"No value lies between low={self.low!r} and high={self.high!r}.")
        if self.dtype is not None:
            object.__setattr__(self, "dtype", _dtype_name(self.dtype))

    def _fault(self, value: Any) -> str | None:
        if not isinstance(value, torch.Tensor):
            if isinstance(value, int | float | np.generic):
                value = np.asarray(value)
            if not (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
                return f"is {_type_of(value)}, not a tensor of numbers"
        if self.dtype is not None and _dtype_name(value.dtype) != self.dtype:
            return f"has dtype {_dtype_name(value.dtype)}, not {self.dtype}"
        if self.shape is not None and not _fits(value.shape, self.shape):
            return f"has shape {tuple(value.shape)}, not {tuple(self.shape)}"
        if self.low is None and self.high is None:
            return _not_finite(value)
        if not (extremes := _extremes(value)):
            return None
        least, most = extremes
        if not (math.isfinite(least) and math.isfinite(most)):
            return _NOT_FINITE
        if self.low is not None and least < self.low and least < _rounded(self.low, value):
            return f"holds {least:.9g}, under the least allowed, {self.low:g}"
        if self.high is not None and most > self.high and most > _rounded(self.high, value):
            return f"holds {most:.9g}, over the most allowed, {self.high:g}"
        return None


@dataclass(frozen=True, kw_only=True)
class ImageSpec(Spec):
    """A Pillow image that decodes. `size` is (width, height), where None is any."""

    mode: str | None = None
    size: _Sizes | None = None
    min_side: int = 1

    def __post_init__(self) -> None:
        _check_sizes("size", self.size)
        if self.size is not None and len(self.size) != 2:
            raise ConfigError(f"`size` is (width, height), not {self.size!r}.")
        if self.mode is not None and self.mode not in Image.MODES:
            raise ConfigError(f"Pillow has no mode {self.mode!r}. Choose from: {', '.join(Image.MODES)}.")

    def _fault(self, value: Any) -> str | None:
        if not isinstance(value, Image.Image):
            return f"is {_type_of(value)}, not a Pillow image"
        if self.mode is not None and value.mode != self.mode:
            return f"has mode {value.mode}, not {self.mode}"
        if self.size is not None and not _fits(value.size, self.size):
            return f"has size {value.size}, not {tuple(self.size)}"
        if min(value.size) < self.min_side:
            return f"has size {value.size}, with a side under {self.min_side}"
        value.load()
        return _not_finite(np.asarray(value)) if value.mode == "F" else None


@dataclass(frozen=True, kw_only=True)
class TextSpec(Spec):
    """A string, or UTF-8 bytes, with no invisible, control or direction character but those in `allow`."""

    min_length: int = 1
    max_length: int | None = None
    allow: str = ""

    def __post_init__(self) -> None:
        if self.max_length is not None and self.max_length < self.min_length:
            raise ConfigError(f"No text is between {self.min_length} and {self.max_length} characters long.")

    def _fault(self, value: Any) -> str | None:
        if isinstance(value, bytes):
            try:
                value = value.decode()
            except UnicodeDecodeError as error:
                return f"is not UTF-8, at byte {error.start}"
        if not isinstance(value, str):
            return f"is {_type_of(value)}, not text"
        if len(value) < self.min_length:
            return f"has {len(value):,} characters, under the least allowed, {self.min_length:,}"
        if self.max_length is not None and len(value) > self.max_length:
            return f"has {len(value):,} characters, over the most allowed, {self.max_length:,}"
        return hidden_character(value, self.allow)


class LabelSpec(Spec):
    """An integer from 0 to `classes` - 1, or one of a collection of integers or names."""

    def __init__(self, classes: int | Collection[int | str]) -> None:
        given = _to_python(classes)
        self._allowed: Collection[int | str] = ()
        if type(given) is int:
            self._allowed = range(given)
        elif isinstance(given, Collection) and not isinstance(given, str | bytes):
            self._allowed = frozenset(map(_to_python, given))
        if not self._allowed:
            raise ConfigError(
                f"`classes` is the number of classes, or the labels themselves, not {classes!r}."
            )

    def _fault(self, value: Any) -> str | None:
        if type(value) is int and value in self._allowed:
            return None
        if isinstance(value, torch.Tensor | np.ndarray):
            if math.prod(value.shape) != 1:
                return f"has shape {tuple(value.shape)}, and is not one label"
            value = value.item()
        if isinstance(value := _to_python(value), bool) or not isinstance(value, int | str):
            return f"is {_type_of(value)}, not an integer or a name"
        if value in self._allowed:
            return None
        return f"is {value!r:.60}, which is not among the {len(self._allowed):,} labels"


_NOT_FINITE = "holds a NaN or an infinity"


def _not_finite(value: torch.Tensor | np.ndarray) -> str | None:
    if isinstance(value, np.ndarray):
        return _NOT_FINITE if value.dtype.kind in "fc" and not np.isfinite(value).all() else None
    if not (value.is_floating_point() or value.is_complex()):
        return None
    # A finite sum settles it in a third of the time. One that is not may only have overflowed.
    if value.dtype in (torch.float32, torch.float64) and math.isfinite(value.sum().item()):
        return None
    return None if all(map(math.isfinite, _extremes(value) or ())) else _NOT_FINITE


def _extremes(value: torch.Tensor | np.ndarray) -> tuple[float, float] | None:
    """The minimum and maximum, in one pass and without a mask as large as the tensor. NaN if it holds one."""
    if isinstance(value, np.ndarray):
        value = np.stack([value.real, value.imag]) if value.dtype.kind == "c" else value
        return (value.min().item(), value.max().item()) if value.size else None
    if value.layout != torch.strided:
        value = value.coalesce().values() if value.is_sparse else value.values()
    if value.is_complex():
        value = torch.view_as_real(value.resolve_conj())
    if not value.numel():
        return None
    try:
        least, most = value.aminmax() if value.is_contiguous() else (value.amin(), value.amax())
    except (NotImplementedError, RuntimeError):  # Wide unsigned integers, and floats of 8 bits.
        least, most = value.double().aminmax()
    return least.item(), most.item()


def _rounded(bound: float, like: torch.Tensor | np.ndarray) -> float:
    """The bound in the value's own dtype: float32's 0.1 is over Python's, and is still within high=0.1."""
    if isinstance(like, np.ndarray):
        return float(like.dtype.type(bound)) if like.dtype.kind == "f" else bound
    return torch.tensor(bound, dtype=like.dtype).item() if like.is_floating_point() else bound


def _dtype_name(dtype: Any) -> str:
    if isinstance(dtype, str) and isinstance(named := getattr(torch, dtype, None), torch.dtype):
        dtype = named
    if isinstance(dtype, torch.dtype):
        return str(dtype).removeprefix("torch.")
    try:
        return str(np.dtype(dtype).name)
    except TypeError:
        raise ConfigError(f"{dtype!r} is no dtype of torch or NumPy.") from None


def _fits(sizes: Sequence[int], wanted: _Sizes) -> bool:
    if sizes == wanted:
        return True
    return len(sizes) == len(wanted) and all(b is None or a == b for a, b in zip(sizes, wanted, strict=True))


def _check_sizes(name: str, sizes: Any) -> None:
    if sizes is not None and not (
        isinstance(sizes, Sequence)
        and all(n is None or (isinstance(n, int | np.integer) and n >= 0) for n in sizes)
    ):
        raise ConfigError(f"`{name}` is a tuple of lengths, with None for any length, not {sizes!r}.")


def _to_python(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value


def _type_of(value: Any) -> str:
    return "None" if value is None else f"of type {type(value).__name__}"


def check_expectation(name: str, expect: Any) -> None:
    if isinstance(expect, Mapping | tuple | list):
        for part in expect.values() if isinstance(expect, Mapping) else expect:
            check_expectation(name, part)
    elif isinstance(expect, type) and issubclass(expect, Spec):
        raise ConfigError(f"`{name}` holds the class {expect.__name__}. Call it: {expect.__name__}(...).")
    elif not (expect is None or isinstance(expect, Spec) or callable(expect)):
        raise ConfigError(
            f"`{name}` holds {expect!r:.60}. Give a spec such as TensorSpec(), a type, a function or None, "
            "or a tuple or a dict of those."
        )


def find_fault(value: Any, expect: Any) -> str | None:
    """The first thing that is wrong, worded to follow "sample". A part with no spec must still be finite."""
    if expect is None:
        return _fault_without_spec(value)
    if isinstance(expect, Spec):
        fault = expect._fault(value)
        return fault and f" {fault}"
    if isinstance(expect, _SEQUENCES):
        if not isinstance(value, _SEQUENCES):
            return f" is of type {type(value).__name__}, not a tuple or a list"
        if len(value) != len(expect):
            return f" has {len(value)} parts, not {len(expect)}"
        return _first_fault(zip(itertools.count(), value, expect))
    if isinstance(expect, Mapping):
        if not isinstance(value, Mapping):
            return f" is of type {type(value).__name__}, not a dict"
        if missing := [key for key in expect if key not in value]:
            return f" has no {missing[0]!r}"
        return _first_fault((key, part, expect.get(key)) for key, part in value.items())
    if isinstance(expect, type):
        if not isinstance(value, expect):
            return f" is of type {type(value).__name__}, not {expect.__name__}"
    elif (verdict := expect(value)) is not None and not verdict:
        return f" fails {getattr(expect, '__name__', 'its check')}"
    return _fault_without_spec(value)


def _first_fault(parts: Iterable[tuple[Any, Any, Any]]) -> str | None:
    for key, part, expect in parts:
        if (expect is not None or type(part) not in _ALWAYS_FINE) and (fault := find_fault(part, expect)):
            return f"[{key!r}]{fault}"
    return None


def _fault_without_spec(value: Any) -> str | None:
    if isinstance(value, _SEQUENCES):
        return _first_fault(zip(itertools.count(), value, itertools.repeat(None)))
    if isinstance(value, Image.Image):
        value.load()  # Pillow opens lazily, and a damaged file would fail later, outside the quarantine.
        return _fault_without_spec(np.asarray(value)) if value.mode == "F" else None
    if isinstance(value, torch.Tensor | np.ndarray):
        fault = _not_finite(value)
        return fault and f" {fault}"
    if isinstance(value, float | np.floating):
        return None if math.isfinite(value) else f" is {value}"
    return find_fault(value, {}) if isinstance(value, Mapping) else None
