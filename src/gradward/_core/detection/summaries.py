"""Reduces each worker's gradient to the few numbers that the detector works on."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from itertools import pairwise

import numpy as np
import torch

from gradward._core.aggregation.kernels.bucket import CELLS as CELLS
from gradward._core.aggregation.rows import Layout, Rows
from gradward._core.arrays import Flags, Floats, Indices, to_device
from gradward._core.detection.geometry import dots
from gradward._core.detection.sketch import Sketcher

LARGEST_LOG = 750.0  # Beyond the logarithm of any float64, up or down.
_RANGES, _LEAST_RANGE = 16, 32
# A sum is all that crosses shards, so they send this power of their largest values. The root of the sum is
# exact on one shard, and on many it is too high by much the same factor for every worker.
_POWER = 4

# What each worker says of its batch: its tokens, its `Source` and how many samples that has, and a digest of
# the parameters that autograd reached. 0 stands for not known.
TOKENS, SOURCE, SAMPLES, REACHED = range(BATCH_FIELDS := 4)


class Source(IntEnum):
    """Where a worker's batches come from."""

    UNKNOWN = 0
    POOL = 1  # They are dealt at random from data that all workers share.
    OWN = 2  # A stream or files of its own, which may change at any time.


@dataclass(frozen=True)
class Summaries:
    """One step's gradients in brief, with a line for each worker. They are the same on every rank.

    Sizes are natural logarithms, without the loss scale. That of zero is minus infinity.
    """

    lengths: Floats
    directions: Floats  # The sketches, cut to a length of 1 or 0.
    tensors: Floats  # The length of each tensor, and then the largest value of each.
    watched: Floats  # The values at the weights that `adam` watches.
    batches: Floats
    refuted: Flags  # Whether the host has found that the summary does not fit the gradient.

    def of(self, workers: Indices) -> "Summaries":
        if len(workers) == len(self.lengths):
            return self
        return replace(self, **{each.name: getattr(self, each.name)[workers] for each in fields(self)})


def unit_sketches(sketches: Floats) -> Floats:
    """Each cut to a length of 1, or 0."""
    with np.errstate(all="ignore"):
        norms = np.sqrt(dots(sketches, sketches))
        units: Floats = sketches / norms[:, None]
        if (extreme := ~((norms > 1e-140) & (norms < 1e140))).any():
            lines = np.nan_to_num(sketches[extreme])
            lines /= np.abs(lines).max(1, keepdims=True).clip(5e-324)
            units[extreme] = lines / np.linalg.norm(lines, axis=1, keepdims=True).clip(1)
    return units


