"""Allows for workers that take more or fewer local steps, or add up more batches, than the others."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gradward._core import Engine, Floats, PendingStep, lower_median

_DECAY = 0.9
_ALIKE = 1.05  # Lengths within this ratio come from the same number of steps.
_LONGEST, _SHORTEST = 8.0, 1 / 64  # Of the typical length. A larger shard explains more.
_NOISE = 1.5  # Times what the typical node's average has across the common direction.
_CURVATURE = 0.5  # More steps also bend the path, by up to this share of their extra length.
_MOST_LOG = 20.0


@dataclass
class LocalSteps:
    """Recognizes nodes that take more or fewer local steps, which the detector takes for a lasting bias.

    Their updates are longer or shorter, and on average go the others' way. The averages are over each node's
    own rounds, in units of each round's typical length.
    """

    # Its weight, the log of the node's length, a sketch of its update, and one of the median update.
    _sums: dict[str, Floats] = field(default_factory=dict)

    def allow_for(self, engine: Engine, step: PendingStep, shards: Mapping[str, float]) -> dict[str, float]:
        """Give back its weight to each suspect whose update only differs in length, cut to the typical.

        Returns those workers, as `_explained` does.
        """
        if (seen := step.measured.assessment) is None:
            return {}
        names, weights = list(map(str, engine.roster.names(seen.workers))), seen.weights.copy()
        explained, allowed = (
            self._explained(names, seen.summaries.directions, seen.summaries.lengths, shards),
            {},
        )
        for at in np.flatnonzero(
            (weights == 0) & ~engine.named[seen.workers] & ~seen.sizes.jumped & seen.by_likeness
        ):
            if (name := names[at]) in explained:
                weights[at], allowed[name] = (
                    seen.votes[at] / math.sqrt(max(seen.length_ratios[at], 1)),
                    explained[name],
                )
        step.measured = replace(step.measured, assessment=replace(seen, weights=weights))
        return allowed

    def _explained(
        self, nodes: Sequence[str], sketches: Floats, lengths: Floats, shards: Mapping[str, float]
    ) -> dict[str, float]:
        """Take in a round. Returns the nodes that differ only so, each with its length over the typical.

        `lengths` are logarithms, and `shards` the samples that nodes say they hold, over the typical number.
        """
        sent, typical = np.isfinite(lengths), lower_median(lengths)
        if sent.sum() < 3 or not math.isfinite(typical):
            return {}
        nodes = [node for node, has_sent in zip(nodes, sent, strict=True) if has_sent]
        logs, units = (lengths[sent] - typical).clip(-_MOST_LOG, _MOST_LOG), sketches[sent]
        common = np.median(units, 0)
        for node, log, unit in zip(nodes, logs, units, strict=True):
            line = np.concatenate([[1, log], unit * math.exp(log), common])
            self._sums[node] = _DECAY * self._sums.get(node, 0) + line
        sums = np.stack([self._sums[node] for node in nodes])
        means = sums[:, 1:] / sums[:, :1]
        ratios, (own, usual) = np.exp(means[:, 0]), np.hsplit(means[:, 1:], 2)
        direction = _unit(usual)
        along = (own * direction).sum(1)
        # A long update may have as much more noise. A node with few rounds has had less averaged out.
        room = np.maximum(ratios, 1) / np.sqrt(sums[:, 0])
        across = np.linalg.norm(own - along[:, None] * direction, axis=1)
        bend = _CURVATURE * np.abs(along - lower_median(along))
        straight = across <= _NOISE * lower_median(across / room) * room + bend
        cosines = (_unit(own) * direction).sum(1)
        forward = cosines >= 0.5 * lower_median(cosines) * np.minimum(ratios, 1)
        longest = np.array([max(_LONGEST, 1.5 * shards.get(node, 1)) for node in nodes])
        unlike = (np.abs(means[:, 0]) > math.log(_ALIKE)) & (ratios >= _SHORTEST) & (ratios <= longest)
        return {nodes[at]: float(ratios[at]) for at in np.flatnonzero(unlike & straight & forward)}


def _unit(rows: Floats) -> Floats:
    with np.errstate(all="ignore"):
        rows = rows / np.abs(rows).max(1, keepdims=True)
        units: Floats = np.nan_to_num(rows / np.linalg.norm(rows, axis=1, keepdims=True))
    return units
