"""A DDP guard whose ranks must be able to repeat each other's forward passes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from gradward._base.text import listed
from gradward._core.guard.engine import Engine
from gradward._core.replay.seeder import ForwardSeeder, seed_of
from gradward._distributed.adapters.ddp import DDPGuard
from gradward._distributed.eager import eager
from gradward._distributed.exchange import Exchange
from gradward._distributed.hooks import MethodPatch
from gradward._distributed.job import Job


class SeededGuard(DDPGuard):
    """Ranks with the same `lot` draw the same random numbers."""

    def __init__(
        self,
        engine: Engine,
        job: Job,
        exchange: Exchange,
        model: DistributedDataParallel,
        interval: int | None,
        lot: int,
    ) -> None:
        super().__init__(engine, job, exchange, model, interval)
        with self._liveness.waiting():
            seeds = exchange.all_gather_bytes(torch.initial_seed().to_bytes(8, "big"))
        # The script's seed still decides the run, and where all ranks have the same no minority moves it.
        self._job_seed = sorted(seeds)[(len(seeds) - 1) // 2].hex()
        self._lot, self._dice = lot, ForwardSeeder(exchange.device)
        self._dice_step: int | None = None
        MethodPatch(model, "_post_forward", self._post_forward)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._dice_step = None

    def _seed(self, lot: int) -> int:
        return seed_of(self._job_seed, lot, self._engine.steps)

    def _begin_step(self) -> None:
        """Called before a step's first forward pass, once DDP has shared the buffers."""

    @eager
    def _pre_forward(self, stock: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Any:
        prepared = super()._pre_forward(stock, *inputs, **keywords)
        if ForwardSeeder.counts(self._job.module):
            if self._dice_step != self._engine.steps:
                self._dice_step = self._engine.steps
                self._dice.start(self._seed(self._lot))
                self._begin_step()
            self._dice.enter()
        return prepared

    @eager
    def _post_forward(self, stock: Callable[..., Any], output: Any) -> Any:
        self._dice.leave()
        return stock(output)


def repeat_problems(keyword: str, model: object) -> Iterator[str]:
    """What keeps one rank from computing another's gradient."""
    if isinstance(model, FSDPModule):
        yield (
            f"{keyword} needs DDP. Under FSDP2 no rank holds the whole model, and each can alter the weights "
            "that the others would compute with."
        )
    if not isinstance(model, DistributedDataParallel):
        return
    parts = dict(model.module.named_modules())
    tables = nn.Embedding | nn.EmbeddingBag
    own = [name for name, part in parts.items() if isinstance(part, tables) and part.max_norm is not None]
    own += [name for name, _ in model.module.named_parameters() if name in model.parameters_to_ignore]
    if own:
        yield (
            f"{keyword} needs the same weights on all ranks, and {listed(list(map(repr, own)))} may differ, "
            "through max_norm or because DDP ignores them."
        )
    if any(isinstance(part, nn.SyncBatchNorm) for part in parts.values()):
        yield (
            f"{keyword} cannot go with SyncBatchNorm, which makes each gradient depend on what every other "
            "rank says. Use plain BatchNorm."
        )
