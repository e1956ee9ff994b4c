"""Checks the framework's reduction itself, against what the ranks say they have put into it.

Sketches are linear, so the sketch of the result must be the sum of the ranks', up to rounding. And no value
of a tensor can be larger than the sum of the ranks' largest. The first test sees a small change of many
values, and the second a large change of one.
"""

import functools
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch

from gradward._base.errors import QuorumError
from gradward._core import (
    CELLS,
    Engine,
    Floats,
    Indices,
    OwnSummary,
    Spans,
    split_columns,
    tensor_sizes,
    to_device,
)

ATTEMPTS = 3  # Reductions in a row that may fail before the step is refused.
_CELLS = 16  # Enough to show a difference's length to within a factor of 3.
_TYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_SKETCH_ERROR = 4e-5  # Of the kernels' own sums, relative to the lengths.


class Receipt:
    """Sums up what one rank has put into a backward pass's reductions, and what it has got out of them."""

    def __init__(self, summary: OwnSummary, shared: int = 1) -> None:
        """`shared` ranks of a worker have the same tensors. Their lines are added up."""
        self._summary, self._shared = summary, shared
        self._sent, self._received = summary.line.new_zeros((2, CELLS + 2 * summary.tensors))
        self._types: set[torch.dtype] = set()

    def note_sent(self, own: torch.Tensor, spans: Spans | None, factor: torch.Tensor | float) -> None:
        """`own` is the summary of those `spans`, or of the whole, before they were multiplied by `factor`."""
        places = slice(len(self._sent)) if spans is None else self._summary.places(spans)
        sent = torch.cat([own[:CELLS], tensor_sizes(own[CELLS : len(self._sent) if spans is None else None])])
        self._sent[places] += (sent * factor).nan_to_num_(0, torch.inf, -torch.inf)

    def note_received(self, values: torch.Tensor, spans: Spans, divisor: float = 1) -> None:
        """`divisor` is what the reduction has divided the sum by."""
        self._types.add(values.dtype)
        self._received.index_add_(
            0, self._summary.places(spans), self._summary.summarise(values, spans), alpha=divisor
        )

    def line(self) -> torch.Tensor:
        """For `Receipts`. Its length depends on the model alone."""
        sent, received, count = self._sent, self._received, self._summary.tensors
        folded = (each[:CELLS].view(-1, _CELLS).sum(0) for each in (sent, received))
        length = torch.linalg.vector_norm(sent[CELLS:-count])
        return torch.cat(
            [
                *folded,
                length[None],
                sent[-count:],
                received[-count:] / self._shared,
                _flags(frozenset(self._types), sent.device),
            ]
        )

    def read(self, table: Floats) -> "Receipts":
        """`table` has every rank's `line`."""
        count = self._summary.tensors
        *parts, flags = split_columns(table, [_CELLS, _CELLS, 1, count, count, len(_TYPES)])
        sent, received, lengths, *largest = parts
        types = frozenset(compress(_TYPES, flags.sum(0) > 0))  # A pipeline's stages may differ in them.
        return Receipts(
            sent, received, lengths, largest[0], largest[1], _precision(types), len(table) * self._shared
        )


@dataclass(frozen=True)
class Receipts:
    """All ranks' receipts. Each table has a line for each rank."""

    sent: Floats
    received: Floats
    lengths: Floats  # Of what was sent.
    largest_sent: Floats
    largest_received: Floats
    precision: "_Precision"
    senders: int  # How many ranks the reduction has summed over.

    def wrong_results(self, width: int, shard_of: Indices | None = None) -> Indices | None:
        """None if the reduction is sound. Or else the ranks that it failed on, as far as that can be told.

        `shard_of` says which part of the result each rank has received, if not the whole.
        """
        n, precision = self.senders, self.precision
        with np.errstate(all="ignore"):
            length, largest = self.lengths.sum(), self.largest_sent.sum(0)
            # Values so large that their sum may overflow go in only where the guard has let them.
            if not (largest.max() < precision.largest / 2 and n * length < precision.longest):
                return None
            # Each of n additions may round, and the smallest values may underflow as they are divided.
            rounding, lost = (n + 1) * precision.eps, n * n * precision.smallest
            length += n * precision.shortest * width**0.5
            allowed = (rounding + _SKETCH_ERROR) * length + lost * width**0.5
            wrong = ~(self.largest_received <= (1 + rounding) * largest + lost).all(1)
            if shard_of is None:
                wrong |= ~(np.linalg.norm(self.received - self.sent.sum(0), axis=1) <= allowed)
                shard_of = np.zeros(len(self.sent), dtype=np.intp)
            # However an all-reduce rounds, it gives all ranks the same.
            copies = self.received[np.argsort(shard_of)].reshape(shard_of.max() + 1, -1, _CELLS)
            usual = np.sort(copies, 1)[:, (copies.shape[1] - 1) // 2]
            wrong |= ~(
                np.linalg.norm(self.received - usual[shard_of], axis=1) <= _SKETCH_ERROR * length + lost
            )
            adds_up = np.linalg.norm(usual.sum(0) - self.sent.sum(0)) <= allowed
        return np.flatnonzero(wrong) if wrong.any() or not adds_up else None


class _Precision(NamedTuple):
    """The worst among the types that were reduced."""

    eps: float
    smallest: float
    largest: float
    shortest: float  # The square of a smaller value may underflow, and so be missing from a length.
    longest: float  # Up to this length no sum of squares overflows.


@functools.cache
def _flags(dtypes: frozenset[torch.dtype], device: torch.device) -> torch.Tensor:
    return to_device(np.array([each in dtypes for each in _TYPES], dtype=np.float64), device)


@functools.cache
def _precision(dtypes: frozenset[torch.dtype]) -> _Precision:
    kinds = [torch.finfo(each) for each in dtypes or [torch.float64]]
    # A device may flush subnormal numbers to zero, except those of float16.
    smallest = max(kind.tiny * (kind.eps if kind.dtype == "float16" else 1) for kind in kinds)
    reach = (1e-153, 1e150) if dtypes == {torch.float64} else (1e-18, 1e16)
    return _Precision(max(kind.eps for kind in kinds), smallest, min(kind.max for kind in kinds), *reach)


def report_fault(engine: Engine, step: int, ranks: Indices, failures: int, remedy: str) -> None:
    """Raises `QuorumError` if that is too many `failures` in a row, unless the guard only watches."""
    roster, watching = engine.roster, engine.settings.action == "watch"
    where = f" on rank {roster.format_names(ranks)}" if 0 < len(ranks) < engine.n else ""
    found = f"At step {step}, the reduced gradient{where} was not the sum of what the ranks had sent"
    advice = "Check the network, the collective library and the ranks' memory."
    if failures >= ATTEMPTS and not watching:
        raise QuorumError(f"{found}, {failures} times running. No update was made. {advice}")
    remedy = "The guard only watches, so it is used as it is." if watching else remedy
    roster.emit("reduction_fault", step, f"{found}. {remedy} {advice}", ranks if where else ())
