"""Which columns of the whole gradient one shard holds."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from gradward._aggregation.kernels.block import Indices


@dataclass(frozen=True)
class Layout:
    """A shard's columns, as `(first column in the whole gradient, length)` runs laid end to end."""

    runs: tuple[tuple[int, int], ...]
    whole_width: int

    @classmethod
    def whole(cls, width: int) -> Self:
        return cls(((0, width),), width)

    def take(self, vector: torch.Tensor) -> torch.Tensor:
        """This shard's part of a vector as wide as the whole gradient."""
        parts = [vector[first : first + length] for first, length in self.runs] or [vector[:0]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def find(self, columns: Indices) -> Indices:
        """Where in this shard those of the ascending `columns` lie that it holds, in ascending order."""
        found, offset = [columns[:0]], 0
        for first, length in self.runs:
            low, high = np.searchsorted(columns, [first, first + length])
            found.append(columns[low:high] - first + offset)
            offset += length
        return np.concatenate(found)
