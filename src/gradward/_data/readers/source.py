"""What every reader returns: a stream of items, so that no data set has to fit in memory as it is stored."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gradward._base.errors import ConfigError
from gradward._data.readers.cells import chat_to_text

Form = Literal["images", "text", "table"]
NO_LABEL = "none"
MAX_SAMPLES = 10_000_000
PROBE_ROWS = 1000  # Layouts and columns are inferred from about this many samples.

_MAX_KEYS = 5000


class Item(NamedTuple):
    name: int | str  # A row index or a relative path.
    value: Any = None  # A PIL image, an array shaped (height, width, channels), a string or a vector.
    label: Any = None
    problem: str = ""  # Why it is corrupt.
    line: int | None = None
    given: Any = None  # As the user's own model takes it, where that is not `value`.


@dataclass(frozen=True)
class Source:
    form: Form
    count: int
    items: Iterable[Item]
    chosen: Sequence[str] = ()  # What was guessed, in words.
    warnings: Sequence[str] = ()
    columns: Sequence[str] = ()  # The names of a vector's entries.
    named_columns: bool = False
    has_gaps: bool = False  # Whether NaN in a vector is a missing value, and no fault.
    skipped: str = ""  # Which data at the path is not among the items, unless it is a held-out split.


@dataclass(frozen=True)
class ReadOptions:
    """What the user said about reading."""

    label: str | None
    text: tuple[str, ...]
    max_pixels: int
    side: int | None  # Images are wanted at no more than this size, which lets a JPEG be decoded faster.
    ignore: tuple[str, ...] = ()  # Columns.


def check_count(count: int) -> None:
    if count > MAX_SAMPLES:
        raise ConfigError(f"There are {count:,} samples, and a scan takes {MAX_SAMPLES:,}. Scan it in parts.")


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


def sample_rows(count: int) -> list[int]:
    """At random, since every second row may have the same class. Always the same ones."""
    return sorted(random.Random(0).sample(range(count), min(count, PROBE_ROWS)))


def count_and_sample(rows: Iterator[Row]) -> tuple[int, list[Row]]:
    """How many rows there are, and a random few of them in their order."""
    draw, count, kept = random.Random(0).randrange, 0, []
    for count, row in enumerate(rows, 1):
        check_count(count)
        if count <= PROBE_ROWS:
            kept.append((count, row))
        elif (place := draw(count)) < PROBE_ROWS:
            kept[place] = count, row
    return count, [row for _, row in sorted(kept)]


class RecordFlattener:
    """Gives each key of some records a column, as it first appears. Nested keys are joined with dots."""

    def __init__(self) -> None:
        self._places: dict[str, int] = {}

    def names(self) -> list[str]:
        return list(self._places)

    def cells(self, record: Mapping[Any, Any]) -> list[Any]:
        found = {}
        for name, value in _flatten(record, ""):
            if name in self._places or len(self._places) < _MAX_KEYS:
                found[self._places.setdefault(name, len(self._places))] = value
        return [found.get(at) for at in range(max(found, default=-1) + 1)]


def _flatten(record: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, Mapping) and "bytes" not in value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", chat_to_text(value)
