"""A rank's summary of its own gradient, made bucket by bucket on its device, and how all ranks read those."""

import functools
import math
from collections.abc import Collection

import numpy as np
import torch

from gradward._core.aggregation.kernels import bucket_kernels_for
from gradward._core.aggregation.kernels.bucket import CELLS, BucketMap, Spans
from gradward._core.aggregation.squares import LARGEST, SHIFT, SMALLEST, Squares
from gradward._core.arrays import Floats, Indices, to_device
from gradward._core.detection.adam import WATCHED
from gradward._core.detection.geometry import dots
from gradward._core.detection.summaries import Summaries, unit_sketches

_bucket_map = functools.lru_cache(maxsize=16)(BucketMap.drawn)


class OwnSummary:
    """Adds up the buckets of one backward pass. Nothing here waits for the device.

    `sizes` are those of the model's tensors, and `watched` the columns that `adam` watches.
    """

    def __init__(self, key: bytes, sizes: Collection[int], watched: Indices, device: torch.device) -> None:
        self.kernels, self._map, self.tensors = (
            bucket_kernels_for(device),
            _bucket_map(key, device),
            len(sizes),
        )
        # The sketch, each tensor's sum of squares, its largest value, and the watched values.
        self.line = torch.zeros(CELLS + 2 * len(sizes) + WATCHED, dtype=torch.float64, device=device)
        self._slots = np.flatnonzero(watched >= 0)
        if len(self._slots):
            ends = np.cumsum(list(sizes))
            self._holders = np.searchsorted(ends, watched[self._slots], side="right")
            self._offsets = watched[self._slots] - np.append(0, ends)[self._holders]

    def summarise(self, values: torch.Tensor, spans: Spans) -> torch.Tensor:
        return self.kernels.summarise(values, spans, self._map)

    def places(self, spans: Spans) -> torch.Tensor:
        """Where in the line each of the numbers that `summarise` gives belongs."""
        return _places(spans.tensors, self.tensors, self.line.device)

    def add(self, values: torch.Tensor, spans: Spans, divisor: float = 1) -> torch.Tensor:
        """Returns the bucket's own summary. `divisor` is what the framework has divided the values by."""
        summary = self.summarise(values, spans)
        if divisor != 1:
            summary *= divisor
            summary[CELLS : CELLS + len(spans.tensors)] *= divisor
        self.line.index_add_(0, self.places(spans), summary)
        if len(self._slots):
            here, span = np.nonzero(self._holders[:, None] == np.array(spans.tensors))
            row, column = np.divmod(self._offsets[here], np.array(spans.lengths)[span])
            sources = row * spans.pitch + np.cumsum([0, *spans.lengths])[span] + column
            if len(here):
                slots, picked = to_device(np.stack([self._slots[here], sources]), values.device)
                self.line[-WATCHED:].index_add_(0, slots, values[picked].double(), alpha=divisor)
        return summary


@functools.lru_cache(maxsize=4096)
def _places(tensors: tuple[int, ...], count: int, device: torch.device) -> torch.Tensor:
    lengths = CELLS + np.array(tensors)
    return to_device(np.concatenate([np.arange(CELLS), lengths, lengths + count]), device)


def tensor_sizes(sums: torch.Tensor) -> torch.Tensor:
    """From the tensors' sums of squares and then their largest values, their lengths and then the same.

    Where a sum has overflowed or underflowed, the largest value stands in for the length.
    """
    squares, largest = sums.view(2, -1)
    return torch.cat([squares.sqrt().nan_to_num_(0, 0).clamp_(min=largest), largest])


def whole_squares(lengths: Floats) -> Squares:
    """Each worker's squared length, from those of its tensors."""
    with np.errstate(over="ignore"):
        squares, shift = dots(lengths, lengths), np.zeros(len(lengths), dtype=np.int64)
        for lost, by in (squares >= LARGEST, SHIFT), (squares < SMALLEST, -SHIFT):
            if lost.any():
                squares[lost], shift[lost] = np.square(lengths[lost] * 2.0**-by).sum(1), by
    return Squares(squares, shift)


def read_own_summaries(lines: Floats, squares: Squares, scale: float, batches: Floats) -> Summaries:
    """`lines` are all workers', with their `tensor_sizes` in place of the sums."""
    with np.errstate(all="ignore"):
        logs = np.log(lines[:, CELLS:-WATCHED])
        logs -= math.log(scale)
        if not np.isfinite(values := lines[:, -WATCHED:] / scale).all():
            np.nan_to_num(values, copy=False)
    lengths = squares.log2() * math.log(2) - math.log(scale)
    return Summaries(
        lengths, unit_sketches(lines[:, :CELLS]), logs, values, batches, np.zeros(len(lines), bool)
    )
