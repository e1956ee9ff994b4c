"""Rules, weights and the validation set, while workers come and go."""

import pytest
import torch

import gradward
from gradward._core.aggregation.catalogue import RULES
from gradward._core.aggregation.rule import Rule
from gradward._server.protocol.tensors import chunks
from gradward._server.training.learner import Learner
from tests.server.coordination.bench import Bench, Vector, honest

WEIGHTS = {"w0": 520, "w1": 200, "w2": 150, "w3": 124, "w4": 6}


def validated(target=-10.0, momentum=0.0, max_rise=0.5):
    model = Vector(16)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=momentum)
    return Learner(model, optimizer, None, lambda model: (model.values - target).square().mean(), max_rise)


@pytest.mark.parametrize("rule", [*sorted(RULES.keys() - {"monna", "fltrust"}), "nnm+trimmed_mean"])
def test_each_rule_gives_what_a_guard_gives_for_the_workers_that_are_there(rule):
    f = 1 if Rule(rule).needs_f else None
    bench, guard = Bench(8, rule=rule, f=f, quorum=7), gradward.Guard(7, rule, f=f, seed=0)
    bench.join()
    for step in range(2):
        rows = honest(7, step)
        rows[2] *= -30
        torch.testing.assert_close(bench.step(rows), guard.step(rows).update, rtol=1e-4, atol=1e-4)


def test_evidence_follows_a_name_through_absences_and_newcomers():
    bench = Bench(7, width=64)
    for step in range(60):
        names = [f"w{at}" for at in range(7) if at != step % 7] + [f"guest{step // 10}"]
        rows = dict(zip(names, honest(7, step, 64), strict=True))
        if "w2" in rows:
            rows["w2"] = rows["w2"] * -20
        assert (bench.step(rows) - 1).abs().max() < 0.7
    assert list(bench.membership.named) == ["w2"]
    assert bench.membership.named["w2"].step < 22
    bench.order("pardon", "w2")
    bench.step(honest(7, 0, 64))
    assert not bench.membership.named


def test_an_absence_does_not_move_the_start_of_a_suspicion():
    bench, bias = Bench(5, width=64), honest(1, 999, 64)[0] - 1
    for step in range(110):
        rows = honest(5, step, 64)
        rows[4] += 3 * bias * (step >= 15)
        bench.step(rows[: 4 if 30 <= step < 70 else 5])
    assert 15 <= bench.membership.named["w4"].since < 30


def test_momentum_stays_with_its_worker():
    bench = Bench(4, rule="mean", guard={"momentum": 0.5})
    bench.step([0.0, 0.0, 0.0, 24.0])
    assert not bench.step([0.0] * 3).any()
    assert bench.step([0.0] * 4).tolist() == [1.5] * 16


@pytest.mark.parametrize("last", [1.0, 1000.0])
def test_weights_are_the_operators_and_a_small_site_cannot_outshout_them(last):
    bench = Bench(5, rule="clip+mean", weights=WEIGHTS, guard={"iid": False})
    for _ in range(40):
        assert (bench.step([2.0, 1.0, 1.0, 1.0, last]) - 1.52).abs().max() < 0.05
    assert "w0" not in bench.membership.named


@pytest.mark.parametrize("rule", ["auto", "mean"])
def test_with_no_suspect_the_update_is_the_weighted_mean(rule):
    rows, shares = honest(5, 0, 256), torch.tensor(list(WEIGHTS.values())) / 1000
    torch.testing.assert_close(Bench(5, 256, rule, weights=WEIGHTS).step(rows), shares @ rows)


@pytest.mark.parametrize("local_steps", [1, 4])
def test_fltrust_takes_its_reference_from_the_validation_set(local_steps):
    bench = Bench(3, rule="fltrust", learner=validated(), local_steps=local_steps)
    update = bench.step([3.0, 3.0, -1000.0])
    torch.testing.assert_close(update, torch.full((16,), 20 / 16 if local_steps == 1 else 3.0))


def test_a_step_that_damages_the_validation_loss_is_taken_back_whole():
    bench = Bench(3, rule="mean", learner=validated(momentum=0.5))
    bench.step([1.0] * 3)
    snapshot = list(bench.learner.snapshot)
    assert not bench.step([1.0, 1.0, -300.0]).any()
    assert list(bench.learner.snapshot) == snapshot
    assert [event.data["before"] for event in bench.events if event.kind == "step_rejected"] == [81]
    assert bench.step([1.0] * 3).tolist() == [1.5] * 16  # The momentum is as it was.


def test_momentum_that_does_the_damage_cannot_hold_the_job_for_ever():
    bench = Bench(3, rule="mean", learner=validated(momentum=0.9))
    bench.step([11.0] * 3)
    moved = [bool(bench.step([-0.5] * 3).any()) for _ in range(3)]
    assert moved == [False, False, True]


@pytest.mark.parametrize("spoilt", [1e6, torch.nan])
def test_a_module_takes_the_whole_buffers_of_one_sound_worker(spoilt):
    model, generator = Vector(16), torch.Generator().manual_seed(0)
    model.register_buffer("queue", torch.zeros(64, 8))
    model.register_buffer("order", torch.arange(64))
    queues = torch.nn.functional.normalize(torch.randn(5, 64, 8, generator=generator), dim=2)
    orders = torch.stack([torch.randperm(64, generator=generator) for _ in range(5)])
    queues[:2, 3, 3] = spoilt
    bench = Bench(5, learner=Learner(model, torch.optim.SGD(model.parameters(), lr=1)))
    for name, *tensors in zip(bench.names, honest(5, 0), queues, orders, strict=True):
        bench.call(name, bench.header(), chunks(tensors))
    bench.close()
    (source,) = (at for at in range(2, 5) if torch.equal(model.queue, queues[at]))
    assert torch.equal(model.order, orders[source])
