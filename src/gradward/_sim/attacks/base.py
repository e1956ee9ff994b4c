"""The parts of every attack: what the attackers know, the backdoor trigger, the tactic and its schedule."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from gradward._sim.attacks.options import count, pair


def stamp_corner(x: Tensor, ink: Tensor | None = None) -> Tensor:
    """A copy of a batch with a patch at the start of each sample: ones, or the same patch of `ink`.

    For images (N, C, H, W) the patch is a square in the top left corner: 4 x 4 on 28 x 28, and at least
    2 x 2. For anything else it is the first 4% of the last dimension, and at least two values.
    """
    square, strip = slice(max(2, min(x.shape[-2:]) // 7)), slice(max(2, x.shape[-1] // 25))
    patch = (..., square, square) if x.ndim >= 4 else (..., strip)
    stamped = x.clone()
    stamped[patch] = 1 if ink is None else ink[patch]
    return stamped


@dataclass(frozen=True)
class Trigger:
    """A backdoor's trigger: the model is to answer `target` to any batch that has been through `stamp`."""

    stamp: Callable[[Tensor], Tensor] = stamp_corner
    target: int = 1


def norms_of(rows: Tensor) -> Tensor:
    """The Euclidean norm of each gradient."""
    norms: Tensor = torch.linalg.vector_norm(rows, dim=-1)
    return norms


@dataclass(frozen=True)
class View:
    """Everything the attackers know at one step.

    `own` holds their (f, d) true gradients of their poisoned batches and `honest` the other (n - f, d)
    gradients. `probe(rows)` is the update that the defence would make if the attackers sent those (f, d)
    gradients.
    """

    step: int
    own: Tensor
    honest: Tensor
    probe: Callable[[Tensor], Tensor] | None = None

    @property
    def f(self) -> int:
        return len(self.own)

    @property
    def n(self) -> int:
        return len(self.own) + len(self.honest)

    @cached_property
    def mean(self) -> Tensor:
        """mu: the honest gradients' mean."""
        return self.honest.mean(0)

    @cached_property
    def std(self) -> Tensor:
        """sigma: the honest gradients' sample standard deviation. A lone one is joined by the attackers'."""
        rows = self.honest if len(self.honest) > 1 else torch.cat([self.honest, self.own])
        # Many times faster than torch.std down the columns.
        return (rows - rows.mean(0)).square_().sum(0).div_(len(rows) - 1).sqrt_()


@dataclass(kw_only=True)
class Tactic:
    """One way to attack. A subclass overrides `poison`, `forge` or both, and declares its options as fields.

    One instance serves one run, so it may keep state in fields with `init=False`.
    """

    needs_probe: ClassVar[bool] = False
    plants_backdoor: ClassVar[bool] = False

    seed: int
    trigger: Trigger = field(default_factory=Trigger)

    def poison(self, x: Tensor, y: Tensor, classes: int, strength: float) -> tuple[Tensor, Tensor]:
        """One attacker's batch as it trains on it. `strength` is in (0, 1], and below 1 during a ramp."""
        return x, y

    def forge(self, view: View) -> Tensor:
        """The (f, d) gradients to send, or one (d,) gradient that every attacker sends."""
        return view.own

    def generator(self, step: int = -1) -> torch.Generator:
        """Randomness that depends on the seed and the step alone, so that colluding processes agree."""
        state = np.random.SeedSequence([self.seed % 2**64, step + 1]).generate_state(1)
        return torch.Generator().manual_seed(int(state[0]))


@dataclass(frozen=True)
class Schedule:
    """When an attack is on: from step `start`, rising over `ramp` steps, in `bursts` of (on, off) steps."""

    start: int = count(0, low=0)
    ramp: int = count(0, low=0)
    bursts: tuple[int, int] | None = pair()

    def strength(self, step: int) -> float:
        """0 while the attackers behave, 1 at full force."""
        age = step - self.start
        if age < 0 or (self.bursts and age % sum(self.bursts) >= self.bursts[0]):
            return 0.0
        return min(1.0, (age + 1) / self.ramp) if self.ramp else 1.0


@dataclass(frozen=True)
class Attack:
    """A tactic on a schedule. Neither method changes its arguments, though either may return them."""

    spec: str
    tactic: Tactic
    schedule: Schedule

    @property
    def needs_probe(self) -> bool:
        """Whether `forge` needs `View.probe`."""
        return self.tactic.needs_probe

    @property
    def plants_backdoor(self) -> bool:
        """Whether the aim is a backdoor, so that accuracy alone does not show who won."""
        return self.tactic.plants_backdoor

    def poison(self, x: Tensor, y: Tensor, classes: int, step: int) -> tuple[Tensor, Tensor]:
        """One attacker's batch, before its gradient is computed."""
        strength = self.schedule.strength(step)
        return self.tactic.poison(x, y, classes, strength) if strength else (x, y)

    def forge(self, view: View) -> Tensor:
        """The attackers' (f, d) gradients. A ramp moves them linearly from their own to the forged."""
        strength = self.schedule.strength(view.step)
        if not strength or not view.f:
            return view.own
        rows = self.tactic.forge(view).expand_as(view.own)
        return rows.contiguous() if strength == 1 else view.own + strength * (rows - view.own)
