"""The NumPy types of per-worker numbers, their transfer to a device, and medians that pick a member."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]


def to_device(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    """A copy on `device`. From pageable memory, the host would wait for all the work queued before it."""
    tensor = torch.from_numpy(np.array(values, order="C"))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def transport_dtype(dtype: torch.dtype) -> torch.dtype:
    """A type that holds the same values, and that every backend can send and torch can sort."""
    if dtype.is_floating_point:
        return dtype if dtype.itemsize > 1 else torch.float32
    if dtype == torch.bool:
        return torch.uint8
    return dtype if dtype in (torch.uint8, torch.int8, torch.int32) else torch.int64


def median_row(rows: torch.Tensor, voters: Indices) -> torch.Tensor:
    """The lower median of the rows `voters`, by coordinate. It suits buffers of any type."""
    if len(voters) < len(rows):
        rows = rows[to_device(voters, rows.device)]
    # The large buffers are constants such as masks, and sorting is slow on the CPU.
    if rows.is_cpu and all(torch.equal(row, rows[0]) for row in rows[1:]):
        return rows[0].clone()
    return rows.sort(0).values[(len(rows) - 1) // 2]  # NaN sorts last.


def lower_median(values: Floats) -> float:
    """The middle value, or the lower of the middle two, so that the result is one of the values."""
    (ordered := values.copy()).sort()
    return float(ordered[(len(values) - 1) // 2])


def split_columns(table: Floats, widths: Iterable[int]) -> list[Floats]:
    """Views of the table's columns, that many at a time."""
    return [table[:, start:stop] for start, stop in pairwise(accumulate(widths, initial=0))]
