"""Byzantine faults that need no knowledge of the other workers: data corruption, free riding and noise."""

import math
from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradward._sim.attacks.base import Tactic, View, norms_of
from gradward._sim.attacks.options import count, number

SAME_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(kw_only=True)
class Scaling(Tactic):
    """Its own gradient times `factor`."""

    factor: float = number(-100.0)

    def forge(self, view: View) -> Tensor:
        return view.own * self.factor


@dataclass(kw_only=True)
class SignFlip(Tactic):
    """Minus its own gradient."""

    def forge(self, view: View) -> Tensor:
        return -view.own


@dataclass(kw_only=True)
class Noise(Tactic):
    """Its own gradient plus Gaussian noise of `scale` times that gradient's norm."""

    scale: float = number(200.0, low=0)

    def forge(self, view: View) -> Tensor:
        noise = torch.randn(view.own.shape, generator=self.generator(view.step)).to(view.own)
        spread = norms_of(view.own)[:, None] * (self.scale / math.sqrt(view.own.shape[1]))
        return view.own + spread * noise


@dataclass(kw_only=True)
class Corruption(Tactic):
    """A fault in a random `share` of each gradient's coordinates, and in at least one."""

    share: float = number(0.001, low=0, high=1)

    def places(self, view: View) -> Tensor:
        """(f, k) column numbers, distinct within a gradient."""
        width = view.own.shape[1]
        hits = max(1, round(self.share * width))
        generator = self.generator(view.step)
        # One place in each of `hits` stretches: distinct without the cost of shuffling every column.
        edges = torch.arange(hits + 1) * width // hits
        offsets = torch.randint(2**31, (view.f, hits), generator=generator) % edges.diff()
        return (edges[:-1] + offsets).to(view.own.device)


@dataclass(kw_only=True)
class NotFinite(Corruption):
    """Its own gradient with NaN and infinities in a `share` of the coordinates."""

    def forge(self, view: View) -> Tensor:
        places = self.places(view)
        values = view.own.new_tensor([math.nan, math.inf, -math.inf])
        return view.own.scatter(1, places, values[torch.arange(places.shape[1]) % 3].expand_as(places))


@dataclass(kw_only=True)
class BitFlip(Corruption):
    """Its own gradient with exponent bit `bit` (0 is the highest) flipped in a `share` of the coordinates."""

    bit: int = count(0, low=0, high=4)

    def forge(self, view: View) -> Tensor:
        places, size = self.places(view), view.own.element_size()
        flipped = view.own.gather(1, places).view(SAME_WIDTH[size]) ^ (1 << (8 * size - 2 - self.bit))
        return view.own.scatter(1, places, flipped.view(view.own.dtype))


@dataclass(kw_only=True)
class Zero(Tactic):
    """A gradient of zeros, as from a free rider."""

    def forge(self, view: View) -> Tensor:
        return torch.zeros_like(view.own)


@dataclass(kw_only=True)
class Stale(Tactic):
    """Its gradient of `age` attacking steps ago; by default, for ever the first."""

    age: int | None = count(None, low=1)
    past: deque[Tensor] = field(default_factory=deque, init=False, repr=False)

    def forge(self, view: View) -> Tensor:
        if self.age is not None or not self.past:
            self.past.append(view.own.clone())
        if self.age is not None and len(self.past) > self.age + 1:
            self.past.popleft()
        return self.past[0].clone()
