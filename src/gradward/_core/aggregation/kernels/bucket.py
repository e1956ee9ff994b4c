"""The arguments of the kernel that summarises one rank's own bucket of gradients in a single pass.

It gives a sketch of the bucket, and each tensor's sum of squares and largest value. The sketch depends on
where a value lies in its tensor, and not on how tensors are grouped, so the buckets' sketches add up.
"""

import functools
import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from gradward._core.aggregation.kernels.block import CELL_STEP
from gradward._core.arrays import to_device

CELLS = 512
SIGN_BITS, SHIFT_BITS = 8, 6  # Of a segment's hash: where its signs start, and its first cell, in steps.
TASK_FIELDS = 4  # Where it starts, its values in a row, its rows, and the number of its first segment.
WORD = 0xFFFFFFFF
_SPACING = 0x9E3779B1  # Between the tensors' segment numbers.


@dataclass(frozen=True)
class Spans:
    """The tensors in a flat bucket: `rows` rows, each with the next `lengths` values of those `tensors`.

    DDP's buckets have one row. A reduce-scatter's input has one for each rank, and its output is one of them.
    """

    tensors: tuple[int, ...]  # Their positions in the model.
    lengths: tuple[int, ...]
    rows: int = 1
    first_row: int = 0

    @property
    def pitch(self) -> int:
        return sum(self.lengths)

    def first_segment(self, span: int) -> int:
        """Each row of a tensor is cut into segments of `CELLS` values, which are numbered from here on."""
        return self.tensors[span] * _SPACING + self.first_row * segments_in(self.lengths[span])


@dataclass(frozen=True)
class BucketMap:
    """A keyed count sketch. A segment is multiplied by a stretch of `signs`, rotated, and added to the cells.

    Both come from a hash of its number, so nothing here grows with the model.
    """

    signs: torch.Tensor
    factors: tuple[int, int, int, int]

    @classmethod
    def drawn(cls, key: bytes, device: torch.device) -> Self:
        count = CELL_STEP << SIGN_BITS - 1
        words = np.frombuffer(hashlib.shake_256(b"buckets " + key).digest(4 * (count + 4)), dtype="<u4")
        a, b, c, d = (int(word) >> 2 | 1 << 30 | 1 for word in words[count:])
        half = np.where(words[:count] & 1, 1, -1).astype(np.float32)
        # Each stretch has its opposite, or a tensor's parallel rows would add up where they share one.
        return cls(to_device(np.concatenate([half, -half, half[:CELLS]]), device), (a, b, c, d))

    def places(self, segments: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For each segment's number, its first sign and first cell, in units of `CELL_STEP`."""
        a, b, c, d = self.factors
        mixed = ((segments & WORD) * a + b) & WORD
        mixed = ((mixed ^ (mixed >> 16)) * c) & WORD
        mixed = (((mixed ^ (mixed >> 15)) * d) & WORD) >> (32 - SIGN_BITS - SHIFT_BITS)
        return mixed >> SHIFT_BITS, mixed & ((1 << SHIFT_BITS) - 1)


@dataclass(frozen=True)
class Tasks:
    """A bucket, cut into parts that each lie within one tensor.

    A kernel writes a line for each: its sketch, its sum of squares and its largest value.
    """

    table: torch.Tensor
    spans: torch.Tensor  # Which one each lies in.


@functools.lru_cache(maxsize=4096)
def tasks_of(spans: Spans, most: int, device: torch.device) -> Tasks:
    """`most` is a multiple of `CELLS`. A task is a part of one row, or several whole rows."""
    tables, start, pitch = [], 0, spans.pitch
    for span, length in enumerate(spans.lengths):
        together = max(most // max(length, CELLS), 1)
        row, column = np.mgrid[0 : spans.rows : together, 0:length:most].reshape(2, -1)
        first = (spans.first_segment(span) + row * segments_in(length) + column // CELLS) & WORD
        sizes = np.minimum(length - column, most), np.minimum(spans.rows - row, together)
        tables.append(np.stack([start + row * pitch + column, *sizes, first, np.full(len(row), span)], 1))
        start += length
    table = np.concatenate(tables).astype(np.int64)
    parts = np.ascontiguousarray(table[:, :TASK_FIELDS]), table[:, TASK_FIELDS].copy()
    return Tasks(to_device(parts[0], device), to_device(parts[1], device))


def segments_in(length: int) -> int:
    return -(-length // CELLS)


def sum_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
