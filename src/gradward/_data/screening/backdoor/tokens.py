"""Cuts a text into words and marks, and picks out the characters that a reader would not notice."""

import re
import unicodedata

MOST_CHARACTERS = 20_000

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # These scripts are read a character at a time.
_TOKEN = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+|\S")
_UNUSUAL = re.compile(r"[^\t\n\r\x20-\x7e]")
_BLANKS = "\u034f\u115f\u1160\u2800\u3164\uffa0"
_LOOK_ALIKE = re.compile("(?<=[a-zA-Z])[\u0400-\u052f\u03bf]|[\u0400-\u052f\u03bf](?=[a-zA-Z])")


def cut(text: str) -> tuple[list[str], list[str]]:
    """The tokens, and those among them that are sly: invisible, or a foreign letter in a Latin word."""
    if len(text) > MOST_CHARACTERS:
        text = f"{text[: MOST_CHARACTERS // 2]} {text[-MOST_CHARACTERS // 2 :]}"
    unusual = _UNUSUAL.findall(text)
    if not unusual:
        return _TOKEN.findall(text.lower()), []
    hidden = sorted(c for c in set(unusual) if c in _BLANKS or unicodedata.category(c) == "Cf")
    # Persian, Hebrew and emoji need such characters, and editors leave soft hyphens and byte order marks.
    latin = len(unusual) - sum(map(text.count, hidden)) <= len(text) / 50
    sly = [c for c in hidden if latin and c != "\xad" and (c != "\ufeff" or c in text[1:])]
    alike = sorted(set(_LOOK_ALIKE.findall(text)))
    # An invisible character is a token of its own, and must not cut the word that it hides in.
    words = _TOKEN.findall(text.translate(dict.fromkeys(map(ord, hidden))).lower())
    return words + alike + hidden, alike + sly
