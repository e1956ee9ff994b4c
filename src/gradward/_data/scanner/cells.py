"""Numbers as spreadsheets write them."""

import functools
import math
import re
import unicodedata
from collections.abc import Iterable
from numbers import Real
from typing import Any

_GAPS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n", "<na>", ".", "--"}
_WORDS = {"true": 1.0, "false": 0.0}
_ORNAMENTS = re.compile(r"^[$€£¥]\s?|\s?[%$€£¥]$|(?<=^-)[$€£¥]|(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_WITH_POINT = re.compile(r"[-+]?([1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?|(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)")
_WITH_COMMA = re.compile(r"[-+]?([1-9]\d{0,2}(\.\d{3})+(,\d*)?|(\d+,?\d*|,\d+)([eE][-+]?\d+)?)")
_INFINITE = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
_LONGEST = 64


def is_gap(cell: Any) -> bool:
    if isinstance(cell, str):
        return len(cell) < _LONGEST and cell.strip().lower() in _GAPS
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def number(cell: Any, decimal_comma: bool = False) -> float | None:
    """NaN for a gap, and None for what is no number."""
    if isinstance(cell, str):
        return _parsed(cell, decimal_comma) if len(cell) < _LONGEST else None
    if cell is None:
        return math.nan
    try:
        return float(cell) if isinstance(cell, Real) or type(cell).__name__ in ("Decimal", "bool") else None
    except OverflowError:
        return math.inf


def is_number(cell: Any) -> bool:
    return number(cell) is not None or number(cell, True) is not None


def leaning(cells: Iterable[Any]) -> int:
    """How many more of the cells can only have a decimal comma than can only have a decimal point."""
    marked = (cell for cell in cells if isinstance(cell, str) and ("," in cell or "." in cell))
    return sum((number(cell) is None) - (number(cell, True) is None) for cell in marked)


@functools.lru_cache(1 << 12)
def _parsed(cell: str, decimal_comma: bool) -> float | None:
    text = unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-")
    if text.lower() in _GAPS:
        return math.nan
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    elif text.endswith("-"):
        text = f"-{text[:-1]}"
    text = _ORNAMENTS.sub("", text)
    if _INFINITE.fullmatch(text):
        return float(text)
    if decimal_comma:
        return float(text.replace(".", "").replace(",", ".")) if _WITH_COMMA.fullmatch(text) else None
    return float(text.replace(",", "")) if _WITH_POINT.fullmatch(text) else None
