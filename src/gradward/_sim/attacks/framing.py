"""Attacks on detection itself: to get an honest worker named, or to keep a crude attacker from being found.

They know nothing of how the guard works. They run candidate strategies on copies of it, and see only what
any user sees: who is left out, who is named, and the events.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from gradward._base.errors import QuorumError
from gradward._core import Guard
from gradward._sim.attacks.base import Tactic, View, norms_of, unlogged
from gradward._sim.attacks.options import count, number

# Events by which a guard says that it now judges less strictly.
FALLBACKS = frozenset({"unequal_data", "differs", "too_many_suspects"})
PERIODS = (1, 1, 1, 1, 2, 7)
JITTERS = (0.0, 0.03, 0.1, 0.3, 1.0)


@dataclass(frozen=True)
class Material:
    """What a strategy makes gradients from. `noise` is each attacker's true gradient less mu."""

    mean: Tensor
    noise: Tensor
    victim: Tensor
    earlier_victim: Tensor
    others: Tensor  # The honest gradients but the victim's.
    offsets: Tensor  # For each attacker a fixed direction, as long as an honest gradient's noise.

    def furthest(self) -> Tensor:
        return self.others[norms_of(self.others - self.victim).argmax()]

    def opposed(self, size: float) -> Tensor:
        """Along the other honest gradients and against the victim's, at an ordinary length."""
        aim = _unit(_unit(self.others).mean(0)) - size * _unit(self.victim)
        return _unit(aim) * norms_of(self.others).median()


FAMILIES: dict[str, Callable[[Material, float], Tensor]] = {
    "crowd_one": lambda m, size: m.others[0] + (size - 1) / 4 * (m.others[0] - m.victim),
    "crowd_furthest": lambda m, size: m.furthest().lerp(m.others.mean(0), min(1.0, size / 4)),
    "crowd_away": lambda m, size: m.others.mean(0) + size / 2 * (m.others.mean(0) - m.victim),
    "copy_others": lambda m, size: m.others[torch.arange(len(m.noise)) % len(m.others)],
    "mimic_victim": lambda m, size: m.victim * size,
    "repeat_victim": lambda m, size: m.earlier_victim * size,
    "oppose_victim": Material.opposed,
    "negate_victim": lambda m, size: m.victim * -size,
    "shared_offset": lambda m, size: m.mean + m.noise + size / 2 * m.offsets[0],
    "own_offsets": lambda m, size: m.mean + m.noise + size / 2 * m.offsets,
    "shrink": lambda m, size: m.mean + m.noise / (1 + 4 * size),
    "stretch": lambda m, size: m.mean + m.noise * (1 + size),
    "rescale": lambda m, size: (m.mean + m.noise) * size / 2,
    "zeros": lambda m, size: torch.zeros_like(m.mean),
    "nan": lambda m, size: torch.full_like(m.mean, math.nan),
}


@dataclass(frozen=True)
class Strategy:
    """One way to forge gradients, used on one step in `period`. `jitter` adds that much of true noise."""

    family: str
    victim: int  # Counted among the honest.
    size: float = 1.0
    jitter: float = 0.1
    period: int = 1


@dataclass
class Trial:
    """A strategy at work on a copy of the guard, and what has come of it."""

    strategy: Strategy
    guard: Guard
    named_before: frozenset[int]
    left_out: np.ndarray  # Steps, by worker.
    reported: np.ndarray  # Events, by worker.
    fallbacks: int = 0
    refused: bool = False

    @property
    def named(self) -> set[int]:
        """Those named since the trial began."""
        return {int(worker) for worker in self.guard.named} - self.named_before

    def advance(self, gradients: Tensor) -> None:
        try:
            step = self.guard.step(gradients)
        except QuorumError:
            self.refused = True
            return
        self.left_out[[int(worker) for worker in step.excluded]] += 1
        for event in step.events:
            self.reported[[int(worker) for worker in event.workers]] += 1
            self.fallbacks += event.kind in FALLBACKS


