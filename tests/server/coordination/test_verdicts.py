"""A verdict may be wrong, so it never lowers the quorum, and never hands the update to a minority."""

import pytest
import torch
from torch import nn
from torch.nn.functional import normalize

from gradward import RefusedError
from gradward._server.protocol import wire
from gradward._server.protocol.tensors import chunks
from gradward._server.training.learner import Learner
from tests.core.replay.test_server import served
from tests.server.coordination.bench import Bench, Vector, honest


def get_named(bench, *names):
    """One after another, by a fault that then passes."""
    for name in names:
        for _ in range(3):
            rows = dict(zip(bench.names, honest(len(bench.names), bench.job.step), strict=True))
            bench.step(rows | {name: torch.nan})
    assert set(names) <= bench.membership.named.keys()


def barred(bench):
    return [name for name in bench.names if bench.job.bar(name)]


ATTACKS = {
    "loud": lambda step: -1e4 * honest(1, step)[0],
    "growing": lambda step: -(1.5**step) * honest(1, step)[0],
}


@pytest.mark.parametrize("attack", ATTACKS.values(), ids=ATTACKS)
@pytest.mark.parametrize(
    ("n", "rule", "f"),
    [
        *((n, rule, None) for n in (3, 4, 5, 7) for rule in ("auto", "median")),
        (7, "auto", 3),
        (7, "trimmed_mean", 2),
        (9, "krum", 2),
        (7, "geometric_median", None),
        (7, "clip+mean", None),
    ],
)
def test_the_update_stays_bounded_under_f_attackers_whoever_is_named(n, rule, f, attack):
    bench = Bench(n, rule=rule, f=f)
    quorum, bad = bench.job.quorum, bench.names[n - bench.spec.f :]
    get_named(bench, *bench.names[: (n - 1) // 2])
    for step in range(30):
        rows = dict(zip(bench.names, honest(n, 100 + step), strict=True))
        assert bench.step(rows | dict.fromkeys(bad, attack(step))).abs().max() < 5
        assert bench.job.quorum == quorum


def test_naming_the_heaviest_site_does_not_hand_the_weight_to_attackers():
    weights = {"w0": 520, "w1": 30, "w2": 30, "w3": 20, "w4": 400}
    for rule in "clip+mean", "auto":
        bench = Bench(5, rule=rule, weights=weights, guard={"iid": False})
        get_named(bench, "w0")
        assert not barred(bench)
        for step in range(10):
            assert bench.step([*honest(4, step), -1e4]).abs().max() < 5


def test_a_minority_that_works_against_one_honest_worker_at_a_time_never_gets_the_update():
    bench = Bench(7, width=64)
    for step in range(150):
        rows = 0.3 + torch.randn(7, 64, generator=torch.Generator().manual_seed(step))
        victim, *rest = (at for at in range(5) if f"w{at}" not in bench.membership.named)
        unit = normalize(rows)
        aim = normalize(unit[rest].sum(0), dim=0) - unit[victim] + 0.3 * unit[5:]
        rows[5:] = rows[:5].norm(dim=1).median() * normalize(aim) * (1 if rest[1:] and step < 130 else 1e4)
        assert bench.step(rows).norm() < 3 * rows[:5].norm(dim=1).max()


def test_one_passing_nan_costs_one_gradient_and_a_later_attacker_is_still_left_out():
    bench = Bench(3)
    for step in range(50):
        rows = honest(3, step)
        rows[0] *= torch.nan if step == 10 else 1
        rows[2] *= -100 if step >= 20 else 1
        assert (bench.step(rows) - 1).abs().max() < 1
    assert (list(bench.membership.named), barred(bench), bench.job.retained) == (["w2"], [], {"w2"})


def test_a_worker_that_pads_with_zeros_counts_as_in_a_plain_mean():
    bench = Bench(4)
    for step in range(50):
        rows = honest(4, step)
        rows[3] *= step < 30
        torch.testing.assert_close(bench.step(rows), rows.mean(0), atol=1e-4, rtol=0)
    assert not bench.membership.named


def test_a_named_worker_is_barred_as_soon_as_the_quorum_can_do_without_it_and_then_stays_so():
    bench = Bench(7)
    get_named(bench, "w0", "w1", "w2")
    assert (barred(bench), bench.job.retained) == (["w0", "w1"], {"w2"})
    assert [event.workers for event in bench.events if event.kind == "witness"] == [("w2",)]
    assert [worker["barred"] for worker in bench.admin.status()["workers"][:3]] == [True, True, False]

    rows = dict(zip(bench.names, honest(7, 0), strict=True))
    torch.testing.assert_close(bench.step(rows), honest(7, 0)[3:].mean(0))
    bench.join("new")
    bench.step(rows)
    assert bench.job.retained == {"w2"}  # The newcomer has not shown yet that it works.
    bench.step(rows | {"new": 1.0})
    assert barred(bench) == ["w0", "w1", "w2"]

    bench.job.dismiss("new")
    with pytest.raises(RefusedError, match="it was named"):
        bench.join("w2")


def test_without_its_retained_worker_the_job_waits_and_says_why():
    bench = Bench(3)
    get_named(bench, "w2")
    for name in "w0", "w1":
        bench.send(name, 1.0)
    bench.now += 100
    assert bench.coordinator.seconds_left() is None
    assert "The quorum is not lowered for 'w2'" in bench.coordinator.status()["trouble"]


def test_proof_lowers_the_quorum_until_the_worker_is_replaced():
    bench = served(3, lambda name, step, row: row + (name == "w4" and step == 1))
    assert (bench.spec.quorum, bench.job.quorum, barred(bench)) == (4, 3, ["w4"])
    bench.call("trial", bench.header(bytes=None))
    assert bench.job.quorum == 4
    bench.call("trial", wire.encode(op="leave"))
    assert bench.job.quorum == 3


def test_a_named_worker_keeps_its_say_in_the_buffers():
    model = Vector(16)
    model.norm = nn.Module()
    model.norm.register_buffer("mean", torch.zeros(1))
    bench = Bench(3, learner=Learner(model, torch.optim.SGD(model.parameters(), lr=1)))
    for step in range(5):
        rows = honest(3, step)
        rows[0] *= torch.nan if step < 3 else 1
        for name, row, mean in zip(bench.names, rows, (1.0, 2.0, -1e6), strict=True):
            bench.call(name, bench.header(), chunks([row, torch.tensor([mean])]))
        bench.close()
    assert (list(bench.membership.named), model.norm.mean.item()) == (["w0"], 1)
