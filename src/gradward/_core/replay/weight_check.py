"""Compares a gradient with its replay weight by weight, for optimizers that scale each weight's step.

Adam and its like give a full step to whoever alone touches a weight, however small the value. So a change far
within the tolerance, which is a share of the whole gradient's length, can control those weights.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch.optim import SGD, Optimizer

from gradward._core.replay.differences import gradient_norm
from gradward._core.replay.replayer import Replayer, ReplayRequest

_MARGIN = 4
_LAST_BIT = 2.0**-23  # Of float32, in which 16-bit values are summed too.
_PERTURBATIONS = 16
_MEAN_SQUARES = ("exp_avg_sq", "square_avg")  # As torch's Adam family and RMSprop keep them.


class WeightCheck:
    """Counts the weights at which a gradient differs from its replay by more than rounding explains.

    A parameter that none of `optimizers` holds is taken to have an adaptive one. `scales` are the other loss
    scales that a worker may have used, under which other values underflow.
    """

    def __init__(
        self,
        replayer: Replayer,
        optimizers: Sequence[Optimizer],
        tolerance: float,
        scales: Sequence[float] = (),
    ) -> None:
        self._replayer, self._optimizers, self._tolerance = replayer, optimizers, tolerance
        self._scales = scales

    def count(
        self, request: ReplayRequest, sent: Sequence[torch.Tensor], replay: Sequence[torch.Tensor], gap: float
    ) -> list[int]:
        """For each parameter, how many of its values differ by more than rounding explains at that weight.

        The two gradients are at the request's loss scale, and `gap` apart. Equal ones cost no further replay.
        """
        unexplained = self._beyond_tolerance(request, sent, replay) if gap else {}
        for other, slight in self._variants(request, max(self._tolerance, gap)) if unexplained else ():
            if other is None:
                unexplained = {}
                break
            for at, suspect in list(unexplained.items()):
                mine = _wide(replay[at])
                moved = (other[at] - mine).abs()
                suspect &= (sent[at] - mine).abs() > _MARGIN * moved
                if slight:
                    # The true gradient is zero there, as for a bias before BatchNorm, and the value is all
                    # rounding. Other hardware may make any amount more of that.
                    suspect &= _MARGIN * moved <= mine.abs()
                if not suspect.any():
                    del unexplained[at]
            if not unexplained:
                break
        return [int(unexplained[at].sum()) if at in unexplained else 0 for at in range(len(replay))]

    def _beyond_tolerance(
        self, request: ReplayRequest, sent: Sequence[torch.Tensor], replay: Sequence[torch.Tensor]
    ) -> dict[int, torch.Tensor]:
        """By parameter, where the change is large beside that weight's own gradients, now and so far."""
        typical = gradient_norm(replay) / math.sqrt(sum(part.numel() for part in replay))
        proportional, found = self._stepped_in_proportion(), {}
        for at, weight in enumerate(self._replayer.parameters):
            if id(weight) in proportional:
                continue
            size = _wide(replay[at]).abs() + request.scale * self._root_mean_square(weight)
            allowed = _MARGIN * ((self._tolerance + _LAST_BIT) * size + _LAST_BIT * typical)
            if (suspect := (_wide(sent[at]) - replay[at]).abs() > allowed).any():
                found[at] = suspect
        return found

    def _variants(
        self, request: ReplayRequest, size: float
    ) -> Iterator[tuple[list[torch.Tensor] | None, bool]]:
        """What an honest worker might have computed instead, and whether that is only by the last bits.

        The larger perturbations exceed what any arithmetic within the tolerance does, so they flip the same
        ReLUs.
        """
        for trial in range(_PERTURBATIONS):
            yield self._replayer.perturbed(request, trial, 2 * size), False
            yield self._replayer.perturbed(request, trial), True
            for scale in self._scales if trial == 1 else ():
                parts = self._replayer.gradient(replace(request, scale=scale))
                if parts is not None and math.isfinite(gradient_norm(parts)):
                    yield [_wide(part) * (request.scale / scale) for part in parts], True

    def _stepped_in_proportion(self) -> set[int]:
        """The parameters under SGD at one rate, which amplifies nothing."""
        groups = [group for each in self._optimizers if type(each) is SGD for group in each.param_groups]
        if len({float(group["lr"]) for group in groups}) > 1:
            return set()
        return {id(weight) for group in groups for weight in group["params"]}

    def _root_mean_square(self, weight: torch.Tensor) -> torch.Tensor | float:
        """What the optimizer divides this parameter's step by, if it tells."""
        for state in (each.state.get(weight, {}) for each in self._optimizers):
            for squares in map(state.get, _MEAN_SQUARES):
                if type(squares) is torch.Tensor and squares.shape == weight.shape:
                    return _wide(squares).to(weight.device).sqrt() if squares.is_floating_point() else 0.0
        return 0.0


def _wide(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
