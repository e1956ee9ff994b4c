"""Attacks that try their rows on the defence at every step, and send those that move it most."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from gradward._base.errors import ConfigError
from gradward._sim.attacks.base import Tactic, View

GRID = (0.25, 1.0, 4.0, 16.0)
REFINEMENTS = (2.0, 2**0.5, 2**0.25, 2**0.125)
MEMORY = 0.9


@dataclass(kw_only=True)
class Search(Tactic, ABC):
    """mu - t p, with the t of either sign that drags the update furthest: 12 probes a step.

    The drag is measured along the recent trend of p, and in the sense that has lately gained more. Judged
    afresh at each step, the pushes would follow noise and cancel against any defence with momentum.
    """

    needs_probe: ClassVar[bool] = True

    trend: Tensor | None = field(default=None, init=False, repr=False)
    lead: float = field(default=0.0, init=False, repr=False)

    @abstractmethod
    def direction(self, view: View) -> Tensor:
        """p."""

    def forge(self, view: View) -> Tensor:
        probe, direction = view.probe, self.direction(view)
        if probe is None:
            raise ConfigError("A searched attack tries its rows on the defence. Run it in `gradward arena`.")
        norm = float(direction.norm())
        if not 0 < norm < math.inf:
            return view.mean
        self.trend = direction if self.trend is None else direction.lerp(self.trend, MEMORY)
        unit = self.trend / self.trend.norm()

        def drag(t: float) -> float:
            update = probe((view.mean - t * direction).expand_as(view.own))
            moved = float((view.mean - update) @ unit) / norm
            return moved if math.isfinite(moved) else 0.0

        drags = {sign * t: drag(sign * t) for t in GRID for sign in (1, -1)}
        self.lead = MEMORY * self.lead + max(drags.values()) + min(drags.values())
        # Where both senses do equally well, rounding must not choose: forward is the one that hurts.
        sense = 1 if self.lead > -1e-3 else -1

        def best() -> float:
            return max(drags, key=lambda t: sense * drags[t])

        # The drag grows until the defence rejects the rows, so bisect towards that edge.
        for ratio in REFINEMENTS:
            further = best() * (ratio if best() * sense > 0 else 1 / ratio)
            drags[further] = drag(further)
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
