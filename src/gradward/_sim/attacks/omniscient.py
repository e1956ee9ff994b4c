"""Byzantine attacks that know the honest gradients, or push in a direction that the attackers share."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradward._base.errors import ConfigError
from gradward._sim.attacks.base import Tactic, View, norms_of
from gradward._sim.attacks.options import choice, count, number


@dataclass(kw_only=True)
class InnerProduct(Tactic):
    """Inner product manipulation (IPM): -e mu.

    By default e is 2(n - f)/f, twice what it takes to cancel the honest gradients in a mean.
    """

    e: float | None = number(None)

    def forge(self, view: View) -> Tensor:
        return view.mean * -(2 * len(view.honest) / view.f if self.e is None else self.e)


@dataclass(kw_only=True)
class LittleIsEnough(Tactic):
    """A Little Is Enough (ALIE): mu - z sigma.

    The textbook z is near or below 0 on small clusters, so the default is fixed.
    """

    z: float = number(1.5)

    def forge(self, view: View) -> Tensor:
        return view.mean - self.z * view.std


@dataclass(kw_only=True)
class Mimic(Tactic):
    """A copy of honest gradient number `worker`."""

    worker: int = count(0, low=0)

    def forge(self, view: View) -> Tensor:
        if self.worker >= len(view.honest):
            raise ConfigError(
                f"mimic(worker={self.worker}) has nobody to copy: "
                f"the honest gradients are numbered 0 to {len(view.honest) - 1}."
            )
        return view.honest[self.worker].clone()


@dataclass(kw_only=True)
class FixedDirection(Tactic):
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
class Targeted(FixedDirection):
    """A fixed direction, at `scale` times the honest gradients' median norm."""

    scale: float = number(1.0)

    def forge(self, view: View) -> Tensor:
        return self.direction(view) * (self.scale * norms_of(view.honest).median())


@dataclass(kw_only=True)
class FaintBias(FixedDirection):
    """Its own gradient plus a fixed direction at `scale` times that gradient's norm."""

    scale: float = number(0.02)

    def forge(self, view: View) -> Tensor:
        return view.own + self.direction(view) * (self.scale * norms_of(view.own)[:, None])


@dataclass(kw_only=True)
class DistanceBounded(Tactic, ABC):
    """mu - g p, where p is the unit vector along sigma, mu or sign(mu), as `direction` says."""

    direction: str = choice("std", "mean", "sign")

    @abstractmethod
    def largest_step(self, deviations: Tensor, unit: Tensor) -> Tensor:
        """g, given the honest gradients minus mu."""

    def forge(self, view: View) -> Tensor:
        vector = view.std if self.direction == "std" else view.mean
        if self.direction == "sign":
            vector = vector.sign()
        unit = vector / norms_of(vector).clamp_min(torch.finfo(vector.dtype).tiny)
        return view.mean - self.largest_step(view.honest - view.mean, unit) * unit


@dataclass(kw_only=True)
class MinMax(DistanceBounded):
    """mu - g p, with the largest g that stays as close to each honest gradient as they are to each other."""

    def largest_step(self, deviations: Tensor, unit: Tensor) -> Tensor:
        # The squared distance to worker i is g^2 + 2 g along_i + |deviation_i|^2. Take the least root > 0.
        gram, along = deviations @ deviations.T, deviations @ unit
        room = _squared_distances(gram).max() - gram.diagonal()
        return ((along.square() + room).clamp_min(0).sqrt() - along).min()


@dataclass(kw_only=True)
class MinSum(DistanceBounded):
    """mu - g p, with the largest g whose summed squared distance to the honest ones is within theirs."""

    def largest_step(self, deviations: Tensor, unit: Tensor) -> Tensor:
        # That sum is a constant plus (n - f) times the squared distance to mu, for any point.
        return norms_of(deviations).max()


@dataclass(kw_only=True)
class FangTrim(Tactic):
    """Per coordinate, a value up to `b` times past the honest extreme that is opposite to mu."""

    b: float = number(2.0, low=1)

    def forge(self, view: View) -> Tensor:
        rising = view.mean > 0
        edge = torch.where(rising, view.honest.amin(0), view.honest.amax(0))
        far = torch.where(rising == (edge > 0), edge / self.b, edge * self.b)
        shares = torch.rand(view.own.shape, generator=self.generator(view.step)).to(view.own)
        return edge + shares * (far - edge)


@dataclass(kw_only=True)
class FangKrum(Tactic):
    """-l sign(mu), with the largest l that Krum picks, to within 5%. Failing any, the nearest miss."""

    def forge(self, view: View) -> Tensor:
        signs = view.mean.sign()
        unit = signs / norms_of(signs).clamp_min(1)
        gram, along = _gram(view), (view.honest @ unit).double()
        among = _squared_distances(gram).fill_diagonal_(torch.inf)
        norms = norms_of(view.honest).double()
        # Any longer, it is too far from every honest gradient for its Krum score to be the least.
        longest = norms.max() * (1 + 2 * view.n**0.5)
        tried: Tensor = longest * 0.95 ** torch.arange(256, dtype=torch.float64, device=unit.device)
        across = tried[:, None].square() + 2 * tried[:, None] * along + norms.square()

        nearest = max(1, view.n - view.f - 2)
        ours = _least(torch.cat([across, across.new_zeros(len(tried), view.f - 1)], 1), nearest)
        neighbours = [among.expand(len(tried), -1, -1), across[:, :, None].expand(-1, -1, view.f)]
        excess = ours - _least(torch.cat(neighbours, 2), nearest).amin(1)
        # Every length that wins ties at zero, and the first of them is the longest.
        return unit * -tried[excess.clamp_min(0).argmin()].to(unit.dtype)


def _gram(view: View) -> Tensor:
    deviations = view.honest - view.mean
    return (deviations @ deviations.T).double()


def _squared_distances(gram: Tensor) -> Tensor:
    return (gram.diagonal()[:, None] + gram.diagonal() - 2 * gram).clamp_min(0)


def _least(values: Tensor, count: int) -> Tensor:
    return values.topk(count, largest=False, sorted=False).values.sum(-1)
