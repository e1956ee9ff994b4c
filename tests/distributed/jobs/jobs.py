"""A small DDP job whose every gradient the test chooses, or computes from data."""

import contextlib
import logging

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradward


class Puppet(nn.Module):
    """Its gradient is its input. The parts are used out of order, so that DDP regroups its buckets."""

    def __init__(self, sizes, dtypes=None):
        super().__init__()
        dtypes = dtypes or [torch.float32] * len(sizes)
        self.parts = nn.ParameterList(
            torch.zeros(size, dtype=dtype) for size, dtype in zip(sizes, dtypes, strict=True)
        )

    def forward(self, row):
        pairs = list(zip(self.parts, row.split([len(part) for part in self.parts]), strict=True))
        return sum((part * values).sum() for part, values in pairs[1::2] + pairs[::2])


class Job:
    def __init__(
        self, group, sizes=(301, 7, 250, 42), cap=0.001, protect=True, dtypes=None, view=False, **keywords
    ):
        self.rank = group.rank()
        self.model = DistributedDataParallel(
            Puppet(sizes, dtypes), process_group=group, bucket_cap_mb=cap, gradient_as_bucket_view=view
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        self.guard = gradward.protect(self.model, self.optimizer, **keywords) if protect else None

    def step(self, rows):
        self.optimizer.zero_grad()
        self.model(rows[self.rank]).backward()
        update = torch.cat([part.grad for part in self.model.parameters()])
        self.optimizer.step()
        return update

    def run(self, steps):
        return torch.stack([self.step(rows) for rows in steps])

    def weights(self):
        return torch.cat([part.detach() for part in self.model.parameters()])


def network(seed=0, *middle):
    """The same weights on every rank, whatever other threads do to the global generator."""
    generator = torch.Generator().manual_seed(seed)
    model = nn.Sequential(nn.Linear(12, 16), *middle, nn.Tanh(), nn.Linear(16, 3))
    for layer in model[0], model[-1]:
        for parameter in layer.parameters():
            nn.init.normal_(parameter, std=0.3, generator=generator)
    return model


def batch(step, rank, size=32):
    x = torch.randn(size, 12, generator=torch.Generator().manual_seed(1000 * step + rank))
    return x, x[:, :3].argmax(1)


def loss_of(model, step, rank, size=32):
    x, y = batch(step, rank, size)
    return nn.functional.cross_entropy(model(x), y)


def train(model, optimizer, rank, steps, factor=1):
    for step in steps:
        optimizer.zero_grad()
        (factor * loss_of(model, step, rank)).backward()
        optimizer.step()


def protected(module, group=None, ddp=None, lr=0.1, **keywords):
    model = DistributedDataParallel(module, process_group=group, **(ddp or {}))
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    return model, optimizer, gradward.protect(model, optimizer, **keywords)


def unprotected(module, group=None, ddp=None):
    model = DistributedDataParallel(module, process_group=group, **(ddp or {}))
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def same_on_all(results):
    assert all(torch.equal(result, results[0]) for result in results)
    return results[0]


@contextlib.contextmanager
def heard():
    """The kinds of the events that this process logs."""
    kinds, handler, logger = [], logging.Handler(), logging.getLogger("gradward")
    handler.emit = lambda record: kinds.append(record.event.kind)
    logger.addHandler(handler)
    try:
        yield kinds
    finally:
        logger.removeHandler(handler)


def batches_said(guard):
    """From now on, each backward pass's table of what the ranks say of their batches, as the guard has it."""
    tables, engine = [], guard.mode.guard.engine
    stock = engine.begin

    def begin(*arguments):
        step = stock(*arguments)
        tables.append(step.measured.batches)
        return step

    engine.begin = begin
    return tables
