"""Lengths of time as people type them."""

import re
from datetime import timedelta

from gradward._base.errors import ConfigError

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


def seconds(text: str, *, unit_optional: bool = False) -> float:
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


def parse(text: str) -> timedelta:
    return timedelta(seconds=min(seconds(text), 1e12))
