"""A backward pass whose gradients are reduced only once, so that each unit has to pass the `Gate` first."""

from dataclasses import dataclass

import numpy as np

from gradward._core import Entry, Floats, Guard, Indices, Outcome, OwnSummary, StepInputs, lower_median
from gradward._distributed.hooks import OptimizerStepHooks
from gradward._distributed.job import Job
from gradward._distributed.modes.native.base import share_key, stepping
from gradward._distributed.modes.native.gate import Gate
from gradward._distributed.modes.native.receipts import Receipt, report_fault
from gradward._distributed.reducer import Reducer

LEAK = "What a gradient adds before it is first left out: up to a typical one's length in that step."


@dataclass(frozen=True)
class Pass:
    """What is kept of a backward pass. None of it grows with the model's tensors."""

    summary: OwnSummary
    receipt: Receipt
    weights: Floats
    gate: Gate | None  # None if the guard only watches.


class GatedPasses:
    """Opens a pass at its first unit, with weights from earlier steps, and has it judged at its end."""

    def __init__(self, job: Job, guard: Guard, reducer: Reducer, hooks: OptimizerStepHooks) -> None:
        self._job, self._guard, self._reducer, self._hooks = job, guard, reducer, hooks
        self.peers = job.replica.peers if job.replica else job.need_exchange()
        with reducer.liveness.waiting():
            share_key(guard.engine, job.need_exchange())
        self.open: Pass | None = None
        self._failures = 0  # Of the reduction, in a row.

    def current(self) -> Pass:
        """It opens as late as can be, so that the batch's tokens are known."""
        self.open = self.open or self._begin()
        return self.open

    def judge(self, inputs: StepInputs, shard_of: Indices | None) -> Outcome:
        """`shard_of` says which part of the result each worker has received. Without it none is checked."""
        engine, now, self.open = self._guard.engine, self.current(), None
        line, gate, width = now.receipt.line(), now.gate, engine.width or 0
        extra = line.new_zeros(2 + len(line))
        extra[2:] = line
        if gate is not None:
            extra[0], extra[1] = gate.stopped[self._job.worker], gate.checksum
        partners = self._job.replica.partners if self._job.replica else None
        with stepping(self._reducer, self.peers, width, now.summary, extra, inputs, partners) as step:
            table = step.measured.extra
            assert table is not None
            receipts = now.receipt.read(table[:, 2:])
            ranks = None if shard_of is None else receipts.wrong_results(width, shard_of)
            if ranks is None and (odd := table[:, 1] != lower_median(table[:, 1])).any():
                ranks = np.flatnonzero(odd)
            self._failures = 0 if ranks is None else self._failures + 1
            if ranks is not None:
                remedy = "The gradients so far are set to zero."
                report_fault(engine, engine.steps, ranks, self._failures, remedy)
            if gate is not None:
                step.entry = Entry(now.weights, table[:, 0] > 0, receipts.largest_sent > 0, ranks is not None)
            return engine.decide(step)

    def _begin(self) -> Pass:
        engine, replica = self._guard.engine, self._job.replica
        summary = engine.own_summary(self.peers.device)
        receipt = Receipt(summary, len(replica.mesh.shared) if replica else 1)
        if engine.settings.action == "watch":
            return Pass(summary, receipt, np.ones(engine.n), None)
        weights, tokens = engine.admission.weights(engine.named), self._reducer.batches.tokens
        slices = replica.slices if replica else None
        gate = Gate(engine, self.peers, slices, summary, weights, tokens, self._hooks.scale.value)
        return Pass(summary, receipt, weights, gate)
