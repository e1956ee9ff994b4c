"""Ranks are threads here, over real Gloo. The demo and the example run them as processes."""

import random
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradward
from gradward._core.aggregation.catalogue import RULES
from gradward._distributed.exchange import Exchange
from tests.distributed.jobs.jobs import Job, Puppet, same_on_all
from tests.ranks import run_ranks
from tests.streams import stream


def attacked(n, steps, d=600, bad=1):
    steps = list(stream(n, steps, d=d))
    for rows in steps:
        rows[bad] *= -100
    return steps


def locally(steps, **keywords):
    guard = gradward.Guard(len(steps[0]), **keywords)
    return torch.stack([guard.step(rows).update for rows in steps])


@pytest.mark.parametrize(
    "keywords",
    [
        *({"rule": name} for name in RULES if name != "fltrust"),
        {"rule": "dnc(columns=50)"},
        {"rule": "arc+nnm+trimmed_mean"},
        {"rule": "clip+bucketing+geometric_median"},
        {"rule": "nnm+trimmed_mean", "momentum": 0.9},
    ],
    ids=str,
)
def test_a_job_gets_what_one_process_would(keywords):
    steps = attacked(7, 4)
    updates = same_on_all(run_ranks(7, lambda group: Job(group, f=1, **keywords).run(steps)))
    torch.testing.assert_close(updates, locally(steps, f=1, **keywords))


@pytest.mark.parametrize("rule", ["auto", "median", "krum", "centered_clipping", "geometric_median"])
def test_fewer_columns_than_ranks(rule):
    steps = attacked(5, 3, d=3)
    updates = same_on_all(run_ranks(5, lambda group: Job(group, sizes=(2, 1), rule=rule, f=1).run(steps)))
    torch.testing.assert_close(updates, locally(steps, rule=rule, f=1))


@pytest.mark.parametrize(
    "dtypes", [[torch.bfloat16] * 4, [torch.float32, torch.float64, torch.float16, torch.float32]]
)
def test_other_and_mixed_types(dtypes):
    steps = [rows.bfloat16().half().float() for rows in attacked(3, 3)]
    updates = same_on_all(run_ranks(3, lambda group: Job(group, dtypes=dtypes, rule="median").run(steps)))
    assert torch.equal(updates.float(), locally(steps, rule="median"))


@pytest.mark.parametrize("n", [1, 2, 3, 4])
@pytest.mark.parametrize(("keywords", "steps"), [({"rule": "mean"}, 5), ({"action": "watch"}, 25)])
def test_mean_and_watch_give_the_very_bits_of_stock_ddp(n, keywords, steps):
    rows = attacked(n, steps, bad=0)

    def rank(group):
        job = Job(group, **keywords)
        assert torch.equal(job.run(rows), Job(group, protect=False).run(rows))
        return list(job.guard.named)

    assert run_ranks(n, rank) == [[0] if n > 2 and steps > 20 else []] * n


def test_bucket_size_delays_and_the_jobs_own_collectives_change_nothing():
    steps = attacked(4, 25, bad=2)
    for rows in steps:
        rows[2, 90:120] *= 10

    def rank(group, cap, view):
        job, pause = Job(group, sizes=(30,) * 20, cap=cap, view=view), random.Random(group.rank())
        for part in job.model.parameters():
            part.register_hook(lambda _: time.sleep(pause.random() / 2000))
        for rows in steps:
            job.step(rows)
            dist.all_reduce(count := torch.ones(1), group=group)
            assert count == 4
        return job.weights(), {(v.worker, v.step, v.parameters[0]) for v in job.guard.named.values()}

    results = run_ranks(4, lambda group: rank(group, 1e-5, False)) + run_ranks(
        4, lambda group: rank(group, 100, True)
    )
    same_on_all([weights for weights, _ in results[:4]])
    torch.testing.assert_close(same_on_all([weights for weights, _ in results[4:]]), results[0][0])
    assert all(named == {(2, 14, "parts.3")} for _, named in results)


@pytest.mark.parametrize(("rule", "different_keys"), [("auto", 1), ("median", 5)])
def test_a_quiet_attacker_is_named_on_both_paths(rule, different_keys):
    steps = list(stream(5, 70))
    for rows in steps:
        rows[3] += 0.7

    def rank(group):
        job = Job(group, rule=rule, iid=True)
        job.run(steps)
        assert job.guard.summary()["path"] == ("native" if rule == "auto" else "all-to-all")
        return job.guard.named, job.guard.state_dict()["key"]

    named, keys = zip(*run_ranks(5, rank), strict=True)
    assert all(each == named[0] for each in named)
    assert [(verdict.worker, verdict.kind) for verdict in named[0].values()] == [(3, "drift")]
    assert len(set(keys)) == different_keys


def test_one_nan_on_one_shard_drops_the_whole_row_everywhere():
    steps = list(stream(5, 9))
    steps[7][2, 303] = torch.nan

    def rank(group):
        job = Job(group, rule="trimmed_mean", f=1)
        updates = job.run(steps)
        assert (job.guard.named, job.guard.summary()["left_out"]) == ({}, [{"worker": 2, "steps": 1}])
        return updates

    trimmed = steps[7][[0, 1, 3, 4]].sort(0).values[1:3].mean(0)
    torch.testing.assert_close(same_on_all(run_ranks(5, rank))[7], trimmed)


def test_too_many_bad_rows_raise_alike_everywhere_and_move_no_weight():
    first, bad, last = stream(5, 3)
    bad[0, 0] = bad[3, 599] = torch.inf

    def rank(group):
        job = Job(group, rule="median", f=1)
        job.step(first)
        before = job.weights()
        with pytest.raises(gradward.QuorumError, match=r"2 of 5 workers \(namely 0, 3\)") as raised:
            job.step(bad)
        with pytest.raises(gradward.QuorumError):
            job.optimizer.step()
        assert torch.equal(job.weights(), before)
        assert torch.equal(job.step(last), gradward.aggregate(last, "median"))
        return str(raised.value)

    assert len(set(run_ranks(5, rank))) == 1


