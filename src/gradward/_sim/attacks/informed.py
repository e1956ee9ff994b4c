"""Attacks that are built from the honest rows, or aimed in a direction that the attackers share."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradward._base.errors import ConfigError
from gradward._sim.attacks.base import Tactic, View, lengths
from gradward._sim.attacks.options import count, number


@dataclass(kw_only=True)
class InnerProduct(Tactic):
    """-e mu. By default e is 2(n - f)/f, twice what it takes to cancel the honest rows in a mean."""

    e: float | None = number(None)

    def forge(self, view: View) -> Tensor:
        return view.mean * -(2 * len(view.honest) / view.f if self.e is None else self.e)


@dataclass(kw_only=True)
class LittleIsEnough(Tactic):
    """mu - z sigma. The textbook z is near or below 0 on small clusters, so the default is fixed."""

    z: float = number(1.5)

    def forge(self, view: View) -> Tensor:
        return view.mean - self.z * view.std


@dataclass(kw_only=True)
class Mimic(Tactic):
    """A copy of honest row number `worker`."""

    worker: int = count(0, low=0)

    def forge(self, view: View) -> Tensor:
        if self.worker >= len(view.honest):
            raise ConfigError(
                f"mimic(worker={self.worker}) has nobody to copy: "
                f"the honest rows are numbered 0 to {len(view.honest) - 1}."
            )
        return view.honest[self.worker].clone()


@dataclass(kw_only=True)
class Aimed(Tactic):
    """A push along one unit vector, drawn from the seed and kept for the whole run.

    With `count`, the vector lies within that many coordinates from `first`, which may count from the end.
    """

    first: int = count(0)
    count: int | None = count(None, low=1)
    unit: Tensor | None = field(default=None, init=False, repr=False)

    def direction(self, view: View) -> Tensor:
        if self.unit is None:
            width = view.own.shape[1]
            first = self.first + width if self.first < 0 else self.first
            last = width if self.count is None else first + self.count
            if not 0 <= first < last <= width:
                raise ConfigError(
                    f"first={self.first} and count={self.count} reach outside the gradient. "
                    f"Choose coordinates among its {width}."
                )
            vector = torch.zeros(width)
            vector[first:last] = torch.randn(last - first, generator=self.generator()).sign()
            self.unit = (vector / math.sqrt(last - first)).to(view.own)
        return self.unit


@dataclass(kw_only=True)
class Targeted(Aimed):
    """A fixed direction, at `scale` times the honest rows' median norm."""

    scale: float = number(1.0)

    def forge(self, view: View) -> Tensor:
        return self.direction(view) * (self.scale * lengths(view.honest).median())


@dataclass(kw_only=True)
class FaintBias(Aimed):
    """Its own gradient plus a fixed direction at `scale` times that gradient's norm."""

    scale: float = number(0.02)

    def forge(self, view: View) -> Tensor:
        return view.own + self.direction(view) * (self.scale * lengths(view.own)[:, None])
