"""Attacks that try their rows on the defence at every step, and send those that move it most."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from gradward._attacks.base import Tactic, View
from gradward._errors import ConfigError

GRID = (0.25, 1.0, 4.0, 16.0)
REFINEMENTS = (2.0, 2**0.5, 2**0.25, 2**0.125)
MEMORY = 0.9


@dataclass(kw_only=True)
class Search(Tactic, ABC):
    """mu - t p, with the t of either sign that drags the update furthest along p: 12 probes a step.

    The sign is the one that has lately gained more. Choosing it afresh each step would let noise, or the lag
    of a defence with momentum, flip it back and forth until the pushes cancel.
    """

    needs_probe: ClassVar[bool] = True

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
        unit = direction / norm

        def gain(t: float) -> float:
            update = probe((view.mean - t * direction).expand_as(view.own))
            moved = float((view.mean - update) @ unit) / norm * math.copysign(1, t)
            return moved if math.isfinite(moved) else -math.inf

        forward, backward = ({sign * t: gain(sign * t) for t in GRID} for sign in (1, -1))
        advantage = max(forward.values()) - max(backward.values())
        self.lead = MEMORY * self.lead + (advantage if math.isfinite(advantage) else 0.0)
        # Where both signs do equally well, rounding must not choose: forward is the one that hurts.
        gains = forward if self.lead > -1e-3 else backward
        # The gain grows with t until the defence rejects the rows, so bisect upwards for that edge.
        for ratio in REFINEMENTS:
            further = ratio * max(gains, key=gains.__getitem__)
            gains[further] = gain(further)
        return view.mean - max(gains, key=gains.__getitem__) * direction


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
