"""The all-to-all path for whole replicas: each rank aggregates its share of every gradient's columns."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradward._core import Engine, Layout, Outcome, Rows, StepInputs
from gradward._distributed.exchange import Exchange, MetadataQueue
from gradward._distributed.job import Job
from gradward._distributed.modes.replicated import ReplicatedMode
from gradward._distributed.replicas.buffers import Buffers


@dataclass(frozen=True)
class Bucket:
    """Some parameters' gradients, end to end, and this rank's columns of every rank's."""

    gradients: torch.Tensor
    layout: Layout
    inbox: torch.Tensor
    arriving: Any = None  # The work that fills the inbox.


@dataclass(frozen=True)
class BackwardPass:
    """All buckets of one backward pass, and what the framework says of it."""

    buckets: list[Bucket]
    regrouped: bool  # Whether the framework has settled the order of its buckets.
    divides_by_all: bool  # Whether ranks that have run out of data count in the mean.


class Columns:
    """Maps buckets, which the framework regroups as it likes, to columns in the order of the parameters."""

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


class PlainMode(ReplicatedMode):
    """Exchanges the buckets all-to-all, has the guard judge whole gradients, and sends the update back.

    It serves the static rules. `reduce` is `measure`, `judge` and `deliver`, and the other modes that need
    whole columns replace some of those three.
    """

    path = "all-to-all"

    def __init__(
        self,
        job: Job,
        engine: Engine | None = None,
        *,
        topology: str | None = None,
        metadata: MetadataQueue | None = None,
        buffers: Buffers | None = None,
    ) -> None:
        super().__init__(job, engine, topology=topology, metadata=metadata, buffers=buffers)
        self.exchange.direct = True
        self.columns = Columns(job.model.parameters.values(), self.exchange)
        self._buckets: list[Bucket] = []
        # Kept from step to step: fresh memory of this size costs more in page faults than the rule does.
        self._inboxes: list[torch.Tensor] = []

    def submit(self, index: int, gradients: torch.Tensor, parameters: Sequence[torch.Tensor]) -> None:
        if index == 0:
            self._buckets = []
        self._buckets.append(self.start_exchange(index, gradients, self.columns.of_bucket(parameters)))

    def reduce(self, *, regrouped: bool = True, divides_by_all: bool = True) -> list[torch.Tensor]:
        backward, self._buckets = BackwardPass(self._buckets, regrouped, divides_by_all), []
        del self._inboxes[len(backward.buckets) :]
        named = len(self.engine.roster.verdicts)
        with self.reducing([bucket.gradients for bucket in backward.buckets]) as inputs:
            for bucket in backward.buckets:
                if bucket.arriving is not None:
                    bucket.arriving.wait()
            outcome = self.judge(backward, self.measure(backward), inputs)
            self.replicas.after_step(outcome, len(self.engine.roster.verdicts) > named)
            return self.deliver(backward, outcome)

    def start_exchange(self, index: int, gradients: torch.Tensor, layout: Layout) -> Bucket:
        """Start sending each rank its columns, while the backward pass goes on."""
        wanted = self.exchange.shares(len(gradients))[self.exchange.rank], gradients.dtype
        if [(kept.shape[1], kept.dtype) for kept in self._inboxes[index : index + 1]] != [wanted]:
            self._inboxes[index:] = [self.exchange.inbox_for(gradients)]
        inbox = self._inboxes[index]
        return Bucket(gradients, layout, inbox, self.exchange.collect(gradients, inbox))

    def measure(self, backward: BackwardPass) -> Rows:
        """The rows that the guard is to judge."""
        layout = self.columns.of_shard([bucket.layout for bucket in backward.buckets])
        return Rows.of([bucket.inbox for bucket in backward.buckets], layout, self.exchange.total)

    def judge(self, backward: BackwardPass, rows: Rows, inputs: StepInputs) -> Outcome:
        return self.reducer.judge(rows, inputs)

    def deliver(self, backward: BackwardPass, outcome: Outcome) -> list[torch.Tensor]:
        """Give every rank the whole update."""
        engine, exchange, buckets, update = self.engine, self.exchange, backward.buckets, outcome.update
        present = int(outcome.present.sum())
        divisor = engine.n if backward.divides_by_all else present
        if outcome.skip and engine.settings.action != "watch":
            leaving = []
            for bucket in buckets:
                bucket.gradients.fill_(torch.inf)  # What makes every rank's scaler skip.
        elif update is None:
            leaving = [exchange.all_reduce(bucket.gradients.mul_(1 / divisor)) for bucket in buckets]
        else:
            shares = update.split([bucket.inbox.shape[1] for bucket in buckets])
            leaving = [
                exchange.spread(share, bucket.inbox, bucket.gradients)
                for share, bucket in zip(shares, buckets, strict=True)
            ]
        for work in leaving:
            work.wait()
        for bucket in buckets if update is not None else ():
            engine.keep_update(bucket.layout, bucket.gradients, outcome.scale)
            if divisor != present:
                bucket.gradients.mul_(present / divisor)
        return [bucket.gradients for bucket in buckets]
