"""Each worker's faults: gradients that overflowed, were left out, or were outliers, not finite or zero."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from gradward._core.arrays import Flags, Floats, Indices, lower_median
from gradward._core.detection.records import Record
from gradward._core.detection.sizes import LENGTH
from gradward._core.detection.standing import fault_limits
from gradward._core.guard.step import StepMeasurements

WINDOW = 50
_OFTEN = WINDOW // 5
# A worker that has sent nothing but zeros for this many steps has no data. Any other may be padding an epoch.
NEVER_SENT = 24
# Gradients that are not finite are slowly forgotten. Three within about 400 steps reach the limit.
_DECAY, _RUNNING = 0.999, 3
# A gross outlier is this many times the median length, and either this many times the longest median of the
# run, or so long that no hard sample explains it.
_GROSS, _ABOVE_PEAK, _ABSURD = 20.0, 3.0, 1e4
_LEAST_LOG2 = -2000.0
_PEAK_SINK = 1e-4
_LEFT_OUT, _OUTLIER, _NOT_FINITE, _ZERO = range(_KINDS := 4)

# Both are counts of overflows, less half of the good steps between them. They double with iid=False.
_SKIPS, _NAMED_AT = 3, 8
_LEAST_LOG2_LENGTH = 12  # Of a typical scaled gradient. float16 ends at 2 ** 16.


@dataclass
class Tally(Record):
    """Counts the steps on which each worker was left out, or sent an outlier, zeros or no finite values.

    A step with several backward passes counts once. The fields are saved under their names.
    """

    SHARED = ("longest",)

    totals: Floats  # (n, kinds): the steps on which each thing happened.
    latest: Floats  # (n, kinds): one more than the latest of those steps.
    window: Floats  # (n, WINDOW): 1 where the worker was left out, the latest step first.
    spells: Floats  # How many times it has been left out of too much of the window,
    in_spell: Floats  # and 1 until the window is clear again.
    faults: Floats  # Gradients that were not finite, slowly forgotten,
    fault_run: Floats  # how many steps running,
    fault_since: Floats  # and the first of those that still count.
    zero_run: Floats  # Steps running with nothing but zeros.
    sent: Floats  # 1 once it has sent anything else.
    longest: Floats  # One number: log2 of the longest median length without the loss scale, over _LEAST_LOG2.

    @classmethod
    def blank(cls, n: int) -> Self:
        tables = np.zeros((n, _KINDS)), np.zeros((n, _KINDS)), np.zeros((n, WINDOW))
        return cls(*tables, *(np.zeros(n) for _ in range(7)), np.zeros(1))  # type: ignore[call-arg]

    @property
    def left_out(self) -> Floats:
        return self.totals[:, _LEFT_OUT]

    @property
    def outliers(self) -> Floats:
        return self.totals[:, _OUTLIER]

    @property
    def not_finite(self) -> Floats:
        return self.totals[:, _NOT_FINITE]

    def begin_step(self) -> None:
        self.window[:, 1:], self.window[:, 0] = self.window[:, :-1].copy(), 0
        self.faults *= _DECAY

    def count_not_finite(self, senders: Flags, step: int, excused: Sequence[int] = ()) -> Flags:
        """Returns the senders that had not yet been counted at this step. It is no fault of the `excused`."""
        running = self.latest[:, _NOT_FINITE] == step
        new = self._count(_NOT_FINITE, senders, step)
        at_fault = new.copy()
        at_fault[list(excused)] = False
        self.fault_since[at_fault & (self.faults < 0.25)] = step
        self.fault_run[new] = self.fault_run[new] * running[new] + at_fault[new]
        self.faults[at_fault] += 1
        return new

    def repeats_faults(self, worker: int) -> bool:
        """Whether it sends far more of them than the others do. Bad samples reach every worker alike."""
        if self.fault_run[worker] >= _RUNNING and lower_median(self.faults) < 1:
            return True
        return bool(self.faults[worker] >= fault_limits(self.faults)[worker])

    def count_outliers(self, measured: StepMeasurements, step: int) -> dict[int, tuple[float, str]]:
        """The gross outliers that are new at this step, each with its size over the typical, and in words."""
        outliers, self.longest[0] = self.find_outliers(measured)
        gross = np.zeros(len(measured.finite), dtype=bool)
        gross[list(outliers)] = True
        return {at: outliers[at] for at in np.flatnonzero(self._count(_OUTLIER, gross, step)).tolist()}

    def find_outliers(self, measured: StepMeasurements) -> tuple[dict[int, tuple[float, str]], float]:
        """All of this step's, and what `longest` is after it. This changes nothing."""
        usable, longest = measured.finite & measured.present, float(self.longest[0])
        if usable.sum() < 2:
            return {}, longest
        lengths = np.where(usable, measured.rows.norms().log2() - math.log2(measured.scale or 1), -np.inf)
        typical, peak = lower_median(lengths[usable]), longest + _LEAST_LOG2
        if math.isfinite(typical):
            peak = max(peak - _PEAK_SINK, typical)
            longest = peak - _LEAST_LOG2
        elif longest:  # Most are zero.
            typical = peak
        else:
            return {}, longest
        times = np.exp2(np.minimum(lengths - typical, 1000))
        gross = (times >= _ABSURD) | ((times >= _GROSS) & (lengths >= peak + math.log2(_ABOVE_PEAK)))
        outliers = {
            at: (times[at], f"{times[at]:.3g} times as long as is typical")
            for at in gross.nonzero()[0].tolist()
        }
        if (found := measured.assessment) is not None:
            for i in np.flatnonzero(found.sizes.gross).tolist():
                column = found.sizes.worst_column(i) if found.sizes.confined[i] else LENGTH
                ratio = math.exp(min(found.sizes.ratios[i, column], 700))
                outliers.setdefault(int(found.workers[i]), (ratio, found.sizes.describe(i, column)))
        return outliers, longest

    def count_zeros(self, measured: StepMeasurements, step: int) -> Flags:
        """Returns who sent zeros while most did not, and had not yet been counted at this step."""
        usable = measured.finite & measured.present
        zero = usable & (measured.rows.norms().value == 0)
        self.sent[usable & ~zero], self.zero_run[usable & ~zero] = 1, 0
        new = self._count(_ZERO, zero & (2 * zero.sum() < usable.sum()), step)
        self.zero_run[new] += 1
        return new

    def count_left_out(self, out: Flags, step: int) -> Flags:
        """Returns who has just been left out of over a fifth of the window."""
        self.window[self._count(_LEFT_OUT, out, step), 0] = 1
        recent = self.window.sum(1)
        begins: Flags = (recent > _OFTEN) & (self.in_spell == 0)
        self.spells[begins] += 1
        self.in_spell[begins], self.in_spell[recent == 0] = 1, 0
        return begins

    def forget(self, workers: int | Indices) -> None:
        """A pardon clears the evidence. The totals are facts of the run, and stay."""
        for record in self.window, self.in_spell, self.faults, self.fault_run, self.zero_run:
            record[workers] = 0

    def _count(self, kind: int, flags: Flags, step: int) -> Flags:
        new: Flags = flags & (self.latest[:, kind] != step + 1)
        if new.any():
            self.totals[new, kind] += 1
            self.latest[new, kind] = step + 1
        return new