@functools.lru_cache(maxsize=8)
def column_ranges(width: int) -> dict[str, int]:
    """Named ranges of columns, which take the place of tensors when a guard was told of none."""
    edges = np.linspace(0, width, min(max(width // _LEAST_RANGE, 1), _RANGES) + 1).astype(int)
    return {f"columns {a} to {b - 1}": int(b - a) for a, b in pairwise(edges)}


def tensor_spans(layout: Layout, sizes: Mapping[str, int]) -> Iterator[tuple[int, int, int]]:
    """A shard's columns, cut where tensors end. Each span is its tensor's position, its start and its end."""
    ends, offset = np.cumsum(list(sizes.values())), 0
    for first, length in layout.runs:
        column = first
        while column < first + length:
            tensor = int(np.searchsorted(ends, column, side="right"))
            stop = min(first + length, int(ends[tensor]))
            yield tensor, offset + column - first, offset + stop - first
            column = stop
        offset += length


class Summariser:
    """Summarises one shard of all gradients, such that the shards' parts add up to the whole."""

    needs_distances = False  # Whether `read` uses the exact distances between the gradients.

    def __init__(self, key: bytes) -> None:
        self.sketcher = Sketcher(key, CELLS)
        self._spans: tuple[object, list[tuple[int, int, int, int]]] = None, []

    def part(self, rows: Rows, sizes: Mapping[str, int], watched: torch.Tensor | Indices) -> torch.Tensor:
        """A line for each worker. `watched` are the watched weights' columns, or already `values_at` them."""
        values = watched if isinstance(watched, torch.Tensor) else values_at(rows, watched)
        return torch.cat([self.sketcher(rows), self.tensor_sums(rows, sizes), values], 1)

    def read(self, table: Floats, rows: Rows, tensors: int, scale: float, batches: Floats) -> Summaries:
        """`table` is the sum of the parts. The lengths of `rows` have been measured."""
        directions, squares, powers, watched = np.split(table, np.cumsum([CELLS, tensors, tensors]), axis=1)
        with np.errstate(all="ignore"):
            logs = np.hstack([np.log(squares) / 2, np.log(powers) / _POWER]) - math.log(scale)
            lengths = rows.norms().log2() * math.log(2) - math.log(scale)
            # A tensor whose sum overflowed is no longer than the whole.
            logs = np.fmin(logs, lengths[:, None] + 1)
            watched = np.nan_to_num(watched / scale)
        return Summaries(lengths, unit_sketches(directions), logs, watched, batches, np.zeros(rows.n, bool))

    def tensor_sums(self, rows: Rows, sizes: Mapping[str, int]) -> torch.Tensor:
        """Each tensor's sum of squares, and then a power of its largest value."""
        sums = torch.zeros((2, len(sizes), rows.n), dtype=torch.float64, device=rows.device)
        if spans := self._spans_of(rows, sizes):
            kind = torch.promote_types(rows.dtype, torch.float32)
            parts = [rows.blocks[block][:, start:stop] for _, block, start, stop in spans]
            lengths = torch.stack([torch.linalg.vector_norm(part, dim=1, dtype=kind) for part in parts])
            highest, lowest = (
                torch.stack([end(part, 1) for part in parts]) for end in (torch.amax, torch.amin)
            )
            largest = torch.maximum(highest, -lowest)
            found = torch.stack([lengths.double() ** 2, largest.double() ** _POWER])
            tensors = to_device(np.array([span[0] for span in spans]), rows.device)
            sums.index_add_(1, tensors, found[:, :, to_device(rows.index, rows.device)])
        return sums.flatten(0, 1).T

    def _spans_of(self, rows: Rows, sizes: Mapping[str, int]) -> list[tuple[int, int, int, int]]:
        """`tensor_spans`, cut where blocks end too: the tensor, the block, and the columns within that."""
        widths = [block.shape[1] for block in rows.blocks]
        if self._spans[0] != (key := (rows.layout, widths)):
            ends, spans = np.cumsum(widths).tolist(), []
            for tensor, start, stop in tensor_spans(rows.layout, sizes):
                while start < stop:
                    block = int(np.searchsorted(ends, start, side="right"))
                    first, end = ends[block] - widths[block], min(stop, ends[block])
                    spans.append((tensor, block, start - first, end - first))
                    start = end
            self._spans = key, spans
        return self._spans[1]


def values_at(rows: Rows, columns: Indices) -> torch.Tensor:
    """Each gradient's values at those columns of the whole gradient, or zeros where this shard lacks one."""
    values = torch.zeros((rows.n, len(columns)), dtype=torch.float64, device=rows.device)
    if not len(columns) or not rows.layout.runs:
        return values
    firsts, lengths = np.array(rows.layout.runs).T
    order = np.lexsort([lengths, firsts])
    run = order[np.searchsorted(firsts[order], columns, side="right") - 1]
    within = columns - firsts[run]
    places = np.where(
        (within >= 0) & (within < lengths[run]), (np.cumsum(lengths) - lengths)[run] + within, -1
    )
    start, index = 0, to_device(rows.index, rows.device)
    for block in rows.blocks:
        if len(here := np.flatnonzero((places >= start) & (places < start + block.shape[1]))):
            slots, picked = to_device(np.stack([here, places[here] - start]), rows.device)
            values[:, slots] = block[:, picked][index].double()
        start += block.shape[1]
    return values
