"""Maps DDP's buckets, which it regroups as it likes, to columns in the order of the model's parameters."""

import hashlib
from collections.abc import Iterable, Sequence

import torch

from gradward._core.aggregation.rows import Layout
from gradward._distributed.exchange import Exchange


class Columns:
    def __init__(self, parameters: Iterable[torch.Tensor], exchange: Exchange) -> None:
        self._exchange = exchange
        self._runs: dict[int, tuple[int, int]] = {}
        self.width = 0
        for parameter in parameters:
            self._runs[id(parameter)] = (self.width, parameter.numel())
            self.width += parameter.numel()
        self._known: tuple[list[Layout], Layout] | None = None

    def of_bucket(self, parameters: Iterable[torch.Tensor]) -> Layout:
        return Layout(tuple(self._runs[id(parameter)] for parameter in parameters), self.width)

    def of_shard(self, buckets: Sequence[Layout]) -> Layout:
        """The columns that this rank owns: its share of each bucket."""
        if self._known is None or self._known[0] != buckets:
            runs = tuple(run for bucket in buckets for run in self._share(bucket))
            plan = hashlib.sha256(repr([bucket.runs for bucket in buckets]).encode()).hexdigest()
            self._known = list(buckets), Layout(runs, self.width, plan)
        return self._known[1]

    def _share(self, bucket: Layout) -> Iterable[tuple[int, int]]:
        shares = self._exchange.shares(sum(length for _, length in bucket.runs))
        skip, left = sum(shares[: self._exchange.rank]), shares[self._exchange.rank]
        for first, length in bucket.runs:
            taken = min(length - skip, left)
            if taken > 0:
                yield first + skip, taken
                left -= taken
            skip = max(0, skip - length)
