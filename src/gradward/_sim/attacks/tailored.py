"""Attacks that go exactly as far as a distance test, trimming or Krum lets them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from gradward._sim.attacks.base import Tactic, View, lengths
from gradward._sim.attacks.options import choice, number


@dataclass(kw_only=True)
class WithinReach(Tactic, ABC):
    """mu - g p, where p is the unit vector along sigma, mu or sign(mu), as `direction` says."""

    direction: str = choice("std", "mean", "sign")

    @abstractmethod
    def reach(self, deviations: Tensor, unit: Tensor) -> Tensor:
        """g, given the honest rows minus mu."""

    def forge(self, view: View) -> Tensor:
        vector = view.std if self.direction == "std" else view.mean
        if self.direction == "sign":
            vector = vector.sign()
        unit = vector / lengths(vector).clamp_min(torch.finfo(vector.dtype).tiny)
        return view.mean - self.reach(view.honest - view.mean, unit) * unit


@dataclass(kw_only=True)
class MinMax(WithinReach):
    """mu - g p, with the largest g that is no further from any honest row than two honest rows are."""

    def reach(self, deviations: Tensor, unit: Tensor) -> Tensor:
        # The squared distance to row i is g^2 + 2 g along_i + |deviation_i|^2: take the least positive root.
        gram, along = deviations @ deviations.T, deviations @ unit
        room = _squared_distances(gram).max() - gram.diagonal()
        return ((along.square() + room).clamp_min(0).sqrt() - along).min()


@dataclass(kw_only=True)
class MinSum(WithinReach):
    """mu - g p, with the largest g whose summed squared distance to the honest rows is within theirs."""

    def reach(self, deviations: Tensor, unit: Tensor) -> Tensor:
        # That sum is a constant plus (n - f) times the squared distance to mu, for any point.
        return lengths(deviations).max()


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
        unit = signs / lengths(signs).clamp_min(1)
        gram, along = _gram(view), (view.honest @ unit).double()
        among = _squared_distances(gram).fill_diagonal_(torch.inf)
        norms = lengths(view.honest).double()
        # Beyond this length the row is too far from every honest row for any Krum score to be the least.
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
