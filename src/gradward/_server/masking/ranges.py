"""The fixed-point range of each part of a row.

It follows the groups' sums, which the server learns anyway, so no worker says anything of its own scale. It
follows their median, so a minority of the groups cannot move it beyond what honest ones show.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from gradward._server.secure_aggregation.fixed_point import MOST_EXPONENT

HEADROOM = 8  # In doublings, like all figures here.
_FAINT = 25  # Below the range. The one unit that stands for a gradient too small to encode is less.
_FIRST, _SEARCH, _DECAY = 8.0, 16.0, 0.25


@dataclass
class Ranges:
    """The trained parameters come first, and then the buffers."""

    levels: list[float]
    settled: bool = False  # A gradient has been seen that was not too small for the range.

    @classmethod
    def first(cls, parts: int) -> Self:
        return cls([_FIRST] * parts)

    @property
    def exponents(self) -> list[int]:
        exponents: list[int] = np.ceil(self.levels).astype(int).tolist()
        return exponents

    def follow(self, peaks: Sequence[Sequence[float]], buffers: Sequence[float]) -> None:
        """`peaks` has a line for each group. `buffers` is the least range that each buffer needs."""
        typical, old = np.sort(peaks, axis=0)[(len(peaks) - 1) // 2], np.array(self.levels)
        trained = len(old) - len(buffers)
        top = float(typical[:trained].max())
        # A parameter that is rarely used may at any step be as large as the largest is now.
        needed = np.maximum(typical * 2.0**HEADROOM, [*[top] * trained, *buffers])
        with np.errstate(divide="ignore"):
            wanted = np.log2(needed)
        new = np.maximum(wanted, old - _DECAY) if self.settled else np.where(needed, wanted, old - _SEARCH)
        new[trained:] = np.where(needed, new, old)[trained:]  # Zeros that stay zero say nothing.
        if self.settled and not top:  # Most are padding an epoch, and their gradients will be back.
            new[:trained] = old[:trained]
        self.levels = new.clip(-MOST_EXPONENT, MOST_EXPONENT).tolist()
        self.settled |= top > 2.0 ** float(np.ceil(old[:trained].max()) - _FAINT)
