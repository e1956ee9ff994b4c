"""What the owner of a shard says it has computed, and how far the rows' own sketches bear that out.

A doubt of 1 or more is no verdict. It only has the shard computed again, exactly, by every rank.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gradward._core.aggregation.kernels.block import Measure
from gradward._core.aggregation.rows import Rows
from gradward._core.arrays import Floats

Blocks = Sequence[torch.Tensor]
Change = Callable[[torch.Tensor], torch.Tensor]

_ROUNDING = 1e-11  # Of float64 sums, which other processors add in another order.
_STEPS_PER_ALARM = 1000  # At the least, for sketches whose errors are normal.
_DECAY = 0.98
_LEAST_SLACK = 1e-150  # Its square is still above zero.


@dataclass(frozen=True)
class Measurement:
    """Squared lengths, alone or on the diagonal of the squared distances."""

    over: Callable[[Blocks], Rows]  # The rows that were measured, over any columns of all ranks' gradients.
    kind: Measure
    change: Change | None
    parts: Floats  # What each owner says it got.

    def errors(self, sketches: Floats) -> Floats:
        """For each owner, the estimates over its claims, less one. Zero on average if they are true."""
        n, claimed = len(sketches), self.parts
        if self.change is not None:  # Not linear, so sketches tell nothing about it.
            return np.full(claimed.shape, np.inf)
        rows = self.over([torch.from_numpy(sketches.reshape(n, -1))])
        staged = torch.cat([block.picked() for _, block in rows.pieces()], dim=1)
        staged = staged.view(rows.n, n, -1).transpose(0, 1).contiguous()
        estimate = norms = np.einsum("ork,ork->or", staged.numpy(), staged.numpy())
        if self.kind != "norms":
            estimate = torch.cdist(staged, staged, compute_mode="donot_use_mm_for_euclid_dist").numpy() ** 2
            estimate[:, range(rows.n), range(rows.n)] = norms
        errors = (estimate - claimed) / (claimed + self._rounding(norms) ** 2 + _LEAST_SLACK**2)
        errors[~np.isfinite(estimate) & ~np.isfinite(claimed)] = 0
        return np.where(np.isfinite(errors) & ~(claimed < 0), errors, np.inf)

    def holds(self, owner: int, blocks: Blocks) -> bool:
        claimed, true = self.parts[owner], self.over(blocks).measure(self.kind, self.change)
        slack = self._rounding(true if self.kind == "norms" else np.diagonal(true))
        close = np.abs(np.sqrt(claimed) - np.sqrt(true)) <= slack
        return bool(np.where(np.isfinite(true), close, ~np.isfinite(claimed) & ~(claimed < 0)).all())

    def _rounding(self, norms: Floats) -> Floats:
        """What rounding can do to each length, or distance. For a distance that goes by the two lengths."""
        slack: Floats = _ROUNDING * np.where(np.isfinite(norms), np.sqrt(norms), 0)
        return 2 * slack if self.kind == "norms" else slack[..., None] + slack[..., None, :]


class Noise:
    """How wrong honest sketches may be: in one step, and on average, which shows a small lie that lasts."""

    def __init__(self, n: int) -> None:
        self.cells = max(256, min(2048, 8192 // n // 8 * 8))
        self.limit = math.sqrt(2 / self.cells) * math.sqrt(2 * math.log(n**3 * _STEPS_PER_ALARM))
        self._averages = np.zeros((n, n, n))

    def doubts(self, errors: Floats) -> Floats:
        doubts: Floats = np.abs(errors).reshape(len(errors), -1).max(1) / self.limit
        return doubts

    def lasting_doubts(self, errors: Floats) -> Floats:
        self._averages += (1 - _DECAY) * (np.clip(errors, -1, 1) - self._averages)
        return self.doubts(self._averages) / math.sqrt((1 - _DECAY) / (1 + _DECAY))

    def forget(self, owner: int) -> None:
        self._averages[owner] = 0


@dataclass(frozen=True)
class Mix:
    """The update, as a weighted sum of the rows."""

    compute: Callable[[Blocks], torch.Tensor]
    weights: Floats
    precision: float  # Of the gradients' type: relative,
    floor: float  # and absolute, near zero.

    def doubts(self, squares: Floats, width: int, sketches: Floats, update: Floats, away: Floats) -> Floats:
        """For each owner. `update` is its share's sketch, and `away` each row's squared distance to that.

        The sketches tie the update to the rows. The distances are exact, so no luck with the coin hides a
        large change.
        """
        used = np.flatnonzero(self.weights)
        weights, norms = self.weights[used], np.diagonal(squares, axis1=1, axis2=2)
        reach = (np.sqrt(norms[:, used]) @ np.abs(weights))[:, None]
        slack = 1.1 * (self.precision + _ROUNDING) * reach + max(math.sqrt(width) * self.floor, _LEAST_SLACK)
        linear = np.linalg.norm(update - np.tensordot(weights, sketches[used], 1), axis=1)[:, None] / slack

        # A row's squared distance to a weighted sum follows from the squared distances and lengths.
        apart = np.where(np.eye(len(norms), dtype=bool), 0, squares)[:, :, used]
        pulls, excess = apart @ weights, weights.sum() - 1
        spread, length = (pulls[:, used] @ weights)[:, None] / 2, (norms[:, used] @ weights)[:, None]
        expected = pulls - spread + excess * (length - norms)
        rounding = _ROUNDING * (pulls + spread + (abs(excess) + 1e-4) * (length + norms))
        distances = np.sqrt(away.T)
        exact = np.abs(away.T - expected) / (slack * (2 * distances + slack) + rounding)
        # Next to a huge row that is clipped, that is lost in rounding. The triangle's sides are not.
        sides = distances / (4 * (np.sqrt(norms) + reach + slack))
        doubts = np.maximum(linear, np.where(np.isfinite(norms), np.maximum(exact, sides), 0)).max(1)
        return np.where(np.isnan(doubts), np.inf, doubts)

    def holds(self, blocks: Blocks, update: torch.Tensor) -> bool:
        if not len(update):
            return True
        true, used = self.compute(blocks).double(), np.flatnonzero(self.weights)
        peaks = torch.cat(list(blocks), 1)[used.tolist()].abs().amax(1).double().cpu().numpy()
        slack = _ROUNDING * float(np.abs(self.weights[used]) @ peaks) + self.floor
        return bool(torch.isclose(update.double(), true, 2 * self.precision, slack, equal_nan=True).all())
