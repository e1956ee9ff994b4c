"""Turns the signals into each step's weights, and sustained signals into accusations."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from gradward._core.aggregation.rows import Rows
from gradward._core.aggregation.rules.distance import FAR_RATIO
from gradward._core.arrays import Flags, Floats, Indices
from gradward._core.detection import signals
from gradward._core.detection.geometry import NO_LENGTH, StepGeometry, measure_geometry
from gradward._core.detection.history import SLOW, DeviationSketches, History, StrikeCounts, gram_to_distances
from gradward._core.detection.signals import Drift, Signal
from gradward._core.detection.sketch import Sketcher

# Data are plainly unequal when the majority's own differences are this far beyond chance, and also large.
_INEQUALITY = 4.0
_PAIR_SHARE = 0.75  # The steadiest pairs by their own noise need only reach this share of that.
_STEPS_TO_LAST = 3  # Before that, no difference can be called lasting.
# A condition that holds goes on holding down to this share of the level that set it off.
_HYSTERESIS = 0.8
# A branch that comes into use is a sudden change too, so its users get this share of that signal's level.
_EXEMPT_JUMP = 0.7
_CELLS, _LEAST_CELLS = 1024, 64
# Squared distances over the median worker's. On unequal data, up to these a worker has its full weight.
_STEP_RADIUS, _LASTING_RADIUS = 2.0, 1.3
# A lasting difference below this share of one step's is too small to matter, however unusual it is.
_LEAST_LASTING = 0.7
_STEEPNESS, _MOST_DISCOUNT = 3, 8.0


@dataclass(frozen=True)
class Assessment:
    """What the detector finds in one step's gradients. All arrays are in the order of `workers`."""

    workers: Indices
    weights: Floats  # Zero for a worker that is left out.
    rare_weights: Floats  # The same, for the parameters that only some workers use.
    unequal: bool  # Whether the workers' data count as not identically distributed.
    signals: tuple[Signal, ...]
    jumped: Flags  # Far beyond the worker's own usual distance.
    outlying: Flags  # Left out for this step's gradient alone.
    framed: Flags  # See `may_be_framed`.
    shared: Floats  # See `shared_drift`.
    geometry: StepGeometry
    drift: Drift
    history: History
    autocorrelation: Floats

    @cached_property
    def severe(self) -> Flags:
        """The workers for which this step counts as a strike."""
        beyond = np.any([signal.is_severe(self.framed) for signal in self.signals], 0)
        flags: Flags = beyond & (self.weights == 0)
        return flags


@dataclass(frozen=True)
class Accusation:
    """The evidence that is enough to name one worker, and the step since which it has been suspect."""

    worker: int
    since: int
    kind: str
    reason: str
    partners: Indices  # Those that send the same, or drift the same way.


