"""The guard of a federation: a step is a round, and the workers are the nodes sampled for it."""

import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from numpy.typing import NDArray

from gradward._base.errors import ArtefactError
from gradward._core import (
    MAX_WORKERS,
    Engine,
    Outputs,
    Settings,
    Source,
    restore_state,
)
from gradward._server.local_steps import LocalSteps
from gradward._server.membership import Membership, saved_verdicts
from gradward._server.protocol.rate_limits import RateLimitedLogger

_GAPS = [
    "A hostile SuperLink or ServerApp, and the network: TLS and the nodes' keys are Flower's to check.",
    "Many node ids under one party's control, or a named node that comes back under a new id.",
    "A round in which half of the replies are bad, as sampling can bring about by chance.",
    "Small values that Adam amplifies: the guard does not read the state of your strategy's optimizer.",
]


class RoundGuard:
    """Holds the membership of a federation's nodes, and allows for their unequal numbers of local steps."""

    def __init__(self, settings: Settings, sizes: dict[str, int], outputs: Outputs) -> None:
        # Not the mode "server": no certificate stands behind a node id.
        membership = self.membership = Membership(Engine(settings, sizes), outputs, "flower", _GAPS)
        membership.guard.monitor.close_with(self)
        self.log = RateLimitedLogger(membership.emit, lambda: membership.steps, time.monotonic)
        self._joined = dict.fromkeys(map(str, settings.workers))
        self._origin: str | None = None
        self._local_steps, self._witnesses = LocalSteps(self.log, curved=True), set[str]()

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
        if node in self._witnesses:
            return
        self._witnesses.add(node)
        self.log.always(
            "witness",
            f"Node {node} is named, and is still asked, since the sample would have no quorum without it. "
            "Its reply helps to outvote others. With a larger sample it gets no model.",
            node,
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
        with membership.stepping(
            joined, matrix, slots, retired=unsampled, losses=losses, source=Source.OWN
        ) as (engine, step):
            try:
                engine.screen(step)
            finally:  # A refused round still shows how long each node's update is.
                self._local_steps.allow_for(engine, step, shards)
        return engine.decide(step).vector().numpy()
