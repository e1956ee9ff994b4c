"""Rows whose sums count only once they have been checked."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch

from gradward._core.aggregation.kernels.block import Measure, Mixing
from gradward._core.aggregation.rows import Rows
from gradward._core.arrays import Floats
from gradward._distributed.modes.verified.claims import Blocks, Change


class Checker(Protocol):
    def share(self, extra: torch.Tensor, into: Floats) -> None: ...

    def summed(self, over: Callable[[Blocks], Rows], kind: Measure, change: Change | None) -> Floats: ...

    def mixed(self, compute: Callable[[Blocks], torch.Tensor], vector: torch.Tensor) -> None: ...


@dataclass(frozen=True)
class CheckedRows(Rows):
    """Hands each sum and each mix to `checker`, as a function that any rank can apply to any shard."""

    checker: Checker = field(kw_only=True)

    def sharing_next_total(self, extra: torch.Tensor, into: Floats) -> Rows:
        self.checker.share(extra, into)
        return self

    def measure(self, kind: Measure, change: Change | None = None) -> Floats:
        return self.checker.summed(self._over, kind, change)

    def _vector(self, mixing: Mixing) -> torch.Tensor:
        vector = super()._vector(mixing)
        self.checker.mixed(lambda blocks: self._over(blocks)._vector(mixing), vector)
        return vector

    def _over(self, blocks: Blocks) -> Rows:
        """The same choice of rows, and the same stages, over other columns."""
        return replace(Rows.of(blocks), index=self.index, n=self.n, changes=self.changes)
