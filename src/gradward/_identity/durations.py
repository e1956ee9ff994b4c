"""Lengths of time as people type them."""

import re
from datetime import timedelta

from gradward._errors import ConfigError

_SECONDS = {
    word: seconds
    for words, seconds in (
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
        ("y year years", 365 * 86400),
    )
    for word in words.split()
}
_PART = r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*([A-Za-z]+)"


def parse(text: str) -> timedelta:
    """`90s`, `12h`, `1d12h` or `7 days`. A bare number has no unit, and `M` could be months or minutes."""
    parts = re.findall(_PART, text) if re.fullmatch(rf"(?:{_PART}){{1,6}}\s*", text) else []
    if not parts or any(unit == "M" or unit.lower() not in _SECONDS for _, unit in parts):
        raise ConfigError(
            f"{text[:40]!a} is not a length of time. Give a number and a unit, as in 90s, 30m, 12h, 7d or 2w."
        )
    seconds = sum(float(number) * _SECONDS[unit.lower()] for number, unit in parts)
    return timedelta(seconds=min(seconds, 1e12))
