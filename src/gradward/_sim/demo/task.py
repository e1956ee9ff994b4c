"""The learning task: a small network, and batches that any rank can work out for any other."""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from gradward._sim.datasets import Dataset

BATCH = 32
HIDDEN = 64
LEARNING_RATE = 0.1
MOMENTUM = 0.9
_SAMPLE = 2000  # images enough to know the pixels' mean and spread


class _Standardise(nn.Module):
    """Inside the model, so that an attack which alters images still sees pixels in [0, 1]."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self._centre, self._spread = images.mean(0), images.std()

    def forward(self, images: Tensor) -> Tensor:
        return (images - self._centre) / self._spread


@dataclass(frozen=True)
class Task:
    """Everything here follows from the seed, so the three runs differ only in attack and defence."""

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
