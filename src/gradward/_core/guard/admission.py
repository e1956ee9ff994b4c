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

_LOUD = 15.0  # No leak may be this many times the typical length, however many workers share the mean.
# After its second leak a worker stays out for 4 passes, after its third for 16, and so on.
_GROWTH, _LONGEST_HOLD, _LEAK_DECAY = 4, 256, 0.995


@dataclass
class Admission(Record):
    """What each worker's next gradient goes in with."""

    discount: Floats  # One less its weight.
    was_out: Floats  # 1 if the latest judgement left it out.
    leaks: Floats  # Slowly forgotten.
    hold: Floats  # The passes for which it stays out, whatever it sends.

    @classmethod
    def blank(cls, n: int) -> Self:
        return cls(*np.zeros((4, n)))

    def weights(self, named: Flags) -> Floats:
        weights: Floats = (1 - self.discount) * ~named
        free: Floats = weights * (self.hold == 0)
        if 2 * np.count_nonzero(free) > len(free):
            return free
        return weights if weights.any() else (~named).astype(np.float64)

    def settle(self, outcome: Outcome, entry: Entry, peak: float) -> Outcome:
        """The outcome with the weights that really held. `peak` is as `peak_length` gives it."""
        wanted, out = outcome.pulls, outcome.pulls == 0
        leaking = (wanted < entry.weights) & entry.passed.any(1)
        culprits = _too_large(outcome, entry, leaking, peak) if leaking.any() else leaking
        leaked = culprits | (leaking & out & ~entry.gated)
        self.leaks[:] = self.leaks * np.where(self.hold > 0, 1, _LEAK_DECAY) + leaked
        holds = np.minimum(_GROWTH ** np.round(np.minimum(self.leaks, 10) - 1), _LONGEST_HOLD)
        self.hold[:] = np.where(leaked, holds, np.maximum(self.hold - 1, 0))
        # One fault that the gate has stopped says nothing of the next gradient.
        self.discount[:] = np.where(entry.gated & (self.was_out == 0), 0, 1 - wanted / (wanted.max() or 1))
        self.was_out[:] = out
        dropped = entry.spoiled or bool(culprits.any())
        weights = entry.weights * ~entry.gated * (not dropped)
        return replace(outcome, weights=weights, clips=None, leaking=culprits if dropped else None)


def _too_large(outcome: Outcome, entry: Entry, leaking: Flags, peak: float) -> Flags:
    """The leaks that hold a fault, and the largest of those that add over a typical length to the mean."""
    measured, passed, culprits = outcome.measured, entry.passed[leaking], np.zeros_like(leaking)
    assert measured.summaries is not None
    lengths = measured.summaries.lengths[measured.finite]
    if not math.isfinite(typical := lower_median(lengths) if len(lengths) else -math.inf):
        typical = (peak - math.log2(measured.scale or 1)) * math.log(2)
    with np.errstate(all="ignore"):
        ratios = np.exp(2 * (measured.summaries.tensors[leaking, : passed.shape[1]] - typical))
        leaks = (entry.weights - outcome.pulls)[leaking] * np.sqrt(np.where(passed, ratios, 0).sum(1))
        order = np.argsort(leaks, kind="stable")
        fits = np.cumsum(leaks[order]) <= max(float(entry.weights @ ~entry.gated), 1)
    culprits[np.flatnonzero(leaking)[order]] = ~fits | (leaks[order] >= _LOUD)
    culprits |= ~measured.finite & ~entry.gated & leaking
    if (found := measured.assessment) is not None:
        faulty = (found.sizes.faulty[:, TENSORS:] & np.tile(entry.passed[found.workers], 2)).any(1)
        culprits[found.workers] |= faulty & (leaking & (outcome.pulls == 0))[found.workers]
    return culprits
