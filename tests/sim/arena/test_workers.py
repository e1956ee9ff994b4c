"""Shards, batches and per-worker gradients."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from gradward._sim.arena.workers import draw_batches, split_samples, worker_gradients

LABELS = torch.arange(1000) % 10


def mlp():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 5), nn.ReLU(), nn.Linear(5, 3)
    )


def frozen():
    model = mlp()
    model[1].bias.requires_grad_(False)
    return model


def hooked():
    model = mlp()
    model[3].register_forward_hook(lambda module, inputs, output: 2 * output)
    return model


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(2, 2)
        self.layers = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(6), nn.Linear(6, 3))

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize("build", [mlp, frozen, hooked, Awkward])
def test_rows_are_what_each_worker_would_compute_alone(build):
    torch.manual_seed(0)
    model, x, y = build(), torch.randn(4, 8, 2, 3), torch.randint(3, (4, 8))
    alone = [copy.deepcopy(model) for _ in range(4)]
    rows = worker_gradients(model, cross_entropy, x, y, buffers_from=2)
    for worker, own in enumerate(alone):
        cross_entropy(own(x[worker]), y[worker]).backward()
        pieces = [p.grad if p.grad is not None else 0 * p for p in own.parameters() if p.requires_grad]
        torch.testing.assert_close(rows[worker], torch.cat([piece.flatten() for piece in pieces]))
    torch.testing.assert_close(list(model.buffers()), list(alone[2].buffers()))


@pytest.mark.parametrize("dirichlet", [None, 0.5, 1e-3])
def test_shards_cover_the_data_once_and_none_is_empty(dirichlet):
    held = split_samples(LABELS, 32, dirichlet, np.random.default_rng(0))
    assert sorted(np.concatenate(held)) == list(range(1000))
    assert min(map(len, held)) >= (31 if dirichlet is None else 1)


def test_a_smaller_dirichlet_gives_each_worker_fewer_classes():
    def commonest_share(dirichlet):
        held = split_samples(LABELS, 8, dirichlet, np.random.default_rng(0))
        return np.mean([LABELS[shard].bincount().max() / len(shard) for shard in held])

    assert commonest_share(None) < 0.2 < commonest_share(0.5) < commonest_share(0.1)


def test_each_worker_draws_whole_epochs_of_its_own_shard():
    held = [np.arange(3), np.arange(3, 703)]
    drawn = torch.cat(list(itertools.islice(draw_batches(held, 7, np.random.default_rng(0)), 300)), 1)
    for shard, samples in zip(held, drawn, strict=True):
        epochs = samples.view(-1, len(shard))
        assert (epochs.sort(1).values.numpy() == shard).all()
        assert len(epochs.unique(dim=0)) > 1
