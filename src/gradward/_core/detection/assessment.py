"""What the detector finds in one step."""

from dataclasses import dataclass

import numpy as np

from gradward._core.arrays import Flags, Floats, Indices
from gradward._core.detection.directions import Directions
from gradward._core.detection.records import Signal, Test
from gradward._core.detection.sizes import LENGTH, Sizes
from gradward._core.detection.summaries import Summaries

_SEVERE = 2.0
_LARGEST_LOG = 200.0


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """Each worker's weight in one step, with the signals behind it. Arrays are in the order of `workers`."""

    workers: Indices
    summaries: Summaries
    sizes: Sizes
    placed: Indices  # Those among `workers` that `directions` is about: all but zeros, if that is most.
    directions: Directions | None
    unequal: bool  # Whether the workers' data are plainly unequal.
    pooled: bool  # Whether most workers' batches are known to be dealt at random from one pool.
    alike: Flags  # Whether a worker should be like the others.
    own_data: Flags  # Whether it has a reason to differ, and to change.
    weights: Floats  # Zero for a worker that is left out.
    difference: Floats  # The highest level that shows it to differ, whether or not that counts against it.
    signals: tuple[Signal, ...] = ()  # With the levels that do count.

    def spread(self, values: Floats | Flags | float, other: float = 0) -> Floats:
        """Numbers for the `placed` workers, with `other` for the rest."""
        whole = np.zeros(len(self.workers)) + other
        whole[self.placed] = values
        return whole

    def place_of(self, i: int) -> int:
        """Where among the `placed` workers that one is."""
        return int(np.searchsorted(self.placed, i))

    @property
    def levels(self) -> Floats:
        levels: Floats = np.max([each.level for each in self.signals], 0)
        return levels

    @property
    def outlying(self) -> Flags:
        """The workers that are left out for this step's gradient alone."""
        sudden = [each.level for each in self.signals if each.test == Test.SIZE and not each.differs]
        flags: Flags = (np.max(sudden, 0) >= 1) & (self.weights == 0)
        return flags

    @property
    def by_likeness(self) -> Flags:
        """The workers against which there is nothing but their size, or that they differ."""
        others = [each.level for each in self.signals if each.test not in (Test.SIZE, Test.DRIFT)]
        flags: Flags = np.max([np.zeros(len(self.workers)), *others], 0) < 1
        return flags

    @property
    def severe(self) -> Flags:
        """The workers that are left out on strong evidence."""
        flags: Flags = self.outlying | ((self.levels >= _SEVERE) & (self.weights == 0))
        return flags

    @property
    def length_ratios(self) -> Floats:
        """Each gradient's squared length, over the typical."""
        ratios: Floats = np.exp(2 * np.minimum(self.sizes.ratios[:, LENGTH], _LARGEST_LOG))
        return ratios

    @property
    def distance_ratios(self) -> Floats:
        """Each gradient's squared distance from the others, over the typical."""
        if self.directions is None:
            return np.maximum(self.length_ratios, 1)
        step = self.directions.step
        longer = np.maximum(self.length_ratios[self.placed] / step.lengths**2, 1)
        return self.spread(step.distance_ratios * longer, 1)

    @property
    def votes(self) -> Floats:
        """1 for each worker, except that lasting copies of one gradient share it."""
        return self.spread(1 if self.directions is None else self.directions.step.votes, 1)
