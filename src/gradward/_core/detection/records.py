"""The two types that the detector's parts share: what is kept of each worker, and what is found of each."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, Self

import numpy as np

from gradward._core.arrays import Flags, Floats, Indices

FAST, SLOW = 0.9, 0.98  # The decays of running averages, which start from zero.
HYSTERESIS = 0.8  # A condition that holds goes on holding down to this share of the level that set it off.
NEARLY = 0.75  # A level that leaves nobody out, but is enough to start a trial.


class Record:
    """Named arrays with a line for each worker. All zeros stand for a worker of which nothing is known."""

    SHARED: ClassVar[tuple[str, ...]] = ()  # The arrays that are about the job, and have no such lines.

    def by_worker(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self.SHARED}

    def of(self, workers: Indices) -> Self:
        """The lines of these ascending positions. If that is all of them, it is this record itself."""
        if len(workers) == len(next(value for name, value in vars(self).items() if name not in self.SHARED)):
            return self
        part = copy.copy(self)
        vars(part).update({name: value[workers] for name, value in self.by_worker().items()})
        return part

    def store(self, workers: Indices, part: Self) -> None:
        """The reverse of `of`."""
        for name, value in () if part is self else self.by_worker().items():
            value[workers] = getattr(part, name)

    def forget(self, workers: int | Indices) -> None:
        for value in self.by_worker().values():
            value[workers] = 0


class Test(IntEnum):
    """The sequential tests in `trials`."""

    SIZE, DRIFT, DRIFT_BURSTS, ANGLE, CHANGE_ANGLE, ADAM = range(6)


ANGLES = [Test.ANGLE, Test.CHANGE_ANGLE]


@dataclass(frozen=True)
class Signal:
    """One reason for suspicion. A worker whose `level` is 1 or more is left out of the step.

    `test` is the sequential test that can turn the suspicion into a verdict, and `explain` words the evidence
    against the worker at a position.
    """

    kind: str
    level: Floats
    test: Test
    explain: Callable[[int], str]
    # Whether it shows only that a worker differs. That is evidence only if the workers should be alike.
    differs: bool = False

    def at(self, level: Floats) -> "Signal":
        return Signal(self.kind, level, self.test, self.explain, self.differs)

    @property
    def tests(self) -> list[Test]:
        """Drift may come from every step or from a few."""
        return [Test.DRIFT, Test.DRIFT_BURSTS] if self.test == Test.DRIFT else [self.test]


def blend(average: Floats, value: Floats | Flags, decay: float) -> None:
    """Add one step to a running average, in place."""
    average *= decay
    average += (1 - decay) * value


def filled(steps: Floats, decay: float) -> Floats:
    """How much of an average's weight is on real steps. Dividing by it removes the zero start."""
    share: Floats = np.maximum(1 - decay**steps, 1 - decay)
    return share


def medians(table: Floats) -> Floats:
    """The lower median of each column. While most lines are honest, it lies between two honest values."""
    middle = (len(table) - 1) // 2
    return np.partition(np.ascontiguousarray(table.T), middle)[..., middle]
