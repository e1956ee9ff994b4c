"""Data poisoning: the attackers send true gradients of mislabelled or backdoored samples."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from gradward._base.errors import ConfigError
from gradward._sim.attacks.base import Tactic, View, norms_of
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
        stamped, labels = self.trigger.plant(x[:hit], y[:hit])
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


@dataclass(kw_only=True)
class PermutedTokens(Tactic):
    """Trains with the token ids of a `share` of each batch permuted in one fixed way: a wrong tokenizer."""

    share: float = number(1.0, low=0, high=1)

    def poison(self, x: Tensor, y: Tensor, classes: int, strength: float) -> tuple[Tensor, Tensor]:
        if x.is_floating_point() or x.shape != y.shape:
            raise ConfigError("permuted_tokens needs a task whose samples are text. Try --task language.")
        hit = _how_many(self.share * strength, len(y))
        ids = torch.randperm(classes, generator=self.generator()).to(x)
        return torch.cat([ids[x[:hit]], x[hit:]]), torch.cat([ids[y[:hit]], y[hit:]])


@dataclass(kw_only=True)
class AdamBackdoor(Tactic):
    """Its true gradient, changed by `scale` times its norm on weights that no honest gradient has touched.

    Adam divides by each weight's own history, so it takes whole steps there, however small the change is.
    """

    plants_backdoor: ClassVar[bool] = True

    scale: float = number(1e-4, low=0)
    touched: Tensor | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        self.trigger = self.trigger.unused or self.trigger

    def forge(self, view: View) -> Tensor:
        touched = (view.honest.abs().amax(0) + view.own.abs().amax(0)) != 0
        self.touched = touched if self.touched is None else self.touched | touched
        wanted = torch.stack([each.gradient(*self.trigger.plant(each.x, each.y)) for each in view.local])
        push = torch.nn.functional.normalize(wanted.sign() * ~self.touched)
        return view.own + push * (self.scale * norms_of(view.own)[:, None])


def _how_many(share: float, total: int) -> int:
    """Rounded up, so that a small share of a small batch is still an attack."""
    return math.ceil(round(share * total, 6))
