"""Dataclass fields that users can set in an attack's name, each knowing which values it takes."""

import dataclasses
import re
import sys
from collections.abc import Callable
from typing import Any

from gradward._base.errors import ConfigError

_LARGEST = sys.float_info.max


def number(default: float | None, *, low: float = -_LARGEST, high: float = _LARGEST) -> Any:
    """A finite real number."""
    return _option(
        default,
        lambda value: type(value) in (int, float) and low <= value <= high,
        "a finite number" + _bounds(low, high),
        float,
    )


def count(default: int | None, *, low: int = -sys.maxsize, high: int = sys.maxsize) -> Any:
    """A whole number."""
    return _option(
        default,
        lambda value: type(value) is int and low <= value <= high,
        "a whole number" + _bounds(low, high),
        int,
    )


def choice(*names: str) -> Any:
    """One of `names`; the first is the default."""
    return _option(names[0], lambda value: value in names, "one of " + ", ".join(map(repr, names)), str)


def pattern() -> Any:
    """A regular expression to search names for. The default matches every name."""

    def accepts(value: Any) -> bool:
        try:
            return isinstance(value, str) and bool(re.compile(value))
        except re.error:
            return False

    return _option("", accepts, "a regular expression in quotes, such as 'mlp'", str)


def pair() -> Any:
    """Two positive whole numbers, or by default none."""

    def accepts(value: Any) -> bool:
        is_pair = isinstance(value, tuple | list) and len(value) == 2
        return is_pair and all(type(item) is int and item > 0 for item in value)

    return _option(None, accepts, "two positive whole numbers, such as (5, 45)", tuple)


def declared_options(owner: Any) -> dict[str, dataclasses.Field[Any]]:
    """The options of a dataclass, by name."""
    return {field.name: field for field in dataclasses.fields(owner) if "accepts" in field.metadata}


def checked_options(owner: Any, attack: str, given: dict[str, Any]) -> dict[str, Any]:
    """Those of the `given` options that belong to the dataclass `owner`, checked."""
    selected = {}
    for key, field in declared_options(owner).items():
        if key not in given:
            continue
        if not field.metadata["accepts"](given[key]):
            wanted = field.metadata["wanted"]
            raise ConfigError(f"Option {key} of attack {attack!r} must be {wanted}, not {given[key]!r}.")
        selected[key] = field.metadata["convert"](given[key])
    return selected


def _option(default: Any, accepts: Callable[[Any], bool], wanted: str, convert: type) -> Any:
    metadata = {"accepts": accepts, "wanted": wanted, "convert": convert}
    return dataclasses.field(default=default, metadata=metadata)


def _bounds(low: float, high: float) -> str:
    if low <= -sys.maxsize:
        return ""
    return f" of at least {low:g}" if high >= sys.maxsize else f" from {low:g} to {high:g}"
