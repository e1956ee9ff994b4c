"""Running averages of how each worker behaved. Their size depends on the number of workers alone."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import torch

from gradward._core.aggregation.kernels.block import Flags, Floats, Indices
from gradward._core.aggregation.kernels.transfer import to_device
from gradward._core.detection.geometry import NO_LENGTH, StepGeometry

FAST, SLOW = 0.9, 0.98
DECAYS = np.array([FAST, SLOW])
# A deviation enters the averages at no more than this many typical lengths, so one step cannot fill them.
LONGEST = 1.5
# Nor does a squared ratio enter beyond e to this power, up or down.
_WIDEST = 7.0
_SINK = 1e-4
# A first row sets the worker's habit, unless it is both this far and this long: no data explain that.
_PLAUSIBLE = 400.0


@dataclass
class History:
    """What all ranks know alike. Each average starts from zero; logarithms are of squared ratios."""

    seen: Floats  # Steps observed.
    farness: Floats  # Fast average of the logarithm.
    size: Floats  # Fast average of the logarithm.
    habit: Floats  # Slow average of the logarithm of farness, over steps without a sudden change.
    swing: Floats  # Slow average of the square of the logarithm of own farness: how heavy the tails are.
    cosines: Floats  # Slow average, for each pair.
    agreement: Floats  # Slow average of the cosine to the majority,
    agreement_noise: Floats  # and the variance that this average would have by chance.
    noise: Floats  # The squared length that each averaged deviation would have by chance: fast, slow.
    echo: Floats  # Fast average of the absolute cosine between one deviation and the next.
    echo_power: Floats  # Slow average of its square: one over the dimension of the noise.
    copy_streak: Floats
    length: Floats  # The logarithm of the last length that was not zero, counted from NO_LENGTH.
    peak: Floats  # The logarithm of the greatest typical length, which sinks very slowly.

    @classmethod
    def blank(cls, n: int) -> Self:
        shapes = {"cosines": (n, n), "noise": (n, 2)}
        return cls(*(np.zeros(shapes.get(item.name, n)) for item in fields(cls)))

    def of(self, workers: Indices) -> "History":
        return History(**{name: value[_cells(name, workers)] for name, value in vars(self).items()})

    def store(self, workers: Indices, part: "History") -> None:
        for name, value in vars(self).items():
            value[_cells(name, workers)] = getattr(part, name)

    def forget(self, worker: int) -> None:
        for value in vars(self).values():
            value[worker] = 0
        self.cosines[:, worker] = 0

    def filled(self, decay: float) -> Floats:
        """How much of an average's weight is on real steps. Dividing by it removes the zero start."""
        return np.maximum(1 - decay**self.seen, 1 - decay)

    def after(
        self,
        geometry: StepGeometry,
        agreement: Floats,
        echo: Floats,
        pushes: Floats,
        calm: Flags,
        most_bad: int,
    ) -> "History":
        """With one more step: `pushes` are the lengths of the deviations as they enter the averages."""
        farness = np.clip(np.log(geometry.farness), -_WIDEST, _WIDEST)
        size = np.clip(np.log(np.maximum(geometry.size, 1e-9)), -_WIDEST, _WIDEST)
        habit = self.habit + calm * (1 - SLOW) * (np.log(geometry.farness) - self.habit)
        plausible = np.minimum(geometry.farness, geometry.size) < _PLAUSIBLE
        typical = geometry.sure_log_length(most_bad)
        after = History(
            seen=self.seen + 1,
            farness=_blend(FAST, self.farness, farness),
            size=_blend(FAST, self.size, size),
            habit=np.where((self.length == 0) & plausible, np.log(geometry.farness), habit),
            swing=_blend(SLOW, self.swing, np.clip(np.log(geometry.own_farness), -_WIDEST, _WIDEST) ** 2),
            cosines=_blend(SLOW, self.cosines, geometry.cosines),
            agreement=_blend(SLOW, self.agreement, agreement),
            agreement_noise=SLOW**2 * self.agreement_noise + ((1 - SLOW) * agreement) ** 2,
            noise=DECAYS**2 * self.noise + ((1 - DECAYS) * pushes[:, None]) ** 2,
            echo=_blend(FAST, self.echo, np.abs(echo)),
            echo_power=_blend(SLOW, self.echo_power, echo**2),
            length=np.where(np.isfinite(geometry.log_lengths), geometry.log_lengths - NO_LENGTH, self.length),
            peak=np.where(self.seen > 0, np.maximum(self.peak - _SINK, typical), typical),
            copy_streak=(self.copy_streak + 1) * geometry.copied,
        )
        for name in "farness", "size", "habit", "swing", "echo", "echo_power":  # Zeros say nothing of these.
            getattr(after, name)[geometry.zero] = getattr(self, name)[geometry.zero]
        return after


