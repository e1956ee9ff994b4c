"""The matrix that rules work on, whether whole or one shard of its columns.

A rule sorts down columns, sums across columns into something small, and mixes rows. Only the sum
crosses a shard, through `total`, so a rule written against `Rows` runs sharded or not. It must branch
only on values that came through `total`, or the ranks would take different paths.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch

from gradward._core.aggregation.kernels import Kernels, kernels_for
from gradward._core.aggregation.kernels.block import DEVICE_PIECE, SEGMENT, Block, Measure, Mixing, Window
from gradward._core.aggregation.squares import LARGEST, SHIFT, SMALLEST, Squares
from gradward._core.arrays import Flags, Floats, Indices, to_device

Total = Callable[[torch.Tensor], torch.Tensor]
Change = Callable[[Block], Block]

# Stages are never applied to the whole matrix, only to pieces of about this many values at a time.
_CPU_PIECE = 1 << 19
_LEAST_PIECE = 1 << 14


@dataclass(frozen=True)
class Layout:
    """Which columns of the whole gradient one shard holds.

    `runs` are `(first column in the whole gradient, length)`, laid end to end. `plan` tells one way of
    dividing the columns from another, and is the same on every shard.
    """

    runs: tuple[tuple[int, int], ...]
    whole_width: int
    plan: str = ""

    @classmethod
    def whole(cls, width: int) -> Self:
        return cls(((0, width),), width)

    def take(self, vector: torch.Tensor) -> torch.Tensor:
        """This shard's part of a vector as wide as the whole gradient."""
        parts = [vector[first : first + length] for first, length in self.runs] or [vector[:0]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def put(self, part: torch.Tensor, vector: torch.Tensor) -> None:
        """The reverse of `take`."""
        offset = 0
        for first, length in self.runs:
            vector[first : first + length] = part[offset : offset + length]
            offset += length

    def find(self, columns: Indices) -> Indices:
        """Where in this shard those of the ascending `columns` lie that it holds, in ascending order."""
        found, offset = [columns[:0]], 0
        for first, length in self.runs:
            low, high = np.searchsorted(columns, [first, first + length])
            found.append(columns[low:high] - first + offset)
            offset += length
        return np.concatenate(found)


@dataclass(frozen=True)
class RuleContext:
    """What a rule is told besides the rows. Vectors are as wide as the whole gradient, also on a shard."""

    f: int  # The most rows that may still be bad.
    senders: Indices  # The position, among all workers, of each row's sender.
    step: int = 0
    previous: torch.Tensor | None = None  # The last aggregate.
    reference: torch.Tensor | None = None  # A gradient computed on trusted data.
    weights: Floats | None = None  # What each row is worth, for the rules that take weights.

    def generator(self, seed: int) -> np.random.Generator:
        """Random numbers that are the same on every rank, and new at every step."""
        return np.random.default_rng([seed, self.step])


def _no_other_shards(part: torch.Tensor) -> torch.Tensor:
    return part


@dataclass(frozen=True)
class _Mix:
    """A pending change that replaces a block's rows by weighted means of them."""

    mixing: Mixing
    mix: Callable[[Block, torch.Tensor], None]

    def __call__(self, block: Block) -> Block:
        out = block.data.new_empty((len(self.mixing.weights), block.width), dtype=torch.float64)
        self.mix(block, out)
        return Block.whole(out)


@dataclass(frozen=True)
class Rows:
    """A lazy view of the workers' gradients, one in each row, over this shard's columns.

    It holds the rows `index` of `blocks` laid side by side, after `changes`, relative to `origin`. `total`
    sums a small tensor over all shards.
    """

    blocks: tuple[torch.Tensor, ...]
    layout: Layout
    total: Total
    kernels: Kernels
    index: Indices
    n: int
    changes: tuple[Change, ...] = ()
    origin: torch.Tensor | None = None
    _measured: dict[Measure, Squares] = field(default_factory=dict, repr=False)

    @classmethod
    def of(
        cls, blocks: Sequence[torch.Tensor], layout: Layout | None = None, total: Total = _no_other_shards
    ) -> Self:
        layout = layout or Layout.whole(sum(block.shape[1] for block in blocks))
        n = len(blocks[0])
        return cls(tuple(blocks), layout, total, kernels_for(blocks[0].device), np.arange(n), n)

    @classmethod
    def of_sketches(cls, sketches: torch.Tensor, width: int, squares: Squares) -> Self:
        """Stands in for gradients of that `width` and those lengths, of which no column is at hand."""
        return replace(cls.of([sketches], Layout((), width)), _measured={"norms": squares})

    @property
    def dtype(self) -> torch.dtype:
        dtype = self.blocks[0].dtype
        for block in self.blocks[1:]:
            dtype = torch.promote_types(dtype, block.dtype)
        return dtype

    @property
    def device(self) -> torch.device:
        return self.blocks[0].device

    @property
    def width(self) -> int:
        return sum(block.shape[1] for block in self.blocks)

    @property
    def is_whole(self) -> bool:
        """Whether there is no other shard."""
        return self.total is _no_other_shards

    def pieces(self, copied: bool = False) -> Iterator[tuple[slice, Block]]:
        """The rows, some columns at a time. `copied` says that the reader will make copies of them."""
        tallest = max(len(self.blocks[0]), self.n)
        # Working copies are float64, and a few of them are alive at once.
        budget = max(_LEAST_PIECE, sum(block.nbytes for block in self.blocks) // 320)
        budget = min(budget, _CPU_PIECE) if self.device.type == "cpu" else max(budget, DEVICE_PIECE)
        offset = 0
        for data in self.blocks:
            width = data.shape[1]
            in_place = not copied and not self.changes and self.kernels.reads_in_place(data)
            stride = SEGMENT * max(1, width if in_place else budget // tallest // SEGMENT)
            for start in range(0, width, stride):
                stop = min(start + stride, width)
                block = Block(data if stride >= width else data[:, start:stop], self.index)
                for change in self.changes:
                    block = change(block)
                columns = slice(offset + start, offset + stop)
                yield columns, block if self.origin is None else replace(block, origin=self.origin[columns])
            offset += width

    def sharing_next_total(self, extra: torch.Tensor, into: Floats) -> "Rows":
        """These rows, set to sum `extra` along with their next sum: one round trip, and one wait for it."""
        waiting = [extra]

        def total(part: torch.Tensor) -> torch.Tensor:
            if not waiting:
                return self.total(part)
            both = self.total(torch.cat([part.flatten(), waiting.pop()])).cpu()
            into[:] = both[part.numel() :].numpy()
            return both[: part.numel()].view(part.shape)

        return replace(self, total=total)

    # New rows from these. Nothing is computed until something is asked of them.

    def changed(self, change: Change, n: int) -> "Rows":
        return replace(self, changes=(*self.changes, change), n=n, _measured={})

    def select(self, keep: Indices) -> "Rows":
        if len(keep) == self.n and (keep[1:] > keep[:-1]).all():
            return self
        if self.changes:
            rows = self.changed(lambda block: Block(block.data, block.index[keep]), len(keep))
        else:
            rows = replace(self, index=self.index[keep], n=len(keep), _measured={})
        for kind, squares in self._measured.items():
            rows._measured[kind] = squares[keep] if kind == "norms" else squares[keep[:, None], keep]  # noqa: SLF001
        return rows

    def columns(self, wanted: Indices) -> "Rows":
        """A copy of the columns with those ascending numbers in the whole gradient."""
        mine = self.layout.find(wanted)
        parts = [torch.empty((self.n, 0), dtype=self.dtype, device=self.device)]
        for span, block in self.pieces():
            inside = to_device(mine[(mine >= span.start) & (mine < span.stop)], self.device)
            parts.append(Block(block.data[:, inside - span.start], block.index).picked().double())
        return Rows.of([torch.cat(parts, dim=1).double()], total=self.total)

    def around(self, origin: torch.Tensor) -> "Rows":
        """The same rows, with lengths and sums taken from `origin` instead of zero."""
        return replace(self, origin=origin, _measured={})

    def averages(self, weights: Floats) -> "Rows":
        """One row for each line of weights: the weighted mean."""
        return self._mixed(self._averaging(weights))

    def scaled(self, factors: Floats) -> "Rows":
        return self._mixed(Mixing(np.diag(factors), np.ones(self.n)))

    def _averaging(self, weights: Floats) -> Mixing:
        weights = weights.astype(np.float64)
        return Mixing(weights, weights.sum(1), overflow_safe=self.dtype == torch.float64)

    def _mixed(self, mixing: Mixing) -> "Rows":
        return self.changed(_Mix(mixing, self.kernels.mixer(mixing)), len(mixing.weights))

    # One vector from the rows, for this shard's columns.

    def empty_vector(self) -> torch.Tensor:
        return torch.empty(self.width, dtype=self.dtype, device=self.device)

    def average(self, weights: Floats | Flags) -> torch.Tensor:
        return self.mixed_vector(self._averaging(np.asarray(weights, dtype=np.float64)[None]))

    def average_of(self, chosen: Indices | Sequence[int]) -> torch.Tensor:
        weights = np.zeros(self.n)
        weights[chosen] = 1
        return self.average(weights)

    def weighted_sum(self, weights: Floats) -> torch.Tensor:
        """`origin + weights @ (rows - origin)`."""
        return self.mixed_vector(Mixing(weights[None], np.ones(1)))

    def mixed_vector(self, mixing: Mixing) -> torch.Tensor:
        """Every average and weighted sum is made here."""
        out, mix = self.empty_vector(), self.kernels.mixer(mixing)
        for columns, block in self.pieces():
            mix(block, out[None, columns])
        return out

    def window(self, span: Window) -> torch.Tensor:
        out, last = self.empty_vector(), self.changes[-1] if self.changes else None
        if isinstance(last, _Mix) and (both := self.kernels.mixed_window(last.mixing, span)):
            for columns, block in replace(self, changes=self.changes[:-1], origin=None).pieces():
                both(block, out[columns])
            return out
        for columns, block in self.pieces():
            self.kernels.window(block, span, out[columns])
        return out

    # Sums across all columns of all shards. Every rank gets the same numbers.

    def summed(
        self, part: Callable[[slice, Block], torch.Tensor], shape: tuple[int, ...], copied: bool = True
    ) -> Floats:
        mine = torch.zeros(shape, dtype=torch.float64, device=self.device)
        for columns, block in self.pieces(copied):
            mine += part(columns, block)
        return self.total(mine).cpu().numpy()

    def measure(self, kind: Measure, change: Callable[[torch.Tensor], torch.Tensor] | None = None) -> Floats:
        return self.summed(
            lambda _, block: self.kernels.measure(block.map(change) if change else block, kind),
            (self.n,) if kind == "norms" else (self.n, self.n),
            copied=change is not None,
        )

    def norms(self) -> Squares:
        """Squared lengths. One is finite exactly when its row is."""
        if "distances" in self._measured:
            return self._measured["distances"][np.diag_indices(self.n)]
        return self._squares("norms")

    def distances(self) -> Squares:
        """Squared distances between rows."""
        squares = self._squares("distances")
        value = squares.value.copy()
        np.fill_diagonal(value, 0)
        return Squares(value, squares.shift)

    def _squares(self, kind: Measure) -> Squares:
        if kind not in self._measured:
            value = self.measure(kind)
            shift = np.zeros(value.shape, dtype=np.int64)
            if self.dtype == torch.float64:
                for lost, change, by in (
                    (~(value < LARGEST), _shrink, SHIFT),
                    (value < SMALLEST, _grow, -SHIFT),
                ):
                    if lost.any():
                        value[lost], shift[lost] = self.measure(kind, change)[lost], by
            self._measured[kind] = Squares(value, shift)
        return self._measured[kind]


def _shrink(values: torch.Tensor) -> torch.Tensor:
    return values.double() * 2.0**-SHIFT


def _grow(values: torch.Tensor) -> torch.Tensor:
    # Two values whose difference is too small to square are either equal or within this bound.
    return values.double().clamp(-(2.0**-390), 2.0**-390).mul_(2.0**SHIFT)
