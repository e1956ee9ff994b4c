"""Holds a whole sample to an expectation of the same shape: specs and functions, in tuples and dicts."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from gradward._base.errors import ConfigError
from gradward._data.intake.specs import Spec, not_finite

_SEQUENCES = (tuple, list)
_ALWAYS_FINE = {int, str}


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


def fault_of(value: Any, expect: Any) -> str | None:
    """The first thing that is wrong, worded to follow "sample". A part with no spec must still be finite."""
    if expect is None:
        return _unspecified(value)
    if isinstance(expect, Spec):
        fault = expect._fault(value)
        return fault and f" {fault}"
    if isinstance(expect, _SEQUENCES):
        if not isinstance(value, _SEQUENCES):
            return f" is of type {type(value).__name__}, not a tuple or a list"
        if len(value) != len(expect):
            return f" has {len(value)} parts, not {len(expect)}"
        return _first(zip(itertools.count(), value, expect))
    if isinstance(expect, Mapping):
        if not isinstance(value, Mapping):
            return f" is of type {type(value).__name__}, not a dict"
        if missing := [key for key in expect if key not in value]:
            return f" has no {missing[0]!r}"
        return _first((key, part, expect.get(key)) for key, part in value.items())
    if isinstance(expect, type):
        if not isinstance(value, expect):
            return f" is of type {type(value).__name__}, not {expect.__name__}"
    elif (verdict := expect(value)) is not None and not verdict:
        return f" fails {getattr(expect, '__name__', 'its check')}"
    return _unspecified(value)


def _first(parts: Iterable[tuple[Any, Any, Any]]) -> str | None:
    for key, part, expect in parts:
        if (expect is not None or type(part) not in _ALWAYS_FINE) and (fault := fault_of(part, expect)):
            return f"[{key!r}]{fault}"
    return None


def _unspecified(value: Any) -> str | None:
    if isinstance(value, _SEQUENCES):
        return _first(zip(itertools.count(), value, itertools.repeat(None)))
    if isinstance(value, Image.Image):
        value.load()  # Pillow opens lazily, and a damaged file would fail later, outside the quarantine.
        return _unspecified(np.asarray(value)) if value.mode == "F" else None
    if isinstance(value, torch.Tensor | np.ndarray):
        fault = not_finite(value)
        return fault and f" {fault}"
    if isinstance(value, float | np.floating):
        return None if math.isfinite(value) else f" is {value}"
    return fault_of(value, {}) if isinstance(value, Mapping) else None
