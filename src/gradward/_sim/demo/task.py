"""What the demo trains: a small network, its batches, and differential privacy under `--epsilon`."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from gradward._base.errors import ConfigError
from gradward._core import PoissonSampler, PrivacyParameters, check_parameters, make_private, require_opacus
from gradward._sim.datasets import Dataset
from gradward._sim.demo.plan import DELTA, DemoPlan

BATCH = 32
HIDDEN = 64
LEARNING_RATE = 0.1
MOMENTUM = 0.9
CLIP = 1.0
_SAMPLE = 2000  # images enough to know the pixels' mean and spread


class _Standardise(nn.Module):
    """Standardises images inside the model, so that an attack which alters them sees pixels in [0, 1]."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self._centre, self._spread = images.mean(0), images.std()

    def forward(self, images: Tensor) -> Tensor:
        return (images - self._centre) / self._spread


@dataclass(frozen=True)
class DemoTask:
    """The demo's model and batches, which any rank can compute for any other.

    Everything follows from the seed, so the three runs differ only in attack and defence.
    """

    data: Dataset
    seed: int

    def model(self) -> nn.Module:
        pixels = self.data.train_x[0].numel()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            layers = OrderedDict(  # named, since verdicts cite parameters
                standardise=_Standardise(self.data.train_x[:_SAMPLE]),
                flatten=nn.Flatten(),
                hidden=nn.Linear(pixels, HIDDEN),
                relu=nn.ReLU(),
                output=nn.Linear(HIDDEN, self.data.classes),
            )
        return nn.Sequential(layers)

    def batch(self, step: int, rank: int) -> tuple[Tensor, Tensor]:
        generator = np.random.default_rng([self.seed, step, rank])
        chosen = torch.from_numpy(generator.integers(len(self.data.train_y), size=BATCH))
        return self.data.train_x[chosen], self.data.train_y[chosen]

    def loss(self, model: nn.Module, rank: int, step: int) -> Tensor:
        x, y = self.batch(step, rank)
        return nn.functional.cross_entropy(model(x), y)

    @torch.no_grad()
    def accuracy(self, model: nn.Module) -> float:
        right = model(self.data.test_x).argmax(1) == self.data.test_y
        return int(right.sum()) / len(right)


def optimizer_for(
    model: nn.Module, steps: int
) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE, momentum=MOMENTUM)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


class BatchSource:
    """One worker's batches in one run. Under `--epsilon`, making one makes the model private."""

    def __init__(
        self, plan: DemoPlan, task: DemoTask, rank: int, model: nn.Module, optimizer: torch.optim.Optimizer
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


def privacy_parameters(plan: DemoPlan, data: Dataset) -> PrivacyParameters:
    """What every worker's `make_private` will arrive at. Raises ConfigError if it cannot work."""
    if plan.topology not in ("ddp", "server"):
        raise ConfigError(
            "--epsilon needs --topology ddp or server. FSDP2 has no sample's whole gradient to clip, and the "
            "ranks of the other topologies agree on no last step."
        )
    if plan.replay is not None:
        raise ConfigError("--epsilon cannot go with --replay, which needs the secret batches and noise.")
    require_opacus()
    sampler = PoissonSampler(_shard(plan, data, 0))
    return check_parameters(plan.epsilon, DELTA, plan.steps, None, CLIP, sampler.rate, sampler.batch)


def imitate_private_gradient(
    model: nn.Module, x: Tensor, y: Tensor, privacy: PrivacyParameters, seed: list[int]
) -> Tensor:
    """A gradient like a private worker's. Its batch and noise are secret, so an attacker draws its own."""

    def loss(weights: dict[str, Tensor], image: Tensor, label: Tensor) -> Tensor:
        return nn.functional.cross_entropy(functional_call(model, weights, image[None]), label[None])

    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    rows = torch.cat([each.flatten(1) for each in vmap(grad(loss), (None, 0, 0))(weights, x, y).values()], 1)
    noise = torch.from_numpy(np.random.default_rng(seed).standard_normal(rows.shape[1], dtype=np.float32))
    row: Tensor = (privacy.clip / rows.norm(dim=1)).clamp(max=1) @ rows / len(rows) + privacy.noise * noise
    return row


def _shard(plan: DemoPlan, data: Dataset, rank: int) -> DataLoader[tuple[Tensor, ...]]:
    images = TensorDataset(data.train_x, data.train_y)
    return DataLoader(images, BATCH, sampler=DistributedSampler(images, plan.workers, rank, seed=plan.seed))
