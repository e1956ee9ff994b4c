"""Adaptive Byzantine attacks, which tune their gradients against the defence at every step."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from gradward._base.errors import ConfigError
from gradward._core import LONGEST, SLOW, Assessment, Detector, Rows
from gradward._sim.attacks.base import Tactic, View, norms_of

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


# A share of the signal level at which a worker is excluded. The sketch keys are unknown and the evidence
# lags, so a higher target gets the attackers excluded more often, and does no more harm.
TARGET_LEVEL = 0.7
FIRST_PUSH, GAIN, BACK_OFF = 0.08, 0.008, 0.85


@dataclass(kw_only=True)
class Adaptive(Tactic):
    """A white-box attack on `auto`: mu plus the largest bias that a private copy of the detector accepts.

    The copy has the real thresholds and a sketch key of its own. The bias is hidden under noise: each
    attacker's true noise less that of two steps ago. That cancels over time, so the whole allowance for drift
    goes to the bias; it does not repeat from step to step; and it is as long as the detector will credit,
    which widens the allowance. The bias points along sigma, as in `alie`.
    """

    detector: Detector | None = field(default=None, init=False, repr=False)
    noises: deque[Tensor] = field(default_factory=lambda: deque(maxlen=3), init=False, repr=False)
    push: float = field(default=FIRST_PUSH, init=False, repr=False)
    level: float = field(default=0.0, init=False, repr=False)

    def direction(self, view: View) -> Tensor:
        return -view.std

    def forge(self, view: View) -> Tensor:
        spread, direction = float(norms_of(view.honest - view.mean).median()), self.direction(view)
        if view.n < 3 or not 0 < spread * float(direction.norm()) < math.inf:
            return view.own
        self.noises.append(view.own - view.mean)
        noise = self.noises[-1] - self.noises[0] if len(self.noises) == 3 else self.noises[-1]
        noise = noise * (LONGEST * spread / norms_of(noise).clamp_min(1e-30))[:, None]
        push = self.push if self.level < BACK_OFF else 0.0
        rows = view.mean + noise + direction * (push * spread / float(direction.norm()))
        if rows.isfinite().all():
            self.level = max(float(each.level[-view.f :].max()) for each in self._observe(view, rows).signals)
            self.push *= math.exp(GAIN * max(TARGET_LEVEL - self.level, -1))
        return rows

    def _observe(self, view: View, forged: Tensor) -> Assessment:
        if self.detector is None:
            self.detector = Detector(
                view.n, iid=True, key=hashlib.sha256(f"guess {self.seed}".encode()).digest()
            )
        products = self.detector.products(forged.device).cpu().numpy()
        rows = Rows.of([torch.cat([view.honest, forged])])
        assessment = self.detector.assess(rows, np.arange(view.n), products)
        self.detector.learn(rows, assessment, view.step)
        return assessment


@dataclass(kw_only=True)
class AdaptiveReverse(Adaptive):
    """The white-box attack on `auto`, with a bias against the recent direction of training."""

    trend: Tensor | None = field(default=None, init=False, repr=False)

    def direction(self, view: View) -> Tensor:
        self.trend = view.mean if self.trend is None else view.mean.lerp(self.trend, SLOW)
        return -self.trend
