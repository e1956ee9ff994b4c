"""Training jobs in which nobody attacks, as sources of rows.

for rows in row_stream("transformer", workers=16, seed=0, steps=2000):
    ...
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import clean_language as language
import clean_tuning as tuning
import numpy as np
import torch
from torch import Tensor, nn

import gradward
from gradward._core import adam_moments, first_columns
from gradward._sim.arena import builtin_task
from gradward._sim.arena.workers import (
    draw_batches,
    parameter_sizes,
    set_gradient,
    split_samples,
    trainable,
    worker_gradients,
)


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
    unlike: Callable[[int], list[np.ndarray]] | None = None  # Each worker's samples, if they differ in kind.
    counts_tokens: bool = False


class Job:
    """Call `rows`, then `apply` with the update, once a step."""

    def __init__(self, name: str, workers: int, seed: int) -> None:
        self.recipe = recipe = RECIPES[name]
        self.workers, (self.x, self.y) = workers, recipe.data()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.model = recipe.model()
        self.optimizer = recipe.optimizer(trainable(self.model))
        rng = np.random.default_rng([seed, workers])
        self.tokens: Tensor | None = None  # Of the latest batches, if the job counts them.
        if recipe.unlike is not None:
            self.batches = draw_batches(recipe.unlike(workers), recipe.batch, rng)
        elif recipe.fixed:
            self.batches = draw_batches(split_samples(self.y, workers, None, rng), recipe.batch, rng)
        else:
            dealt = draw_batches([np.arange(len(self.y))], workers * recipe.batch, rng)
            self.batches = (samples.view(workers, -1) for samples in dealt)

    def rows(self) -> Tensor:
        samples = next(self.batches)
        x = self.x.index_select(0, samples.flatten()).unflatten(0, samples.shape)
        if self.recipe.counts_tokens:
            self.tokens = (self.y[samples] != tuning.IGNORED).flatten(1).sum(1)
        return self.recipe.rows(self.model, self.recipe.loss, x, self.y[samples])

    def apply(self, update: Tensor) -> None:
        set_gradient(self.model, update)
        self.optimizer.step()

    def guard(self, seed: int, **keywords: object) -> gradward.Guard:
        """One that knows what a job's would: the tensors, the optimizer, and whether data are pooled."""
        iid = None if self.recipe.unlike else True
        guard = gradward.Guard(
            self.workers, seed=seed, parameters=parameter_sizes(self.model), **{"iid": iid} | keywords
        )
        guard.read_moments = partial(adam_moments, [self.optimizer], first_columns(trainable(self.model)))
        return guard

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
        rows=tuning.vectorised_rows,
    ),
    "transformer": Recipe(
        data=lambda: (language.sentences()[:, :-1], language.sentences()[:, 1:]),
        model=language.Transformer,
        optimizer=partial(torch.optim.AdamW, lr=3e-3, fused=True),
        batch=language.BATCH,
        loss=language.token_loss,
        rows=tuning.vectorised_rows,
    ),
}
RECIPES |= {f"{name}-fixed": replace(RECIPES[name], fixed=True) for name in ("cnn", "transformer")}


def _all_but_one(usual: Tensor, own: Tensor, workers: int) -> list[np.ndarray]:
    return [usual.nonzero()[:, 0].numpy()] * (workers - 1) + [own.nonzero()[:, 0].numpy()]


def _one_reads_code(workers: int) -> list[np.ndarray]:
    code = tuning.texts()[2]
    return _all_but_one(~code, code, workers)


def _one_has_nines(workers: int) -> list[np.ndarray]:
    """A twentieth of its samples."""
    nines = _task("digits").train_y == 9
    return _all_but_one(~nines, ~nines | (nines.cumsum(0) <= (~nines).sum() / 19), workers)


def _a_domain_each(workers: int) -> list[np.ndarray]:
    return np.array_split(tuning.documents().argsort(stable=True).numpy(), workers)


def _adamw(rate: float) -> Callable[..., torch.optim.Optimizer]:
    return partial(torch.optim.AdamW, lr=rate, fused=True)


_TEXT = Recipe(
    data=lambda: tuning.texts()[:2],
    model=tuning.Transformer,
    optimizer=_adamw(3e-3),
    batch=4,
    loss=tuning.token_loss,
    rows=tuning.vectorised_rows,
)
_SFT = replace(_TEXT, data=tuning.answers, model=tuning.pretrained, optimizer=_adamw(1e-3), batch=2)
_LORA = replace(_TEXT, model=tuning.with_lora, batch=8)
_EXPERTS = replace(_TEXT, model=tuning.with_experts)
_NINES = replace(RECIPES["digits"], batch=64, unlike=_one_has_nines)
RECIPES |= {
    "pretraining": _TEXT,
    "sft": replace(_SFT, loss=tuning.summed_loss, counts_tokens=True),
    "sft-uncounted": _SFT,
    "lora": _LORA,
    "dpo": replace(
        _TEXT, data=tuning.preferences, model=tuning.Preference, optimizer=_adamw(1e-4), loss=tuning.dpo_loss
    ),
    "experts": _EXPERTS,
    "lora-code": replace(_LORA, unlike=_one_reads_code),
    "text-code": replace(_TEXT, model=tuning.pretrained, batch=16, unlike=_one_reads_code),
    "domains": replace(_TEXT, batch=8, unlike=_a_domain_each),
    "experts-code": replace(_EXPERTS, batch=8, unlike=_one_reads_code),
    "nines": _NINES,
    "nines-adam": replace(_NINES, optimizer=_adamw(3e-3)),
}
