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
        wanted = outcome.pulls
        leaking = (wanted < entry.weights) & entry.passed.any(1)
        dropped = entry.spoiled or (leaking.any() and _is_too_large(outcome, entry, leaking, peak))

        out = wanted == 0
        leaked = leaking & out & ~entry.gated
        self.leaks[:] = _LEAK_DECAY * self.leaks + leaked
        holds = np.minimum(_GROWTH ** np.round(np.minimum(self.leaks, 10) - 1), _LONGEST_HOLD)
        self.hold[:] = np.where(leaked, holds, np.maximum(self.hold - 1, 0))
        # One fault that the gate has stopped says nothing of the next gradient.
        self.discount[:] = np.where(entry.gated & (self.was_out == 0), 0, 1 - wanted / (wanted.max() or 1))
        self.was_out[:] = out
        weights = entry.weights * ~entry.gated * (not dropped)
        return replace(outcome, weights=weights, clips=None, leaking=leaking if dropped else None)


def _is_too_large(outcome: Outcome, entry: Entry, leaking: Flags, peak: float) -> bool:
    """Whether the leaks add more than a typical gradient's length to the mean, or one holds a fault."""
    measured, wanted = outcome.measured, outcome.pulls[leaking]
    assert measured.summaries is not None
    lengths, passed = measured.summaries.lengths, entry.passed[leaking]
    if not measured.finite[leaking][~entry.gated[leaking]].all():
        return True
    typical = lower_median(np.where(measured.finite, lengths, np.inf))
    if not math.isfinite(typical):
        typical = (peak - math.log2(measured.scale or 1)) * math.log(2)
    with np.errstate(all="ignore"):
        ratios = np.exp(2 * (measured.summaries.tensors[leaking, : passed.shape[1]] - typical))
    times = np.sqrt(np.where(passed, ratios, 0).sum(1))
    rest = max(float(entry.weights @ ~entry.gated), 1)
    if not (entry.weights[leaking] - wanted) @ times <= rest or (times[wanted == 0] >= _LOUD).any():
        return True
    if (found := measured.assessment) is None:
        return False
    faulty = found.sizes.faulty[:, TENSORS:] & (leaking & (outcome.pulls == 0))[found.workers, None]
    return bool(faulty.any() and (faulty & np.tile(entry.passed[found.workers], 2)).any())
