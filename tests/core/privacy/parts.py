"""A small private worker, and the plain definitions that it is held against."""

import itertools

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import gradward

BATCH, DELTA = 16, 1e-5


def samples(seed=0, count=128):
    x = torch.randn(count, 12, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1))


def private(model, data=None, batch=BATCH, lr=0.0, optimizer=None, **terms):
    """Returns the optimizer and the loader."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=lr)
    data = samples() if data is None else data
    loader = data if isinstance(data, DataLoader) else DataLoader(data, batch)
    usual = {"epsilon": 50, "delta": DELTA, "ledger": None} | (
        {} if "steps" in terms else {"noise_multiplier": 2}
    )
    return optimizer, gradward.make_private(model, optimizer, loader, **usual | terms)


def batches(loader, count=None):
    """Over as many passes as the budget lasts."""
    passes = itertools.takewhile(lambda each: each.steps_left, itertools.repeat(loader))
    return itertools.islice(itertools.chain.from_iterable(passes), count)


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    (loss := cross_entropy(model(x), y)).backward()
    row = torch.cat([each.grad.flatten() for each in model.parameters()])
    optimizer.step()
    return row, loss


def clipped_sum(plain: nn.Module, x, y, clip=1.0):
    """One sample at a time, by autograd alone."""
    total = 0
    for one, label in zip(x, y, strict=True):
        parts = torch.autograd.grad(
            cross_entropy(plain(one[None]), label[None]), list(plain.parameters()), materialize_grads=True
        )
        row = torch.cat([part.flatten() for part in parts])
        total = total + row * (clip / row.norm()).clamp(max=1)
    return total


def assert_standard_normal(values):
    """Each limit is 6 standard errors or more, since no seed can fix this noise."""
    values, error = values.flatten().double(), values.numel() ** -0.5
    assert abs(values.mean()) < 6 * error
    assert abs(values.std() - 1) < 6 * error / 2**0.5
    below = torch.special.ndtr(values.sort().values)
    assert (below - torch.linspace(0, 1, len(values))).abs().max() < 3.3 * error  # Kolmogorov's distance.


def assert_unrelated(rows):
    """Of rows of standard normal values."""
    products = rows @ rows.T / rows.shape[1]
    assert products.fill_diagonal_(0).abs().max() < 6.5 * rows.shape[1] ** -0.5
