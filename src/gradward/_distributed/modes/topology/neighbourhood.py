"""One gossiping worker's decisions: how it mixes its weights with its neighbours'."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch

from gradward._core.aggregation.rows import Rows
from gradward._core.arrays import Flags
from gradward._core.guard import Guard
from gradward._core.guard.engine import Engine
from gradward._core.guard.settings import Settings
from gradward._core.guard.step import Outcome, PendingStep, StepInputs, StepMeasurements
from gradward._distributed.modes.topology.plans import Graph
from gradward._distributed.modes.topology.tolerance import borne

# The optimizer's momentum makes weights differ lastingly on equal data too, and an absent neighbour has not
# run out of data.
_MISLEADING = {"unequal_data", "few_present"}


class Neighbourhood(Engine):
    """Judges one gossiping worker and its neighbours, in that order.

    What it takes for a worker's gradient is the difference from this worker's last weights to that one's.
    """

    def __init__(self, graph: Graph, worker: int, job: Settings, parameters: dict[str, int] | None) -> None:
        around = graph.around(worker)
        workers, tolerance = tuple(job.workers[each] for each in around), borne(job.rule, len(around))
        super().__init__(replace(job, workers=workers, tolerance=tolerance), parameters)
        self._present = self._in_step = np.ones(self.n, dtype=bool)

    def expect(self, present: Flags, in_step: Flags) -> None:
        """Say who was heard from for the next step, and whose weights are from that very step."""
        self._present, self._in_step = present, in_step
        self.roster.said |= _MISLEADING

    def _measure(self, rows: Rows, inputs: StepInputs) -> StepMeasurements:
        return replace(super()._measure(rows, inputs), present=self._present)

    def _decide(self, step: PendingStep) -> Outcome:
        outcome = super()._decide(step)
        self._keep_plain_evidence(outcome.measured, self._in_step)
        return outcome

    def _keep_plain_evidence(self, measured: StepMeasurements, in_step: Flags) -> None:
        """Weights carry the pull of a neighbour's own neighbours, and lag when it is slow.

        So any sign can leave it out, but only being far away, step after step and on time, can name it.
        """
        far = np.zeros(self.n, dtype=bool)
        if (seen := measured.assessment) is not None and not seen.geometry.idle:
            far[seen.workers] = seen.outlying
        self.detector.counts.strikes[~(far & in_step)] = 0
        self.detector.counts.bursts[:] = 0


@torch.no_grad()
def mix(
    guard: Guard, before: torch.Tensor, weights: Sequence[torch.Tensor | None], in_step: Flags
) -> tuple[torch.Tensor, Outcome]:
    """A worker's new weights, from a guard around its `Neighbourhood`.

    `before` are its weights ahead of its own step. In `weights`, None is a neighbour that was not heard from.
    """
    engine = cast(Neighbourhood, guard.engine)
    origin = before.to(torch.promote_types(before.dtype, torch.float32))
    matrix = origin.new_zeros((engine.n, len(origin)))
    for row, theirs in zip(matrix, weights, strict=True):
        if theirs is not None:
            torch.sub(origin, theirs.to(origin.device), out=row)
    engine.expect(np.array([theirs is not None for theirs in weights]), in_step)
    with guard.stepping(Rows.of([matrix]), StepInputs()) as step:
        outcome = engine.decide(step)
    return (origin - outcome.vector()).to(before.dtype), outcome
