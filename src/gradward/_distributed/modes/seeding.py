"""Seeds for the modes in which ranks must be able to repeat each other's forward passes."""

import torch

from gradward._core.replay.seeder import ForwardSeeder, seed_of
from gradward._distributed.job import Job
from gradward._distributed.liveness.monitor import Liveness


class StepSeeding:
    """Gives each forward pass random numbers that follow from the step and from `stream` alone."""

    def __init__(self, job: Job, liveness: Liveness, stream: int) -> None:
        exchange = job.need_exchange()
        with liveness.waiting():
            seeds = exchange.all_gather_bytes(torch.initial_seed().to_bytes(8, "big"))
        # The script's seed still decides the run, and where all ranks have the same no minority moves it.
        self._job_seed = sorted(seeds)[(len(seeds) - 1) // 2].hex()
        self._module, self._stream, self._seeder = job.model.module, stream, ForwardSeeder(exchange.device)
        self.step: int | None = None  # The latest that was seeded.

    def seed(self, stream: int, step: int) -> int:
        return seed_of(self._job_seed, stream, step)

    def enter(self, step: int) -> bool:
        """Before a forward pass. Returns whether it is the step's first in training."""
        if not ForwardSeeder.counts(self._module):
            return False
        if first := self.step != step:
            self.step = step
            self._seeder.start(self.seed(self._stream, step))
        self._seeder.enter()
        return first

    def leave(self) -> None:
        self._seeder.leave()
