"""Turns the signs into this step's weights, and sustained signs into accusations."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from gradward._core.aggregation.rows import Rows
from gradward._core.arrays import Flags, Floats, Indices
from gradward._core.detection import signs
from gradward._core.detection.geometry import NO_LENGTH, StepGeometry, measure_geometry
from gradward._core.detection.history import DeviationSketches, History, StrikeCounts
from gradward._core.detection.influence import bounded_weights, clipped_weights, modest_weights
from gradward._core.detection.signs import Drift, Sign
from gradward._core.detection.sketch import Sketcher

# Data are plainly unequal when the majority's own differences are this far beyond chance, and also large.
_INEQUALITY = 4.0
_PAIR_SHARE = 0.75  # The steadiest pairs by their own noise need only reach this share of that.
_STEPS_TO_LAST = 3  # Before that, no difference can be called lasting.
# A condition that holds goes on holding down to this share of the level that set it off.
_LATCH = 0.8
# A branch that comes into use is a sudden change too, so its users get this share of that sign's level.
_EXCUSED_JUMP = 0.7
_CELLS, _LEAST_CELLS = 1024, 64


@dataclass(frozen=True)
class Assessment:
    """One step's findings about `workers`. All arrays are in their order."""

    workers: Indices
    weights: Floats  # Zero for a worker that is left out.
    rare_weights: Floats  # The same, for the parameters that only some workers use.
    unequal: bool
    signs: tuple[Sign, ...]
    jumped: Flags
    outlying: Flags
    framed: Flags
    shared: Floats
    geometry: StepGeometry
    drift: Drift
    history: History
    autocorrelation: Floats

    @cached_property
    def severe(self) -> Flags:
        flags: Flags = np.any([sign.is_severe(self.framed) for sign in self.signs], 0) & (self.weights == 0)
        return flags


@dataclass(frozen=True)
class Accusation:
    worker: int
    since: int
    kind: str
    reason: str
    partners: Indices  # Those that send the same, or drift the same way.


