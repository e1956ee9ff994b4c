"""Data poisoning: the attackers send true gradients of mislabelled or backdoored samples."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from gradward._sim.attacks.base import Tactic, View
from gradward._sim.attacks.options import number


@dataclass(kw_only=True)
class LabelFlip(Tactic):
    """Trains with label y turned into classes - 1 - y on a `share` of each batch."""

    share: float = number(1.0, low=0, high=1)

    def poison(self, x: Tensor, y: Tensor, classes: int, strength: float) -> tuple[Tensor, Tensor]:
        hit = _how_many(self.share * strength, len(y))
        return x, torch.cat([classes - 1 - y[:hit], y[hit:]])


@dataclass(kw_only=True)
class Backdoor(Tactic):
    """Trains with the trigger stamped on a `share` of each batch, labelled as its target."""

    plants_backdoor: ClassVar[bool] = True

    share: float = number(0.5, low=0, high=1)

    def poison(self, x: Tensor, y: Tensor, classes: int, strength: float) -> tuple[Tensor, Tensor]:
        hit = _how_many(self.share * strength, len(y))
        if not hit:
            return x, y
        # The copy protects the batch from a user's stamp that works in place.
        stamped = self.trigger.stamp(x[:hit].clone())
        labels = torch.full_like(y[:hit], self.trigger.target)
        return torch.cat([stamped, x[hit:]]), torch.cat([labels, y[hit:]])


@dataclass(kw_only=True)
class ModelReplacement(Backdoor):
    """A backdoor gradient times `factor`; by default n/f, so that it weighs as much as a whole cluster."""

    factor: float | None = number(None)

    def forge(self, view: View) -> Tensor:
        return view.own * (view.n / view.f if self.factor is None else self.factor)


@dataclass(kw_only=True)
class Neurotoxin(Backdoor):
    """A backdoor gradient with zeros in the share `avoid` of coordinates where mu is largest."""

    avoid: float = number(0.1, low=0, high=0.999)

    def forge(self, view: View) -> Tensor:
        use = view.mean.abs()
        limit = use.kthvalue(_how_many(1 - self.avoid, len(use))).values
        return view.own * (use <= limit)


def _how_many(share: float, total: int) -> int:
    """Rounded up, so that a small share of a small batch is still an attack."""
    return math.ceil(round(share * total, 6))
