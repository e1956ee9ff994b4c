"""DDP's hook, with a vote in each group of ranks."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from gradward._base.errors import ConfigError
from gradward._core.arrays import Indices, median_row
from gradward._core.guard import state, statistics
from gradward._core.guard.engine import Engine, Outcome
from gradward._core.guard.monitor import Monitor
from gradward._distributed.exchange import Exchange
from gradward._distributed.job import Job
from gradward._distributed.modes.seeding import SeededGuard
from gradward._distributed.modes.voting.engine import VotingEngine
from gradward._distributed.replicas import comparison as replicas


class VotingGuard(SeededGuard):
    _engine: VotingEngine

    def __init__(
        self,
        engine: VotingEngine,
        job: Job,
        exchange: Exchange,
        model: DistributedDataParallel,
        interval: int | None,
    ) -> None:
        super().__init__(engine, job, exchange, model, interval, int(engine.group_of[exchange.rank]))
        self._stock_buffers = engine.settings.action == "watch"
        # Several threads add into one place in no fixed order, as in the gradient of `x[index]`.
        exact = torch.get_num_threads() == 1 or torch.are_deterministic_algorithms_enabled()
        with self._liveness.waiting():
            engine.exact = all(said[0] for said in exchange.all_gather_bytes(bytes([exact])))
        everyone = np.ones(engine.n, dtype=bool)
        engine.drifted = lambda: replicas.compare(exchange, job.parameters, everyone, 1, repair=False).odd

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "groups": state.save(self._engine.groups)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state.restored(self._engine, state_dict)  # Both parts are checked before either changes anything.
        groups = self._engine.restored_groups(state_dict)
        super().load_state_dict(state_dict)
        self._engine.resume(groups)

    def _share_buffers(self, buffers: Mapping[str, torch.Tensor], voters: Indices) -> list[str]:
        """Within each group first, where an honest majority holds the very same values."""
        engine = self._engine
        teams = [np.intersect1d(group, voters) for group in engine.members]
        groups = np.array([at for at in np.argsort(engine.groups.named, kind="stable") if len(teams[at])])

        def vote(rows: torch.Tensor) -> torch.Tensor:
            return torch.stack([median_row(rows, team) if len(team) else rows[0] for team in teams])

        self._sharing.share(buffers, groups, vote=vote)
        return []  # What was replaced there is a group's, and no one rank's.

    def _join_hook(self, stock: Callable[..., Any], **keywords: Any) -> NoReturn:
        raise ConfigError(
            "redundancy cannot go with Join, since a rank without data has no vote. Give every group the "
            "same number of batches, as DistributedSampler does."
        )


class VotingMonitor(Monitor):
    """Records for each rank how far its group was from the other groups."""

    def _step_data(self, engine: Engine, outcome: Outcome) -> dict[str, Any]:
        data = super()._step_data(engine, outcome)
        if isinstance(engine, VotingEngine) and engine.judged is not None and not outcome.skip:
            if engine.judged.measured.assessment is not None:
                distances = statistics.step_data(engine.judged, engine.groups.roster)["distance"]
                data["distance"] = [distances[group] for group in engine.group_of]
            data["suspect"] = engine.roster.names(np.flatnonzero((outcome.weights == 0) & ~engine.named))
        return data