def test_stop_raises_on_every_rank():
    def rank(group):
        with pytest.raises(gradward.WorkerNamedError, match="Worker 1 was named") as raised:
            Job(group, action="stop").run(attacked(3, 25))
        return str(raised.value)

    assert len(set(run_ranks(3, rank))) == 1


@pytest.mark.parametrize("keywords", [{}, {"rule": "centered_clipping"}, {"rule": "median", "momentum": 0.9}])
def test_each_rank_resumes_from_its_own_state(keywords):
    steps = attacked(5, 24)

    def rank(group):
        job, resumed = Job(group, **keywords), Job(group, **keywords)
        job.run(steps[:10])
        resumed.guard.load_state_dict(job.guard.state_dict())
        torch.testing.assert_close(resumed.run(steps[10:]), job.run(steps[10:]))
        return resumed.guard.named[1].step, job.guard.named[1].step

    assert set(run_ranks(5, rank)) == {(14, 14)}


@pytest.mark.parametrize(
    ("saved", "loaded"), [("auto", "auto"), ("median", "auto"), ("auto", "median"), ("median", "median")]
)
def test_rank_0s_state_serves_all_and_a_key_of_its_own_stays_so(saved, loaded):
    steps = attacked(5, 24)
    rows = steps[20].abs().clamp(max=1)

    def first(group):
        job = Job(group, rule=saved, f=1)
        job.run(steps[:20])
        return job.guard.state_dict()

    state = run_ranks(5, first)[0]

    def second(group):
        job = Job(group, rule=loaded, f=1)
        job.guard.load_state_dict(state)
        takes_key = saved == loaded and (saved == "auto" or group.rank() == 0)
        assert (job.guard.state_dict()["key"] == state["key"]) == takes_key
        return job.step(rows)

    wanted = gradward.aggregate(rows[[0, 2, 3, 4]], "mean" if loaded == "auto" else "median")
    torch.testing.assert_close(same_on_all(run_ranks(5, second)), wanted)


def test_a_pardon_on_one_rank_only_is_an_error_and_no_hang():
    def rank(group):
        job = Job(group)
        job.run(attacked(3, 20))
        if group.rank() == 0:
            job.guard.pardon(1)
        with pytest.raises(gradward.ConfigError, match="on every rank"):
            job.run(attacked(3, 1))

    run_ranks(3, rank)


@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
def test_unused_and_frozen_parameters_and_accumulation(option):
    steps = attacked(3, 6)

    def rank(group):
        puppet = Puppet((500, 100))
        puppet.unused, puppet.frozen = (
            nn.Parameter(torch.ones(3)),
            nn.Parameter(torch.ones(3), requires_grad=False),
        )
        model = DistributedDataParallel(puppet, process_group=group, **{option: True})
        gradward.protect(model, torch.optim.SGD(model.parameters(), lr=1), rule="median")
        model(steps[0][group.rank()]).backward()
        model.zero_grad()
        with model.no_sync():
            model(steps[1][group.rank()]).backward()
        model(steps[2][group.rank()]).backward()
        return torch.cat([part.grad for part in puppet.parts])

    assert torch.equal(same_on_all(run_ranks(3, rank)), gradward.aggregate(steps[1] + steps[2], "median"))


@pytest.mark.parametrize("length", [5, 100_003])
def test_totals_are_the_same_bits_on_every_rank(length):
    parts = next(stream(3, 1, d=length)).double()
    total = same_on_all(
        run_ranks(3, lambda group: Exchange(group, torch.device("cpu")).total(parts[group.rank()]))
    )
    assert torch.equal(total, parts[0] + parts[1] + parts[2])


def test_unequal_data_are_not_accused_after_all_ranks_load_rank_0s_state():
    biases = torch.randn(5, 600, generator=torch.Generator().manual_seed(0)) * 0.8
    biases[4] *= 3
    steps = [rows + biases for rows in stream(5, 90)]

    def first(group):
        job = Job(group, cap=25, iid=True)
        job.run(steps[:60])
        return job.guard.state_dict()

    state = run_ranks(5, first)[0]

    def second(group):
        job = Job(group, cap=25, iid=True)
        job.guard.load_state_dict(state)
        for rows in steps[60:]:
            job.step(rows)
            assert job.guard.mode.engine.detector.standing.unequal == 1
        return job.guard.named

    assert run_ranks(5, second) == [{}] * 5


def test_a_stale_state_on_one_rank_is_an_error_and_no_abort():
    def rank(group):
        job, other = Job(group), Job(group)
        job.run(attacked(3, 14))
        other.run(stream(3, 14))
        if group.rank() == 2:
            job.guard.load_state_dict(other.guard.state_dict())
        with pytest.raises(gradward.ConfigError, match="same step of one run"):
            job.run(attacked(3, 1))

    run_ranks(3, rank)


def test_a_layer_frozen_after_wrapping():
    (rows,) = attacked(3, 1)

    def rank(group):
        model = DistributedDataParallel(Puppet((500, 100)), process_group=group, find_unused_parameters=True)
        model.module.parts[0].requires_grad_(False)
        gradward.protect(model, torch.optim.SGD(model.parameters(), lr=1), rule="median")
        model(rows[group.rank()]).backward()
        return model.module.parts[1].grad

    assert torch.equal(same_on_all(run_ranks(3, rank)), gradward.aggregate(rows, "median")[500:])
