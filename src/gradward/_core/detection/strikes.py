"""The standing of each worker: how much sustained evidence there is against it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gradward._core.aggregation.kernels.block import Flags, Floats, Indices

STRIKES = 15  # Grave steps, net of the good ones between them, that name a worker.
# A row that points the others' way may only come from a large batch, so it counts for less.
_ALONG = 0.65
_FLARES, _FLARE_DECAY = 4.5, 0.999
REFILL_STEPS = 200
_SPELL = 20  # Steps without suspicion that end a spell of it.


@dataclass
class StrikeCounts:
    strikes: Floats
    flares: Floats  # Separate loud bursts, slowly forgotten.
    out: Floats  # 1 if left out of the latest step.
    since: Floats  # The first step of the present spell of suspicion,
    until: Floats  # and the step at which that spell lapses.
    unequal: Floats  # One number: 1 while the data count as unequal.
    refilling: Floats  # One number: the steps until sketches that started afresh can be believed.

    @classmethod
    def blank(cls, n: int) -> Self:
        return cls(np.zeros(n), np.zeros(n), np.zeros(n), np.zeros(n), np.zeros(n), np.zeros(1), np.zeros(1))

    def count_strikes(self, workers: Indices, grave: Flags, along: Flags, share: float) -> Flags:
        """Returns who has now had enough. `share` is this backward pass's part of an optimizer step."""
        # A burden that moves from worker to worker must drain faster than it can build up.
        change = np.where(grave, np.where(along, _ALONG, 1), -max(0.5, 3 / len(workers)))
        self.strikes[workers] = np.maximum(self.strikes[workers] + share * change, 0)
        return grave & (self.strikes[workers] >= STRIKES)

    def count_flares(self, workers: Indices, flaring: Flags) -> Flags:
        """Returns who has now had enough. Bursts that most workers have are part of the job."""
        begins = flaring & (self.out[workers] == 0)
        flares = self.flares[workers] = self.flares[workers] * _FLARE_DECAY + begins
        enough: Flags = begins & (flares >= _FLARES) & (2 * np.count_nonzero(flares > 0.25) < len(workers))
        return enough

    def note_out(self, workers: Indices, out: Flags, step: int) -> None:
        suspects = workers[out]
        self.since[suspects[self.until[suspects] <= step]] = step
        # A spell lasts for as long as the evidence from it can still count.
        pause = np.where(
            self.flares[suspects] > 0.25, 1 / (1 - _FLARE_DECAY), _SPELL + 2 * self.strikes[suspects]
        )
        self.until[suspects], self.out[workers] = step + pause, out

    def recent_suspects(self, step: int) -> Flags:
        """Who was left out when last judged, if that was lately or there was more against it."""
        flags: Flags = (self.out > 0) & ((step < self.until) | (self.strikes > 2))
        return flags

    def suspect_since(self, worker: int, step: int) -> int:
        return int(self.since[worker]) if step < self.until[worker] else step

    def forget(self, worker: int) -> None:
        for record in self.strikes, self.flares, self.out, self.since, self.until:
            record[worker] = 0
