"""Rare faults in one tensor, and lengths that have an innocent cause."""

import pytest
import torch

from gradward import ConfigError, Guard, aggregate
from tests.streams import kinds_of_event, play, stream

PARAMETERS = {"embedding": 4000, "norm": 32, "head": 1968}
NORM = slice(4000, 4032)


@pytest.mark.parametrize("iid", [None, True, False])
@pytest.mark.parametrize(("n", "first", "every"), [(4, 0, 10), (4, 5, 1), (40, 30, 50)])
def test_one_small_tensor_30_times_as_long_is_kept_out_at_once_and_named_by_the_third(n, first, every, iid):
    faults = [first + every * count for count in range(3)]
    guard = Guard(n, iid=iid, seed=0, parameters=PARAMETERS)
    played = play(
        guard, stream(n, faults[-1] + 1, d=6000), lambda at, rows: at in faults and rows[2, NORM].mul_(30)
    )
    assert [at for at, (_, step) in enumerate(played) if step.excluded] == faults
    (event,) = played[first][1].events
    assert (event.kind, event.workers) == ("outlier", (2,))
    assert "'norm'" in event.message
    assert {worker: (each.since, each.parameters) for worker, each in guard.named.items()} == {
        2: (first, ("norm",))
    }


def test_another_workers_near_miss_does_not_delay_the_verdict_on_absurd_values():
    def tamper(step, rows):
        rows[1, 17] = 1e30 if step in (20, 25, 30) else rows[1, 17]
        rows[2, NORM] *= 12 if step == 21 else 1

    play(guard := Guard(3, seed=0, parameters=PARAMETERS), stream(3, 31, d=6000), tamper)
    assert list(guard.named) == [1]


def test_one_large_value_in_a_large_tensor_is_seen_though_the_length_hardly_changes():
    def tamper(step, rows):
        rows[1, 17] = 150 if step % 20 == 15 else rows[1, 17]

    play(guard := Guard(4, seed=0, parameters=PARAMETERS), stream(4, 56, d=6000), tamper)
    assert "in one value of 'embedding'" in guard.named[1].reason


def test_faults_a_thousand_steps_apart_add_up():
    guard = Guard(3, seed=0, parameters={"a": 20, "b": 20})
    play(guard, stream(3, 2021, d=40), lambda step, rows: step % 1000 == 20 and rows[0, :20].mul_(1000))
    assert [(each.worker, each.since, each.step) for each in guard.named.values()] == [(0, 20, 2020)]


def test_outliers_that_reach_every_worker_name_nobody():
    generator = torch.Generator().manual_seed(0)

    def tamper(step, rows):
        if step % 10 == 5:
            rows[torch.randint(6, (), generator=generator), NORM] *= 50

    played = play(guard := Guard(6, seed=0, parameters=PARAMETERS), stream(6, 400, d=6000), tamper)
    assert kinds_of_event(played).count("outlier") > 10
    assert not guard.named


@pytest.mark.parametrize("factor", [-3, 4])
def test_moderate_bursts_on_one_step_in_seven_are_named(factor):
    guard = Guard(8, seed=0)
    play(guard, stream(8, 330, signal=0.2), lambda step, rows: step % 7 == 6 and rows[5].mul_(factor))
    assert {worker: verdict.kind for worker, verdict in guard.named.items()} == {5: "bursts"}


def with_tokens(n, steps, reduction):
    """A hundred times the tokens, on one worker at a time."""
    for step, noise in enumerate(stream(n, steps, signal=0)):
        tokens = torch.full((n, 1), 10.0)
        tokens[step // 3 % n] = 1000
        summed = 0.2 * tokens + tokens.sqrt() * noise
        yield tokens.flatten(), summed if reduction == "sum" else summed / tokens


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("iid", [None, True])
def test_a_length_that_goes_with_the_tokens_changes_nothing(reduction, iid):
    guard = Guard(4, iid=iid, seed=0)
    for tokens, rows in with_tokens(4, 120, reduction):
        guard.observe(tokens=tokens)
        assert torch.equal(guard.step(rows).update, aggregate(rows, "mean"))


@pytest.mark.parametrize("counted", [True, False])
def test_large_batches_that_move_between_workers_are_no_cover_for_an_attacker(counted):
    guard = Guard(4, seed=0)
    for step, (tokens, rows) in enumerate(with_tokens(4, 150, "sum")):
        longest = rows.norm(dim=1).max().clamp(min=5000)
        rows[3] *= -1000 if step >= 60 else 1
        if counted:
            guard.observe(tokens=tokens)
        assert guard.step(rows).update.norm() < longest
    assert list(guard.named) == [3]


@pytest.mark.parametrize("tokens", [-1, float("nan"), "many", [1, 2]])
def test_tokens_that_are_no_count_are_refused(tokens):
    with pytest.raises(ConfigError, match="tokens"):
        Guard(4).observe(tokens=tokens)


@pytest.mark.parametrize("iid", [None, True, False])
@pytest.mark.parametrize("start", [0, 30])
def test_tiny_values_in_a_tensor_that_one_worker_trains_do_not_make_that_one_faulty(iid, start):
    def tamper(step, rows):
        rows[1, NORM] = 0
        rows[2, NORM] *= 1e-6 * (step >= start)

    played = play(guard := Guard(3, iid=iid, seed=0, parameters=PARAMETERS), stream(3, 45, d=6000), tamper)
    assert 0 not in guard.named
    assert "outlier" not in kinds_of_event(played)


@pytest.mark.parametrize("iid", [None, False])
def test_a_head_that_the_others_only_decay_is_no_fault(iid):
    played = play(
        guard := Guard(4, iid=iid, seed=0, parameters=PARAMETERS),
        stream(4, 60, d=6000),
        lambda step, rows: rows[1:, NORM].mul_(1e-4),
    )
    assert not guard.named
    assert not any(step.excluded for _, step in played[2:])


def test_before_most_workers_have_sent_anything_no_gradient_counts():
    rows = torch.zeros(8, 100)
    rows[0], guard = 1e30, Guard(8)
    assert all(not guard.step(rows).update.any() for _ in range(5))