class Detector:
    """Decides in each step which workers to leave out, and over many steps which to name.

    `assess` changes nothing, and `learn` then adds its assessment to the history. Both need three workers or
    more.
    """

    def __init__(self, n: int, iid: bool, key: bytes, shards: int = 1) -> None:
        cells = max(_LEAST_CELLS, _CELLS // shards // 8 * 8)
        self.n, self.iid = n, iid
        self.history, self.counts = History.blank(n), StrikeCounts.blank(n)
        self.deviations = DeviationSketches.blank(n, cells)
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
        drift = signals.measure_drift(geometry, history, grams)
        shared = signals.shared_drift(geometry, drift)
        # A minority that crowds around one honest gradient differs from it lastingly, but only slightly.
        lasting = min(drift.lasting_share, 1) / max(min(geometry.shrinkage, geometry.closeness), 1)
        inequality = min(drift.inequality, drift.pair_inequality / _PAIR_SHARE)
        unequal = min(inequality / _INEQUALITY, lasting / signals.LASTING_SHARE)
        unequal *= geometry.typical(history.steps_seen) >= _STEPS_TO_LAST
        unequal = not self.iid or unequal > (_HYSTERESIS if self.counts.unequal[0] else 1)
        if geometry.idle or self.counts.refilling[0]:  # The averages cannot show that the data are equal.
            unequal |= bool(self.counts.unequal[0])
        far = signals.distance_limit(geometry, history)
        sudden = signals.sudden_change(geometry, history, far)
        found = [sudden]
        if geometry.idle:
            found = [signals.distance(geometry, far)]
        elif not unequal:  # In the order in which they would be given as the reason.
            found = [
                signals.distance(geometry, far),
                signals.free_riding(geometry, history, far),
                signals.scatter(geometry, history, far),
                signals.angle(geometry, history, drift),
                sudden,
                signals.drift(drift),
                signals.repetition(geometry, history, autocorrelation),
                signals.collusion(shared),
            ]
        if exempt is not None:
            peak_clipped = _peak_clipped_weights(geometry, history)
            jumps = np.where(exempt, _EXEMPT_JUMP * (peak_clipped < 1), 1) * sudden.level
            sudden = replace(sudden, level=jumps)
            found = [
                sudden if each.kind == sudden.kind else replace(each, level=np.where(exempt, 0, each.level))
                for each in found
            ]
            if geometry.idle:
                found.append(replace(sudden, level=jumps * exempt))
        if geometry.zero.any():
            found = [replace(signal, level=np.where(geometry.zero, 0, signal.level)) for signal in found]
        levels = np.array([signal.level for signal in found]).max(0)
        levels /= np.where(self.counts.left_out[workers], _HYSTERESIS, 1)
        # Whatever the signals say, a majority stays in.
        out = (levels >= 1) & (levels > np.sort(levels)[len(levels) // 2])
        weights = geometry.votes * ~out
        if unequal and not geometry.idle:
            weights *= np.where(geometry.zero, 1, _bounded_weights(geometry, history, grams))
        rare_weights = weights
        if exempt is not None:
            clipped = np.minimum(weights, _clipped_weights(geometry))
            weights = np.where(exempt & ~geometry.zero, clipped, weights)
            raised = np.maximum(weights, geometry.votes * ~out * peak_clipped)
            rare_weights = np.where(exempt, raised, weights)
        outlying = (out & (found[0].level >= 1)) | geometry.idle
        most_bad = (self.n - 1) // 2 - (self.n - len(workers))
        framed = signals.may_be_framed(geometry, history, bool(np.count_nonzero(~out) <= most_bad + 1))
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
        self, rows: Rows, assessment: Assessment, step: int, share: float = 1.0, accumulating: bool = False
    ) -> list[Accusation]:
        """`share` is this backward pass's part of an optimizer step. Later passes are `accumulating`."""
        workers, weights, geometry = assessment.workers, assessment.weights, assessment.geometry
        history, counts, jumped = assessment.history, self.counts, assessment.jumped
        shares = weights / np.maximum(geometry.distance_ratio, 1) * np.where(geometry.zero, 1e-9, 1)
        lengths = self.deviations.extend(
            workers, self.sketcher(rows), geometry, shares / shares.sum(), assessment.outlying
        )
        agreement, most_bad = signals.agreement(geometry, history), (self.n - 1) // 2
        after = history.after(geometry, agreement, assessment.autocorrelation, lengths, ~jumped, most_bad)
        self.history.store(workers, after)
        counts.unequal[0], counts.refilling[0] = assessment.unequal, max(counts.refilling[0] - 1, 0)
        bursting = assessment.severe & jumped & signals.bursting(geometry, history, agreement)
        by_bursts = counts.count_bursts(workers, bursting)
        # Under DDP, accumulated gradients all hold the earlier passes' update, which hides their lengths.
        carried = accumulating & self._severe[workers] & (weights == 0)
        severe = self._severe[workers] = assessment.severe | carried
        by_strikes = counts.count_strikes(workers, severe, agreement > 0, share) & assessment.severe
        counts.record_left_out(workers, weights == 0, step)
        accused = np.flatnonzero(by_strikes | by_bursts)
        return [self._accusation(assessment, int(i), by_strikes[i]) for i in accused]

    def forget(self, worker: int) -> None:
        self.history.forget(worker)
        self.deviations.forget(worker)
        self.counts.forget(worker)

    def _accusation(self, assessment: Assessment, i: int, by_strikes: bool) -> Accusation:
        worker = int(assessment.workers[i])
        signal = next(signal for signal in assessment.signals if signal.is_severe(assessment.framed)[i])
        kind, reason = signal.kind, signal.explain(i)
        if not by_strikes:
            kind = "bursts"
            reason = f"in {self.counts.bursts[worker]:.0f} separate bursts, the latest now, {reason}"
        together = (assessment.geometry.leader == assessment.geometry.leader[i]) | (assessment.shared[i] >= 1)
        # Only those with a strike of their own: a verdict must not point at an honest worker.
        together &= assessment.severe & (assessment.workers != worker)
        return Accusation(worker, int(self.counts.since[worker]), kind, reason, assessment.workers[together])


def _bounded_weights(geometry: StepGeometry, history: History, grams: Floats) -> Floats:
    """Weights for unequal data: clip this step's deviation, and discount a worker that stays far out.

    Leaving such a worker out would feed on itself: the model would fit its data ever worse, and it would look
    ever more different. So each keeps some influence, and that is bounded.
    """
    lasting = geometry.to_majority(gram_to_distances(grams[1]))
    usual = max(geometry.typical(lasting), _LEAST_LASTING * geometry.typical(history.filled(SLOW)) ** 2)
    discount = np.clip((lasting / usual / _LASTING_RADIUS) ** _STEEPNESS, 1, _MOST_DISCOUNT)
    weights: Floats = 1 / np.sqrt(np.maximum(geometry.distance_ratio / _STEP_RADIUS, 1)) / discount
    return weights


def _clipped_weights(geometry: StepGeometry) -> Floats:
    """Weights with which no gradient pulls harder than one that is just close enough to stay in."""
    weights: Floats = 1 / np.sqrt(np.maximum(geometry.distance_ratio / FAR_RATIO, 1))
    return weights


def _peak_clipped_weights(geometry: StepGeometry, history: History) -> Floats:
    """Weights that clip each gradient to three times the longest typical one of the run.

    This step's typical length is no measure for a part of the model that the majority does not train.
    """
    typical = geometry.log_length
    peak = np.where(history.steps_seen > 0, np.maximum(history.peak, typical), typical)
    weights: Floats = np.exp(np.minimum(peak + np.log(FAR_RATIO) - geometry.log_lengths, 0) / 2)
    return weights
