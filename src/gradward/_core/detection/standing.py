"""Each worker's standing: since when it is suspect, its faults, and whether it should be like the others."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from gradward._core.arrays import Flags, Floats, Indices, lower_median
from gradward._core.detection.assessment import Assessment
from gradward._core.detection.records import FAST, SLOW, Record, blend
from gradward._core.detection.summaries import REACHED, TOKENS

_PAUSE, _LONGEST_PAUSE = 20, 200  # Steps without suspicion that end a period of it: more after a long one.

# Faults are slowly forgotten. Three within 3,000 steps reach the limit, as does one that lasts 15 steps.
_FAULT_DECAY, _FAULTS, _CONTINUED = 0.9999, 2.5, 0.11
_ALONG = 0.25  # A large batch makes a long gradient too, but one with at least this cosine to the others.

# A worker has changed if it was like the others for so many steps, and then came to differ by this share in a
# small part of that time. Unlike data look alike at first too, but part as slowly as the model learns.
_ALIKE_FOR, _ABRUPT_SHARE, _ABRUPT_PART, _ABRUPT_WITHIN = 20, 0.25, 0.1, 30
# Before this step it must also be this many times as far as is typical. Staying plainly far is enough.
_SETTLED, _ABRUPT_DISTANCE, _PLAIN_DISTANCE = 100, 2.0, 4.0
CALM = 0.5  # Below this level a worker is like the others.
_DIFFERS_FOR, DIFFERS_LEVEL = 10, 1.1  # What it takes to be reported as different.
_HABIT = 0.3  # The share of recent steps on other parts of the model that is a reason to differ.
_OTHER_TOKENS = math.log(1.25)


@dataclass
class Standing(Record):
    """What has been held against each worker, and what is to be expected of it."""

    SHARED = ("unequal",)

    unequal: Floats  # One number: 1 while the data count as plainly unequal.
    left_out: Floats  # 1 if left out of the latest step.
    since: Floats  # The first step of the present period of suspicion,
    until: Floats  # and the step at which that period ends.
    stakes: Floats  # How many its trials have had.
    faults: Floats  # Gross outliers,
    near_faults: Floats  # those and the near misses that were confined to some tensors,
    outliers: Floats  # and outliers of any size. All three are slowly forgotten.
    faulty: Floats  # One more than the last step with a gross outlier.
    alike_for: Floats  # The steps without a lasting difference, since it last had one for long,
    differs_for: Floats  # and the steps running with one.
    changed: Floats  # 1 if that began abruptly.
    reported: Floats  # 1 once it has been reported as different.
    own_parts: Floats  # Fast average of whether it trained other parts of the model than most.
    tokens: Floats  # Slow average of the logarithm of its tokens.

    @classmethod
    def blank(cls, n: int) -> Self:
        return cls(np.zeros(1), *np.zeros((14, n)))

    def forget(self, workers: int | Indices) -> None:
        """The stakes stay spent, or a pardon would raise the chance of a false alarm."""
        stakes = self.stakes[workers]
        super().forget(workers)
        self.stakes[workers] = stakes

    def record_left_out(self, out: Flags, step: int) -> None:
        """Starts or extends the period of suspicion of each worker that is left out of this step."""
        self.since[out & (self.until <= step)] = step
        # A period lasts for as long as the evidence from it can still count.
        pause = np.minimum(_PAUSE + step - self.since, _LONGEST_PAUSE)
        pause[self.faults > 0.25] = 1 / (1 - _FAULT_DECAY)
        self.until[out], self.left_out[:] = step + pause[out], out

    def recent_suspects(self, step: int) -> Flags:
        """Who was left out when last assessed, if that was lately."""
        flags: Flags = (self.left_out > 0) & (step < self.until)
        return flags

    def suspect_since(self, worker: int, step: int) -> int:
        return int(self.since[worker]) if step < self.until[worker] else step

    def count_faults(self, found: Assessment, step: int) -> Flags:
        """Returns who has just had a gross outlier, and far more than the others' outliers can explain."""
        sizes, along = found.sizes, np.zeros(len(found.workers), dtype=bool)
        if found.directions is not None and sizes.gross.any():
            along = found.spread(found.directions.step.cosines > _ALONG) > 0
        gross = (sizes.gross & (sizes.confined | sizes.absurd | ~along)) | found.summaries.refuted
        new: Flags = gross & (found.weights == 0) & (self.faulty != step + 1)
        # A run of hard batches is one event. It lengthens all tensors, though.
        continued = (self.faulty == step) & (step > 0) & ~sizes.confined
        self.faults[:] = _FAULT_DECAY * self.faults + new * np.where(continued, _CONTINUED, 1)
        self.outliers[:] = _FAULT_DECAY * self.outliers + (found.outlying & (self.left_out == 0))
        self.faulty[new] = step + 1
        self.near_faults[:] = _FAULT_DECAY * self.near_faults + ((new | sizes.nearly_confined) & ~continued)
        if not new.any():
            return new
        limits = np.where(sizes.confined, fault_limits(self.near_faults), fault_limits(self.outliers))
        limits = np.where(sizes.absurd, fault_limits(self.faults), limits)  # No near miss is of its kind.
        reached: Flags = new & (self.faults >= limits)
        return reached

    def has_own_parts(self) -> Flags:
        flags: Flags = self.own_parts > _HABIT
        return flags

    def has_own_data(self) -> Flags:
        """Who steadily trains other parts of the model than most, or on another number of tokens."""
        known = self.tokens != 0
        tokens = np.abs(self.tokens - lower_median(self.tokens)) * known * (2 * known.sum() > len(known))
        flags: Flags = self.has_own_parts() | (tokens > _OTHER_TOKENS)
        return flags

    def learn_habits(self, found: Assessment) -> None:
        self.unequal[0], batches = found.unequal, found.summaries.batches
        odd = batches[:, REACHED] != lower_median(batches[:, REACHED])  # A majority's value is the median.
        odd &= 2 * np.count_nonzero(odd) < len(odd)
        blend(self.own_parts, odd | found.sizes.rare.any(1), FAST)
        if (known := batches[:, TOKENS] > 0).any() and not found.pooled:
            logs = np.log1p(batches[:, TOKENS])
            self.tokens += known * np.where(self.tokens == 0, 1, 1 - SLOW) * (logs - self.tokens)

        differs = found.difference >= CALM
        strong = found.sizes.lasting.max(1) >= 1
        if (directions := found.directions) is not None:
            step, drifts = directions.step, directions.drift[0] >= directions.limit
            strong |= found.spread(drifts & (directions.shares[0] >= _ABRUPT_SHARE)) > 0
            farness = found.spread(step.farness)
            strong |= (farness >= _PLAIN_DISTANCE) & (self.left_out > 0) & (self.differs_for >= 1)
            far = farness >= _ABRUPT_DISTANCE
            strong = np.where(self.alike_for >= _SETTLED, strong | (found.sizes.short >= 1), strong & far)
        abrupt = self.differs_for <= np.minimum(_ABRUPT_PART * self.alike_for, _ABRUPT_WITHIN)
        self.changed[:] = differs & ((strong & abrupt & (self.alike_for >= _ALIKE_FOR)) | (self.changed > 0))
        self.differs_for[:] = differs * (self.differs_for + 1)
        self.alike_for[:] = (self.alike_for + ~differs) * (self.differs_for <= _ABRUPT_WITHIN)

    def newly_different(self, found: Assessment) -> Flags:
        """Who stays in although it has come to differ steadily. Each is returned once."""
        steady = (self.differs_for >= _DIFFERS_FOR) & (found.difference >= DIFFERS_LEVEL)
        new: Flags = steady & ~found.alike & (found.weights > 0) & (self.reported == 0)
        self.reported[new] = 1
        return new


def fault_limits(counts: Floats) -> Floats:
    """How many faults name each worker, given all workers' counts. Bad samples reach every worker alike."""
    capped = np.minimum(counts, 2 * lower_median(counts) + 1)  # So that other culprits do not hide this one.
    usual = np.maximum(capped.sum() - capped, 0) / max(len(counts) - 1, 1)
    limits: Floats = _FAULTS + 2 * usual + 6 * np.sqrt(usual)
    return limits
