"""Under loss scaling a value that is not finite proves nothing: it is how the scale finds its level.

So all ranks skip the step and the scale falls, as in plain DDP. A minority gets that only a few times in
a row, and only while the scale is high enough to be the cause. Otherwise its rows are dropped.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gradward._core.arrays import Flags, Floats, Indices, lower_median
from gradward._core.guard.step import StepMeasurements

# Both are counts of overflows, less half of the good steps between them. They double with iid=False.
_SKIPS, _NAMED_AT = 3, 8
_LEAST_LOG2_LENGTH = 12  # Of a typical scaled gradient. float16 ends at 2 ** 16.


@dataclass(frozen=True)
class Ruling:
    skip: bool
    guilty: Indices
    refund: int  # The halvings of the scale that the guilty caused.


@dataclass
class Overflows:
    counts: Floats
    skips: Floats  # The steps skipped for each worker since its count was last zero.
    since: Floats

    @classmethod
    def blank(cls, n: int) -> Self:
        return cls(np.zeros(n), np.zeros(n), np.zeros(n))

    def judge(
        self, measured: StepMeasurements, counted: Flags, spare: int, iid: bool, step: int, share: float
    ) -> Ruling:
        """`spare` is how many rows the rule can lose, and `share` this backward pass's part of a step."""
        over, fine = counted & ~measured.finite, counted & measured.finite
        if over.any() and over.sum() >= fine.sum():
            return Ruling(True, np.arange(0), 0)
        patience = 1 if iid else 2
        self.since[over & (self.counts == 0)] = step
        self.counts[over] += share
        self.counts[fine] = np.maximum(self.counts[fine] - 0.5 * share, 0)
        self.skips[self.counts == 0] = 0
        if not over.any():
            return Ruling(False, np.arange(0), 0)
        plausible = lower_median(measured.rows.norms().log2()[fine]) >= _LEAST_LOG2_LENGTH
        skip = bool(over.sum() > spare or (plausible and self.counts[over].min() <= _SKIPS * patience))
        self.skips[over] += skip
        guilty = np.flatnonzero(over & (self.counts >= _NAMED_AT * patience))
        return Ruling(skip, guilty, int(self.skips[guilty].max(initial=0)))

    def forget(self, worker: int) -> None:
        self.counts[worker] = self.skips[worker] = 0
