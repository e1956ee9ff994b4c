"""One gossiping worker's decisions: how it mixes its weights with its neighbours'."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch

from gradward._core import (
    Engine,
    Flags,
    Guard,
    Outcome,
    PendingStep,
    Rows,
    Settings,
    StepInputs,
    StepMeasurements,
)
from gradward._distributed.topology.plans import Graph
from gradward._distributed.topology.tolerance import group_tolerance

# The optimizer's momentum makes weights differ lastingly on equal data too, and an absent neighbour has not
# run out of data.
_MISLEADING_NOTICES = {"unequal_data", "differs", "few_present"}


class Neighbourhood(Engine):
    """Judges one gossiping worker and its neighbours, in that order.

    What it takes for a worker's gradient is the difference from this worker's last weights to that one's.
    """

    def __init__(self, graph: Graph, worker: int, job: Settings, parameters: dict[str, int] | None) -> None:
        around = graph.around(worker)
        workers = tuple(job.workers[each] for each in around)
        tolerance = group_tolerance(job.rule, len(around))
        super().__init__(replace(job, workers=workers, tolerance=tolerance), parameters)
        self._present = self._in_step = np.ones(self.n, dtype=bool)

    def expect(self, present: Flags, in_step: Flags) -> None:
        """Say whose weights have arrived for the next step, and whose are from that very step."""
        self._present, self._in_step = present, in_step
        self.roster.emitted_once |= _MISLEADING_NOTICES

    def _measure(self, rows: Rows, inputs: StepInputs) -> StepMeasurements:
        return replace(super()._measure(rows, inputs), present=self._present)

    def _decide(self, step: PendingStep) -> Outcome:
        outcome = super()._decide(step)
        self._keep_only_outlier_evidence(outcome.measured, self._in_step)
        return outcome

    def _keep_only_outlier_evidence(self, measured: StepMeasurements, in_step: Flags) -> None:
        """Clear all evidence but that of being an outlier, step after step and on time.

        Weights carry the pull of a neighbour's own neighbours, and lag when it is slow. So other signs may
        leave a neighbour out of a step, but must not name it.
        """
        far = np.zeros(self.n, dtype=bool)
        if (assessment := measured.assessment) is not None and assessment.directions is not None:
            far[assessment.workers] = assessment.outlying
        self.detector.dismiss(~(far & in_step))


@torch.no_grad()
def mix_neighbours(
    guard: Guard, before: torch.Tensor, weights: Sequence[torch.Tensor | None], in_step: Flags
) -> tuple[torch.Tensor, Outcome]:
    """A worker's new weights, from a guard around its `Neighbourhood`.

    `before` are its weights ahead of its own step. In `weights`, None is a neighbour that sent nothing.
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
