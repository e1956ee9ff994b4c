"""One worker's privacy budget, and what it has spent by Opacus's Renyi accountant for Poisson samples."""

import bisect
import functools
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from gradward._base.errors import ConfigError
from gradward._base.events import OnceLogger
from gradward._core.arrays import Floats
from gradward._core.privacy.ledger import LEAST_NOISE, MOST_NOISE, MOST_STEPS, Ledger, LedgerEntry

# Any set of orders gives a true bound. The low ones serve a large epsilon, and the high ones a small one.
_LOW = (1.1, 1.25, 1.5, 1.75, 2, 2.25, 2.5, 2.75, 3, 3.25, 3.5, 3.75, 4, 4.5)
ORDERS = (*_LOW, *range(5, 13), 14, 16, 20, 24, 32, 48, 64, 96, 128, 256, 512)
_PRECISION = 1.001


@functools.lru_cache(256)
def _of_one_step(noise_multiplier: float, sample_rate: float) -> Floats:
    from opacus.accountants.analysis import rdp

    return np.array(rdp.compute_rdp(q=sample_rate, noise_multiplier=noise_multiplier, steps=1, orders=ORDERS))


def epsilon_of(history: Iterable[LedgerEntry], delta: float) -> float:
    """The epsilon that the steps in `history` have spent at `delta`."""
    from opacus.accountants.analysis import rdp

    if not (spent := [steps * _of_one_step(noise, rate) for noise, rate, steps in history if steps]):
        return 0.0
    # Opacus warns, at every step, if the best order is the first or the last. These two never are.
    orders, bounds = (1.01, *ORDERS, 1024), np.array([np.inf, *np.sum(spent, 0), np.inf])
    return max(float(rdp.get_privacy_spent(orders=orders, rdp=bounds, delta=delta)[0]), 0.0)


def steps_within(epsilon: float, delta: float, history: list[LedgerEntry], noise: float, rate: float) -> int:
    """How many more steps can follow `history`."""

    def is_too_many(steps: int) -> bool:
        return not epsilon_of([*history, LedgerEntry(noise, rate, steps)], delta) <= epsilon

    return bisect.bisect_left(range(1, MOST_STEPS + 1), True, key=is_too_many)


@functools.lru_cache(16)
def noise_for(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """The least noise multiplier under which `steps` stay within the budget."""
    low, high = LEAST_NOISE, MOST_NOISE
    while high > low * _PRECISION:
        middle = math.sqrt(low * high)
        enough = epsilon_of([LedgerEntry(middle, rate, steps)], delta) <= epsilon
        low, high = (low, middle) if enough else (middle, high)
    if high == MOST_NOISE:
        raise ConfigError(
            f"No noise multiplier up to {MOST_NOISE:,.0f} keeps {steps:,} steps within epsilon {epsilon:g} "
            f"at delta {delta:g}. Raise epsilon, or take fewer steps or smaller batches."
        )
    return high


@dataclass(frozen=True)
class PrivacyParameters:
    """A worker's privacy budget, and the clipping, noise and sampling that spend it."""

    epsilon: float
    delta: float
    noise_multiplier: float
    clip: float
    sample_rate: float
    batch: int  # What the noised sum is divided by. A batch's true size would give a sample away.

    @property
    def noise(self) -> float:
        """The standard deviation in each value of a gradient."""
        return self.noise_multiplier * self.clip / self.batch


class PrivacyAccount:
    """Tracks the epsilon that one worker has spent, and stops it at its budget.

    `steps` is the most that it allows in all, counting those in the ledger.
    """

    def __init__(self, settings: PrivacyParameters, steps: int | None, ledger: Ledger | None) -> None:
        self.settings, self.ledger = settings, ledger
        self._history = [] if ledger is None else ledger.history
        self.warn = OnceLogger()
        self.parameters: tuple[object, ...] = ()  # Held, so that no others can take over their ids.
        self.steps_left = steps_within(
            settings.epsilon, settings.delta, self._history, settings.noise_multiplier, settings.sample_rate
        )
        self.epsilon = epsilon_of(self._history, settings.delta)
        self._cause, self._compared = "", False
        if steps is not None:
            if 0 < self.steps_left < steps - self.steps:
                self.warn(
                    "short",
                    f"The ledger's {self.steps:,} steps had other noise or sampling, so the privacy "
                    f"budget lasts for {self.steps_left:,} more, and not until steps={steps}.",
                )
            self.limit(steps - self.steps, f"That uses up steps={steps}, which counts earlier runs too.")

    @property
    def steps(self) -> int:
        return sum(run.steps for run in self._history)

    def limit(self, steps_left: int, cause: str) -> None:
        if steps_left < self.steps_left:
            self.steps_left, self._cause = max(steps_left, 0), f" {cause}"

    def compare_with(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """An optimizer hook that warns of a lost ledger, if an optimizer like Adam has counted more steps."""
        if self._compared or not optimizer.state:
            return
        self._compared = True
        made = next(iter(optimizer.state.values())).get("step", 0)
        if isinstance(made, int | float | torch.Tensor) and made > self.steps:
            self.warn(
                "behind",
                f"The optimizer has made {int(made):,} steps, and the privacy ledger counts {self.steps:,}. "
                "If the others used this worker's samples, THE EPSILON THAT IT REPORTS IS TOO LOW. Resume "
                "with the ledger that counted them.",
            )

    def spend(self) -> None:
        """Pay for one step. If this raises, the gradient must not be made."""
        if self.steps_left <= 0:
            raise ConfigError(f"{self.ending} No further gradient is released.")
        kind = self.settings.noise_multiplier, self.settings.sample_rate
        before = sum(run.steps for run in self._history if run[:2] == kind)
        history = [*(run for run in self._history if run[:2] != kind), LedgerEntry(*kind, before + 1)]
        if self.ledger is not None:
            self.ledger.record(history)
        self._history, self.steps_left = history, self.steps_left - 1
        self.epsilon = epsilon_of(history, self.settings.delta)

    @property
    def ending(self) -> str:
        return (
            f"The privacy budget allows no more steps: {self.steps:,} have spent epsilon {self.epsilon:.3g} "
            f"of {self.settings.epsilon:g} on this worker.{self._cause}"
        )

    def claim(self) -> dict[str, float]:
        """What others are told. It follows from the parameters and the count of steps, and from no sample."""
        settings = self.settings
        spent = {"epsilon": self.epsilon, "steps": self.steps}
        return spent | {"budget": settings.epsilon, "delta": settings.delta, "noise": settings.noise}

    @property
    def how_to_rebuild(self) -> str:
        """For a worker whose ledger is known to be lost."""
        run = {"noise_multiplier": self.settings.noise_multiplier, "sample_rate": self.settings.sample_rate}
        return (
            'If that ledger is gone and the settings have not changed, set "history" in the file that '
            f'ledger= names to [{json.dumps(run)[:-1]}, "steps": N}}], where N is at least the steps '
            "that were made."
        )

    def withhold_loss(self) -> None:
        self.warn(
            "loss",
            "The training loss has no noise, so a private worker keeps it to itself, and it is not watched. "
            "Watch a metric on public data instead.",
        )
