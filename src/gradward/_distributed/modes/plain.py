"""The usual mode of a job with whole replicas: each rank aggregates its share of every gradient's columns."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradward._base.errors import GradwardError
from gradward._core import Engine, Layout, Outcome, Rows, StepInputs, first_columns
from gradward._distributed.exchange import Exchange, MetadataQueue
from gradward._distributed.job import Job
from gradward._distributed.modes.base import USUAL_GAPS, JobMode
from gradward._distributed.reducer import Reducer
from gradward._distributed.replicas.buffers import Buffers
from gradward._distributed.replicas.sync import ReplicaSync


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


class PlainMode(JobMode):
    """Exchanges the buckets all-to-all, has the guard judge whole gradients, and sends the update back.

    An adapter calls `submit` for each bucket and then `reduce`, which is `measure`, `judge` and `deliver`.
    The other modes for whole replicas replace some of those three.
    """

    usual_gaps: tuple[str, ...] = USUAL_GAPS
    reduces = True
    reducer: Reducer

    def __init__(
        self,
        job: Job,
        engine: Engine | None = None,
        *,
        topology: str | None = None,
        metadata: MetadataQueue | None = None,
        buffers: Buffers | None = None,
    ) -> None:
        """The parts that are given take the place of the usual ones."""
        super().__init__(job, engine, topology)
        self.exchange, model, settings = job.need_exchange(), job.model, self.engine.settings
        self.reducer = Reducer(
            job, self.guard, self.hooks, metadata or MetadataQueue(), first_columns(model.parameters.values())
        )
        if buffers is None and self.engine.n >= 3 and settings.rule.name != "mean":
            buffers = Buffers(self.exchange)
        buffers = None if settings.action == "watch" else buffers
        self.replicas = ReplicaSync(job, self.guard, self.hooks, self.reducer.liveness, buffers)
        self.columns = Columns(model.parameters.values(), self.exchange)
        self._buckets: list[Bucket] = []
        # Kept from step to step: fresh memory of this size costs more in page faults than the rule does.
        self._inboxes: list[torch.Tensor] = []

    def gaps(self) -> list[str]:
        return [*self.replicas.gaps(), *super().gaps()]

    def vouch(self, state_dict: Mapping[str, Any] | None) -> str:
        return self.replicas.vouch(state_dict)

    def before_sync(self) -> None:
        """Called when the model is called, before the framework shares its buffers."""

    def before_forward(self) -> None:
        """Called after that, just before the forward pass."""
        if torch.is_grad_enabled():
            self.reducer.note_gradients_so_far()

    def after_forward(self) -> None:
        """Called once the forward pass has returned."""

    def note_gradient(self, position: int) -> None:
        """Called when autograd has added to the gradient of the parameter at that position."""
        self.hooks.has_unguarded_gradients = True
        self.reducer.batches.reached.add(position)
        self.replicas.weights.reached.add(position)
        self.reducer.look_for_collectives()

    def submit(self, index: int, gradients: torch.Tensor, parameters: Iterable[torch.Tensor]) -> None:
        """Take a backward pass's next bucket."""
        if index == 0:
            self._buckets = []
        self._buckets.append(self.start_exchange(index, gradients, self.columns.of_bucket(parameters)))

    def reduce(self, *, regrouped: bool = True, divides_by_all: bool = True) -> list[torch.Tensor]:
        """The update for each bucket. If the step is refused, the buckets are zeroed and the error raised."""
        backward, self._buckets = BackwardPass(self._buckets, regrouped, divides_by_all), []
        del self._inboxes[len(backward.buckets) :]
        named = len(self.engine.roster.verdicts)
        try:
            with torch.no_grad(), self.reducer.liveness.waiting():
                for bucket in backward.buckets:
                    if bucket.arriving is not None:
                        bucket.arriving.wait()
                rows, absent = self.measure(backward), self.replicas.attendance.absent
                inputs = StepInputs(absent=absent, same_step=not absent and self.reducer.is_accumulating())
                outcome = self.judge(backward, rows, inputs)
                self.replicas.after_step(outcome, len(self.engine.roster.verdicts) > named)
                return self.deliver(backward, outcome)
        except GradwardError as refusal:
            for bucket in backward.buckets:
                bucket.gradients.zero_()
            self.hooks.refusal = refusal
            raise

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
            leaving = [exchange.plain_mean(bucket.gradients, divisor) for bucket in buckets]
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
