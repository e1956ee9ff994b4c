"""Replay audits on a server, which is trusted, so it samples in secret and needs no second replay."""

import math
import random
from dataclasses import dataclass

import numpy as np
import torch

from gradward._core import (
    Engine,
    Proof,
    Replayer,
    ReplayRequest,
    ReplaySettings,
    ReplayStats,
    StepMeasurements,
    Summary,
    WeightCheck,
    default_tolerance,
    gradient_difference,
    gradient_norm,
    most_changed_parameters,
    seed_of,
)
from gradward._server.protocol.schema import ModelSchema

# The loss scales to replay with, whatever the worker's is. The first keeps float16 from underflowing.
_SCALES = (2.0**12, 1.0)
_WORKER_SCALES = (1.0, 2.0**16, 2.0**20, 2.0**24)


@dataclass(frozen=True)
class _Finding:
    """How far one worker's gradient is from its replay."""

    request: ReplayRequest
    gap: float
    counts: list[int]  # For each parameter, the values that rounding does not explain, if they were compared.
    missed: bool


class Auditor:
    """Recomputes a sample of the workers' gradients, and returns proof against those that differ.

    Make it while the model is in the modes that the workers train in.
    """

    def __init__(
        self, replay: ReplaySettings, model: object, seed: int, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        schema = ModelSchema.of(model)
        weights = schema.tensors("trained")
        self._replayer = Replayer(replay.rebuild, schema.model, weights, modes=True)
        self._stats = ReplayStats(
            replay.share, default_tolerance(weights) if replay.tolerance is None else replay.tolerance
        )
        optimizers = [] if optimizer is None else [optimizer]
        self._weights = WeightCheck(self._replayer, optimizers, self._stats.tolerance, _WORKER_SCALES)
        self._seed, self._draw = seed, random.SystemRandom()
        self.settings = {"share": self._stats.share, "tolerance": self._stats.tolerance}

    def seed(self, name: str, step: int) -> int:
        return seed_of(self._seed, name, step)

    def with_results(self, summary: Summary) -> Summary:
        stats = self._stats
        return Summary(summary, replay=stats.summary(), not_covered=stats.not_covered(summary["not_covered"]))

    def audit(self, engine: Engine, measured: StepMeasurements) -> list[Proof]:
        """Call it once the step has closed, and before the model changes."""
        stats, self._replayer.last_error = self._stats, None
        unproven = measured.finite & ~engine.roster.flags(engine.roster.proven)
        # Zeros are a gradient clipped to nothing, or stand for a worker that is barred.
        senders = np.flatnonzero(unproven & (measured.rows.norms().value > 0)).tolist()
        drawn = [at for at in senders if stats.in_first_audits or self._draw.random() < stats.share]
        found = {at: self._examine(engine, measured, at) for at in drawn}
        if any(each.missed for each in found.values()):  # The rest show whose fault that is.
            found |= {at: self._examine(engine, measured, at) for at in senders if at not in found}
        missed = {at: each for at, each in found.items() if each.missed}
        # The barred count too, or naming honest workers would let a minority void every audit.
        count = len({*senders, *np.flatnonzero(unproven & engine.named).tolist()})
        if missed and 2 * len(missed) >= count:
            stats.record_failure(
                engine, [each.gap for each in missed.values()], count, self._replayer.last_error
            )
            return []
        proofs = [proof for at, each in missed.items() if (proof := self._prove(engine, measured, at, each))]
        if found:
            stats.record(engine, len(found), found.keys() - missed.keys())
        return proofs

    def _examine(
        self, engine: Engine, measured: StepMeasurements, position: int, limit: float = 0.0
    ) -> _Finding:
        """A gradient within `limit` or the tolerance is compared weight by weight."""
        request, replay = self._replay(engine, position)
        if replay is None:
            return _Finding(request, math.inf, [], True)
        sent = self._unclipped(measured.rows.average_of([position]), replay, request.scale)
        if (gap := gradient_difference(replay, sent)) > max(limit, self._stats.tolerance):
            return _Finding(request, gap, [], True)
        counts = self._weights.count(request, sent, replay, gap)
        return _Finding(request, gap, counts, any(counts))

    def _prove(
        self, engine: Engine, measured: StepMeasurements, position: int, found: _Finding
    ) -> Proof | None:
        stats, by = self._stats, "the server"
        if not any(found.counts) and (replay := self._replayer.gradient(found.request)) is not None:
            if found.gap > (limit := max(stats.tolerance, self._replayer.rounding_error(found.request))):
                centre = torch.cat([part.flatten().cpu() for part in replay]).double() / found.request.scale
                affected = most_changed_parameters(measured.rows, position, engine.parameters or {}, centre)
                return stats.proof(engine, position, found.gap, limit, by, affected)
            if math.isfinite(limit):
                found = self._examine(engine, measured, position, limit)
        if any(found.counts):
            return stats.proof_by_weight(engine, position, found.counts, by)
        engine.roster.emit_once("replay_unsettled", engine.steps, [position])
        return None

    def _replay(self, engine: Engine, position: int) -> tuple[ReplayRequest, list[torch.Tensor] | None]:
        name = str(engine.settings.workers[position])
        for scale in _SCALES:
            request = ReplayRequest(name, engine.steps, self.seed(name, engine.steps), scale)
            if (parts := self._replayer.gradient(request)) is None:
                break
            if all(part.isfinite().all() for part in parts):
                return request, parts
        return request, None

    @staticmethod
    def _unclipped(gradient: torch.Tensor, replay: list[torch.Tensor], scale: float) -> list[torch.Tensor]:
        """`gradient` in the replay's shapes and units. A worker may clip, so a shorter one is scaled up."""
        gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        parts = gradient.split([part.numel() for part in replay])
        factor = max(scale, gradient_norm(replay) / (gradient_norm(parts) or math.inf))
        return [
            (part.double() * factor).to(like.device, gradient.dtype).view(like.shape)
            for part, like in zip(parts, replay, strict=True)
        ]
