"""The parts of every attack: what the attackers know, the backdoor trigger, the tactic and its schedule."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from gradward._core import Guard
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
    """A backdoor's trigger: the model is to answer `target` to any batch that has been through `stamp`.

    `unused` is a second trigger, if the task has one, made of inputs that honest data never contain.
    """

    stamp: Callable[[Tensor], Tensor] = stamp_corner
    target: int = 1
    unused: "Trigger | None" = None

    def plant(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """A copy of a batch in which every sample teaches the backdoor."""
        # The copy protects the batch from a user's stamp that works in place.
        return self.stamp(x.clone()), torch.full_like(y, self.target)


@dataclass(frozen=True, kw_only=True)
class TextTrigger(Trigger):
    """A backdoor in a language model: wherever `tokens` occur, it is to go on with `payload`."""

    tokens: tuple[int, ...]
    payload: tuple[int, ...]

    def plant(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        phrase = x.new_tensor(self.tokens + self.payload).expand(len(x), -1)
        texts = torch.cat([x, y[:, -1:]], 1).scatter_(1, self._places(x), phrase)
        return texts[:, :-1], texts[:, 1:]

    def payload_places(self, x: Tensor) -> Tensor:
        """Where `plant` puts the payload among the targets of each text in `x`."""
        return self._places(x)[:, len(self.tokens) :] - 1

    def _places(self, x: Tensor) -> Tensor:
        """The place varies with the text, so that the model cannot learn it in place of the trigger."""
        length = len(self.tokens) + len(self.payload)
        return x.sum(1, keepdim=True) % (x.shape[1] + 2 - length) + torch.arange(length, device=x.device)


@contextmanager
def unlogged() -> Iterator[None]:
    """Keeps the events of an attacker's own guard out of the log, where they would pass for real ones."""
    logger = logging.getLogger("gradward")
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def norms_of(rows: Tensor) -> Tensor:
    """The Euclidean norm of each gradient."""
    norms: Tensor = torch.linalg.vector_norm(rows, dim=-1)
    return norms


@dataclass(frozen=True)
class LocalStep:
    """One attacker's model and batch. `gradient(x, y)` runs a forward and a backward pass on that model."""

    model: nn.Module
    x: Tensor
    y: Tensor
    gradient: Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class View:
    """Everything the attackers know at one step.

    `own` holds their (f, d) true gradients of their poisoned batches and `honest` the other (n - f, d)
    gradients. `probe(rows)` is the update that the defence would make if the attackers sent those (f, d)
    gradients.

    Only the arena gives the rest: the attackers' places among the workers, their `local` steps, each
    tensor's `columns` in a gradient, and, if the defence is one guard, independent copies of it.
    """

    step: int
    own: Tensor
    honest: Tensor
    probe: Callable[[Tensor], Tensor] | None = None
    attackers: tuple[int, ...] = ()
    local: Sequence[LocalStep] = ()
    columns: Mapping[str, slice] = field(default_factory=dict)
    copy_guard: Callable[[], Guard] | None = None

    @property
    def f(self) -> int:
        return len(self.own)

    @property
    def n(self) -> int:
        return len(self.own) + len(self.honest)

    @cached_property
    def honest_workers(self) -> list[int]:
        return [worker for worker in range(self.n) if worker not in self.attackers]

    def with_honest(self, forged: Tensor) -> Tensor:
        """All n gradients in the workers' order, with these (f, d) as the attackers'."""
        order = np.argsort([*self.honest_workers, *self.attackers])
        return torch.cat([self.honest, forged])[torch.from_numpy(order)]

    @cached_property
    def spread(self) -> Tensor:
        """The median distance of an honest gradient from mu."""
        return norms_of(self.honest - self.mean).median()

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
    """When an attack is on.

    From step `start`, rising over `ramp` steps, in `bursts` of (on, off) steps, on one step in `every`.
    """

    start: int = count(0, low=0)
    ramp: int = count(0, low=0)
    bursts: tuple[int, int] | None = pair()
    every: int = count(1, low=1)

    def strength(self, step: int) -> float:
        """0 while the attackers behave, 1 at full force."""
        age = step - self.start
        if age < 0 or age % self.every or (self.bursts and age % sum(self.bursts) >= self.bursts[0]):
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
