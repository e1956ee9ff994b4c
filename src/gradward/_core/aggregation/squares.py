"""Squared lengths over the whole range of float64, whose squares float64 cannot hold."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gradward._core.arrays import Floats, Indices

# A sum of squares outside these bounds is measured again on rows scaled by 2 ** SHIFT, up or down.
SMALLEST, LARGEST, SHIFT = 2.0**-900, 2.0**1000, 600
# Lengths further than this above the unit count as equal, which keeps sums of their squares finite.
FARTHEST = 2.0**400


@dataclass(frozen=True)
class Squares:
    """Squared lengths or distances that cannot overflow, held as `value * 4 ** shift`.

    Rules read them in a unit of their choice, `2 ** unit`.
    """

    value: Floats
    shift: Indices

    def __getitem__(self, key: Any) -> "Squares":
        return Squares(self.value[key], self.shift[key])

    def log2(self) -> Floats:
        """The logarithms of the lengths, for ordering them and choosing a unit."""
        with np.errstate(divide="ignore"):
            logs: Floats = np.log2(self.value) / 2 + self.shift
        return logs

    def lengths(self, unit: int) -> Floats:
        with np.errstate(over="ignore", under="ignore"):
            lengths: Floats = np.ldexp(np.sqrt(self.value), self.shift - unit)
        return np.minimum(lengths, FARTHEST)

    def squared(self, unit: int) -> Floats:
        with np.errstate(over="ignore", under="ignore"):
            squared: Floats = np.ldexp(self.value, 2 * (self.shift - unit))
        return np.minimum(squared, FARTHEST**2)

    def median_length(self) -> tuple[float, int]:
        """The median of the lengths, and the exponent of the unit that it is in."""
        unit = unit_near(np.sort(self.log2())[len(self.value) // 2])
        return float(np.median(self.lengths(unit))), unit

    def typical_unit(self) -> int:
        """A unit near the median length, or the least above zero. A minority of rows cannot move it far.

        For a matrix it is the median of the rows' medians.
        """
        logs = middle = self.log2()
        while middle.ndim:
            position = (middle.shape[-1] - 1) // 2
            middle = np.partition(middle, position)[..., position]
        return unit_near(float(max(middle, logs[np.isfinite(logs)].min(initial=np.inf))))


def unit_near(log2: float) -> int:
    """A whole exponent near `log2` whose power of two float64 can hold."""
    return int(np.clip(log2, -1000, 1000)) if np.isfinite(log2) else 0
