"""The native path for sharded weights.

The framework frees each unit's gradient once it is reduced, so there is no second try. Each unit is
summarised, passes the `Gate`, and goes into the framework's own reduce-scatter with a weight from earlier
steps. If the judgement then finds that too much has got in, the step is dropped.
"""

import numpy as np
import torch

from gradward._core import Outcome, Spans, StepInputs
from gradward._distributed.job import Job
from gradward._distributed.modes.native.gated import LEAK, GatedPasses
from gradward._distributed.modes.sharded import ShardedMode, Unit


class NativeShardedMode(ShardedMode):
    """Leaves the reduction to the framework. A step on which nobody is weighted down has its very bits."""

    path = "native"
    _awaited: tuple[Spans, float]  # Of the latest unit's result: its tensors, and what it is divided by.

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._passes = GatedPasses(job, self.guard, self.reducer, self.hooks)
        with self.reducer.liveness.waiting():
            shards = self._passes.peers.all_gather_bytes(job.model.shard.to_bytes(4))
        self._shard_of = np.unique([int.from_bytes(each) for each in shards], return_inverse=True)[1]
        self._is_first_copy = self._shard_of[job.worker] not in self._shard_of[: job.worker]

    def gaps(self) -> list[str]:
        return [*[LEAK] * (self.engine.settings.action != "watch"), *super().gaps()]

    def begin_pass(self) -> None:
        self.zero_gradients()  # Of a pass that ended in an error, and so was never judged.
        super().begin_pass()

    def clear(self) -> None:
        super().clear()
        self._passes.open = None

    def take(self, unit: Unit) -> None:
        now, (before, after, in_all) = self._passes.current(), unit.divisors
        tensors, lengths = zip(*((shard.position, shard.padded) for shard in unit.shards), strict=True)
        spans = Spans(tensors, lengths, len(unit.gradients) // len(unit.result))
        own = now.summary.add(unit.gradients, spans, before)
        if now.gate is None:
            now.receipt.note_sent(own, spans, 1 / before)
        else:
            now.summary.kernels.scale(unit.gradients, factor := now.gate.factor(own, spans))
            now.receipt.note_sent(own, spans, factor / before)
        self.exchange.in_flight.launch(unit.reduce_as_stock)
        self._awaited = Spans(tensors, lengths, 1, unit.row), in_all / before / after

    def note_result(self, result: torch.Tensor) -> None:
        self._passes.current().receipt.note_received(result, *self._awaited)

    def conclude(self, inputs: StepInputs) -> Outcome:
        outcome = self._passes.judge(inputs, self._shard_of)
        if outcome.leaking is not None:
            self.zero_gradients()
        if self.shards and self._is_first_copy and self.guard.monitor.wants_update(self.engine, outcome):
            self.guard.monitor.note_update([shard.gradient.flatten() for shard in self.shards], outcome)
        return outcome
