"""The steps of a masked job: sums, dropouts and attackers."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import gradward
from gradward._server.protocol.wire import encode
from tests.server.coordination.bench import Vector
from tests.server.secure_aggregation.bench import GARBAGE, MaskedBench, MaskedWorker, mean

pytestmark = pytest.mark.usefixtures("keys_verified_once")


def close(update, expected):
    torch.testing.assert_close(update, expected, rtol=2e-6, atol=0)


def test_a_clean_job_takes_the_plain_mean_and_never_regroups():
    bench = MaskedBench(10)
    groups = bench.groups
    for _ in range(8):
        close(bench.step(rows := bench.rows()), mean(rows))
    assert bench.groups == groups


@pytest.mark.parametrize("scale", [1e-15, 1e9])
def test_the_range_finds_the_gradients_scale(scale):
    bench = MaskedBench(3)
    for _ in range(4):
        update = bench.step(rows := bench.rows(scale))
    close(update, mean(rows))


@pytest.mark.parametrize(("rule", "f"), [("median", None), ("krum", 1), ("centered_clipping", None)])
def test_a_static_rule_runs_over_the_groups(rule, f):
    bench = MaskedBench(10, 2, rule, f)
    rows = bench.rows(w3=torch.full((16,), 100.0))
    means = torch.stack([mean({name: rows[name] for name in group}) for group in bench.groups])
    torch.testing.assert_close(bench.step(rows), gradward.aggregate(means, rule, f=f))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2).half()
        self.register_buffer("mask", torch.tensor([-torch.inf, 1e30, torch.nan]))
        self.register_buffer("least", torch.tensor(torch.inf))
        self.register_buffer("flag", torch.tensor(False))
        self.register_buffer("count", torch.tensor(2**60))
        self.register_buffer("phase", torch.tensor([1j]))
        self.register_buffer("empty", torch.zeros(0))


def test_buffers_and_the_loss_go_under_the_masks_too():
    bench, heard = MaskedBench(9, model=Stateful()), []
    bench.membership.guard.monitor.loss_monitor.loss.observe = lambda step, loss, *_: heard.append(loss)
    middle = sorted(sum(int(name[1:]) for name in group) / 3 for group in bench.groups)[1]
    for at, model in enumerate(worker.model for worker in bench.workers.values()):
        model.norm.running_mean += at
        model.count += 1
        model.least.fill_(-2.5)
        model.phase *= 2
        model.flag.fill_(True)
    bench.step(bench.rows(), {name: float(name[1:]) for name in bench.names})
    model = bench.learner.schema.model
    assert model.norm.running_mean.tolist() == pytest.approx([middle] * 2, rel=1e-3)
    assert (model.count.item(), model.flag.item(), model.phase.item()) == (2**60 + 1, True, 2j)
    torch.testing.assert_close(model.mask, Stateful().mask, equal_nan=True, rtol=0, atol=0)
    assert model.least == -2.5
    assert heard == pytest.approx([middle])


@pytest.mark.parametrize("n", [6, 9, 12])
def test_a_lost_workers_group_is_left_out_for_four_deadlines(n):
    bench = MaskedBench(n)
    group = bench.group_of("w1")
    for seconds in 0, 6:
        bench.now += seconds
        close(bench.step(rows := bench.rows(w1=None)), mean(rows, group))
    close(bench.step(rows := bench.rows(w1=None)), mean(rows))
    assert bench.now == 8
    assert bench.guard.summary()["secure_groups"]["unjudged_steps"] == 3 * (n < 12)
    assert len(bench.kinds("few_groups")) == 3 * (n < 12)
    assert not bench.guard.suspicion.records


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_a_step_short_of_its_quorum_is_bounded_and_the_next_is_whole(earlier_steps):
    bench = MaskedBench(10)
    last = bench.step(bench.rows()) if earlier_steps else torch.zeros(16)
    (lost, *_), (bad, *_), honest = bench.groups
    rows = bench.rows(**{lost: None, bad: 250 * (-1.0) ** torch.arange(16)})
    update, sound = bench.step(rows), mean({name: rows[name] for name in honest})
    assert update.any()
    assert (update - update.clamp(torch.minimum(last, sound), torch.maximum(last, sound))).abs().max() < 1e-5
    close(bench.step(rows := bench.rows(**{lost: None})), mean(rows))
    assert bench.kinds("short_step", "void_step", "no_quorum") == ["short_step"]


def test_a_lone_group_goes_on_without_a_member_by_repeating_its_last_update():
    bench = MaskedBench(4)
    last = bench.step(bench.rows())
    close(bench.step(bench.rows(w1=None)), last)
    close(bench.step(rows := bench.rows(w1=None)), mean(rows))


def test_with_f_a_job_waits_for_a_worker_that_it_needs():
    bench = MaskedBench(9, f=1)
    bench.send_all(bench.rows(w1=None))
    bench.now += 5
    assert bench.coordinator.seconds_left() is None
    assert "needs 3 complete groups of 3, and has 2" in bench.coordinator.trouble
    bench.workers["w1"] = MaskedWorker(bench, "w1")  # Started again, it has a new key.
    bench.workers["w1"].send()
    assert not bench.step({}).any()
    close(bench.step(rows := bench.rows()), mean(rows))


@pytest.mark.parametrize("how", ["silent", "leaves", "withholds"])
def test_a_worker_that_keeps_dropping_out_is_left_without_a_group(how):
    bench, spoilt = MaskedBench(8, 2), 0
    for _ in range(24):
        worker, rows = bench.workers["w1"], bench.rows(w1=None)
        spoilt += (grouped := bool(bench.group_of("w1")))
        if grouped and how == "leaves":
            bench.call("w1", encode(op="leave"))
        if grouped and how == "withholds":
            bench.call(
                "w1",
                bench.header(bytes=None, withheld="repeat", card=bench.collector.signed_keys["w1"].digest),
            )
        if not (grouped and how == "silent"):
            worker.send()
        assert bench.step(rows).any()
        bench.now += 8
    assert spoilt == 4


@pytest.mark.parametrize("row", [GARBAGE, torch.full((16,), -100.0)], ids=["garbage", "masked"])
def test_an_attacker_spoils_only_its_own_group_and_is_named_across_a_restart(row):
    def attack(bench):
        sent = row if row is GARBAGE else row - bench.job.step
        group, rows = bench.group_of("w4"), bench.rows(w4=sent)
        close(bench.step(rows), mean(rows, group))

    bench = MaskedBench(9)
    for _ in range(12):
        attack(bench)
    assert not bench.membership.named
    groups, bench = bench.groups, MaskedBench(9, saved=bench.saved())
    assert bench.groups == groups
    for _ in range(11):
        attack(bench)
    ((name, verdict),) = bench.membership.named.items()
    assert (name, verdict.kind, verdict.since) == ("w4", "groups", 0)
    assert "bad in 23 of 23 random groupings" in verdict.reason
    for _ in range(3):  # Without it there would be two groups, which outvote nobody.
        groups = bench.groups
        attack(bench)
        assert len(groups) == 3
        assert bench.groups == groups


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_state_goes_on(version):
    golden = json.loads((Path(__file__).parent / "golden" / f"state-v{version}.json").read_text())
    bench, again = (
        MaskedBench(9, saved=MaskedBench(9).guard.state_dict() | {"masking": golden}) for _ in range(2)
    )
    assert bench.guard.job == again.guard.job == golden.get("job", again.guard.job)
    assert bench.collector.assignment("w0")["exponents"] == [9]
    assert list(bench.group_of("w4")) == ["w3", "w4", "w5"]
    bench.step(bench.rows(w4=GARBAGE))
    assert [(verdict.worker, verdict.since) for verdict in bench.membership.named.values()] == [("w4", 3)]


def test_unequal_data_are_no_ground_for_suspicion():
    bench, generator = MaskedBench(9), torch.Generator().manual_seed(0)
    biases = 3 * torch.randn(9, 16, generator=generator) * torch.tensor([8] + [1] * 8)[:, None]
    for _ in range(8):
        bench.step({name: row + bias for (name, row), bias in zip(bench.rows().items(), biases, strict=True)})
    assert bench.guard.assigner.deals == 1


def test_by_default_a_group_that_differs_stays_in_and_is_reported():
    bench = MaskedBench(12, model=Vector(128), iid=None)
    bias = torch.randn(128, generator=torch.Generator().manual_seed(999))
    for _ in range(30):
        rows = bench.rows()
        bench.step(rows | {"w4": rows["w4"] + bias})
    (event,) = (event for event in bench.events if event.kind == "differs")
    assert (event.workers, event.data["group"]) == ((), bench.group_of("w4"))
    assert "iid=true" in event.message
    assert "iid=false" in event.message
    assert not bench.guard.summary()["left_out"]


@pytest.mark.parametrize("n", [9, 10, 12])
@pytest.mark.parametrize("rule", ["auto", "median"])
def test_a_wrong_verdict_leaves_an_attacker_outvoted(n, rule):
    bench = MaskedBench(n, rule=rule)
    quorum = bench.job.quorum
    bench.step(bench.rows())
    for position in 0, 1:
        bench.membership.guard.engine.policy(0).name(position, 0, "groups", "it was framed", ())
    for step in range(8):
        update = bench.step(bench.rows(w5=torch.full((16,), -100.0 - step)))
        assert 0 < update.min() <= update.max() < 2
        assert (bench.job.quorum, len(bench.groups)) == (quorum, 3)


def test_one_value_that_is_not_finite_costs_a_worker_nothing_but_its_step():
    bench = MaskedBench()
    groups, rows = bench.groups, bench.rows(w2=torch.full((16,), torch.nan))
    close(bench.step(rows), mean(rows, bench.group_of("w2")))
    close(bench.step(rows := bench.rows()), mean(rows))
    assert (bench.groups, bench.membership.named) == (groups, {})
    assert [event.workers for event in bench.events if event.kind == "not_finite"] == [("w2",)]


@pytest.mark.parametrize("action", ["exclude", "stop"])
def test_a_worker_whose_gradients_are_never_finite_is_named(action):
    bench = MaskedBench(action=action)
    for _ in range(7):
        assert bench.step(bench.rows(w2=torch.full((16,), torch.nan))).isfinite().all()
    assert [(v.worker, v.kind, v.since) for v in bench.membership.named.values()] == [("w2", "not_finite", 0)]
    assert bool(bench.coordinator.trouble) == (action == "stop")


@pytest.mark.parametrize("padding_groups", [1, 2])
def test_steps_padded_with_zeros_name_nobody_and_clip_nothing(padding_groups):
    bench = MaskedBench(9)
    zeros = {name: torch.zeros(16) for group in bench.groups[:padding_groups] for name in group}
    for step in range(42):
        update = bench.step(rows := bench.rows(**zeros if 5 <= step < 40 else {}))
        torch.testing.assert_close(update, mean(rows))
    assert (bench.guard.assigner.deals, bench.membership.named) == (1, {})


def test_the_range_follows_gradients_that_fall_below_its_step():
    bench = MaskedBench(3)
    bench.step(bench.rows())
    for _ in range(40):
        update = bench.step(rows := bench.rows(1e-7))
    torch.testing.assert_close(update, mean(rows), rtol=0.02, atol=0)


def test_a_gross_outlier_is_told_of_its_group_and_counted_for_its_members():
    bench = MaskedBench(9)
    bench.step(bench.rows())
    group = bench.group_of("w4")
    bench.step(bench.rows(w4=torch.full((16,), 250.0)))
    assert [(e.workers, e.data["group"]) for e in bench.events if e.kind == "bad_group"] == [((), group)]
    assert not bench.kinds("outlier")
    assert bench.guard.summary()["left_out"] == [{"worker": name, "steps": 1} for name in group]


def test_the_first_to_report_a_diverged_model_are_not_named():
    bench = MaskedBench(12)
    late = dict.fromkeys(bench.names[-3:])
    bench.step(bench.rows(**dict.fromkeys(bench.names[:5], torch.full((16,), torch.nan)), **late))
    assert not bench.membership.named


def test_a_diverged_job_names_nobody_and_ends():
    bench = MaskedBench(6)
    for _ in range(9):
        bench.step(bench.rows(torch.nan))
    with pytest.raises(gradward.QuorumError, match="is not finite"):
        bench.step(bench.rows(torch.nan))
    assert not bench.membership.named
