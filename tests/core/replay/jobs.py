"""A small DDP job with dropout and BatchNorm, for ranks that are threads."""

import threading

import torch
from torch import nn

from tests.distributed.jobs.jobs import loss_of, network, protected

_GENERATOR = threading.RLock()


def normed():
    return network(0, nn.BatchNorm1d(16))


def noisy():
    return network(0, nn.BatchNorm1d(16), nn.Dropout(0.3))


def take_turns(monkeypatch):
    """Threads share torch's generator, where processes would each have one."""
    from gradward._core.replay.replayer import Replayer
    from gradward._core.replay.seeder import ForwardSeeder

    enter, leave, gradient = ForwardSeeder.enter, ForwardSeeder.leave, Replayer.gradient

    def entering(self):
        if self._held is None:
            _GENERATOR.acquire(timeout=30)
        enter(self)

    def leaving(self, finished=True):
        if self._held is not None:
            leave(self, finished)
            _GENERATOR.release()

    def alone(*arguments):
        with _GENERATOR:
            return gradient(*arguments)

    monkeypatch.setattr(ForwardSeeder, "enter", entering)
    monkeypatch.setattr(ForwardSeeder, "leave", leaving)
    monkeypatch.setattr(Replayer, "gradient", alone)


def rebuild(model, worker, step):
    return loss_of(model, step, worker)


def run(group, steps=4, make=normed, factor=lambda rank, step: 1, lot=None, ddp=None, **keywords):
    """Returns the model's state, the guard and the kinds of its events."""
    rank, events = group.rank(), []
    model, optimizer, guard = protected(make(), group, ddp, seed=0, on_event=events.append, **keywords)
    for step in range(steps):
        optimizer.zero_grad()
        (factor(rank, step) * loss_of(model, step, rank if lot is None else lot)).backward()
        optimizer.step()
    guard.vouch()
    guard.close()
    return bits(model), guard, [event.kind for event in events]


def bits(model):
    return torch.cat([each.flatten().view(torch.uint8) for each in model.state_dict().values()])
