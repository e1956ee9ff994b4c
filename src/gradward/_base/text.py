"""Formats values for messages, with escapes, plurals and lists, and checks the form of a text."""

import re
from collections.abc import Collection


def printable(value: object) -> str:
    """One line: control characters, direction marks and lone surrogates become escapes."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Collection[object], most: int = 12) -> str:
    """The items with commas between them. Those beyond `most` are counted, as in "a, b and 7 more"."""
    shown = ", ".join(map(str, list(items)[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def matches(pattern: str, value: object) -> bool:
    """Whether `value` is a string of that form. Classes such as `\\w` match ASCII only."""
    return isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII) is not None
