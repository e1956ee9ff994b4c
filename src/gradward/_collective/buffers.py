"""Combines the ranks' buffers, such as BatchNorm's statistics, which DDP would copy from rank 0."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from gradward._aggregation.kernels.block import Indices
from gradward._aggregation.kernels.transfer import to_device
from gradward._collective.exchange import ONE_ROUND, Exchange


def combine(exchange: Exchange, buffers: Iterable[torch.Tensor], voters: Indices) -> None:
    """Set each element to its lower median over `voters`: a value that one of them holds, of its own type."""
    alike: dict[torch.dtype, list[torch.Tensor]] = defaultdict(list)
    for buffer in buffers:
        if buffer.numel():
            # Through `data`, so that a backward pass that is still to come does not see a change.
            values = torch.view_as_real(buffer.data) if buffer.is_complex() else buffer.data
            alike[values.dtype].append(values)
    for dtype, tensors in alike.items():
        mine = torch.cat([tensor.flatten().to(exchange.device, _carrier(dtype)) for tensor in tensors])
        if len(mine) * exchange.size <= ONE_ROUND:
            mine = _lower_median(exchange.everyones(mine), voters)
        else:
            inbox = exchange.inbox_for(mine)
            exchange.collect(mine, inbox).wait()
            exchange.spread(_lower_median(inbox, voters), inbox, mine).wait()
        for tensor, values in zip(tensors, mine.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(values.view(tensor.shape))


def _carrier(dtype: torch.dtype) -> torch.dtype:
    """A type that holds the same values, and that every backend can send and torch can sort."""
    if dtype.is_floating_point:
        return dtype if dtype.itemsize > 1 else torch.float32
    if dtype == torch.bool:
        return torch.uint8
    return dtype if dtype in (torch.uint8, torch.int8, torch.int32) else torch.int64


def _lower_median(rows: torch.Tensor, voters: Indices) -> torch.Tensor:
    if len(voters) < len(rows):
        rows = rows[to_device(voters, rows.device)]
    # The large buffers are constants such as masks, and sorting is slow on the CPU.
    if rows.is_cpu and all(torch.equal(row, rows[0]) for row in rows[1:]):
        return rows[0].clone()
    return rows.sort(0).values[(len(rows) - 1) // 2]  # NaN sorts last.
