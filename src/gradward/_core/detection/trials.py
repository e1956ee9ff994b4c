"""The sequential tests that name a worker, with a bound on false alarms for a run of any length.

A suspect is tested against each other worker separately. At every step each test bets that the suspect's
gradient is the worse of the two. A bet depends on those two gradients and on earlier steps alone, and is
fair or losing if both workers are honest. So its *wealth* is a test supermartingale, whatever a third worker
sends, and by Ville's inequality the chance that it ever grows from a stake of s to 1 is at most s. All
stakes of a run add up to `FALSE_ALARMS`. A suspect is named once its wealth is 1 against a majority, which
must include an honest worker.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from gradward._core.arrays import Flags, Floats, Indices
from gradward._core.detection.bets import Aim
from gradward._core.detection.records import ANGLES, SLOW, Test

FALSE_ALARMS = 1e-3  # The chance of naming any honest worker in a run.
_MOST_TRIALS = 32
_LEAST_STEPS, _IDLE_STEPS = 100, 300  # Before a trial may make room, and without suspicion before it ends.
# The share of its wealth that each test bets. An honest pair's cosine is only fair on average, so that bet
# cannot be rounded to a win or a loss as the others are, and must be bold to gain anything.
_BET = np.array([[0.98 if test in ANGLES else 0.7] for test in Test])
_AS_OPPOSED, _LEAST_OPPOSITION = 0.3, 0.008
_FEE = 0.005  # Taken from every bet, so that old evidence fades and a tiny lasting difference never wins.


@dataclass
class Trial:
    """The evidence against one suspect."""

    wealth: Floats  # Its logarithm, for each `Test` and each other worker.
    opposition: Floats  # For both tests of angles and each other worker, a slow average of the outcomes.
    opened: int
    suspected: int  # The last step at which it was left out.
    aim: Aim

    @property
    def live(self) -> Flags:
        """The tests that have had a stake."""
        flags: Flags = np.isfinite(self.wealth.max(1))
        return flags


@dataclass
class Trials:
    """The suspects under test. They are few at a time, so the work grows in line with the workers."""

    n: int
    open: dict[int, Trial] = field(default_factory=dict)

    def bet(self, suspect: int, opponents: Indices, outcomes: Floats, share: float) -> None:
        """`outcomes` are from -1 to 1. `share` is this backward pass's part of an optimizer step."""
        gains = np.log1p(_BET * (outcomes - _FEE))
        trial = self.open[suspect]
        trial.wealth[:, opponents] += share * gains
        trial.opposition[:, opponents] = SLOW * trial.opposition[:, opponents] + (1 - SLOW) * outcomes[ANGLES]

    def opposes_majority(self, test: Test) -> Flags:
        """Who has been opposing more workers than can be bad, about equally.

        A minority can agree with some honest workers and oppose the rest, who then oppose a majority's mean.
        """
        flags, most_bad = np.zeros(self.n, dtype=bool), (self.n - 1) // 2
        for suspect, trial in self.open.items():
            *minority, next_one = -np.sort(-trial.opposition[ANGLES.index(test)])[: most_bad + 1]
            flags[suspect] = next_one > max(_AS_OPPOSED * float(np.mean(minority or 0)), _LEAST_OPPOSITION)
        return flags

    def admit(self, suspect: int, aim: Aim, step: int) -> None:
        self.open[suspect] = Trial(
            np.full((len(Test), self.n), -np.inf), np.zeros((len(ANGLES), self.n)), step, step, aim
        )

    def stake(self, suspect: int, tests: Collection[Test], count: int, population: int, step: int) -> None:
        """Divide the suspect's stake number `count`, from 1, among `tests`."""
        trial, part = (
            self.open[suspect],
            1 / math.log2(count + 1) - 1 / math.log2(count + 2),
        )  # These add up to 1.
        stake = math.log(FALSE_ALARMS * part / (population * (population - 1) * len(tests)))
        lines = sorted(tests)
        trial.wealth[lines], trial.suspected = np.logaddexp(trial.wealth[lines], stake), step
        trial.wealth[:, suspect] = -np.inf

    def lost(self, suspect: int) -> Flags:
        """For each test, whether the suspect has lost it against more workers than can be bad."""
        flags: Flags = np.count_nonzero(self.open[suspect].wealth >= 0, axis=1) > (self.n - 1) // 2
        return flags

    def close(self, named: Flags, step: int) -> None:
        """End the trials of the named, and of those that have long given no cause for suspicion."""
        self.open = {
            at: trial
            for at, trial in self.open.items()
            if not named[at] and step - trial.suspected < _IDLE_STEPS
        }

    def forget(self, worker: int) -> None:
        """After a pardon. What others won against a worker while it was bad proves nothing."""
        self.open.pop(worker, None)
        for trial in self.open.values():
            trial.wealth[:, worker], trial.opposition[:, worker] = -np.inf, 0

    def make_room(self, step: int) -> bool:
        if len(self.open) < _MOST_TRIALS:
            return True
        # Never the newest, so that suspects who cannot be named do not keep all others from their turn.
        due = [at for at, each in self.open.items() if step - each.opened >= _LEAST_STEPS]
        if due:
            del self.open[min(due, key=lambda at: (self.open[at].suspected, self.open[at].opened))]
        return bool(due)
