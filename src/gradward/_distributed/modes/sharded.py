"""The mode of a job whose weights are sharded: each rank's shard is its share of the columns.

The framework wants each unit's result at once, but a unit is not the whole gradient. So it gets zeros, and
the update is added to the sharded gradients at the end of the backward pass, when all evidence is in.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gradward._base.errors import ConfigError, GradwardError
from gradward._base.torch_compat import count_gradient_hooks, local_tensor
from gradward._core import Layout, Outcome, Rows, StepInputs, values_at
from gradward._distributed.exchange import MetadataQueue
from gradward._distributed.job import Job
from gradward._distributed.modes.base import USUAL_GAPS, JobMode
from gradward._distributed.modes.streaming import Candidates, Stream, can_stream
from gradward._distributed.reducer import Reducer

# All ranks' gradients for one rank's shard are as large as the whole gradient. Beyond this they are not kept.
MOST_KEPT_BYTES = 1 << 30


@dataclass(frozen=True)
class Shard:
    """This rank's part of one parameter."""

    parameter: Any
    position: int  # Among the job's parameters.
    first: int  # Its first column in the whole gradient.
    length: int
    padded: int

    @property
    def gradient(self) -> torch.Tensor:
        return local_tensor(self.parameter.grad)


@dataclass
class _Reduction:
    """One call of the reduce-scatter."""

    inbox: torch.Tensor | None
    divisors: tuple[float, float, float]
    stock: torch.Tensor | None  # The framework's own result, for when the update must have its very bits.
    shards: list[Shard] = field(default_factory=list)
    blocks: list[torch.Tensor] = field(default_factory=list)  # One for each shard: its rows, or their sketch.
    candidates: Candidates | None = None
    watched: torch.Tensor | None = None  # Its part of `StepInputs.watched`, if the rows are not kept.