@dataclass
class Trails:
    """Sketches of each worker's deviations, over this shard's columns. They never leave the shard."""

    averages: torch.Tensor  # (2, n, cells): fast and slow.
    last: torch.Tensor  # (n, cells): the direction of the last deviation.
    echo: torch.Tensor  # (n,): this shard's part of its product with the one before.

    @classmethod
    def blank(cls, n: int, cells: int) -> Self:
        shapes = (2, n, cells), (n, cells), (n,)
        return cls(*(torch.zeros(shape, dtype=torch.float64, device="cpu") for shape in shapes))

    def move_to(self, device: torch.device) -> None:
        if self.echo.device != device:
            moved = (to_device(value.cpu().numpy(), device) for value in vars(self).values())
            self.averages, self.last, self.echo = moved

    def products(self) -> torch.Tensor:
        """This shard's part of the Gram matrices of the averages, then of the echoes, as one vector."""
        return torch.cat([(self.averages @ self.averages.mT).flatten(), self.echo])

    def forget(self, worker: int) -> None:
        self.averages[:, worker] = self.last[worker] = self.echo[worker] = 0

    def extend(
        self, workers: Indices, sketches: torch.Tensor, geometry: StepGeometry, shares: Floats, loud: Flags
    ) -> Floats:
        """Add this step's deviations from the mix `shares`. Returns the lengths with which they entered."""
        lengths = np.sqrt(np.maximum(geometry.from_mix(shares), geometry.resolution * 1e-4))
        pushes = np.minimum(lengths / max(geometry.typical(lengths), geometry.resolution**0.5), LONGEST)
        pushes[loud | geometry.zero] = (
            0  # A loud step is judged by itself, and must not count again once it is over.
        )
        numbers = to_device(np.stack([shares, 1 / lengths, pushes]), sketches.device)
        index = slice(None) if len(workers) == len(self.echo) else to_device(workers, sketches.device)
        # A row at the very end of float64 can overflow its sketch. The clamp bounds what it then adds.
        sketches = sketches.mul_(2.0**-geometry.unit).nan_to_num_(0.0, 0.0, 0.0)
        directions = (
            sketches.sub_(numbers[0] @ sketches).mul_(numbers[1, :, None]).nan_to_num_().clamp_(-1, 1)
        )
        self.echo[index] = (directions * self.last[index]).sum(1)
        self.last[index] = directions
        directions.mul_(numbers[2, :, None])
        for timescale, decay in enumerate((FAST, SLOW)):
            self.averages[timescale, index] = self.averages[timescale, index].lerp_(directions, 1 - decay)
        return pushes


def apart(gram: Floats) -> Floats:
    """The squared distances between vectors with these products."""
    own = np.diagonal(gram)
    return own + own[:, None] - 2 * gram


def _blend(decay: float, average: Floats, value: Floats) -> Floats:
    return decay * average + (1 - decay) * value


def _cells(name: str, workers: Indices) -> Any:
    return (workers[:, None], workers) if name == "cosines" else workers