class Detector:
    """`assess` changes nothing, and `learn` then takes its findings in. Both need three rows or more."""

    def __init__(self, n: int, iid: bool, key: bytes, shards: int = 1) -> None:
        cells = max(_LEAST_CELLS, _CELLS // shards // 8 * 8)
        self.n, self.iid = n, iid
        self.history, self.deviations, self.counts = (
            History.blank(n),
            DeviationSketches.blank(n, cells),
            StrikeCounts.blank(n),
        )
        self.sketcher = Sketcher(key, cells)
        self._severe = np.zeros(n, dtype=bool)  # In the latest backward pass.

    def products(self, device: torch.device) -> torch.Tensor:
        """This shard's part of what `assess` needs summed over all shards."""
        self.deviations.move_to(device)
        return self.deviations.products()

    def assess(self, rows: Rows, workers: Indices, summed: Floats, exempt: Flags | None = None) -> Assessment:
        """`exempt` are those of `workers` with a known reason to differ. They are clipped, not left out."""
        grams = summed[: -self.n].reshape(2, self.n, self.n)[:, workers[:, None], workers]
        autocorrelation = np.clip(summed[-self.n :][workers], -1, 1)
        history = self.history.of(workers)
        geometry = measure_geometry(rows, history.copy_streak, history.length + NO_LENGTH)
        drift = signs.measure_drift(geometry, history, grams)
        shared = signs.shared_drift(geometry, drift)
        # A minority that crowds around one honest row differs from it lastingly, but only by a little.
        lasting = min(drift.lasting_share, 1) / max(min(geometry.shrinkage, geometry.closeness), 1)
        inequality = min(drift.inequality, drift.pair_inequality / _PAIR_SHARE)
        unequal = min(inequality / _INEQUALITY, lasting / signs.LASTING_SHARE)
        unequal *= geometry.typical(history.steps_seen) >= _STEPS_TO_LAST
        unequal = not self.iid or unequal > (_LATCH if self.counts.unequal[0] else 1)
        if (
            geometry.idle or self.counts.refilling[0]
        ):  # The averages say too little to call the data equal again.
            unequal |= bool(self.counts.unequal[0])
        far = signs.far_limit(geometry, history)
        sudden = signs.sudden_change(geometry, history, far)
        found = [sudden]
        if geometry.idle:
            found = [signs.distance(geometry, far)]
        elif not unequal:  # In the order in which they would be given as the reason.
            found = [
                signs.distance(geometry, far),
                signs.free_riding(geometry, history, far),
                signs.scatter(geometry, history, far),
                signs.angle(geometry, history, drift),
                sudden,
                signs.drift(drift),
                signs.repetition(geometry, history, autocorrelation),
                signs.collusion(shared),
            ]
        if exempt is not None:
            modest = modest_weights(geometry, history)
            jumps = np.where(exempt, _EXCUSED_JUMP * (modest < 1), 1) * sudden.level
            sudden = replace(sudden, level=jumps)
            found = [
                sudden if sign.kind == sudden.kind else replace(sign, level=np.where(exempt, 0, sign.level))
                for sign in found
            ]
            if geometry.idle:
                found.append(replace(sudden, level=jumps * exempt))
        if geometry.zero.any():
            found = [replace(sign, level=np.where(geometry.zero, 0, sign.level)) for sign in found]
        levels = np.array([sign.level for sign in found]).max(0)
        levels /= np.where(self.counts.left_out[workers], _LATCH, 1)
        # Whatever the signs say, a majority stays in.
        out = (levels >= 1) & (levels > np.sort(levels)[len(levels) // 2])
        weights = geometry.votes * ~out
        if unequal and not geometry.idle:
            weights *= np.where(geometry.zero, 1, bounded_weights(geometry, history, grams))
        rare_weights = weights
        if exempt is not None:
            weights = np.where(
                exempt & ~geometry.zero, np.minimum(weights, clipped_weights(geometry)), weights
            )
            rare_weights = np.where(exempt, np.maximum(weights, geometry.votes * ~out * modest), weights)
        outlying = (out & (found[0].level >= 1)) | geometry.idle
        most_bad = (self.n - 1) // 2 - (self.n - len(workers))
        framed = signs.framable(geometry, history, bool(np.count_nonzero(~out) <= most_bad + 1))
        return Assessment(
            workers,
            weights,
            rare_weights,
            unequal,
            tuple(found),
            (sudden.level >= 1) & ~geometry.zero,
            outlying,
            framed,
            shared,
            geometry,
            drift,
            history,
            autocorrelation,
        )

    def learn(
        self, rows: Rows, assessment: Assessment, step: int, share: float = 1.0, further: bool = False
    ) -> list[Accusation]:
        """`share` is this backward pass's part of an optimizer step. A `further` pass is not its first."""
        workers, geometry, counts = assessment.workers, assessment.geometry, self.counts
        shares = (
            assessment.weights / np.maximum(geometry.distance_ratio, 1) * np.where(geometry.zero, 1e-9, 1)
        )
        pushes = self.deviations.extend(
            workers, self.sketcher(rows), geometry, shares / shares.sum(), assessment.outlying
        )
        agreement = signs.agreement(geometry, assessment.history)
        after = assessment.history.after(
            geometry, agreement, assessment.autocorrelation, pushes, ~assessment.jumped, (self.n - 1) // 2
        )
        self.history.store(workers, after)
        counts.unequal[0], counts.refilling[0] = assessment.unequal, max(counts.refilling[0] - 1, 0)
        flared = counts.count_bursts(
            workers,
            assessment.severe & assessment.jumped & signs.flaring(geometry, assessment.history, agreement),
        )
        # Under DDP a further pass's rows all hold the earlier passes' update, which hides their lengths.
        severe = self._severe[workers] = assessment.severe | (
            further & self._severe[workers] & (assessment.weights == 0)
        )
        struck = counts.count_strikes(workers, severe, agreement > 0, share) & assessment.severe
        counts.note_out(workers, assessment.weights == 0, step)
        return [self._accuse(assessment, int(i), struck[i]) for i in np.flatnonzero(struck | flared)]

    def forget(self, worker: int) -> None:
        self.history.forget(worker)
        self.deviations.forget(worker)
        self.counts.forget(worker)

    def _accuse(self, assessment: Assessment, i: int, struck: bool) -> Accusation:
        worker = int(assessment.workers[i])
        sign = next(sign for sign in assessment.signs if sign.is_severe(assessment.framed)[i])
        kind, reason = sign.kind, sign.explain(i)
        if not struck:
            kind, reason = (
                "bursts",
                f"in {self.counts.bursts[worker]:.0f} separate bursts, the latest now, {reason}",
            )
        together = (assessment.geometry.leader == assessment.geometry.leader[i]) | (assessment.shared[i] >= 1)
        # Only those that stand accused themselves: a verdict must not point at a bystander.
        together &= assessment.severe & (assessment.workers != worker)
        return Accusation(worker, int(self.counts.since[worker]), kind, reason, assessment.workers[together])