def is_due(count: float) -> bool:
    """What keeps happening is reported the first, second, fourth, eighth time, and so on."""
    return int(count).bit_count() == 1


@dataclass(frozen=True)
class OverflowDecision:
    """What follows from one step's overflows."""

    skip: bool
    offenders: Indices  # Those that have overflowed often enough to be named.
    refund: int  # The halvings of the scale that they caused.


@dataclass
class Overflows(Record):
    """Counts each worker's overflows under loss scaling, and decides whether a step is skipped.

    A value that is not finite then proves nothing: it is how the scale finds its level. So all ranks skip the
    step and the scale falls, as in plain DDP. A minority gets that only a few times in a row, and only while
    the scale is high enough to be the cause. Otherwise its gradients are dropped.
    """

    counts: Floats
    skips: Floats  # The steps skipped for each worker since its count was last zero.
    since: Floats

    @classmethod
    def blank(cls, n: int) -> Self:
        return cls(np.zeros(n), np.zeros(n), np.zeros(n))

    def record(
        self,
        measured: StepMeasurements,
        counted: Flags,
        spare: int,
        iid: bool | None,
        step: int,
        share: float,
    ) -> OverflowDecision:
        """`spare` is how many gradients the rule can lose, and `share` this pass's part of a step."""
        over, fine = counted & ~measured.finite, counted & measured.finite
        if over.any() and over.sum() >= fine.sum():
            return OverflowDecision(True, np.arange(0), 0)
        patience = 2 if iid is False else 1
        self.since[over & (self.counts == 0)] = step
        self.counts[over] += share
        self.counts[fine] = np.maximum(self.counts[fine] - 0.5 * share, 0)
        self.skips[self.counts == 0] = 0
        if not over.any():
            return OverflowDecision(False, np.arange(0), 0)
        # The longest gradient that no minority can account for. The median could be a minority's zero.
        lengths = np.where(over, np.inf, measured.rows.norms().log2())[counted]
        plausible = -lower_median(-lengths) >= _LEAST_LOG2_LENGTH
        skip = bool(over.sum() > spare or (plausible and self.counts[over].min() <= _SKIPS * patience))
        self.skips[over] += skip
        offenders = np.flatnonzero(over & (self.counts >= _NAMED_AT * patience))
        return OverflowDecision(skip, offenders, int(self.skips[offenders].max(initial=0)))

    def forget(self, workers: int | Indices) -> None:
        self.counts[workers] = self.skips[workers] = 0
