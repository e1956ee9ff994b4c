"""The server's replay audits. It is trusted, so it draws in secret and needs no second opinion."""

import math
import random
from dataclasses import dataclass

import numpy as np
import torch

from gradward._core.detection.attribution import most_changed_parameters
from gradward._core.guard.engine import Engine
from gradward._core.guard.step import Proof, StepMeasurements
from gradward._core.guard.summary import Summary
from gradward._core.replay.differences import gradient_difference, gradient_norm
from gradward._core.replay.replayer import Replayer, ReplayRequest
from gradward._core.replay.seeder import seed_of
from gradward._core.replay.settings import ReplaySettings, default_tolerance
from gradward._core.replay.stats import ReplayStats
from gradward._core.replay.weight_check import WeightCheck
from gradward._server.protocol.blueprint import ModelSchema

# A worker's loss scale is its own affair. This one keeps float16 from underflowing, and changes nothing else.
_SCALES = (2.0**12, 1.0)
_WORKERS_SCALES = (1.0, 2.0**16, 2.0**20, 2.0**24)


@dataclass(frozen=True)
class _Finding:
    job: ReplayRequest
    gap: float
    counts: list[int]  # For each parameter, the values that rounding does not explain, if they were compared.
    missed: bool


class Auditor:
    """Make it while the model is in the modes that the workers train in."""

    def __init__(
        self, terms: ReplaySettings, model: object, seed: int, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        blueprint = ModelSchema.of(model)
        weights = blueprint.tensors("trained")
        self._replayer = Replayer(terms.rebuild, blueprint.model, weights, modes=True)
        self._docket = ReplayStats(
            terms.share, default_tolerance(weights) if terms.tolerance is None else terms.tolerance
        )
        optimizers = [] if optimizer is None else [optimizer]
        self._weights = WeightCheck(self._replayer, optimizers, self._docket.tolerance, _WORKERS_SCALES)
        self._seed, self._draw = seed, random.SystemRandom()
        self.terms = {"share": self._docket.share, "tolerance": self._docket.tolerance}

    def seed(self, name: str, step: int) -> int:
        return seed_of(self._seed, name, step)

    def amended(self, summary: Summary) -> Summary:
        docket = self._docket
        return Summary(
            summary, replay=docket.summary(), not_covered=docket.not_covered(summary["not_covered"])
        )

    def audit(self, engine: Engine, measured: StepMeasurements) -> list[Proof]:
        """Called once the step is sealed, and before the model moves."""
        docket, self._replayer.last_error = self._docket, None
        unproven = measured.finite & ~engine.roster.flags(engine.roster.proven)
        # Zeros are a gradient clipped to nothing, or stand for a worker that is barred.
        senders = np.flatnonzero(unproven & (measured.rows.norms().value > 0)).tolist()
        drawn = [at for at in senders if docket.in_first_audits or self._draw.random() < docket.share]
        found = {at: self._examine(engine, measured, at) for at in drawn}
        if any(each.missed for each in found.values()):  # The rest show whose fault that is.
            found |= {at: self._examine(engine, measured, at) for at in senders if at not in found}
        missed = {at: each for at, each in found.items() if each.missed}
        # The barred count too, or naming honest workers would let a minority void every audit.
        count = len({*senders, *np.flatnonzero(unproven & engine.named).tolist()})
        if missed and 2 * len(missed) >= count:
            docket.record_failure(
                engine, [each.gap for each in missed.values()], count, self._replayer.last_error
            )
            return []
        proofs = [
            proof for at, each in missed.items() if (proof := self._convict(engine, measured, at, each))
        ]
        if found:
            docket.record(engine, len(found), found.keys() - missed.keys())
        return proofs

    def _examine(
        self, engine: Engine, measured: StepMeasurements, position: int, limit: float = 0.0
    ) -> _Finding:
        """A gradient within `limit` or the tolerance is compared weight by weight."""
        job, replay = self._replay(engine, position)
        if replay is None:
            return _Finding(job, math.inf, [], True)
        sent = self._unclipped(measured.rows.average_of([position]), replay, job.scale)
        if (gap := gradient_difference(replay, sent)) > max(limit, self._docket.tolerance):
            return _Finding(job, gap, [], True)
        counts = self._weights.count(job, sent, replay, gap)
        return _Finding(job, gap, counts, any(counts))

    def _convict(
        self, engine: Engine, measured: StepMeasurements, position: int, found: _Finding
    ) -> Proof | None:
        docket, by = self._docket, "the server"
        if not any(found.counts) and (replay := self._replayer.gradient(found.job)) is not None:
            if found.gap > (limit := max(docket.tolerance, self._replayer.rounding_error(found.job))):
                centre = torch.cat([part.flatten().cpu() for part in replay]).double() / found.job.scale
                affected = most_changed_parameters(measured.rows, position, engine.parameters or {}, centre)
                return docket.proof(engine, position, found.gap, limit, by, affected)
            if math.isfinite(limit):
                found = self._examine(engine, measured, position, limit)
        if any(found.counts):
            return docket.proof_by_weight(engine, position, found.counts, by)
        engine.roster.notice("replay_unsettled", engine.steps, [position])
        return None

    def _replay(self, engine: Engine, position: int) -> tuple[ReplayRequest, list[torch.Tensor] | None]:
        name = str(engine.settings.workers[position])
        for scale in _SCALES:
            job = ReplayRequest(name, engine.steps, self.seed(name, engine.steps), scale)
            if (parts := self._replayer.gradient(job)) is None:
                break
            if all(part.isfinite().all() for part in parts):
                return job, parts
        return job, None

    @staticmethod
    def _unclipped(row: torch.Tensor, replay: list[torch.Tensor], scale: float) -> list[torch.Tensor]:
        """`row` in the replay's shapes and units. A worker may clip, so a shorter one gets its length."""
        row = row.to(torch.promote_types(row.dtype, torch.float32))
        parts = row.split([part.numel() for part in replay])
        factor = max(scale, gradient_norm(replay) / (gradient_norm(parts) or math.inf))
        return [
            (part.double() * factor).to(like.device, row.dtype).view(like.shape)
            for part, like in zip(parts, replay, strict=True)
        ]
