"""The guard of a federation: a step is a round, and the workers are the nodes sampled for it."""

import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from numpy.typing import NDArray

from gradward._aggregation.aggregate import listed
from gradward._aggregation.rule import MAX_WORKERS
from gradward._errors import ArtefactError
from gradward._guard import state
from gradward._guard.changing import ChangingGuard
from gradward._guard.engine import Engine
from gradward._guard.outputs import Outputs
from gradward._guard.roster import plain
from gradward._guard.settings import Settings
from gradward._protocol.limits import Crier

_GAPS = [
    "A hostile SuperLink or ServerApp, and the network: TLS and the nodes' keys are Flower's to check.",
    "Many node ids in one hand, or a named node that comes back under a new id.",
    "A round in which half of the replies are bad, as sampling can bring about by chance.",
]
_UNEQUAL_SHARDS = (
    "Nodes {} say that they hold many more or fewer samples than most. If they take more or fewer local "
    "steps for that, they can be named though honest. Give all the same number of steps, or pass iid=False."
)


class RoundGuard(ChangingGuard):
    _mode = "flower"  # Not "server": no certificate stands behind a node id.

    def __init__(self, settings: Settings, sizes: dict[str, int], outputs: Outputs) -> None:
        super().__init__(settings, sizes, {}, outputs, _GAPS)
        self.cry = Crier(self.tell, lambda: self.steps, time.monotonic)
        self._seats = dict.fromkeys(map(str, settings.workers))
        self._origin: str | None = None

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
        engine = state.restored(Engine(settings, sizes), saved)[0]
        guard, roster = cls(settings, sizes or {"arrays": engine.width or 0}, outputs), engine.roster
        guard.resume(saved, [plain(v) | {"proven": at in roster.proven} for at, v in roster.verdicts.items()])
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

    def note_unequal_shards(self, nodes: Collection[str]) -> None:
        if "unequal_shards" not in (said := self._engine.roster.said):
            said.add("unequal_shards")
            self.cry.always("unequal_shards", _UNEQUAL_SHARDS.format(listed([*nodes])), *nodes)

    def judge(
        self,
        rows: NDArray[Any],
        slots: Mapping[str, int],
        barred: Collection[str],
        losses: Mapping[str, float],
    ) -> NDArray[Any]:
        """Only the named that were sampled, `barred`, count among this round's bad."""
        away = () if self._settings.action == "stop" else {*map(str, self.named)} - {*barred}
        return self.step(
            tuple(self._seats), torch.from_numpy(rows), slots, retired=away, losses=losses
        ).numpy()

    def pass_round(self) -> None:
        """So that steps go on matching rounds."""
        self._settle()
        self._engine.steps += 1
