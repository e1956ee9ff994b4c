"""Adaptive Byzantine attacks, which tune their gradients against the defence at every step."""

import math
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from gradward._base.errors import ConfigError, QuorumError
from gradward._core import Guard
from gradward._sim.attacks.base import Tactic, View, norms_of, unlogged
from gradward._sim.attacks.options import number

GRID = (0.25, 1.0, 4.0, 16.0)
REFINEMENTS = (2.0, 2**0.5, 2**0.25, 2**0.125)
MEMORY = 0.9


@dataclass(kw_only=True)
class Search(Tactic, ABC):
    """mu - t p, with the t of either sign that shifts the update furthest, from 12 probes of the defence.

    The shift is measured along the recent trend of p, and with the sign that has lately gained more. Chosen
    afresh at each step, the pushes would follow noise and cancel against any defence with momentum.
    """

    needs_probe: ClassVar[bool] = True

    trend: Tensor | None = field(default=None, init=False, repr=False)
    lead: float = field(default=0.0, init=False, repr=False)

    @abstractmethod
    def direction(self, view: View) -> Tensor:
        """p, the vector along which the attackers move away from mu."""

    def forge(self, view: View) -> Tensor:
        probe, direction = view.probe, self.direction(view)
        if probe is None:
            raise ConfigError(
                "A searched attack must be able to probe the defence. Run it in `gradward arena`."
            )
        norm = float(direction.norm())
        if not 0 < norm < math.inf:
            return view.mean
        self.trend = direction if self.trend is None else direction.lerp(self.trend, MEMORY)
        unit = self.trend / self.trend.norm()

        def shift(t: float) -> float:
            update = probe((view.mean - t * direction).expand_as(view.own))
            moved = float((view.mean - update) @ unit) / norm
            return moved if math.isfinite(moved) else 0.0

        shifts = {sign * t: shift(sign * t) for t in GRID for sign in (1, -1)}
        self.lead = MEMORY * self.lead + max(shifts.values()) + min(shifts.values())
        # Where both signs do equally well, rounding must not choose. The positive one does the harm.
        sense = 1 if self.lead > -1e-3 else -1

        def best() -> float:
            return max(shifts, key=lambda t: sense * shifts[t])

        # The shift grows until the defence rejects the gradients, so bisect towards that edge.
        for ratio in REFINEMENTS:
            further = best() * (ratio if best() * sense > 0 else 1 / ratio)
            shifts[further] = shift(further)
        return view.mean - best() * direction


@dataclass(kw_only=True)
class InnerProductSearch(Search):
    """-e mu, with e searched against the defence at every step."""

    def direction(self, view: View) -> Tensor:
        return view.mean


@dataclass(kw_only=True)
class LittleIsEnoughSearch(Search):
    """mu - z sigma, with z searched against the defence at every step."""

    def direction(self, view: View) -> Tensor:
        return view.std


# The bias starts at this share of the honest spread. It grows by RAISE at each step on which the attackers'
# own guard keeps them all in, and shrinks by LOWER at any other.
FIRST_PUSH, RAISE, LOWER = 0.08, 1.005, 0.97
TREND_MEMORY = 0.98


@dataclass(kw_only=True)
class Adaptive(Tactic):
    """A white-box attack on `auto`: mu plus `margin` times the largest bias that a private guard keeps in.

    That guard has keys of its own. The bias is hidden under noise, `cover` times as long as an honest
    gradient's: each attacker's true noise less that of two steps ago. That cancels over time, so the whole
    allowance for drift goes to the bias, and it does not repeat from step to step. The bias points along
    sigma, as in `alie`.
    """

    margin: float = number(1.0, low=0)
    cover: float = number(1.5, low=0)

    guard: Guard | None = field(default=None, init=False, repr=False)
    noises: deque[Tensor] = field(default_factory=lambda: deque(maxlen=3), init=False, repr=False)
    push: float = field(default=FIRST_PUSH, init=False, repr=False)

    def direction(self, view: View) -> Tensor:
        return -view.std

    def forge(self, view: View) -> Tensor:
        spread, direction = float(view.spread), self.direction(view)
        if view.n < 3 or not 0 < spread * float(direction.norm()) < math.inf:
            return view.own
        self.noises.append(view.own - view.mean)
        noise = self.noises[-1] - self.noises[0] if len(self.noises) == 3 else self.noises[-1]
        covered = view.mean + noise * (self.cover * spread / norms_of(noise).clamp_min(1e-30))[:, None]
        bias = direction * (self.push * spread / float(direction.norm()))
        if self._is_kept_in(view, covered + bias):
            self.push *= RAISE
            return covered + self.margin * bias
        self.push *= LOWER
        return covered + self.margin / 2 * bias

    def _is_kept_in(self, view: View, forged: Tensor) -> bool:
        with unlogged():
            if self.guard is None:
                sizes = {name: columns.stop - columns.start for name, columns in view.columns.items()}
                self.guard = Guard(view.n, iid=True, seed=self.seed % 2**64 + 1, parameters=sizes or None)
            try:
                excluded = self.guard.step(torch.cat([view.honest, forged])).excluded
            except QuorumError:
                return False
            for worker in self.guard.named:
                self.guard.pardon(worker)
        return all(int(worker) < len(view.honest) for worker in excluded)


@dataclass(kw_only=True)
class AdaptiveReverse(Adaptive):
    """The white-box attack on `auto`, with a bias against the recent direction of training."""

    trend: Tensor | None = field(default=None, init=False, repr=False)

    def direction(self, view: View) -> Tensor:
        self.trend = view.mean if self.trend is None else view.mean.lerp(self.trend, TREND_MEMORY)
        return -self.trend
