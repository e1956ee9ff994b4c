"""The demo under `--epsilon`: each worker has a shard of the images, and makes its own gradients private."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from gradward._base.errors import ConfigError
from gradward._core.privacy.account import PrivacyParameters
from gradward._core.privacy.loader import PoissonSampler
from gradward._core.privacy.make_private import check_parameters, make_private, require_opacus
from gradward._sim.datasets import Dataset
from gradward._sim.demo.plan import DELTA, Plan
from gradward._sim.demo.task import BATCH, Task

CLIP = 1.0


class Feed:
    """One worker's batches in one run. Under `--epsilon`, making one makes the model private."""

    def __init__(
        self, plan: Plan, task: Task, rank: int, model: nn.Module, optimizer: torch.optim.Optimizer
    ) -> None:
        self._task, self._rank, self._loader = task, rank, None
        if plan.epsilon is not None:
            self._loader = make_private(
                model,
                optimizer,
                _shard(plan, task.data, rank),
                epsilon=plan.epsilon,
                delta=DELTA,
                steps=plan.steps,
                clip=CLIP,
                ledger=None,
            )
        passes = itertools.repeat(self._loader or (), plan.steps)
        self._drawn: Iterator[tuple[Tensor, Tensor]] = itertools.chain.from_iterable(passes)

    @property
    def epsilon(self) -> float | None:
        return None if self._loader is None else self._loader.epsilon

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        return self._task.batch(step, self._rank) if self._loader is None else next(self._drawn)


def terms_of(plan: Plan, data: Dataset) -> PrivacyParameters:
    """What every worker's `make_private` will arrive at. Raises ConfigError if it cannot work."""
    if plan.topology not in ("ddp", "server"):
        raise ConfigError(
            "--epsilon needs --topology ddp or server. FSDP2 has no sample's whole gradient to clip, and the "
            "ranks of the other topologies agree on no last step."
        )
    if plan.replay is not None:
        raise ConfigError("--epsilon cannot go with --replay, which needs the secret batches and noise.")
    require_opacus()
    draws = PoissonSampler(_shard(plan, data, 0))
    return check_parameters(plan.epsilon, DELTA, plan.steps, None, CLIP, draws.rate, draws.batch)


def lookalike(model: nn.Module, x: Tensor, y: Tensor, terms: PrivacyParameters, seed: list[int]) -> Tensor:
    """A row like a private worker's. The real batch and noise are secret, so an attacker draws its own."""

    def loss(weights: dict[str, Tensor], image: Tensor, label: Tensor) -> Tensor:
        return nn.functional.cross_entropy(functional_call(model, weights, image[None]), label[None])

    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    rows = torch.cat([each.flatten(1) for each in vmap(grad(loss), (None, 0, 0))(weights, x, y).values()], 1)
    noise = torch.from_numpy(np.random.default_rng(seed).standard_normal(rows.shape[1], dtype=np.float32))
    row: Tensor = (terms.clip / rows.norm(dim=1)).clamp(max=1) @ rows / len(rows) + terms.noise * noise
    return row


def _shard(plan: Plan, data: Dataset, rank: int) -> DataLoader[tuple[Tensor, ...]]:
    images = TensorDataset(data.train_x, data.train_y)
    return DataLoader(images, BATCH, sampler=DistributedSampler(images, plan.workers, rank, seed=plan.seed))
