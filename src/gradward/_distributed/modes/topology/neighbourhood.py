"""One gossiping worker's decisions: how it mixes its weights with its neighbours'."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from gradward._core.aggregation.rows import Rows
from gradward._core.arrays import Flags
from gradward._core.guard.engine import Engine, Outcome
from gradward._core.guard.measurements import StepInputs, StepMeasurements
from gradward._core.guard.monitor import MOMENTS
from gradward._core.guard.settings import Settings
from gradward._distributed.modes.topology.plans import Graph
from gradward._distributed.modes.topology.tolerance import borne

# The optimizer's momentum makes weights differ lastingly on equal data too, and an absent neighbour has not
# run out of data.
_MISLEADING = {"unequal_data", "few_present"}


class Neighbourhood(Engine):
    """Its workers are this one, then its neighbours. A row is the way from this one's weights to theirs."""

    def __init__(self, graph: Graph, worker: int, job: Settings, parameters: dict[str, int] | None) -> None:
        around = graph.around(worker)
        workers, tolerance = tuple(job.workers[each] for each in around), borne(job.rule, len(around))
        super().__init__(replace(job, workers=workers, tolerance=tolerance), parameters)
        self._present = np.ones(self.n, dtype=bool)

    @torch.no_grad()
    def mix(
        self, before: torch.Tensor, weights: Sequence[torch.Tensor | None], in_step: Flags
    ) -> tuple[torch.Tensor, Outcome]:
        """The new weights. `before` is this worker's ahead of its own step, and None is one not heard from.

        `in_step` says whose `weights` are from the same step as this worker's.
        """
        origin = before.to(torch.promote_types(before.dtype, torch.float32))
        matrix = origin.new_zeros((self.n, len(origin)))
        for row, theirs in zip(matrix, weights, strict=True):
            if theirs is not None:
                torch.sub(origin, theirs.to(origin.device), out=row)
        self._present = np.array([theirs is not None for theirs in weights])
        self.roster.said |= _MISLEADING
        rows = Rows.of([matrix])
        outcome = self.step(rows, StepInputs(extra_sums=origin.new_zeros(MOMENTS, dtype=torch.float64)))
        update = rows.average(outcome.weights) if outcome.update is None else outcome.update
        if self.keeps_previous:
            self.previous = update.clone()
        self._keep_plain_evidence(outcome.measured, in_step)
        return (origin - update).to(before.dtype), outcome

    def _measure(self, rows: Rows, inputs: StepInputs) -> StepMeasurements:
        return replace(super()._measure(rows, inputs), present=self._present)

    def _keep_plain_evidence(self, measured: StepMeasurements, in_step: Flags) -> None:
        """Weights carry the pull of a neighbour's own neighbours, and lag when it is slow.

        So any sign can leave it out, but only being far away, step after step and on time, can name it.
        """
        far = np.zeros(self.n, dtype=bool)
        if (seen := measured.assessment) is not None and not seen.geometry.idle:
            far[seen.workers] = seen.outlying
        self.detector.counts.strikes[~(far & in_step)] = 0
        self.detector.counts.bursts[:] = 0
