"""Training jobs in which nobody attacks, as sources of rows.

for rows in row_stream("transformer", workers=16, seed=0, steps=2000):
    ...
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import clean_language as language
import numpy as np
import torch
from torch import Tensor, nn

from gradward._sim.arena import builtin_task
from gradward._sim.arena.workers import draw_batches, set_gradient, split_samples, worker_gradients


@dataclass(frozen=True)
class Recipe:
    """With `fixed`, each worker keeps its shard for ever. Otherwise all are dealt afresh at every epoch."""

    data: Callable[[], tuple[Tensor, Tensor]]
    model: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    batch: int
    fixed: bool = False
    loss: Callable[[Tensor, Tensor], Tensor] = nn.functional.cross_entropy
    rows: Callable[..., Tensor] = worker_gradients


class Job:
    """Call `rows`, then `apply` with the update, once a step."""

    def __init__(self, name: str, workers: int, seed: int) -> None:
        self.recipe = recipe = RECIPES[name]
        self.x, self.y = recipe.data()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.model = recipe.model()
        self.optimizer = recipe.optimizer(self.model.parameters())
        rng = np.random.default_rng([seed, workers])
        if recipe.fixed:
            self.batches = draw_batches(split_samples(self.y, workers, None, rng), recipe.batch, rng)
        else:
            dealt = draw_batches([np.arange(len(self.y))], workers * recipe.batch, rng)
            self.batches = (samples.view(workers, -1) for samples in dealt)

    def rows(self) -> Tensor:
        samples = next(self.batches)
        x = self.x.index_select(0, samples.flatten()).unflatten(0, samples.shape)
        return self.recipe.rows(self.model, self.recipe.loss, x, self.y[samples])

    def apply(self, update: Tensor) -> None:
        set_gradient(self.model, update)
        self.optimizer.step()

    @torch.no_grad()
    def loss(self) -> float:
        """The loss on a fixed part of the training data, to show that the job learns."""
        part = slice(None, None, max(1, len(self.y) // 1000))
        return float(self.recipe.loss(self.model(self.x[part]), self.y[part]))


def row_stream(name: str, workers: int, seed: int, steps: int) -> Iterator[Tensor]:
    """The (workers, d) rows of each step of a job that trains on their plain mean."""
    job = Job(name, workers, seed)
    for _ in range(steps):
        rows = job.rows()
        job.apply(rows.mean(0))
        yield rows


_task = cache(builtin_task)


def _mlp(dataset: str, batch: int) -> Recipe:
    return Recipe(
        data=lambda: (_task(dataset).train_x, _task(dataset).train_y),
        model=lambda: _task(dataset).model(),
        optimizer=partial(torch.optim.SGD, lr=0.1),
        batch=batch,
    )


@cache
def _small_images() -> tuple[Tensor, Tensor]:
    task = _task("fashion-mnist")
    return nn.functional.avg_pool2d(task.train_x, 2), task.train_y


def _cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * 4 * 4, 10)),
    )


RECIPES = {
    "digits": _mlp("digits", 16),
    "digits-fixed": replace(_mlp("digits", 16), fixed=True),
    "fashion": _mlp("fashion-mnist", 32),
    "fashion-fixed": replace(_mlp("fashion-mnist", 32), fixed=True),
    "cnn": Recipe(
        data=_small_images,
        model=_cnn,
        optimizer=partial(torch.optim.SGD, lr=0.02, momentum=0.9),
        batch=16,
        rows=language.vectorised_rows,
    ),
    "transformer": Recipe(
        data=lambda: (language.sentences()[:, :-1], language.sentences()[:, 1:]),
        model=language.Transformer,
        optimizer=partial(torch.optim.AdamW, lr=3e-3, fused=True),
        batch=language.BATCH,
        loss=language.token_loss,
        rows=language.vectorised_rows,
    ),
}
RECIPES |= {f"{name}-fixed": replace(RECIPES[name], fixed=True) for name in ("cnn", "transformer")}
