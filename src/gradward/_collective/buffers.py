"""Combines the ranks' buffers, such as BatchNorm's statistics, which DDP would copy from rank 0."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import torch

from gradward._aggregation.buffers import carrier, middle_row
from gradward._aggregation.kernels.block import Indices
from gradward._collective.exchange import ONE_ROUND, Exchange


def combine(
    exchange: Exchange,
    buffers: Iterable[torch.Tensor],
    voters: Indices,
    middle: Callable[[torch.Tensor, Indices], torch.Tensor] = middle_row,
) -> None:
    """Set each element to its lower median over `voters`: a value that one of them holds, of its own type."""
    alike: dict[torch.dtype, list[torch.Tensor]] = defaultdict(list)
    for buffer in buffers:
        if buffer.numel():
            # Through `data`, so that a backward pass that is still to come does not see a change.
            values = torch.view_as_real(buffer.data) if buffer.is_complex() else buffer.data
            alike[values.dtype].append(values)
    for dtype, tensors in alike.items():
        mine = torch.cat([tensor.flatten().to(exchange.device, carrier(dtype)) for tensor in tensors])
        if len(mine) * exchange.size <= ONE_ROUND:
            mine = middle(exchange.everyones(mine), voters)
        else:
            inbox = exchange.inbox_for(mine)
            exchange.collect(mine, inbox).wait()
            exchange.spread(middle(inbox, voters), inbox, mine).wait()
        for tensor, values in zip(tensors, mine.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(values.view(tensor.shape))
