"""Checks what the owner of a shard claims to have computed: against sketches, and if need be exactly.

A *doubt* is a claim's error as a multiple of what honest sketches may show. A doubt of 1 or more names
nobody. It only triggers an audit, in which every rank computes the shard again.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gradward._core import Floats, Measure, Rows, Sketcher
from gradward._distributed.modes.verified.session import Session, digest
from gradward._distributed.replicas.digests import tensor_digest

Blocks = Sequence[torch.Tensor]
Change = Callable[[torch.Tensor], torch.Tensor]

_ROUNDING = 1e-11  # Of float64 sums, which other processors add in another order.
_STEPS_PER_ALARM = 1000  # At the least, for sketches whose errors are normal.
_DECAY = 0.98
_LEAST_SLACK = 1e-150  # Its square is still above zero.

_AUDIT_ROUNDING = 1e-9


@dataclass(frozen=True)
class StatisticsClaim:
    """The owners' claims of the gradients' squared lengths, alone or on the diagonal of squared distances."""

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
        """Whether `owner`'s claim is true of `blocks`, its shard of all gradients."""
        claimed, true = self.parts[owner], self.over(blocks).measure(self.kind, self.change)
        slack = self._rounding(true if self.kind == "norms" else np.diagonal(true))
        close = np.abs(np.sqrt(claimed) - np.sqrt(true)) <= slack
        return bool(np.where(np.isfinite(true), close, ~np.isfinite(claimed) & ~(claimed < 0)).all())

    def _rounding(self, norms: Floats) -> Floats:
        """What rounding can do to each length, or distance. For a distance that goes by the two lengths."""
        slack: Floats = _ROUNDING * np.where(np.isfinite(norms), np.sqrt(norms), 0)
        return 2 * slack if self.kind == "norms" else slack[..., None] + slack[..., None, :]


class SketchNoise:
    """Bounds the error of honest sketches: in one step, and on average, to show a small lasting lie."""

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
class UpdateClaim:
    """The claim that the update is this weighted sum of the gradients."""

    compute: Callable[[Blocks], torch.Tensor]
    weights: Floats
    precision: float  # Of the gradients' type: relative,
    floor: float  # and absolute, near zero.

    def doubts(
        self, squares: Floats, width: int, sketches: Floats, update: Floats, squared_gaps: Floats
    ) -> Floats:
        """One for each owner.

        `update` is the sketch of its share, and `squared_gaps` each gradient's squared distance to that
        share. The sketches tie the update to the gradients. The distances are exact, so no luck with the coin
        hides a large change.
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
        distances = np.sqrt(squared_gaps.T)
        exact = np.abs(squared_gaps.T - expected) / (slack * (2 * distances + slack) + rounding)
        # Next to a huge gradient that is clipped, rounding hides that. The triangle inequality still holds.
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


@dataclass(frozen=True)
class Evidence:
    """What this rank has sent, received and been told in a step, for an audit to check."""

    gradient: Sequence[Blocks]  # This rank's gradient, by owner.
    inboxes: Blocks
    measurements: Sequence[StatisticsClaim]
    sketcher: Sketcher
    sketches: Floats  # By sender, then by owner.
    mix: UpdateClaim | None = None
    update: Sequence[Blocks] = ()  # By owner.
    distances: Floats | None = None  # From the update, by sender, then by owner.


def audit(session: Session, owner: int, evidence: Evidence) -> None:
    """Have every rank compute one owner's shard again, exactly. Raises if the owner or a sender has lied.

    It costs as much traffic as half a step, so it runs only when a claim is doubted.
    """
    n = session.n
    session.audits += 1
    blocks = [
        session.gather_unchecked(part) if len(part) else part.new_empty((n, 0))
        for part in evidence.gradient[owner]
    ]
    if session.rank == owner:  # The owner is held to the gradients that it received at first.
        blocks = list(evidence.inboxes)
    mine = [digest(b"".join(tensor_digest(block[rank]) for block in blocks)) for rank in range(n)]
    session.compare_digests("the gradient that was sent", session.broadcast(b"".join(mine)))

    right = all(claim.holds(owner, blocks) for claim in evidence.measurements)
    session.vote("its share of the statistics", () if right else [owner])
    if evidence.mix is not None:
        right = evidence.mix.holds(blocks, torch.cat(list(evidence.update[owner])))
        session.vote("its share of the update", () if right else [owner])
    session.vote("the sketches of its gradient", _false_sketch_senders(owner, Rows.of(blocks), evidence))


def _false_sketch_senders(owner: int, rows: Rows, evidence: Evidence) -> list[int]:
    lengths = np.sqrt(rows.measure("norms"))
    error = np.abs(evidence.sketches[:, owner] - evidence.sketcher(rows).cpu().numpy()).max(1)
    # The sum of the absolute values bounds a cell's rounding, also where squares are too small for float64.
    peaks = sum(block.double().abs().sum(1) for block in rows.blocks)
    false = ~(error <= _AUDIT_ROUNDING * torch.as_tensor(peaks).cpu().numpy())
    if evidence.distances is not None:
        true = rows.around(torch.cat(list(evidence.update[owner]))).measure("norms")
        false |= ~np.isclose(evidence.distances[:, owner], true, _AUDIT_ROUNDING, 1e-300) & np.isfinite(true)
    return [int(rank) for rank in np.flatnonzero(false & np.isfinite(lengths))]
