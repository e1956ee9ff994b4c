"""Workers that differ for a known reason: they train a part of the model that most others do not."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gradward._core.arrays import Flags, Floats, Indices

# In steps. An exemption must outlast the detector's averages, so each finding of rare use extends it.
_STEPS_PER_FINDING, _LONGEST = 25, 200
_SURVEY_EVERY = 5
_EARLY_STEPS = 1024


@dataclass(frozen=True)
class RareUsage:
    """What a survey has found of the parts of the model that only some workers train."""

    workers: Indices  # Those that use the model differently from most.
    parameters: Flags  # The parameters that only some use, wholly or in part.


@dataclass
class Exemptions:
    """Counts down the steps for which each worker is not named merely for being different."""

    steps_left: Floats
    rare: Floats  # 1 for each parameter that the exemptions are about.

    @classmethod
    def blank(cls, n: int, parameters: int) -> Self:
        return cls(np.zeros(n), np.zeros(parameters))

    def of(self, workers: Indices) -> Flags | None:
        flags: Flags = self.steps_left[workers] > 0
        return flags if flags.any() else None

    def need_survey(self, workers: Indices, out: Flags, was_out: Flags, step: int, early: bool) -> bool:
        """Whether to ask the host which parts of the model each worker trains.

        That costs a pass and an exchange, so it waits for a suspect or an exemption that runs low. With
        `early` there is also one at steps 0, 1, 2, 4, 8 and so on.
        """
        left = self.steps_left[workers]
        suspects = out & (left == 0) & (~was_out | (step % _SURVEY_EVERY == 0))
        running_low = (left > 0) & (left <= _LONGEST - _STEPS_PER_FINDING) & (step % _SURVEY_EVERY == 0)
        early &= step <= _EARLY_STEPS and step.bit_count() <= 1
        return early or bool((suspects | running_low).any())

    def grant(self, rare_usage: RareUsage) -> None:
        workers = rare_usage.workers
        self.steps_left[workers] = np.minimum(self.steps_left[workers] + _STEPS_PER_FINDING, _LONGEST)
        self.rare[rare_usage.parameters] = 1

    def age(self) -> None:
        np.maximum(self.steps_left - 1, 0, out=self.steps_left)
        if not self.steps_left.any():
            self.rare[:] = 0
