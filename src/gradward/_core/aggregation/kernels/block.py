"""The arguments of the kernels: the rows to read, and what to compute from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch

from gradward._core.arrays import Floats, Indices, to_device

# "norms" is one squared length a row. The other two are square matrices with those on the diagonal.
Measure = Literal["norms", "distances", "products"]

SEGMENT = 256  # The columns that a sketch folds as one.
CELL_STEP = 8  # Segments start on whole vectors of cells.
# The values worth working on at once off the CPU, where each operation costs the host a launch.
DEVICE_PIECE = 1 << 24


@dataclass(frozen=True)
class Block:
    """Some rows of a matrix, not copied: `data[index]`, less `origin` where there is one."""

    data: torch.Tensor
    index: Indices
    origin: torch.Tensor | None = None

    @classmethod
    def whole(cls, data: torch.Tensor) -> Self:
        return cls(data, np.arange(len(data)))

    @property
    def width(self) -> int:
        return self.data.shape[1]

    def picked(self) -> torch.Tensor:
        """The rows as one tensor, which may be the caller's own memory: read only."""
        if np.array_equal(self.index, np.arange(len(self.data))):
            return self.data
        return self.data[to_device(self.index, self.data.device)]

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Block":
        """The block with an element-wise change made to the rows and to the origin."""
        origin = None if self.origin is None else change(self.origin)
        return Block(change(self.picked()), np.arange(len(self.index)), origin)


@dataclass(frozen=True)
class Mixing:
    """Weighted means of rows: output i is `weights[i] @ rows / divisors[i]`, plus the block's origin.

    `overflow_safe` is for true averages of float64 rows, where no wider type hides the rounding: the sum is
    kept from overflowing and the result from leaving the range of the values averaged.
    """

    weights: Floats
    divisors: Floats
    overflow_safe: bool = False


def sparse_rows(weights: Floats) -> tuple[Indices, Indices, Floats]:
    """A matrix in compressed sparse row form: where each row starts, the columns, and the values."""
    used = weights != 0
    starts = np.concatenate([[0], used.sum(1).cumsum()])
    return starts.astype(np.int64), used.nonzero()[1].astype(np.int64), weights[used].astype(np.float64)


@dataclass(frozen=True)
class Window:
    """An order statistic: down each column, the mean of the sorted values `low` to `high - 1`.

    With `nearest`, that mean is only a centre, and the result is the mean of that many values closest to it.
    Of two equally close values the lower is taken.
    """

    low: int
    high: int
    nearest: int | None = None


@dataclass(frozen=True)
class SketchMap:
    """A random linear map from rows to short sketches, which keeps products of rows on average.

    Segment j of a row is multiplied by the `signs` from `places[j, 0]` on, and added to the sketch's
    cells from `places[j, 1]` on, which is a multiple of `CELL_STEP`.
    """

    signs: torch.Tensor
    places: torch.Tensor
