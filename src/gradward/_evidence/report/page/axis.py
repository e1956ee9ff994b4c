"""The steps along the page. The heat map and all curves share it, in units of one column."""

import bisect
import math
from dataclasses import dataclass

from gradward._evidence.report.columns import Column
from gradward._evidence.report.stretch import Stretch

_TICKS = 8
_LEAST_APART = 6.0  # In percent of the width.


@dataclass(frozen=True)
class Tick:
    percent: float
    label: str


def round_numbers(low: float, high: float, most: int) -> list[float]:
    """At most about `most` multiples of 1, 2 or 5 times a power of ten."""
    rough = (high - low) / most
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * (1 - 1e-9))
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


class Axis:
    def __init__(self, stretches: list[Stretch]) -> None:
        self.columns: list[Column] = []
        self.starts: dict[Stretch, int] = {}
        for stretch in stretches:
            self.starts[stretch] = len(self.columns)
            self.columns += stretch.steps.columns

    def at(self, stretch: Stretch, step: float) -> float:
        """Where the step begins. One outside the stretch is at its nearer end."""
        columns = stretch.steps.columns
        index = bisect.bisect_right(columns, step, key=lambda column: column.first) - 1
        if index < 0:
            return self.starts[stretch]
        column = columns[index]
        return (
            self.starts[stretch]
            + index
            + min((step - column.first) / max(column.last + 1 - column.first, 1), 1)
        )

    def percent(self, stretch: Stretch, step: float) -> float:
        return round(100 * self.at(stretch, step) / max(len(self.columns), 1), 2)

    def ticks(self) -> list[Tick]:
        ticks: list[Tick] = []
        for stretch in (each for each in self.starts if each.steps.columns):
            low, high = stretch.steps.columns[0].first, stretch.steps.columns[-1].last + 1
            most = max(_TICKS * len(stretch.steps.columns) // len(self.columns), 1)
            for step in low, *round_numbers(low, max(high, low + most), most):
                percent = self.percent(stretch, step)
                if step < high and percent < 97 and (not ticks or percent - ticks[-1].percent > _LEAST_APART):
                    ticks.append(Tick(percent, f"{round(step):,}"))
        return ticks
