"""Decides what goes into a step where gradients are reduced before they are judged, with no second try.

Each gradient then goes in with a weight from earlier steps, past a gate that stops what is not finite or far
too large. What the judgement would have kept out, and did get in, is a *leak*. A step with too large a leak
is dropped.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gradward._core.arrays import Flags, Floats, lower_median
from gradward._core.detection.records import Record
from gradward._core.detection.sizes import TENSORS
from gradward._core.guard.step import Entry, Outcome

# Nothing that is left out gets in at this many times the typical length, unless so many workers share the
# mean that it adds less than this part of one. Among thousands, some batch is always unusual.
_LOUD, _SLIGHT = 15.0, 0.25
# A worker stays out for one step after a leak, and `_GROWTH` times as long for each earlier one that it has
# over `_BY_CHANCE` times the median's. The longest hold and the memory of leaks are in steps for each worker,
# since a minority can take turns.
_GROWTH, _BY_CHANCE, _LONGEST_HOLD, _MEMORY = 4, 3, 64, 100
_RECOVERY = 1.1  # A weight rises by no more in a step, or long and short gradients in turn would all get in.
_TAIL_STEPS = 200


@dataclass
class Admission(Record):
    """What each worker's next gradient goes in with."""

    discount: Floats  # One less its weight.
    was_out: Floats  # 1 if the latest judgement left it out.
    leaks: Floats  # Slowly forgotten.
    hold: Floats  # The steps for which it stays out, whatever it sends.
    own_tails: Floats  # For how many more steps the gate holds it to its own tails, as the detector last did.

    @classmethod
    def blank(cls, n: int) -> Self:
        return cls(*np.zeros((5, n)))

    def weights(self, named: Flags) -> Floats:
        weights: Floats = (1 - self.discount) * ~named
        if not weights.any():
            return (~named).astype(np.float64)
        if len(held := np.flatnonzero((self.hold > 0) & (weights > 0))):
            # A majority goes in. Those with the fewest leaks make it up.
            lacking = len(weights) // 2 + 1 - (np.count_nonzero(weights) - len(held))
            weights[held[np.argsort(self.leaks[held], kind="stable")[max(lacking, 0) :]]] = 0
        return weights

    def settle(self, outcome: Outcome, entry: Entry, peak: float, share: float) -> Outcome:
        """The outcome with the weights that really held.

        `peak` is as `peak_length` gives it, and `share` is this backward pass's part of a step.
        """
        wanted, out = outcome.pulls, outcome.pulls == 0
        leaking = (wanted < entry.weights) & entry.passed.any(1)
        culprits = _too_large(outcome, entry, leaking, peak) if leaking.any() else leaking
        self._hold(culprits | (leaking & out & ~entry.gated), share)
        most = np.where(self.was_out, 1, (1 - self.discount) * _RECOVERY**share)
        weights = np.minimum(wanted / (wanted.max() or 1), most)
        # One fault that the gate has stopped says nothing of the next gradient.
        np.subtract(1, weights, out=self.discount, where=~entry.gated | (self.was_out > 0))
        self.was_out[:], self.own_tails[:] = out, np.maximum(self.own_tails - share, 0)
        if (found := outcome.measured.assessment) is not None:
            self.own_tails[found.workers[(found.sizes.reach > found.sizes.limits).any(1)]] = _TAIL_STEPS
        held = replace(outcome, weights=entry.weights * ~entry.gated, clips=None)
        if not (entry.spoiled or culprits.any()):
            return held
        bystanders = ~(held.excluded | culprits)
        return replace(held, weights=np.zeros_like(weights), leaking=culprits, bystanders=bystanders)

    def _hold(self, leaked: Flags, share: float) -> None:
        n = len(leaked)
        self.leaks *= np.where(self.hold > 0, 1, 1 - share / (_MEMORY * n))
        self.hold[:] = np.where(self.hold > 1.001 * share, self.hold - share, 0)
        if leaked.any():
            further = np.round((self.leaks - _BY_CHANCE * lower_median(self.leaks)).clip(0, 20))
            self.hold[leaked] = np.minimum(_GROWTH**further, _LONGEST_HOLD * n)[leaked]
            self.leaks += leaked


def _too_large(outcome: Outcome, entry: Entry, leaking: Flags, peak: float) -> Flags:
    """The leaks that hold a fault, and the largest of those that add over a typical length to the mean.

    A gradient that was only to be weighted down is within the job's tails, and so is measured by its peak.
    """
    measured, passed, culprits = outcome.measured, entry.passed[leaking], np.zeros_like(leaking)
    assert measured.summaries is not None
    lengths, out = measured.summaries.lengths[measured.finite], outcome.pulls[leaking] == 0
    peak = (peak - math.log2(measured.scale or 1)) * math.log(2)
    if not math.isfinite(typical := lower_median(lengths) if len(lengths) else -math.inf):
        typical = peak
    yardsticks = np.where(out, typical, max(typical, peak))[:, None]
    with np.errstate(all="ignore"):
        ratios = np.exp(2 * (measured.summaries.tensors[leaking, : passed.shape[1]] - yardsticks))
        leaks = (entry.weights - outcome.pulls)[leaking] * np.sqrt(np.where(passed, ratios, 0).sum(1))
        order = np.argsort(leaks, kind="stable")
        fits = np.cumsum(leaks[order]) <= (total := max(float(entry.weights @ ~entry.gated), 1))
    loud = out & (leaks >= max(_LOUD, _SLIGHT * total))
    culprits[np.flatnonzero(leaking)[order]] = ~fits | loud[order]
    culprits |= ~measured.finite & ~entry.gated & leaking
    if (found := measured.assessment) is not None:
        faulty = (found.sizes.faulty[:, TENSORS:] & np.tile(entry.passed[found.workers], 2)).any(1)
        culprits[found.workers] |= faulty & (leaking & (outcome.pulls == 0))[found.workers]
    return culprits