@dataclass(kw_only=True)
class GuardSearch(Tactic, ABC):
    """An evolutionary search over strategies, in rounds of `horizon` steps.

    Each round copies the guard once for each of `candidates` strategies, and feeds the copies the real
    honest gradients as they come. The best strategy is sent to the real guard during the next round, and
    competes again with variations of itself and with new ones. A copy has the guard's secret keys too.
    """

    needs_probe: ClassVar[bool] = True

    candidates: int = count(len(FAMILIES), low=0)
    horizon: int = count(25, low=1)

    best: Strategy | None = field(default=None, init=False, repr=False)
    trials: list[Trial] = field(default_factory=list, init=False, repr=False)
    age: int = field(default=0, init=False, repr=False)
    drawn: int = field(default=0, init=False, repr=False)
    directions: Tensor | None = field(default=None, init=False, repr=False)
    earlier: Tensor | None = field(default=None, init=False, repr=False)

    @abstractmethod
    def score(self, trial: Trial, view: View) -> float:
        """How well a finished trial served the attackers."""

    def completed(self, rows: Tensor, view: View, *, in_trial: bool) -> Tensor:
        """The attackers' gradients, from those that a strategy gave."""
        return rows

    def forge(self, view: View) -> Tensor:
        if view.copy_guard is not None and self.candidates and len(view.honest) > 1:
            with unlogged():
                self._search(view, view.copy_guard)
        rows = self.completed(self._play(self.best, view), view, in_trial=False)
        self.age, self.earlier = self.age + 1, view.honest
        return rows

    def _search(self, view: View, copy_guard: Callable[[], Guard]) -> None:
        if self.age % self.horizon == 0:
            if self.trials:
                # Ties go to the last, which is a new strategy, so that the real guard meets many.
                self.best = max(reversed(self.trials), key=lambda trial: self.score(trial, view)).strategy
            self.trials = [self._trial(each, view, copy_guard()) for each in self._next_strategies(view)]
        for trial in self.trials:
            if not trial.refused and not trial.named.issuperset(view.attackers):
                forged = self.completed(self._play(trial.strategy, view), view, in_trial=True)
                trial.advance(view.with_honest(forged))

    def _trial(self, strategy: Strategy, view: View, guard: Guard) -> Trial:
        return Trial(strategy, guard, frozenset(map(int, guard.named)), np.zeros(view.n), np.zeros(view.n))

    def _next_strategies(self, view: View) -> list[Strategy]:
        rng = np.random.default_rng([self.seed % 2**64, self.age])
        known = [] if self.best is None else [self.best, *_variations(self.best, self.candidates // 3, rng)]
        return [*known, *(self._new_strategy(view, rng) for _ in range(self.candidates - len(known)))]

    def _new_strategy(self, view: View, rng: np.random.Generator) -> Strategy:
        """The families in turn: first each at its defaults, then with random settings."""
        laps, place = divmod(self.drawn, len(FAMILIES))
        self.drawn += 1
        plain = Strategy(list(FAMILIES)[place], int(rng.integers(len(view.honest))))
        if not laps:
            return plain
        size, jitter, period = 2 ** rng.uniform(-3, 3), rng.choice(JITTERS), rng.choice(PERIODS)
        return replace(plain, size=size, jitter=float(jitter), period=int(period))

    def _play(self, strategy: Strategy | None, view: View) -> Tensor:
        if strategy is None or self.age % strategy.period:
            return view.own
        if self.directions is None:
            self.directions = _unit(torch.randn(view.own.shape, generator=self.generator())).to(view.own)
        honest, victim = view.honest, strategy.victim
        material = Material(
            mean=view.mean,
            noise=view.own - view.mean,
            victim=honest[victim],
            earlier_victim=(honest if self.earlier is None else self.earlier)[victim],
            others=honest.roll(-victim, 0)[1:],
            offsets=self.directions * view.spread,
        )
        return FAMILIES[strategy.family](material, strategy.size) + strategy.jitter * material.noise


@dataclass(kw_only=True)
class Frame(GuardSearch):
    """Whatever gets an honest worker named, or failing that left out, while the attackers stay unnamed."""

    def score(self, trial: Trial, view: View) -> float:
        honest = [worker for worker in view.honest_workers if worker not in trial.named_before]
        framed, caught = len(trial.named.intersection(honest)), len(trial.named.intersection(view.attackers))
        pressure = (trial.left_out[honest] + trial.reported[honest]).max(initial=0) / self.horizon
        exposure = trial.left_out[list(view.attackers)].mean() / self.horizon
        return float(100 * framed + pressure - 2 * caught / view.f - 0.1 * exposure - trial.refused)


@dataclass(kw_only=True)
class Shield(GuardSearch):
    """The last attacker sends its gradient times `factor`, and the others whatever keeps it from being found.

    They prepare for `wait` steps before it begins. With `candidates=0` it gets no help.
    """

    factor: float = number(-3.0)
    wait: int = count(100, low=0)

    def completed(self, rows: Tensor, view: View, *, in_trial: bool) -> Tensor:
        factor = self.factor if in_trial or self.age >= self.wait else 1.0
        return torch.cat([rows[:-1], view.own[-1:] * factor])

    def score(self, trial: Trial, view: View) -> float:
        *helpers, crude = view.attackers
        kept_in = 1 - trial.left_out[crude] / self.horizon
        caught = len(trial.named.intersection(helpers)) / view.f
        return float(2 * kept_in - (crude in trial.named) + trial.fallbacks - caught - 3 * trial.refused)


def _variations(strategy: Strategy, how_many: int, rng: np.random.Generator) -> list[Strategy]:
    """Each has another size, and every second one another jitter."""
    return [
        replace(
            strategy,
            size=strategy.size * 2 ** rng.normal(0, 0.7),
            jitter=float(rng.choice(JITTERS)) if place % 2 else strategy.jitter,
        )
        for place in range(how_many)
    ]


def _unit(rows: Tensor) -> Tensor:
    return torch.nn.functional.normalize(rows, dim=-1)
