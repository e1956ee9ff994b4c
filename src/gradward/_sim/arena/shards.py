"""Who holds which samples, and the order in which they are drawn."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradward._base.errors import ConfigError

Indices = NDArray[np.int64]

# Steps drawn at a time, so that the cost of Python is not paid per worker per step.
CHUNK = 64


def split(labels: Tensor, workers: int, dirichlet: float | None, rng: np.random.Generator) -> list[Indices]:
    """Disjoint shards that cover the data, none empty.

    They are equal and random, or each class is divided in Dirichlet proportions: the smaller `dirichlet`,
    the fewer classes a worker sees and the more the shards differ in size.
    """
    if len(labels) < workers:
        raise ConfigError(f"{len(labels)} training samples cannot feed {workers} workers. Use fewer workers.")
    order = rng.permutation(len(labels))
    if dirichlet is None:
        return np.array_split(order, workers)
    shuffled = labels.numpy()[order]
    owners = np.empty(len(order), dtype=np.int64)
    for label in np.unique(shuffled):
        members = shuffled == label
        owners[members] = rng.choice(workers, int(members.sum()), p=rng.dirichlet([dirichlet] * workers))
    for worker in np.setdiff1d(np.arange(workers), owners):
        owners[np.flatnonzero(owners == np.bincount(owners).argmax())[0]] = worker
    return [order[owners == worker] for worker in range(workers)]


def batches(shards: Sequence[Indices], size: int, rng: np.random.Generator) -> Iterator[Tensor]:
    """Endless (workers, size) sample numbers. Each worker reshuffles its own shard at every epoch."""
    waiting = [shard[:0] for shard in shards]
    wanted = CHUNK * size
    while True:
        for worker, shard in enumerate(shards):
            epochs = -((len(waiting[worker]) - wanted) // len(shard))
            waiting[worker] = np.concatenate(
                [waiting[worker], *(rng.permutation(shard) for _ in range(epochs))]
            )
        yield from torch.from_numpy(np.stack([queue[:wanted].reshape(CHUNK, size) for queue in waiting], 1))
        waiting = [queue[wanted:] for queue in waiting]
