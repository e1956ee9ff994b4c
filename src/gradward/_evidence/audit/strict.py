"""JSON that every parser reads alike: ASCII, finite numbers, whole characters, no key twice, shallow."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping, Set
from typing import Any

DEEPEST = 32


def dumps(value: object) -> bytes:
    """Raises on a number that is not finite, or a type that JSON lacks. `plain` removes both."""
    return _ENCODER.encode(value).encode()


def plain(value: Any, depth: int = 1) -> Any:
    """`value` in the types that `dumps` takes and `loads` accepts."""
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if depth > DEEPEST:
        return "..."
    if isinstance(value, Mapping):
        return {plain(str(key)): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    return plain(_simpler(value), depth)


def _simpler(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, Set):
        return sorted(value, key=repr)
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def loads(line: bytes) -> Any:
    """The value on a line that ends in a newline. Raises ValueError unless it is strict."""
    try:
        value, end = _DECODER.raw_decode(line.decode("ascii"))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except (UnicodeDecodeError, json.JSONDecodeError):
        raise ValueError("it is not JSON in ASCII") from None
    if end != len(line) - 1:
        raise ValueError("something follows its end")
    if b"\\" in line or line.count(b"[") + line.count(b"{") > DEEPEST:
        _check(value, 1)
    return value


def _check(value: Any, depth: int) -> None:
    if isinstance(value, str):
        if value != plain(value):
            raise ValueError("it holds half a character")
    elif isinstance(value, dict | list):
        if depth > DEEPEST:
            raise ValueError("it is nested too deeply")
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _check(item, depth + 1)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("it has a key twice")
    return found


def _refuse(constant: str) -> None:
    raise ValueError(f"it holds a bare {constant}")


_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)
_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=_refuse)
