"""The guard of a federation: a step is a round, and the workers are the nodes sampled for it."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from gradward._base.errors import ArtefactError
from gradward._core.aggregation.rule import MAX_WORKERS
from gradward._core.arrays import Floats
from gradward._core.guard import state
from gradward._core.guard.changing import ChangingGuard
from gradward._core.guard.engine import Engine
from gradward._core.guard.recorder import Outputs
from gradward._core.guard.roster import verdict_fields
from gradward._core.guard.settings import Settings
from gradward._core.guard.step import StepMeasurements
from gradward._server.flower.local_steps import LocalSteps
from gradward._server.protocol.limits import RateLimitedLogger

_GAPS = [
    "A hostile SuperLink or ServerApp, and the network: TLS and the nodes' keys are Flower's to check.",
    "Many node ids in one hand, or a named node that comes back under a new id.",
    "A round in which half of the replies are bad, as sampling can bring about by chance.",
]
_UNEQUAL_SHARDS = (
    "The updates of node {} go the others' way, and are {:.2g} times as long, as from another number of "
    "local steps. They count, cut to the typical length, and it is not named for that."
)


class _Engine(Engine):
    # Takes in a round's nodes, sketches and lengths. Returns the length of each whose steps explain it.
    explain: Callable[[list[str], Floats, Floats], Mapping[str, float]]
    tell_of: Callable[[str, float], None]

    def _assessed(self, measured: StepMeasurements) -> StepMeasurements:
        measured = super()._assessed(measured)
        if (seen := measured.assessment) is None:
            return measured
        rows, nodes = measured.rows.select(seen.workers), list(map(str, self.roster.names(seen.workers)))
        lengths, weights = rows.norms().log2() * math.log(2), seen.weights.copy()
        explained = self.explain(nodes, self.detector.sketcher(rows).numpy(), lengths)
        for at in np.flatnonzero((weights == 0) & ~self.named[seen.workers]):
            if nodes[at] in explained:
                weights[at] = seen.geometry.votes[at] / math.sqrt(max(seen.geometry.length_ratio[at], 1))
                self.tell_of(nodes[at], explained[nodes[at]])
        return replace(measured, assessment=replace(seen, weights=weights, rare_weights=weights))


class RoundGuard(ChangingGuard):
    _mode = "flower"  # Not "server": no certificate stands behind a node id.

    def __init__(self, settings: Settings, sizes: dict[str, int], outputs: Outputs) -> None:
        super().__init__(settings, sizes, {}, outputs, _GAPS)
        self.cry = RateLimitedLogger(self.tell, lambda: self.steps, time.monotonic)
        self._seats = dict.fromkeys(map(str, settings.workers))
        self._origin: str | None = None
        self._local_steps, self._told = LocalSteps(), set[tuple[str, str]]()
        self._shards: Mapping[str, float] = {}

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
        engine = state.restored(Engine(settings, sizes), saved).engine
        guard, roster = cls(settings, sizes or {"arrays": engine.width or 0}, outputs), engine.roster
        guard.resume(
            saved, [verdict_fields(v) | {"proven": at in roster.proven} for at, v in roster.verdicts.items()]
        )
        guard._origin = saved.get("origin")
        return guard

    def state_dict(self, checkpoint: Path | None = None) -> dict[str, Any]:
        saved = super().state_dict(checkpoint)
        return saved | {"origin": saved["origin"] or self._origin}

    def admit(self, node: str) -> bool:
        if node not in self._seats and len(self._seats) < MAX_WORKERS:
            self._seats[node] = None
            self.cry.always("joined", f"Node {node} was sampled for the first time.", node)
        elif node not in self._seats:
            self.cry("turned_away", f"The guard follows {MAX_WORKERS:,} nodes. New ones are no longer asked.")
        return node in self._seats

    def note_witness(self, node: str) -> None:
        self._tell_once(
            "witness",
            node,
            f"Node {node} is named, and is still asked, since the sample would have no quorum without it. "
            "Its reply helps to outvote others. With a larger sample it gets no model.",
        )

    def judge(
        self,
        rows: NDArray[Any],
        slots: Mapping[str, int],
        barred: Collection[str],
        losses: Mapping[str, float],
        shards: Mapping[str, float],
    ) -> NDArray[Any]:
        """`barred` are the named that were sampled and not asked. Those not sampled are of no account."""
        self._shards = shards
        away = () if self._settings.action == "stop" else {*map(str, self.named)} - {*barred}
        return self.step(
            tuple(self._seats), torch.from_numpy(rows), slots, retired=away, losses=losses
        ).numpy()

    def pass_round(self) -> None:
        """So that steps go on matching rounds."""
        self._settle()
        self.engine.steps += 1

    def _carried(self, source: Engine, workers: tuple[str, ...]) -> Engine:
        engine = _Engine(replace(self._settings, workers=workers), self._parameters)
        engine.explain = lambda nodes, sketches, lengths: self._local_steps.explained(
            nodes, sketches, lengths, self._shards
        )
        engine.tell_of = lambda node, ratio: self._tell_once(
            "unequal_shards", node, _UNEQUAL_SHARDS.format(node, ratio)
        )
        state.carry(source, engine)
        return engine

    def _tell_once(self, kind: str, node: str, message: str) -> None:
        if (kind, node) not in self._told:
            self._told.add((kind, node))
            self.cry.always(kind, message, node)
