"""Has ranks compute each other's gradients, and measures how far those are from what was sent.

A replay travels as a gradient does, so each rank compares its own columns, and an auditor has no say beyond
the values that it computes. Every rank calls each method at once, and gets the same answer.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from gradward._aggregation.kernels.block import Floats
from gradward._aggregation.layout import Layout
from gradward._aggregation.rows import Rows
from gradward._collective.ddp import Bucket
from gradward._collective.exchange import Exchange
from gradward._detection import blame
from gradward._replay import gaps
from gradward._replay.replayer import Job, Replayer


class Panel:
    """`job_of` describes a rank's step, and `lengths` are the logarithms of those of the rows."""

    def __init__(
        self,
        exchange: Exchange,
        replayer: Replayer,
        job_of: Callable[[int], Job],
        parameters: Mapping[str, torch.Tensor],
        buckets: Sequence[Bucket],
        layout: Layout,
        lengths: Floats,
    ) -> None:
        self._exchange, self._replayer, self._job_of = exchange, replayer, job_of
        self._parameters, self._buckets, self._layout, self._lengths = parameters, buckets, layout, lengths

    def check(self, targets: Mapping[int, int]) -> dict[int, float]:
        """Each auditor replays its target. Returns each target's gap."""
        replays = self._replays(targets.get(self._exchange.rank))
        for inbox, bucket in zip(replays, self._buckets, strict=True):
            for auditor, target in targets.items():
                inbox[auditor] -= bucket.inbox[target]
        apart = self._rows(replays).select(np.array(list(targets))).norms().log2()
        found = gaps.relative(apart, self._lengths[list(targets.values())])
        return dict(zip(targets.values(), found.tolist(), strict=True))

    def hear(self, suspect: int, jurors: Sequence[int]) -> Floats:
        """All jurors replay one suspect. Returns the gaps between all ranks' versions of its gradient."""
        return gaps.between(self._versions(suspect, jurors))

    def leeway(self, suspect: int, jurors: Sequence[int]) -> float:
        """The upper median of the jurors' figures, which lies between two honest ones."""
        mine = self._replayer.leeway(self._job_of(suspect)) if self._exchange.rank in jurors else 0.0
        said = self._exchange.everyones(
            torch.tensor([mine], dtype=torch.float64, device=self._exchange.device)
        )
        return float(np.sort(said.cpu().numpy()[list(jurors), 0])[len(jurors) // 2])

    def most_changed(self, suspect: int, witness: int) -> tuple[str, ...]:
        rows = self._versions(suspect, [witness])
        sizes = {name: each.numel() for name, each in self._parameters.items()}
        return blame.most_changed(rows, suspect, sizes, rows.average_of([witness]))

    def _versions(self, suspect: int, jurors: Sequence[int]) -> Rows:
        replays = self._replays(suspect if self._exchange.rank in jurors else None)
        for inbox, bucket in zip(replays, self._buckets, strict=True):
            inbox[suspect] = bucket.inbox[suspect]
        return self._rows(replays)

    def _rows(self, inboxes: list[torch.Tensor]) -> Rows:
        return Rows.of(inboxes, self._layout, self._exchange.total)

    def _replays(self, target: int | None) -> list[torch.Tensor]:
        """This rank's columns of every rank's replay. A rank with none sends NaN, which matches nothing."""
        gradient = None if target is None else self._replayer.gradient(self._job_of(target))
        parts, first = {}, 0
        for weight, part in zip(self._parameters.values(), gradient or (), strict=False):
            parts[first, weight.numel()] = _as_in_a_bucket(weight, part)
            first += weight.numel()
        rows = [
            torch.cat([parts[run] for run in bucket.layout.runs])
            if parts
            else torch.full_like(bucket.gradients, torch.nan)
            for bucket in self._buckets
        ]
        inboxes = [self._exchange.inbox_for(row) for row in rows]
        for work in [self._exchange.collect(row, inbox) for row, inbox in zip(rows, inboxes, strict=True)]:
            work.wait()
        return inboxes


def _as_in_a_bucket(weight: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """DDP keeps a gradient in the order of its weight's memory, which may be channels last."""
    if weight.is_contiguous():
        return gradient.reshape(-1)
    return torch.empty_like(weight).copy_(gradient).as_strided((weight.numel(),), (1,))
