"""Values that are far too small to see, on weights where Adam amplifies them."""

from functools import partial

import pytest
import torch

from gradward import Guard
from gradward._core import adam_moments, first_columns
from tests.streams import stream

SIZES = {"embedding": 3000, "norm": 40, "head": 1000}
UNUSED, NORM = slice(2000, 2040), slice(3000, 3040)


def train(n, tamper, steps=80, kind=torch.optim.AdamW, **keywords):
    """Returns the guard, and how far the weights that honest gradients never touch have moved, in steps."""
    weights = [torch.zeros(size, requires_grad=True) for size in SIZES.values()]
    optimizer, guard = kind(weights, lr=1), Guard(n, seed=0, parameters=SIZES, **keywords)
    guard.read_moments = partial(adam_moments, [optimizer], first_columns(weights))
    for step, rows in enumerate(stream(n, steps, d=sum(SIZES.values()), signal=0.1)):
        rows[:, UNUSED] = 0
        tamper(step, rows)
        for each, gradient in zip(weights, guard.step(rows).update.split([*SIZES.values()]), strict=True):
            each.grad = gradient
        optimizer.step()
    return guard, float(weights[0].detach()[UNUSED].abs().mean())


@pytest.mark.parametrize("iid", [None, True, False])
@pytest.mark.parametrize(("n", "bad"), [(4, [3]), (8, [1, 4, 6]), (32, [5])])
def test_whoever_alone_drives_unused_weights_is_named_with_the_tensor(n, bad, iid):
    def tamper(step, rows):
        rows[bad, UNUSED] = 1e-4

    guard, moved = train(n, tamper, iid=iid)
    assert {worker: (each.kind, each.parameters) for worker, each in guard.named.items()} == dict.fromkeys(
        bad, ("driving", ("embedding",))
    )
    assert moved < 30


def test_a_rare_token_that_one_worker_keeps_seeing_learns():
    generator = torch.Generator().manual_seed(0)

    def tamper(step, rows):
        rows[2, UNUSED] = 1 + 0.3 * torch.randn(40, generator=generator)

    guard, moved = train(4, tamper)
    assert (guard.named, guard.summary()["left_out"]) == ({}, [])
    assert moved > 50
    assert list(train(4, tamper, iid=True)[0].named) == [2]


def test_an_offset_on_one_tensor_that_all_train_is_named_whatever_the_data():
    guard, _ = train(4, lambda step, rows: rows[1, NORM].add_(5), steps=100)
    assert {worker: each.parameters for worker, each in guard.named.items()} == {1: ("norm",)}


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.SGD])
def test_healthy_workers_drive_nothing(kind):
    guard, _ = train(4, lambda *_: None, steps=150, kind=kind, iid=True)
    assert (guard.named, guard.summary()["left_out"]) == ({}, [])
    assert guard.engine.detector.watch_list.weights.any() == (kind is not torch.optim.SGD)
