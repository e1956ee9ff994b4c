"""An update for a step that has too few groups to outvote f bad ones. Groups cannot change without one."""

from collections.abc import Sequence

import numpy as np
import torch

from gradward._core.arrays import median_row

_COLUMNS = 1 << 18  # At a time, since sorting copies them.


class ShortSteps:
    def __init__(self, f: int) -> None:
        self._f = f
        self._last: torch.Tensor | None = None

    def remember(self, update: torch.Tensor) -> None:
        """Of a step that had its quorum."""
        self._last = update.clone()

    def is_possible(self, groups: int) -> bool:
        return groups > self._f or self._last is not None

    def update(self, means: Sequence[torch.Tensor]) -> torch.Tensor:
        """The median of 2f + 1 rows or more: the `means`, and the last update in place of those missing.

        So each value lies between honest groups' and the last update's. That update is used once, and zeros
        take its place after that.
        """
        filler, self._last = torch.zeros_like(means[0]) if self._last is None else self._last, None
        rows = [*means, *[filler] * (2 * self._f + 1 - len(means))]
        blocks = zip(*(row.split(_COLUMNS) for row in rows), strict=True)
        return torch.cat([median_row(torch.stack(block), np.arange(len(rows))) for block in blocks])
