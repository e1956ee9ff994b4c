"""Holds a whole sample to an expectation of the same shape: specs and functions, in tuples and dicts."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from gradward._errors import ConfigError
from gradward._intake.specs import Spec, not_finite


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


def fault_of(value: Any, expect: Any, where: str = "sample") -> str | None:
    """The first thing that is wrong. A part with no spec of its own must still be finite."""
    if isinstance(expect, Spec):
        fault = expect.fault(value)
        return fault and f"{where} {fault}"
    if isinstance(expect, tuple | list):
        if not isinstance(value, tuple | list):
            return f"{where} is of type {type(value).__name__}, not a tuple or a list"
        if len(value) != len(expect):
            return f"{where} has {len(value)} parts, not {len(expect)}"
        return _first(enumerate(value), dict(enumerate(expect)), where)
    if isinstance(expect, Mapping):
        if not isinstance(value, Mapping):
            return f"{where} is of type {type(value).__name__}, not a dict"
        if missing := [key for key in expect if key not in value]:
            return f"{where} has no {missing[0]!r}"
        return _first(value.items(), expect, where)
    if isinstance(expect, type):
        if not isinstance(value, expect):
            return f"{where} is of type {type(value).__name__}, not {expect.__name__}"
    elif expect is not None and (verdict := expect(value)) is not None and not verdict:
        return f"{where} fails {getattr(expect, '__name__', 'its check')}"
    return _unspecified(value, where)


def _first(parts: Any, expect: Mapping[Any, Any], where: str) -> str | None:
    for key, part in parts:
        spec = expect.get(key)
        if spec is None and type(part) in (int, str):
            continue
        if fault := fault_of(part, spec, f"{where}[{key!r}]"):
            return fault
    return None


def _unspecified(value: Any, where: str) -> str | None:
    if isinstance(value, tuple | list):
        return _first(enumerate(value), {}, where)
    if isinstance(value, torch.Tensor | np.ndarray):
        fault = not_finite(value)
        return fault and f"{where} {fault}"
    if isinstance(value, float | np.floating):
        return None if math.isfinite(value) else f"{where} is {value}"
    if isinstance(value, Image.Image):
        value.load()  # Pillow opens lazily, and a damaged file would fail later, outside the quarantine.
        return _unspecified(np.asarray(value), where) if value.mode == "F" else None
    return _first(value.items(), {}, where) if isinstance(value, Mapping) else None
