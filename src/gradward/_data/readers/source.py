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
    """One sample as it was read, or the reason why it could not be."""

    name: int | str  # A row index or a relative path.
    value: Any = None  # A PIL image, an array shaped (height, width, channels), a string or a vector.
    label: Any = None
    problem: str = ""  # Why it is corrupt.
    line: int | None = None
    given: Any = None  # As the user's own model takes it, where that is not `value`.


@dataclass(frozen=True)
class Source:
    """A data set that is open for one pass over its items, with what was inferred about it."""

    form: Form
    count: int
    items: Iterable[Item]
    notes: Sequence[str] = ()  # What was inferred, as sentences for the user.
    warnings: Sequence[str] = ()
    columns: Sequence[str] = ()  # The names of a vector's entries.
    named_columns: bool = False
    allows_missing: bool = False  # Whether NaN in a vector is a missing value, and no fault.
    skipped: str = ""  # Which data at the path is not among the items, unless it is a held-out split.


@dataclass(frozen=True)
class ReadOptions:
    """The user's choices about how data is read."""

    label: str | None
    text: tuple[str, ...]
    max_pixels: int
    side: int | None  # Images are wanted at no more than this size, which lets a JPEG be decoded faster.
    ignore: tuple[str, ...] = ()  # Columns.


def check_count(count: int) -> None:
    if count > MAX_SAMPLES:
        raise ConfigError(f"There are {count:,} samples, and a scan takes {MAX_SAMPLES:,}. Scan it in parts.")


class Row(NamedTuple):
    """One row of a table, or the reason why it could not be read."""

    cells: list[Any]  # By column. Missing ones at the end are empty.
    problem: str = ""
    line: int | None = None


@dataclass(frozen=True)
class Table:
    """Rows of cells, from any file or object that has columns."""

    columns: list[str]
    count: int
    probe: list[Row]  # Spread over the whole table, since tables are often sorted by class.
    rows: Callable[[], Iterator[Row]]
    typed: bool = True  # Whether numbers are stored as numbers.
    decimal_comma: bool = False  # How to read 1,234 where no other cell tells.
    notes: list[str] = field(default_factory=list)

    def padded(self, row: Row) -> list[Any]:
        """The row's cells, with None for those missing at its end."""
        return row.cells + [None] * (len(self.columns) - len(row.cells))


def sample_rows(count: int) -> list[int]:
    """The same random rows every time. A fixed stride would not do: every second row may have one class."""
    return sorted(random.Random(0).sample(range(count), min(count, PROBE_ROWS)))


def count_and_sample(rows: Iterator[Row]) -> tuple[int, list[Row]]:
    """Counts the rows, and keeps a reservoir sample of them in their order."""
    draw, count, kept = random.Random(0).randrange, 0, []
    for count, row in enumerate(rows, 1):
        check_count(count)
        if count <= PROBE_ROWS:
            kept.append((count, row))
        elif (place := draw(count)) < PROBE_ROWS:
            kept[place] = count, row
    return count, [row for _, row in sorted(kept)]


class RecordFlattener:
    """Turns records into rows, with a column for each key. Nested keys are joined with dots."""

    def __init__(self) -> None:
        self._columns: dict[str, int] = {}

    def names(self) -> list[str]:
        return list(self._columns)

    def cells(self, record: Mapping[Any, Any]) -> list[Any]:
        found = {}
        for name, value in _flatten(record, ""):
            if name in self._columns or len(self._columns) < _MAX_KEYS:
                found[self._columns.setdefault(name, len(self._columns))] = value
        return [found.get(at) for at in range(max(found, default=-1) + 1)]


def _flatten(record: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, Mapping) and "bytes" not in value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", chat_to_text(value)
