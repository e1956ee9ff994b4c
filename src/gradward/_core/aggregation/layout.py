"""Which columns of the whole gradient one shard holds."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from gradward._core.aggregation.kernels.block import Indices


@dataclass(frozen=True)
class Layout:
    """A shard's columns, as `(first column in the whole gradient, length)` runs laid end to end.

    `plan` tells one way of dividing the columns from another, and is the same on every shard.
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
