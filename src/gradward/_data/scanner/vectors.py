"""From a row of numbers and categories to a vector."""

import math
import operator
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.text import plural
from gradward._data.scanner.cells import is_gap, number
from gradward._data.scanner.columns import Column, listed

_MOST_VALUES = 32  # Of a category, each of which becomes a column. The rarer ones share the zeros.


class Vector:
    """A row's numbers, with NaN for a gap, and after them a 0 or 1 for each value of each category."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._numbers = [each for each in columns if each.holds == "number"]
        # The two spare places make it give a tuple, however few the columns.
        self._pick = operator.itemgetter(*(each.at for each in self._numbers), 0, 0)
        # With decimal commas, Python would misread the point in 1.234.
        self._plain = not any(each.decimal_comma and "." in "".join(map(str, each.cells)) for each in columns)
        self.names = [each.name for each in self._numbers]
        self._places: dict[int, dict[str, int]] = {}
        for column in (each for each in columns if each.holds == "category"):
            values = _commonest(column)
            self._places[column.at] = {value: at for at, value in enumerate(values, len(self.names))}
            self.names += [f"{column.name} = {value}" for value in values]
        if not self.names:
            raise ConfigError(
                f"There is nothing to scan in {listed(columns)}. Name the text with --text NAME."
            )
        commas = [c for c in self._numbers if c.decimal_comma and any("," in str(x) for x in c.cells)]
        self.said = [f"Decimal commas in {plural(len(commas), 'column')}."] if commas else []
        worded = [each for each in self._numbers if each.words]
        self.said += [f"Words are common in {listed(worded)}, and count as missing values."] if worded else []

    def __call__(self, cells: list[Any]) -> NDArray[np.float32]:
        picked = self._pick(cells)[:-2]
        with np.errstate(over="ignore"):
            try:
                vector = np.fromiter(map(float, picked), np.float32, len(picked)) if self._plain else None
            except (ValueError, TypeError, OverflowError):
                vector = None
            if vector is None or not np.isfinite(vector).all():
                vector = np.array([*map(_number, picked, self._numbers)], np.float32)
        if not self._places:
            return vector
        whole = np.zeros(len(self.names), np.float32)
        whole[: len(vector)] = vector
        for at, places in self._places.items():
            if (place := places.get(_spelt(cells[at]))) is not None:
                whole[place] = 1
        return whole


def _spelt(cell: Any) -> str:
    return unicodedata.normalize("NFC", str(cell).strip())


def _commonest(column: Column) -> list[str]:
    """Of codes that hardly repeat, such as ticket numbers, only those that many rows share."""
    counts = Counter(map(_spelt, column.cells))
    least = 8 if 2 * len(counts) > len(column.cells) > 2 * _MOST_VALUES else 1
    return [value for value, count in counts.most_common(_MOST_VALUES) if count >= least]


def _number(cell: Any, column: Column) -> float:
    value = number(cell, column.decimal_comma)
    if value is not None and abs(value) <= 3.4e38:
        return value
    if is_gap(cell) or (value is None and column.words and isinstance(cell, str) and cell[0] != "#"):
        return math.nan
    raise ArtefactError(f"Column {column.name[:40]!r} holds {str(cell)[:40]!r}, not a finite number.")
