"""One worker's budget, and what it has spent."""

import json
import logging
from dataclasses import dataclass

import torch

from gradward._base.errors import ConfigError
from gradward._core.privacy import renyi
from gradward._core.privacy.ledger import Ledger, Run

_LOG = logging.getLogger("gradward")


@dataclass(frozen=True)
class PrivacyParameters:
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
    """`steps` is the most that it allows in all, counting those in the ledger."""

    def __init__(self, terms: PrivacyParameters, steps: int | None, ledger: Ledger | None) -> None:
        self.terms, self.ledger = terms, ledger
        self._history = [] if ledger is None else ledger.history
        self._said: set[str] = set()
        self.parameters: tuple[object, ...] = ()  # Held, so that no others can take over their ids.
        self.steps_left = renyi.steps_within(
            terms.epsilon, terms.delta, self._history, terms.noise_multiplier, terms.sample_rate
        )
        self.epsilon = renyi.epsilon_of(self._history, terms.delta)
        self._cause, self._compared = "", False
        if steps is not None:
            if 0 < self.steps_left < steps - self.steps:
                self.warn(
                    "short",
                    f"The ledger's {self.steps:,} steps were made on other terms, so the privacy budget "
                    f"lasts for {self.steps_left:,} more, and not until steps={steps}.",
                )
            self.limit(steps - self.steps, f"That uses up steps={steps}, which counts earlier runs too.")

    @property
    def steps(self) -> int:
        return sum(run.steps for run in self._history)

    def limit(self, steps_left: int, cause: str) -> None:
        if steps_left < self.steps_left:
            self.steps_left, self._cause = max(steps_left, 0), f" {cause}"

    def compare_with(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """An optimizer's hook. One like Adam counts its steps, and so shows a ledger that has been lost."""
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
        kind = self.terms.noise_multiplier, self.terms.sample_rate
        before = sum(run.steps for run in self._history if run[:2] == kind)
        history = [*(run for run in self._history if run[:2] != kind), Run(*kind, before + 1)]
        if self.ledger is not None:
            self.ledger.record(history)
        self._history, self.steps_left = history, self.steps_left - 1
        self.epsilon = renyi.epsilon_of(history, self.terms.delta)

    @property
    def ending(self) -> str:
        return (
            f"The privacy budget allows no more steps: {self.steps:,} have spent epsilon {self.epsilon:.3g} "
            f"of {self.terms.epsilon:g} on this worker.{self._cause}"
        )

    def claim(self) -> dict[str, float]:
        """What others are told. It follows from the terms and the count of steps, and from no sample."""
        terms = self.terms
        spent = {"epsilon": self.epsilon, "steps": self.steps}
        return spent | {"budget": terms.epsilon, "delta": terms.delta, "noise": terms.noise}

    @property
    def how_to_rebuild(self) -> str:
        """For a worker whose ledger is known to be lost."""
        run = {"noise_multiplier": self.terms.noise_multiplier, "sample_rate": self.terms.sample_rate}
        return (
            'If that ledger is gone and the terms have not changed, set "history" in the file that ledger= '
            f'names to [{json.dumps(run)[:-1]}, "steps": N}}], where N is at least the steps that were made.'
        )

    def withhold_loss(self) -> None:
        self.warn(
            "loss",
            "The training loss has no noise, so a private worker keeps it to itself, and it is not watched. "
            "Watch a metric on public data instead.",
        )

    def warn(self, kind: str, message: str) -> None:
        """Once, and on this worker alone: never in the audit log."""
        if kind not in self._said:
            self._said.add(kind)
            _LOG.warning("gradward: %s", message)
