"""Deadlines, the quorum, and who is waited for."""

import pytest
import torch

from gradward import ConfigError, QuorumError, RefusedError
from gradward._core.aggregation.catalogue import RULES
from gradward._core.aggregation.rule import Rule
from gradward._server.protocol import wire
from gradward._server.protocol.job_spec import tolerance_and_quorum
from tests.server.coordination.bench import Bench, honest


@pytest.mark.parametrize("name", sorted(RULES.keys() - {"monna"}))
def test_every_quorum_holds_an_honest_majority_and_enough_for_the_rule(name):
    seen = 0
    for planned in range(1, 14):
        for f in None, *range(5):
            try:
                found, quorum = tolerance_and_quorum(rule := Rule(name, f), planned, None)
            except ConfigError:
                continue
            seen += 1
            assert f in (None, found)
            assert max(2 * found + 1, rule.needs(found), planned // 2 + 1) <= quorum <= planned
    assert seen > 10


def test_a_step_closes_on_time_without_one_and_not_at_all_without_too_many():
    bench = Bench(6)
    bench.step(honest(6, 0))
    for name, row in zip(bench.names[:5], honest(5, 1), strict=True):
        bench.send(name, row)
    assert bench.coordinator.seconds_left() == 2
    bench.now += 2
    torch.testing.assert_close(bench.close(), honest(5, 1).mean(0))
    assert [event.workers for event in bench.events if event.kind == "late"] == [("w5",)]

    opened = bench.now
    bench.step(honest(5, 2))
    assert bench.now == opened  # Nobody waits twice for the same silence.

    before, calls = bench.weights, [bench.send(name, 1.0) for name in bench.names[:3]]
    for _ in range(3):
        bench.now += 100
        assert bench.coordinator.seconds_left() is None
    assert bench.kinds("no_quorum", "quorum") == ["no_quorum"]
    assert bench.coordinator.status()["state"] == "no quorum"
    assert "3 gradients came within 2 s, and 5 are needed" in bench.handler.conclude(calls[0]).header.decode()
    assert torch.equal(bench.weights, before)

    assert all(map(bench.handler.ready, bench.join("w4", "w5")))
    bench.step({"w4": 1.0, "w5": 1.0})
    assert bench.kinds("no_quorum", "quorum") == ["no_quorum", "quorum"]


def test_the_first_step_waits_for_all_but_only_until_the_deadline():
    bench = Bench(6)
    bench.now += 1000
    assert bench.coordinator.seconds_left() is None
    for name in bench.names[:5]:
        bench.send(name, 1.0)
    assert bench.coordinator.seconds_left() == 2
    assert not bench.kinds("no_quorum")


def test_one_that_keeps_joining_and_staying_silent_is_waited_for_ever_more_rarely():
    bench = Bench(4, rule="median")
    for _ in range(100):
        bench.join("w3")
        bench.now += 0.3
        bench.step([1.0] * 3)
    assert bench.now < 100 * 0.3 + 2 * 8


def test_grace_closes_a_step_soon_after_its_quorum():
    bench = Bench(4, grace=0.25, deadline=100)
    bench.step(honest(4, 0))
    bench.step(honest(3, 1))
    assert bench.now == 0.25


def test_one_that_leaves_is_not_waited_for_and_one_that_returns_starts_with_the_next_step():
    bench = Bench(4)
    bench.step(honest(4, 0))
    bench.call("w3", wire.encode(op="leave"))
    (call,) = bench.join("w3")
    assert not bench.handler.ready(call)
    bench.step(honest(3, 1))
    assert bench.now == 0
    assert bench.handler.ready(call)
    assert "w3" in bench.job.attendance.awaited


def test_more_workers_than_planned_all_get_a_row():
    bench = Bench(1, rule="mean")
    names = [f"w{at}" for at in range(7)]
    slow = bench.call("w6", bench.header())
    for at, name in enumerate(names[:6]):
        bench.send(name, float(at))
    bench.handler.feed(slow, torch.full((16,), 6.0).numpy().tobytes())
    assert bench.close().tolist() == [3] * 16


def test_action_stop_holds_the_job_until_an_operator_acts():
    bench = Bench(4, guard={"action": "stop"})
    assert [bool(bench.step([*honest(3, at), torch.nan]).any()) for at in range(3)] == [True, True, False]
    for name in bench.names[:3]:
        bench.send(name, 1.0)
    bench.now += 100
    assert bench.coordinator.seconds_left() is None
    assert "Training has stopped, since worker 'w3' was named" in bench.coordinator.status()["trouble"]
    bench.order("evict", "w3")
    assert bench.close().tolist() == pytest.approx([1] * 16)


def test_a_model_that_has_diverged_stops_the_job_and_blames_nobody():
    bench = Bench(3)
    for _ in range(9):
        assert not bench.step([torch.nan] * 3).any()
    with pytest.raises(QuorumError, match="not finite"):
        bench.step([torch.nan] * 3)
    assert not bench.membership.named


def test_an_evicted_worker_loses_the_row_that_it_has_sent_and_a_pardon_lets_it_back():
    bench = Bench(4, rule="mean")
    bench.step([1.0] * 4)
    waiting = bench.send("w3", 100.0)
    bench.order("evict", "w3")
    assert bench.step([1.0] * 3).tolist() == [1] * 16
    for attempt in lambda: bench.handler.conclude(waiting), lambda: bench.join("w3"):
        with pytest.raises(RefusedError, match="an operator evicted it"):
            attempt()
    bench.order("pardon", "w3")
    assert bench.step([1.0, 1.0, 1.0, 5.0]).tolist() == [2] * 16


@pytest.mark.parametrize(
    ("op", "name", "words"),
    [
        ("evict", "w11", "Did you mean 'w1'"),
        ("pardon", "w1", "neither named nor evicted"),
        ("decoy", "w1", "in real use"),
        ("admit", "a\nb", "printable"),
    ],
)
def test_an_order_that_makes_no_sense_is_refused(op, name, words):
    bench = Bench(3)
    bench.join()
    with pytest.raises(RefusedError, match=words):
        bench.order(op, name)


def test_leaving_just_before_each_deadline_counts_as_missing_it():
    bench = Bench(4, rule="median")
    for _ in range(40):
        bench.join("w3")
        for name in bench.names[:3]:
            bench.send(name, 1.0)
        bench.now += 0.6 + 0.99 * bench.coordinator.seconds_left()
        if bench.coordinator.seconds_left():
            bench.call("w3", wire.encode(op="leave"))
        bench.close()
    assert bench.now < 40 * 0.6 + 2 * 8


def test_one_more_bad_worker_than_f_costs_steps_until_it_is_named():
    bench = Bench(5, rule="trimmed_mean", f=1)
    for step in range(3):
        assert not bench.step([torch.nan, torch.nan, *honest(3, step)]).any()
    assert list(bench.membership.named) == ["w0", "w1"]
    assert bench.step([1.0] * 5).tolist() == pytest.approx([1] * 16)


def test_nobody_is_admitted_without_a_weight():
    with pytest.raises(RefusedError, match=r"add the name and its weight to job\.toml"):
        Bench(3, weights={"w0": 0.5, "w1": 0.3, "w2": 0.2}).order("admit", "elm")
