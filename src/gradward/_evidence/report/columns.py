"""Downsamples any number of steps into a few hundred columns, each with the extremes of its steps."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

MOST_COLUMNS = 512  # No more than the heat map has pixels, so that the browser never drops one.
SERIES = ("loss", "norm", "spread", "mean", "variance")

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Counts = NDArray[np.int64]


@dataclass(frozen=True)
class Batch:
    """Successive steps, one in each row."""

    steps: Counts
    distance: Floats  # This and `suspect` have a column for each worker.
    suspect: Flags
    values: Floats  # These two have one for each of SERIES.
    given: Flags


@dataclass(frozen=True)
class Column:
    """The extremes, sums and counts of some successive steps: one column of the report's charts."""

    first: int
    last: int
    size: int
    distance: Floats  # By worker: the largest, or NaN if never measured.
    suspect: Counts
    low: Floats  # By series, over its finite values.
    high: Floats
    total: Floats
    finite: Counts
    broken: Counts

    @classmethod
    def of(cls, batch: Batch, part: slice) -> Self:
        steps, finite = batch.steps[part], np.isfinite(batch.values[part])
        values = np.where(finite, batch.values[part], np.nan)
        return cls(
            int(steps[0]),
            int(steps[-1]),
            len(steps),
            np.fmax.reduce(batch.distance[part]),
            batch.suspect[part].sum(0),
            np.fmin.reduce(values),
            np.fmax.reduce(values),
            np.where(finite, values, 0).sum(0),
            finite.sum(0),
            (batch.given[part] & ~finite).sum(0),
        )

    def __add__(self, later: "Column") -> "Column":
        return Column(
            self.first,
            later.last,
            self.size + later.size,
            np.fmax(self.distance, later.distance),
            self.suspect + later.suspect,
            np.fmin(self.low, later.low),
            np.fmax(self.high, later.high),
            self.total + later.total,
            self.finite + later.finite,
            self.broken + later.broken,
        )


class Grid:
    """The columns of all segments. They share one width in steps, which doubles as the run grows."""

    def __init__(self) -> None:
        self.width = 1
        self._strips: list[list[Column]] = []

    def strip(self) -> list[Column]:
        self._strips.append([])
        return self._strips[-1]

    def add(self, strip: list[Column], batch: Batch) -> None:
        start = 0
        if strip and strip[-1].size < self.width:
            start = self.width - strip[-1].size
            strip[-1] += Column.of(batch, slice(start))
        starts = range(start, len(batch.steps), self.width)
        strip.extend(Column.of(batch, slice(first, first + self.width)) for first in starts)
        while sum(map(len, self._strips)) > MOST_COLUMNS and max(map(len, self._strips)) > 1:
            self._widen()

    def _widen(self) -> None:
        self.width *= 2
        for strip in self._strips:
            odd_one = strip[len(strip) // 2 * 2 :]
            strip[:] = [a + b for a, b in zip(strip[::2], strip[1::2], strict=False)] + odd_one
