"""Worker momentum: a static rule sees each worker's running average instead of its latest row."""

from dataclasses import dataclass

import torch

from gradward._core.aggregation.rows import Layout, Rows
from gradward._core.arrays import Indices


@dataclass(frozen=True)
class Momentum:
    """One average for each worker, over the columns of `layout`. It starts from zero."""

    averages: torch.Tensor
    layout: Layout

    def rows(self, like: Rows) -> Rows:
        return Rows.of([self.averages], self.layout, like.total)


def advanced(before: Momentum | None, rows: Rows, workers: Indices, decay: float, scale: float) -> Momentum:
    """The averages after `workers` have sent `rows`, which are `scale` times too long."""
    dtype = torch.promote_types(rows.dtype, torch.float32)
    averages = torch.zeros((rows.n, rows.width), dtype=dtype, device=rows.device)
    if before is not None and before.layout.plan == rows.layout.plan:
        averages.copy_(before.averages)
    elif before is not None:
        # DDP regroups its buckets after the first step, which moves columns between ranks.
        for old, new in zip(before.averages, averages, strict=True):
            whole = new.new_zeros(rows.layout.whole_width)
            before.layout.put(old, whole)
            new.copy_(rows.layout.take(rows.total(whole)))
    for columns, block in rows.pieces():
        for worker in workers:
            averages[worker, columns].mul_(decay).add_(
                block.data[block.index[worker]], alpha=(1 - decay) / scale
            )
    largest = torch.finfo(dtype).max
    return Momentum(averages.clamp_(-largest, largest), rows.layout)
