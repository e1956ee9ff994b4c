"""Allows for workers that take more or fewer local steps, or add up more batches, than the others."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradward._core import LENGTH, TENSORS, Engine, Floats, PendingStep, Test, lower_median
from gradward._server.protocol.rate_limits import RateLimitedLogger

_DECAY = 0.98  # As slow as the detector's averages, or a bias that it sees could pass for noise here.
_LONGEST, _SHORTEST = 8.0, 1 / 64  # Of the typical length. A larger shard explains more.
_SLACK = 1.25  # A length varies by chance.
# Lengths beyond the first ratio differ. Beyond the second they do if that is most of the worker's deviation.
_UNLIKE, _NEARLY_ALIKE = 1.5, 1.05
_NOISE = 1.5  # Times what the typical worker's average has across the common direction.
_CURVATURE = 0.5  # More steps also bend the path, by up to this share of their extra length.
_MOST_LOG = 20.0
_EXPLAINED_TESTS = [Test.SIZE, Test.DRIFT, Test.DRIFT_BURSTS]
_UNEQUAL_SHARDS = (
    "The updates of worker {!r} go the others' way, and are {:.2g} times as long, as from another number of "
    "local steps or batches. They count with a bounded weight, and it is not named for that."
)


class LocalSteps:
    """Recognizes workers that do more or less work for each update, which the detector takes for a bias.

    Their updates are longer or shorter, and on average go the others' way. The averages are over the steps in
    which each worker took part, in units of each step's typical length. `curved` is whether an update comes
    from several optimizer steps. A sum of gradients at one point has no reason to bend.
    """

    def __init__(self, log: RateLimitedLogger, *, curved: bool) -> None:
        self._log, self._curvature = log, _CURVATURE * curved
        # Its weight, the log of the worker's length, a sketch of its update, and one of the median update.
        self._sums: dict[str, Floats] = {}
        self._reported: set[str] = set()

    def allow_for(self, engine: Engine, step: PendingStep, shards: Mapping[str, float]) -> None:
        """Clear each worker whose update only differs in length. If it was left out, it is clipped instead.

        `shards` are the samples that workers say they hold, over the typical number.
        """
        if (seen := step.measured.assessment) is None:
            return
        names, sizes = list(map(str, engine.roster.names(seen.workers))), seen.sizes
        ratios = self._explained(names, seen.summaries.directions, seen.summaries.lengths, shards)
        for name in engine.verdicts():  # A pardon gives a clean record.
            self._sums.pop(str(name), None)
        # More work explains neither a burst nor a tensor that is out of proportion.
        longer = np.maximum(sizes.ratios[:, LENGTH], 0)
        steady = longer - np.log(np.fmax(ratios, 1)) < sizes.limits[LENGTH]
        even = (sizes.ratios[:, TENSORS:] - longer[:, None] < sizes.limits[TENSORS:]).all(1)
        cleared = np.isfinite(ratios) & steady & even & seen.by_likeness & ~engine.named[seen.workers]
        out = cleared & (seen.weights == 0)
        for at in np.flatnonzero(out | (cleared & (seen.difference >= 1))).tolist():
            if (name := names[at]) not in self._reported:
                self._reported.add(name)
                self._log.always("unequal_shards", _UNEQUAL_SHARDS.format(name, ratios[at]), name)
        # Otherwise a trial would go on winning, and name the worker at the first step that is not explained.
        for position in seen.workers[cleared].tolist():
            if (trial := engine.detector.trials.open.get(position)) is not None:
                trial.wealth[_EXPLAINED_TESTS] = -np.inf
        seen = replace(
            seen,
            weights=np.where(out, seen.votes * np.exp(-longer), seen.weights),
            own_data=seen.own_data | cleared,
            difference=seen.difference * ~cleared,
        )
        step.measured = replace(step.measured, assessment=seen)

    def _explained(
        self, names: Sequence[str], sketches: Floats, lengths: Floats, shards: Mapping[str, float]
    ) -> Floats:
        """Take in a step. Returns the usual length over the typical of those that differ only so, or NaN.

        `lengths` are logarithms.
        """
        sent, found = np.flatnonzero(np.isfinite(lengths)), np.full(len(names), np.nan)
        if len(sent) < 3 or not math.isfinite(typical := lower_median(lengths)):
            return found
        names = [names[at] for at in sent.tolist()]
        logs, units = (lengths[sent] - typical).clip(-_MOST_LOG, _MOST_LOG), sketches[sent]
        common = np.median(units, 0)
        for name, log, unit in zip(names, logs, units, strict=True):
            line = np.concatenate([[1, log], unit * math.exp(log), common])
            self._sums[name] = _DECAY * self._sums.get(name, 0) + line
        sums = np.stack([self._sums[name] for name in names])
        means = sums[:, 1:] / sums[:, :1]
        ratios, (own, usual) = np.exp(means[:, 0]), np.hsplit(means[:, 1:], 2)
        direction = _unit(usual)
        along = (own * direction).sum(1)
        # A long update may have as much more noise. A worker with few steps has had less averaged out.
        room = np.maximum(ratios, 1) / np.sqrt(sums[:, 0])
        across = np.linalg.norm(own - along[:, None] * direction, axis=1)
        extra = np.abs(along - lower_median(along))
        straight = across <= _NOISE * lower_median(across / room) * room + self._curvature * extra
        cosines = (_unit(own) * direction).sum(1)
        forward = cosines >= 0.5 * lower_median(cosines) * np.minimum(ratios, 1)
        longest = np.array([max(_SLACK * _LONGEST, 1.5 * shards.get(name, 1)) for name in names])
        unlike = np.abs(means[:, 0]) > np.log(np.where(extra > across, _NEARLY_ALIKE, _UNLIKE))
        plausible = (ratios >= _SHORTEST) & (ratios <= longest)
        found[sent] = np.where(unlike & plausible & straight & forward, ratios, np.nan)
        return found


def _unit(rows: Floats) -> Floats:
    with np.errstate(all="ignore"):
        rows = rows / np.abs(rows).max(1, keepdims=True)
        units: Floats = np.nan_to_num(rows / np.linalg.norm(rows, axis=1, keepdims=True))
    return units
