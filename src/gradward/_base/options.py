"""Parses and checks the options that users type: `name(key=value, ...)`, durations and whole numbers."""

import ast
import numbers
import re
from datetime import timedelta
from typing import Any

from gradward._base.errors import ConfigError

MAX_LENGTH = 1000

_SECONDS = {
    word: seconds
    for words, seconds in (
        ("ms msec msecs millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
        ("y year years", 365 * 86400),
    )
    for word in words.split()
}
_NUMBER = r"\s*(\d{1,9}(?:\.\d+)?)\s*"
_PART = rf"{_NUMBER}([A-Za-z]+)"


def parse_call(text: str) -> tuple[str, dict[str, Any]]:
    """Split `"clip(radius=2.5)"` into `("clip", {"radius": 2.5})`. Nothing is evaluated but literals."""
    if len(text) > MAX_LENGTH:
        raise ConfigError(f"A name with its options has at most {MAX_LENGTH} characters, not {len(text)}.")
    name, bracket, rest = text.strip().partition("(")
    if not bracket:
        return name, {}
    malformed = ConfigError(f"Cannot read {text!r}. Write options as name(key=value, ...), each key once.")
    try:
        call = ast.parse(f"call({rest}", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
            raise malformed
        options = {item.arg: ast.literal_eval(item.value) for item in call.keywords if item.arg}
    except (SyntaxError, ValueError, TypeError, RecursionError):
        raise malformed from None
    if len(options) != len(call.keywords):
        raise malformed
    return name.strip(), options


def parse_seconds(text: str, *, unit_optional: bool = False) -> float:
    """The seconds in `500ms`, `90s`, `1h30m` or `7 days`. `M` is refused: it could be months or minutes.

    `unit_optional` is for a setting that is documented in seconds, where `30` cannot mean 30 days.
    """
    if unit_optional and re.fullmatch(_NUMBER, text):
        return float(text.strip())
    parts = re.findall(_PART, text) if re.fullmatch(rf"(?:{_PART}){{1,7}}\s*", text) else []
    if not parts or any(unit == "M" or unit.lower() not in _SECONDS for _, unit in parts):
        raise ConfigError(
            f"{text[:40]!a} is not a length of time. Give a number and a unit, as in 500ms, 90s, 1h30m or 7d."
        )
    return sum(float(number) * _SECONDS[unit.lower()] for number, unit in parts)


def parse_duration(text: str) -> timedelta:
    """As `parse_seconds`, capped at what a `timedelta` holds."""
    return timedelta(seconds=min(parse_seconds(text), 1e12))


def whole_number(name: str, value: object, least: int) -> int:
    """The option `name` as an int, or a ConfigError if it is no integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def is_number(value: object) -> bool:
    """Whether an option is a real number. True and False are not."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
