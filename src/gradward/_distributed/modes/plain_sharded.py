"""The all-to-all path for sharded weights: each rank's shard is its share of the columns.

The framework wants each unit's result at once, but a unit is not the whole gradient. So it gets zeros, and
the update is added to the sharded gradients at the end of the backward pass, when all evidence is in.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from gradward._core import (
    Layout,
    Outcome,
    Rows,
    RuleContext,
    Sketcher,
    StepInputs,
    choose_rule,
    is_coordinate_wise,
    run_rule,
    values_at,
)
from gradward._distributed.job import Job
from gradward._distributed.modes.sharded import Shard, ShardedMode, Unit

# All ranks' gradients for one rank's shard are as large as the whole gradient. Beyond this, a coordinate-wise
# rule is applied to each unit as soon as it is in, and the guard judges a sketch of each parameter.
MOST_KEPT_BYTES = 1 << 30
_CELLS, _LEAST_CELLS = 8192, 64  # Of such a sketch: over all ranks, and on one.


@dataclass
class _Reduction:
    """What is kept of one unit."""

    shards: Sequence[Shard]
    divisors: tuple[float, float, float]
    inbox: torch.Tensor | None
    blocks: list[torch.Tensor] = field(default_factory=list)  # One for each shard: its rows, or their sketch.
    update: torch.Tensor | None = None  # If the rows are not kept,
    watched: torch.Tensor | None = None  # and then its part of `StepInputs.watched`.


class PlainShardedMode(ShardedMode):
    """Takes the place of each unit's reduce-scatter, for a static rule."""

    path = "all-to-all"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.exchange.direct, settings = True, self.engine.settings
        self._reductions: list[_Reduction] = []
        self._inboxes: dict[int, torch.Tensor] = {}  # Fresh memory costs more than the rule does.
        self._large = sum(parameter.nbytes for parameter in job.model.parameters.values()) > MOST_KEPT_BYTES
        self._streams = self._large and is_coordinate_wise(settings.rule) and not settings.momentum
        self._sketcher = Sketcher(b"", max(_LEAST_CELLS, _CELLS // self.engine.n // 8 * 8))

    def clear(self) -> None:
        super().clear()
        self._reductions = []

    def take(self, unit: Unit) -> None:
        if self._reductions:  # At once, so that few units' whole gradients are alive.
            self._split_by_shard(self._reductions[-1])
        inbox = self._inbox(len(self._reductions), unit.gradients)
        # The framework reuses the input once this stream has got past the call. Under NCCL only the stream
        # waits here, and the backward pass goes on.
        self.exchange.collect(unit.gradients, inbox).wait()
        self._reductions.append(_Reduction(unit.shards, unit.divisors, inbox))
        unit.result.zero_()

    def conclude(self, inputs: StepInputs) -> Outcome:
        engine, reductions = self.engine, self._reductions
        self._split_by_shard(reductions[-1])
        blocks = [block for reduction in reductions for block in reduction.blocks]
        runs = tuple((shard.first, block.shape[1]) for shard, block in zip(self.shards, blocks, strict=True))
        plan = hashlib.sha256(repr([shard.position for shard in self.shards]).encode()).hexdigest()
        layout = Layout(runs, engine.width or 0, plan)
        if watched := [each.watched for each in reductions if each.watched is not None]:
            inputs = replace(inputs, sketched=True, watched=torch.stack(watched).sum(0))
        outcome = self.reducer.judge(Rows.of(blocks, layout, self.exchange.total), inputs)
        if outcome.update is not None:
            engine.keep_update(layout, outcome.update, outcome.scale)
            whole = [each.update for each in reductions if each.update is not None]
            sizes = [sum(shard.length for shard in each.shards) for each in reductions]
            for each, update in zip(reductions, whole or outcome.update.split(sizes), strict=True):
                parts = update.split([shard.length for shard in each.shards])
                for shard, part in zip(each.shards, parts, strict=True):
                    gradient = shard.gradient
                    gradient.add_(part.view(gradient.shape).to(gradient), alpha=engine.n / each.divisors[2])
        return outcome

    def _inbox(self, position: int, gradients: torch.Tensor) -> torch.Tensor:
        kept = self._inboxes.get(position)
        if kept is None or (kept.numel(), kept.dtype) != (len(gradients), gradients.dtype):
            kept = self.exchange.inbox_for(gradients)
            if not self._large:
                self._inboxes[position] = kept
        return kept

    def _split_by_shard(self, reduction: _Reduction) -> None:
        inbox, engine, shards, reduction.inbox = reduction.inbox, self.engine, reduction.shards, None
        if inbox is None:
            return
        if reduction.divisors[0] != 1:
            inbox.mul_(reduction.divisors[0])
        parts = zip(inbox.split([shard.padded for shard in shards], 1), shards, strict=True)
        reduction.blocks = blocks = [block[:, : shard.length] for block, shard in parts]
        if self._streams:
            layout = Layout(tuple((shard.first, shard.length) for shard in shards), engine.width or 0)
            reduction.watched = values_at(Rows.of(blocks, layout), engine.watched_columns())
            reduction.blocks = [self._sketch(block) for block in blocks]
            reduction.update = self._aggregate(blocks)

    def _sketch(self, block: torch.Tensor) -> torch.Tensor:
        key = hashlib.sha256(b"units " + self.engine.summariser.sketcher.key).digest()
        if self._sketcher.key != key:
            self._sketcher = Sketcher(key, self._sketcher.cells)
        if block.shape[1] <= self._sketcher.cells:
            return block.to(torch.float64, copy=True)
        return self._sketcher(Rows.of([block]))

    def _aggregate(self, blocks: Sequence[torch.Tensor]) -> torch.Tensor:
        """Changes the blocks. The sketches have recorded the values that are not finite.

        Those become zeros, which the rule outvotes. Leaving their rows out could leave the bad a majority.
        """
        engine, rows = self.engine, Rows.of([block.nan_to_num_(0, 0, 0) for block in blocks])
        everyone, unproven = np.ones(engine.n, dtype=bool), ~engine.roster.flags(engine.roster.proven)
        choice = choose_rule(engine.settings, everyone, unproven, engine.named, engine.tolerance)
        kept = np.flatnonzero(choice.counted)
        return run_rule(choice.rule, rows.select(kept), RuleContext(choice.f, kept))
