"""The median of buffers, such as BatchNorm's statistics, which may be of any type."""

import torch

from gradward._core.aggregation.kernels.block import Indices
from gradward._core.aggregation.kernels.transfer import to_device


def carrier(dtype: torch.dtype) -> torch.dtype:
    """A type that holds the same values, and that every backend can send and torch can sort."""
    if dtype.is_floating_point:
        return dtype if dtype.itemsize > 1 else torch.float32
    if dtype == torch.bool:
        return torch.uint8
    return dtype if dtype in (torch.uint8, torch.int8, torch.int32) else torch.int64


def middle_row(rows: torch.Tensor, voters: Indices) -> torch.Tensor:
    if len(voters) < len(rows):
        rows = rows[to_device(voters, rows.device)]
    # The large buffers are constants such as masks, and sorting is slow on the CPU.
    if rows.is_cpu and all(torch.equal(row, rows[0]) for row in rows[1:]):
        return rows[0].clone()
    return rows.sort(0).values[(len(rows) - 1) // 2]  # NaN sorts last.
