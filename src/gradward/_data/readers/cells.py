"""Interprets one cell of a table: a missing value, a number as a spreadsheet writes it, or a chat."""

import contextlib
import functools
import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from gradward._data.characters import hidden_character

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n", "<na>", ".", "--"}
_BOOLEANS = {"true": 1.0, "false": 0.0}
_SYMBOLS = re.compile(r"^[$€£¥]\s?|\s?[%$€£¥]$|(?<=^-)[$€£¥]|(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_WITH_POINT = re.compile(r"[-+]?([1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?|(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)")
_WITH_COMMA = re.compile(r"[-+]?([1-9]\d{0,2}(\.\d{3})+(,\d*)?|(\d+,?\d*|,\d+)([eE][-+]?\d+)?)")
_INFINITE = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
_MAX_NUMBER_LENGTH = 64

_STRUCTURE_KEYS = {"role", "from", "type", "id", "tool_call_id", "tool_use_id", "call_id"}
_MEDIA_KEYS = {"image", "image_url", "audio", "audio_url", "input_audio", "video", "video_url"}
_MEDIA_KEYS |= {"data", "file_data"}  # Attachments of any type.


def is_missing(cell: Any) -> bool:
    if isinstance(cell, str):
        return len(cell) < _MAX_NUMBER_LENGTH and cell.strip().lower() in _MISSING
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def parse_number(cell: Any, decimal_comma: bool = False) -> float | None:
    """NaN for a missing value, and None for a cell that is not a number."""
    if isinstance(cell, str):
        return _parse_text(cell, decimal_comma) if len(cell) < _MAX_NUMBER_LENGTH else None
    if cell is None:
        return math.nan
    try:
        return float(cell) if isinstance(cell, Real) or type(cell).__name__ in ("Decimal", "bool") else None
    except OverflowError:
        return math.inf


def is_number(cell: Any) -> bool:
    return parse_number(cell) is not None or parse_number(cell, True) is not None


def decimal_comma_votes(cells: Iterable[Any]) -> int:
    """How many more of the cells can only have a decimal comma than can only have a decimal point."""
    marked = (cell for cell in cells if isinstance(cell, str) and ("," in cell or "." in cell))
    return sum((parse_number(cell) is None) - (parse_number(cell, True) is None) for cell in marked)


@functools.lru_cache(1 << 12)
def _parse_text(cell: str, decimal_comma: bool) -> float | None:
    text = unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-")
    if text.lower() in _MISSING:
        return math.nan
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    elif text.endswith("-"):
        text = f"-{text[:-1]}"
    text = _SYMBOLS.sub("", text)
    if _INFINITE.fullmatch(text):
        return float(text)
    if decimal_comma:
        return float(text.replace(".", "").replace(",", ".")) if _WITH_COMMA.fullmatch(text) else None
    return float(text.replace(",", "")) if _WITH_POINT.fullmatch(text) else None


def chat_to_text(value: Any) -> Any:
    """Joins all that a model would read in a chat: content in any nesting, tool calls and their results.

    The list of turns may be JSON in a string, as in a CSV. Any other value is returned as it is.
    """
    turns = value
    if isinstance(value, str) and value.startswith("[{"):
        with contextlib.suppress(ValueError, RecursionError):
            turns = json.loads(value)
    if is_list(turns) and any(isinstance(turn, dict) for turn in turns[:8]):
        return "\n".join(chat_strings(turns, ""))
    return value


def is_list(value: Any) -> bool:
    """pandas reads Parquet's lists as arrays of objects."""
    if isinstance(value, np.ndarray):
        return value.dtype == object and value.ndim == 1
    return isinstance(value, list)


def chat_strings(value: Any, key: str) -> Iterator[str]:
    # Arguments are JSON again, whose escapes could hide a character.
    if key == "arguments" and isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, Mapping):
        for name, inner in value.items():
            if hidden_character(str(name)):
                yield str(name)
            yield from chat_strings(inner, key if key in _MEDIA_KEYS or key == "arguments" else str(name))
    elif is_list(value):
        for inner in value:
            yield from chat_strings(inner, key)
    elif isinstance(value, str) and hidden_character(value):
        yield value
    elif key in _MEDIA_KEYS and isinstance(value, str | bytes):
        # In several words, so that one question about two pictures is no near copy.
        data = value if isinstance(value, bytes) else value.encode(errors="backslashreplace")
        yield hashlib.blake2b(data, digest_size=12).digest().hex(" ", 3)
    elif key not in _STRUCTURE_KEYS and value is not None and (isinstance(value, str) or key == "arguments"):
        yield str(value)
