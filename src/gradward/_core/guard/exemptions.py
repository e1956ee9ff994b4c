"""Workers that differ for a known reason: they train a part of the model that most others do not."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gradward._core.arrays import Flags, Floats, Indices

# An excuse has to outlast the averages that the rare part has fed, so sightings add up.
_PER_SIGHTING, _LONGEST = 25, 200
_SURVEY_EVERY = 5
_EARLY_STEPS = 1024


@dataclass(frozen=True)
class RareUsage:
    workers: Indices  # Those that use the model differently from most.
    parameters: Flags  # The parameters that only some use, wholly or in part.


@dataclass
class Exemptions:
    steps_left: Floats
    rare: Floats  # 1 for each parameter that the excuses are about.

    @classmethod
    def blank(cls, n: int, parameters: int) -> Self:
        return cls(np.zeros(n), np.zeros(parameters))

    def of(self, workers: Indices) -> Flags | None:
        flags: Flags = self.steps_left[workers] > 0
        return flags if flags.any() else None

    def need_survey(self, workers: Indices, out: Flags, was_out: Flags, step: int, early: bool) -> bool:
        """A survey costs a pass and an exchange, so it waits for a suspect or an excuse that runs low.

        With `early` there is also one at steps 0, 1, 2, 4, 8 and so on.
        """
        left = self.steps_left[workers]
        suspects = out & (left == 0) & (~was_out | (step % _SURVEY_EVERY == 0))
        running_low = (left > 0) & (left <= _LONGEST - _PER_SIGHTING) & (step % _SURVEY_EVERY == 0)
        early &= step <= _EARLY_STEPS and step.bit_count() <= 1
        return early or bool((suspects | running_low).any())

    def grant(self, rare_usage: RareUsage) -> None:
        workers = rare_usage.workers
        self.steps_left[workers] = np.minimum(self.steps_left[workers] + _PER_SIGHTING, _LONGEST)
        self.rare[rare_usage.parameters] = 1

    def age(self) -> None:
        np.maximum(self.steps_left - 1, 0, out=self.steps_left)
        if not self.steps_left.any():
            self.rare[:] = 0
