"""Rows of cells, from any file or object that has columns."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradward._data.scanner.arrays import GLANCE
from gradward._data.scanner.chats import conversation
from gradward._data.scanner.source import check_count

_MOST_KEYS = 5000


class Row(NamedTuple):
    cells: list[Any]  # By column. Missing ones at the end are empty.
    problem: str = ""
    line: int | None = None


@dataclass(frozen=True)
class Table:
    columns: list[str]
    count: int
    glance: list[Row]  # Spread over the whole table, since tables are often sorted by class.
    rows: Callable[[], Iterator[Row]]
    typed: bool = True  # Whether numbers are stored as numbers.
    decimal_comma: bool = False  # How to read 1,234 where no other cell tells.
    chosen: list[str] = field(default_factory=list)


def survey(rows: Iterator[Row]) -> tuple[int, list[Row]]:
    """How many rows there are, and a random few of them in their order."""
    draw, count, kept = random.Random(0).randrange, 0, []
    for count, row in enumerate(rows, 1):
        check_count(count)
        if count <= GLANCE:
            kept.append((count, row))
        elif (place := draw(count)) < GLANCE:
            kept[place] = count, row
    return count, [row for _, row in sorted(kept)]


class Keys:
    """Gives each key of some records a column, as it first appears. Nested keys are joined with dots."""

    def __init__(self) -> None:
        self._places: dict[str, int] = {}

    def names(self) -> list[str]:
        return list(self._places)

    def cells(self, record: Mapping[Any, Any]) -> list[Any]:
        found = {}
        for name, value in _flattened(record, ""):
            if name in self._places or len(self._places) < _MOST_KEYS:
                found[self._places.setdefault(name, len(self._places))] = value
        return [found.get(at) for at in range(max(found, default=-1) + 1)]


def _flattened(record: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, Mapping) and "bytes" not in value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", conversation(value)
