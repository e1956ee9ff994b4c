"""The native path for sharded weights.

The framework frees each unit's gradient once it is reduced, so there is no second try. Each unit is
summarised, passes the `Gate`, and goes into the framework's own reduce-scatter with a weight from earlier
steps. If the judgement then finds that too much has got in, the step is dropped.
"""

from dataclasses import dataclass

import numpy as np
import torch

from gradward._core import Entry, Floats, Outcome, OwnSummary, Spans, StepInputs, lower_median
from gradward._distributed.job import Job
from gradward._distributed.modes.native.base import share_key, stepping
from gradward._distributed.modes.native.gate import Gate
from gradward._distributed.modes.native.receipts import Receipt, report_fault
from gradward._distributed.modes.sharded import ShardedMode, Unit


@dataclass(frozen=True)
class _Pass:
    """What is kept of a backward pass. None of it grows with the model's tensors."""

    summary: OwnSummary
    receipt: Receipt
    weights: Floats
    gate: Gate | None  # None if the guard only watches.


class NativeShardedMode(ShardedMode):
    """Leaves the reduction to the framework. A step on which nobody is weighted down has its very bits."""

    path = "native"
    _awaited: tuple[Spans, float]  # Of the latest unit's result: its tensors, and what it is divided by.

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._peers = job.replica.peers if job.replica else self.exchange
        with self.reducer.liveness.waiting():
            share_key(self.engine, self.exchange)
            self._shard_of = np.array(
                [int.from_bytes(each) for each in self._peers.all_gather_bytes(job.model.shard.to_bytes(4))]
            )
        self._is_first_copy = job.model.shard not in self._shard_of[: job.worker]
        self._pass: _Pass | None = None
        self._failures = 0  # Of the reduction, in a row.

    def gaps(self) -> list[str]:
        leak = "What a gradient adds before it is first left out: up to a typical one's length in that step."
        return [*[leak] * (self.engine.settings.action != "watch"), *super().gaps()]

    def begin_pass(self) -> None:
        self.zero_gradients()  # Of a pass that ended in an error, and so was never judged.
        super().begin_pass()

    def clear(self) -> None:
        super().clear()
        self._pass = None

    def take(self, unit: Unit) -> None:
        now = self._pass = self._pass or self._begin()
        model = self.job.model
        tensors, lengths = zip(*((shard.position, shard.padded) for shard in unit.shards), strict=True)
        spans, (before, after, in_all) = Spans(tensors, lengths, model.shards), unit.divisors
        own = now.summary.add(unit.gradients, spans, before)
        if now.gate is None:
            now.receipt.note_sent(own, spans, 1 / before)
        else:
            now.summary.kernels.scale(unit.gradients, factor := now.gate.factor(own, spans))
            now.receipt.note_sent(own, spans, factor / before)
        self.exchange.in_flight.launch(unit.reduce_as_stock)
        self._awaited = Spans(tensors, lengths, 1, model.shard), in_all / before / after

    def note_result(self, result: torch.Tensor) -> None:
        assert self._pass is not None
        self._pass.receipt.note_received(result, *self._awaited)

    def conclude(self, inputs: StepInputs) -> Outcome:
        engine, now = self.engine, self._pass or self._begin()
        line, gate = now.receipt.line(), now.gate
        said = (
            [line.new_zeros(2)]
            if gate is None
            else [gate.stopped[self.job.worker, None].double(), gate.checksum]
        )
        extra, replica = torch.cat([*said, line]), self.job.replica
        partners = replica.partners if replica else None
        with stepping(
            self.reducer, self._peers, engine.width or 0, now.summary, extra, inputs, partners
        ) as step:
            table = step.measured.extra
            assert table is not None
            receipts = now.receipt.read(table[:, 2:])
            ranks = receipts.wrong_results(engine.width or 0, self._shard_of)
            if ranks is None and (odd := table[:, 1] != lower_median(table[:, 1])).any():
                ranks = np.flatnonzero(odd)
            self._failures = 0 if ranks is None else self._failures + 1
            if ranks is not None:
                report_fault(
                    engine, engine.steps, ranks, self._failures, "The gradients so far are set to zero."
                )
            if gate is not None:
                step.entry = Entry(now.weights, table[:, 0] > 0, receipts.largest_sent > 0, ranks is not None)
            outcome = engine.decide(step)
        if outcome.leaking is not None:
            self.zero_gradients()
        if self.shards and self._is_first_copy and self.guard.monitor.wants_update(engine, outcome):
            self.guard.monitor.note_update([shard.gradient.flatten() for shard in self.shards], outcome)
        return outcome

    def _begin(self) -> _Pass:
        """As late as can be, so that the batch's tokens are known."""
        engine, summary = self.engine, self.engine.own_summary(self.exchange.device)
        if engine.settings.action == "watch":
            return _Pass(summary, Receipt(summary), np.ones(engine.n), None)
        weights, tokens = engine.admission.weights(engine.named), self.reducer.batches.tokens
        slices = self.job.replica.slices if self.job.replica else None
        gate = Gate(engine, self._peers, slices, summary, weights, tokens, self.hooks.scale.value)
        return _Pass(summary, Receipt(summary), weights, gate)
