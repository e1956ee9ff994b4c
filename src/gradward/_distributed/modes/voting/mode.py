"""Redundancy: groups of ranks compute the same batch, and each group's majority stands."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch

from gradward._core import Indices, median_row, restore_state, save_state
from gradward._distributed.exchange import Exchange
from gradward._distributed.job import Job
from gradward._distributed.modes.plain import PlainMode
from gradward._distributed.modes.randomness import StepSeeding
from gradward._distributed.modes.voting.engine import VotingEngine
from gradward._distributed.replicas.buffers import Buffers
from gradward._distributed.replicas.comparison import compare


class VotingMode(PlainMode):
    """Gives a group's members the same random numbers, and has them vote on gradients and buffers."""

    def __init__(self, job: Job) -> None:
        exchange, handshake = job.need_exchange(), job.handshake
        # Two hosts may have other processors than their names for the hardware tell.
        arithmetic = [
            (placement.host, hardware) if exchange.device.type == "cpu" else None
            for placement, hardware in zip(handshake.placements, handshake.hardware, strict=True)
        ]
        engine = VotingEngine(
            job.checked.settings,
            handshake.workers,
            job.model.sizes,
            job.rank,
            handshake.placements,
            arithmetic,
        )
        super().__init__(job, engine, buffers=_VotedBuffers(self, exchange))
        self._seeding = StepSeeding(job, self.reducer.liveness, int(engine.group_of[job.rank]))
        # Several threads add into one place in no fixed order, as in the gradient of `x[index]`.
        exact = torch.get_num_threads() == 1 or torch.are_deterministic_algorithms_enabled()
        with self.reducer.liveness.waiting():
            engine.exact = all(flag[0] for flag in exchange.all_gather_bytes(bytes([exact])))
        everyone = np.ones(engine.n, dtype=bool)
        engine.drifted = lambda: (
            compare(
                exchange, self.replicas.weights.digests, job.model.parameters, everyone, 1, repair=False
            ).differing
        )

    @property
    def engine(self) -> VotingEngine:
        return cast(VotingEngine, self.guard.engine)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "groups": save_state(self.engine.groups)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        restore_state(self.engine, state_dict)  # Both parts are checked before either changes anything.
        groups = self.engine.restored_groups(state_dict)
        super().load_state_dict(state_dict)
        self.engine.resume(groups)
        self._seeding.step = None

    def before_forward(self) -> None:
        super().before_forward()
        self._seeding.enter(self.engine.steps)

    def after_forward(self) -> None:
        self._seeding.leave()


class _VotedBuffers(Buffers):
    """Takes the median within each group first, where an honest majority holds the very same values."""

    def __init__(self, mode: VotingMode, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._mode = mode

    def share(self, buffers: Mapping[str, torch.Tensor], voters: Indices) -> list[str]:
        engine = self._mode.engine
        voting = [np.intersect1d(group, voters) for group in engine.members]
        groups = np.array([at for at in np.argsort(engine.groups.named, kind="stable") if len(voting[at])])

        def vote(rows: torch.Tensor) -> torch.Tensor:
            return torch.stack([median_row(rows, members) if len(members) else rows[0] for members in voting])

        self.share_with(buffers, groups, vote=vote)
        return []  # What was replaced there is a group's, and no one rank's.
