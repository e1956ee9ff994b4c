"""A worker that does more or less work for each update is healthy, and an attacker cannot pose as one."""

import pytest
import torch

from tests.server.coordination.bench import Bench

WIDTH = 256
BIAS = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))


def run(last, iid, noise=1.0, steps=50, **spec):
    """`last` makes the fifth worker's update from a function that sums so many batches' gradients."""
    bench, generator = Bench(5, WIDTH, guard={"iid": iid}, **spec), torch.Generator().manual_seed(1)

    def summed(batches):
        return batches + noise * batches**0.5 * torch.randn(WIDTH, generator=generator)

    updates = [bench.step([*(summed(1) for _ in range(4)), last(summed, step)]) for step in range(steps)]
    return bench, torch.stack(updates)


@pytest.mark.parametrize("iid", [None, True])
@pytest.mark.parametrize(("times", "noise"), [(2, 0.03), (2, 1), (8, 1), (8, 5), (1 / 2, 1), (1 / 8, 0.3)])
def test_a_worker_that_does_more_or_less_work_always_counts(times, noise, iid, caplog):
    bench, _ = run(lambda summed, step: summed(times), iid, noise)
    assert not bench.membership.named
    assert not bench.guard.summary()["left_out"]
    assert "differ steadily" not in caplog.text
    assert [event.workers for event in bench.events if event.kind == "unequal_shards"] == [("w4",)]


def in_one_tensor(summed, step):
    update = summed(2)
    update[7] *= 1000 if step % 10 == 9 else 1
    return update


@pytest.mark.parametrize(
    ("attack", "iid"),
    [
        (lambda summed, step: -summed(2), None),
        (lambda summed, step: summed(4) * (1 if step < 15 else -1), True),
        (lambda summed, step: summed(3) + 1.2 * BIAS, True),
        (lambda summed, step: summed(1) * 1.2 + 0.8 * BIAS, True),
        (lambda summed, step: summed(40), None),
        (in_one_tensor, None),
    ],
    ids=["flipped", "flipped later", "biased", "biased and barely longer", "too long", "bursts"],
)
def test_more_work_is_no_cover_for_an_attack(attack, iid):
    bench, updates = run(attack, iid, steps=70)
    assert list(bench.membership.named) == ["w4"]
    assert (updates[-10:].mean(0) - 1).abs().mean() < 0.2


def test_an_update_that_is_only_scaled_up_gets_the_pull_of_a_typical_one():
    _, updates = run(lambda summed, step: 8 * summed(1), True, steps=30)
    assert updates[15:].mean() < 1.25
