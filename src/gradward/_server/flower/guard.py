"""The guard of a federation: a step is a round, and the workers are the nodes sampled for it."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from gradward._base.errors import ArtefactError
from gradward._core import (
    MAX_WORKERS,
    Engine,
    Floats,
    Outputs,
    PendingStep,
    Settings,
    lower_median,
    restore_state,
)
from gradward._server.membership import Membership, saved_verdicts
from gradward._server.protocol.rate_limits import RateLimitedLogger

_GAPS = [
    "A hostile SuperLink or ServerApp, and the network: TLS and the nodes' keys are Flower's to check.",
    "Many node ids under one party's control, or a named node that comes back under a new id.",
    "A round in which half of the replies are bad, as sampling can bring about by chance.",
]
_UNEQUAL_SHARDS = (
    "The updates of node {} go the others' way, and are {:.2g} times as long, as from another number of "
    "local steps. They count, cut to the typical length, and it is not named for that."
)
_DECAY = 0.9
_ALIKE = 1.05  # Lengths within this ratio come from the same number of steps.
_LONGEST, _SHORTEST = 8.0, 1 / 64  # Of the typical length. A larger shard explains more.
_NOISE = 1.5  # Times what the typical node's average has across the common direction.
_CURVATURE = 0.5  # More steps also bend the path, by up to this share of their extra length.
_MOST_LOG = 20.0


class RoundGuard:
    """Holds the membership of a federation's nodes, and allows for their unequal numbers of local steps."""

    def __init__(self, settings: Settings, sizes: dict[str, int], outputs: Outputs) -> None:
        # Not the mode "server": no certificate stands behind a node id.
        membership = self.membership = Membership(Engine(settings, sizes), outputs, "flower", _GAPS)
        membership.guard.monitor.close_with(self)
        self.log = RateLimitedLogger(membership.emit, lambda: membership.steps, time.monotonic)
        self._joined = dict.fromkeys(map(str, settings.workers))
        self._origin: str | None = None
        self._local_steps, self._logged = LocalSteps(), set[tuple[str, str]]()

    @classmethod
    def restored(
        cls, settings: Settings, sizes: dict[str, int] | None, outputs: Outputs, saved: Mapping[str, Any]
    ) -> Self:
        """Without `sizes` the state may be of any model. It is checked before any output is opened."""
        nodes = saved.get("workers") if isinstance(saved, Mapping) else None
        nodes = nodes if isinstance(nodes, list) else []
        if len(nodes) > MAX_WORKERS or not all(isinstance(node, str) and node.isdecimal() for node in nodes):
            raise ArtefactError(
                "This state is not of Flower's nodes. Pass what Guarded.state_dict() returned."
            )
        settings = replace(settings, workers=tuple(dict.fromkeys(nodes)))
        engine = restore_state(Engine(settings, sizes), saved).engine
        guard = cls(settings, sizes or {"arrays": engine.width or 0}, outputs)
        guard.membership.resume(saved, saved_verdicts(engine))
        guard._origin = saved.get("origin")
        return guard

    def state_dict(self) -> dict[str, Any]:
        saved = self.membership.state_dict()
        return saved | {"origin": saved["origin"] or self._origin}

    def close(self) -> None:
        self.membership.guard.end(self.membership.summary())

    def admit(self, node: str) -> bool:
        if node not in self._joined and len(self._joined) < MAX_WORKERS:
            self._joined[node] = None
            self.log.always("joined", f"Node {node} was sampled for the first time.", node)
        elif node not in self._joined:
            self.log("turned_away", f"The guard follows {MAX_WORKERS:,} nodes. New ones are no longer asked.")
        return node in self._joined

    def note_retained(self, node: str) -> None:
        self._log_once(
            "witness",
            node,
            f"Node {node} is named, and is still asked, since the sample would have no quorum without it. "
            "Its reply helps to outvote others. With a larger sample it gets no model.",
        )

    def aggregate(
        self,
        rows: NDArray[Any],
        slots: Mapping[str, int],
        barred: Collection[str],
        losses: Mapping[str, float],
        shards: Mapping[str, float],
    ) -> NDArray[Any]:
        """The round's update. `barred` are the named nodes that were sampled and not asked."""
        membership, joined, matrix = self.membership, tuple(self._joined), torch.from_numpy(rows)
        unsampled = () if membership.settings.action == "stop" else {*map(str, membership.named)} - {*barred}
        with membership.stepping(joined, matrix, slots, retired=unsampled, losses=losses) as (engine, step):
            try:
                engine.screen(step)
            finally:  # A refused round still shows how long each node's update is.
                self._allow_for_local_steps(engine, step, shards)
        return engine.decide(step).vector().numpy()

    def _allow_for_local_steps(self, engine: Engine, step: PendingStep, shards: Mapping[str, float]) -> None:
        """Give back its weight to each suspect whose update only differs in length, cut to the typical."""
        if (seen := step.measured.assessment) is None:
            return
        rows, nodes = (
            step.measured.rows.select(seen.workers),
            list(map(str, engine.roster.names(seen.workers))),
        )
        lengths, weights = rows.norms().log2() * math.log(2), seen.weights.copy()
        explained = self._local_steps.explained(
            nodes, engine.detector.sketcher(rows).numpy(), lengths, shards
        )
        for at in np.flatnonzero((weights == 0) & ~engine.named[seen.workers]):
            if (node := nodes[at]) in explained:
                weights[at] = seen.geometry.votes[at] / math.sqrt(max(seen.geometry.length_ratio[at], 1))
                self._log_once("unequal_shards", node, _UNEQUAL_SHARDS.format(node, explained[node]))
        step.measured = replace(
            step.measured, assessment=replace(seen, weights=weights, rare_weights=weights)
        )

    def _log_once(self, kind: str, node: str, message: str) -> None:
        if (kind, node) not in self._logged:
            self._logged.add((kind, node))
            self.log.always(kind, message, node)


@dataclass
class LocalSteps:
    """Recognizes nodes that take more or fewer local steps, which the detector takes for a lasting bias.

    Their updates are longer or shorter, and on average go the others' way. The averages are over each node's
    own rounds, in units of each round's typical length.
    """

    # Its weight, the log of the node's length, a sketch of its update, and one of the median update.
    _sums: dict[str, Floats] = field(default_factory=dict)

    def explained(
        self, nodes: Sequence[str], sketches: Floats, lengths: Floats, shards: Mapping[str, float]
    ) -> dict[str, float]:
        """Take in a round. Returns the nodes that differ only so, each with its length over the typical.

        `lengths` are logarithms, and `shards` the samples that nodes say they hold, over the typical number.
        """
        sent, typical = np.isfinite(lengths), lower_median(lengths)
        if sent.sum() < 3 or not math.isfinite(typical):
            return {}
        nodes = [node for node, has_sent in zip(nodes, sent, strict=True) if has_sent]
        logs, units = (lengths[sent] - typical).clip(-_MOST_LOG, _MOST_LOG), _unit(sketches[sent])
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