class ShardedMode(JobMode):
    """Takes the place of each unit's reduce-scatter, and adds the update when the backward pass ends.

    An adapter calls `begin_pass`, then for each unit `reduce_scatter` and `note_shard`, then `finish_pass`.
    """

    usual_gaps = USUAL_GAPS
    reduces = True
    reducer: Reducer

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.exchange, parameters = job.need_exchange(), job.model.parameters
        self.first_columns: dict[int, int] = {}  # Of this rank's shards, by id. The adapter fills it in.
        self.reducer = Reducer(job, self.guard, self.hooks, MetadataQueue(), self.first_columns)
        self._reductions: list[_Reduction] = []
        self._bypassed = False  # Some unit of this pass has gone through another reduce-scatter.
        self._inboxes: dict[int, torch.Tensor] = {}  # Fresh memory costs more than the rule does.
        self._large = sum(parameter.nbytes for parameter in parameters.values()) > MOST_KEPT_BYTES
        self._stream = Stream(self.engine.n) if self._large and can_stream(self.engine.settings) else None

    def vouch(self, state_dict: Mapping[str, Any] | None) -> str:
        raise ConfigError("Under FSDP each weight lives on one rank, so no majority can vouch for it.")

    def begin_pass(self) -> None:
        self._reductions, self._bypassed = [], False  # Left by a pass that ended in an error.
        self.reducer.note_gradients_so_far()

    def reduce_scatter(
        self, gradients: torch.Tensor, divisors: tuple[float, float, float], stock: Callable[[], torch.Tensor]
    ) -> None:
        """Take one unit's gradients. `stock` runs the framework's own reduction, and returns its result.

        `divisors` are what the framework divides by before the reduction, after it, and in all.
        """
        settings = self.engine.settings
        with self.reducer.liveness.waiting():
            if self._reductions:  # At once, so that few units' whole gradients are alive.
                self._split_by_shard(self._reductions[-1])
            plain = stock() if settings.action == "watch" or settings.rule.name == "mean" else None
            inbox = self._inbox(len(self._reductions), gradients)
            # The framework reuses the input once this stream has got past the call. Under NCCL only the
            # stream waits here, and the backward pass goes on.
            self.exchange.collect(gradients, inbox).wait()
        self._reductions.append(_Reduction(inbox, divisors, plain))

    def note_shard(self, shard: Shard) -> None:
        """Say which parameter comes next in the latest unit's gradients."""
        last = self._reductions[-1] if self._reductions else None
        if last and last.inbox is not None and sum(each.padded for each in last.shards) < last.inbox.shape[1]:
            last.shards.append(shard)
        else:
            self._bypassed = True

    def finish_pass(self, finish: Callable[[], None]) -> None:
        """Judge the pass, and add the update. `finish` is the framework's own end of it, which runs first."""
        try:
            finish()
            if reductions := self._reductions:
                with torch.no_grad(), self.reducer.liveness.waiting():
                    self._split_by_shard(reductions[-1])
                    self._deliver(reductions, self._judge(reductions))
        except GradwardError as refusal:
            self.hooks.refusal = refusal
            for shard in self._shards():
                shard.gradient.zero_()
            raise
        finally:
            self.hooks.has_unguarded_gradients |= self._bypassed
            self._reductions, self._bypassed = [], False

    def _shards(self) -> list[Shard]:
        return [shard for reduction in self._reductions for shard in reduction.shards]

    def _inbox(self, position: int, gradients: torch.Tensor) -> torch.Tensor:
        kept = self._inboxes.get(position)
        if kept is None or (kept.numel(), kept.dtype) != (len(gradients), gradients.dtype):
            kept = self.exchange.inbox_for(gradients)
            if not self._large:
                self._inboxes[position] = kept
        return kept

    def _split_by_shard(self, reduction: _Reduction) -> None:
        inbox, engine, reduction.inbox = reduction.inbox, self.engine, None
        if inbox is None:
            return
        lengths = [shard.padded for shard in reduction.shards]
        if sum(lengths) != inbox.shape[1]:
            raise ConfigError(
                "The model's parameters were replaced after protect(). Call it after loading them."
            )
        if reduction.divisors[0] != 1:
            inbox.mul_(reduction.divisors[0])
        parts = zip(inbox.split(lengths, 1), reduction.shards, strict=True)
        reduction.blocks = blocks = [block[:, : shard.length] for block, shard in parts]
        if self._stream is not None:
            layout = Layout(
                tuple((shard.first, shard.length) for shard in reduction.shards), engine.width or 0
            )
            reduction.watched = values_at(Rows.of(blocks, layout), engine.watched_columns())
            reduction.blocks = [self._stream.sketch(engine, block) for block in blocks]
            if engine.settings.action != "watch":
                reduction.candidates = self._stream.candidates(engine, blocks)

    def _judge(self, reductions: list[_Reduction]) -> Outcome:
        shards = self._shards()
        if any(count_gradient_hooks(shard.parameter) > 1 for shard in shards):  # One is the adapter's.
            raise ConfigError(
                "A gradient hook on a sharded parameter would run before the update is made. Remove it."
            )
        blocks = [block for reduction in reductions for block in reduction.blocks]
        runs = tuple((shard.first, block.shape[1]) for shard, block in zip(shards, blocks, strict=True))
        plan = hashlib.sha256(repr([shard.position for shard in shards]).encode()).hexdigest()
        layout = Layout(runs, self.engine.width or 0, plan)
        inputs = StepInputs(same_step=self.reducer.is_accumulating())
        if watched := [each.watched for each in reductions if each.watched is not None]:
            inputs = replace(inputs, sketched=True, watched=torch.stack(watched).sum(0))
        outcome = self.reducer.judge(Rows.of(blocks, layout, self.exchange.total), inputs)
        if outcome.update is not None:
            self.engine.keep_update(layout, outcome.update, outcome.scale)
        return outcome

    def _deliver(self, reductions: list[_Reduction], outcome: Outcome) -> None:
        engine, update = self.engine, outcome.update
        if outcome.skip and engine.settings.action != "watch":
            for shard in self._shards():
                shard.gradient.fill_(torch.inf)  # What makes every rank's scaler skip.
        elif update is None:
            for each in reductions:
                if each.stock is not None:
                    values = each.stock.div_(each.divisors[1])
                    _add(each.shards, values.split([shard.padded for shard in each.shards]), 1)
        else:
            if self._stream is None:
                sizes = [sum(shard.length for shard in each.shards) for each in reductions]
                updates = list(update.split(sizes))
            else:
                candidates = [each.candidates for each in reductions if each.candidates]
                updates = self._stream.pick(engine, outcome, candidates)
            for each, values in zip(reductions, updates, strict=True):
                parts = values.split([shard.length for shard in each.shards])
                _add(each.shards, parts, engine.n / each.divisors[2])


def _add(shards: Sequence[Shard], parts: Sequence[torch.Tensor], factor: float) -> None:
    for shard, part in zip(shards, parts, strict=True):
        gradient = shard.gradient
        gradient.add_(part[: shard.length].view(gradient.shape).to(gradient), alpha=factor)
