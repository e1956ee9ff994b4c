"""What every reader gives: a stream of items, so that no data set has to fit in memory as it is stored."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from gradward._base.errors import ConfigError

Form = Literal["images", "text", "table"]
NO_LABEL = "none"
MOST_SAMPLES = 10_000_000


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
class Wishes:
    """What the user said about reading."""

    label: str | None
    text: tuple[str, ...]
    max_pixels: int
    side: int | None  # Images are wanted at no more than this size, which lets a JPEG be decoded faster.
    ignore: tuple[str, ...] = ()  # Columns.


def check_count(count: int) -> None:
    if count > MOST_SAMPLES:
        raise ConfigError(
            f"There are {count:,} samples, and a scan takes {MOST_SAMPLES:,}. Scan it in parts."
        )
