"""With iid=None, a worker that merely differs stays in and is reported. One that does harm does not."""

import pytest
import torch

from gradward import Guard, aggregate
from tests.streams import kinds_of_event, play, stream

LEAN = torch.randn(600, generator=torch.Generator().manual_seed(99))


@pytest.mark.parametrize("size", [0.5, 2.0])
def test_a_worker_that_has_always_differed_counts_in_full_and_is_reported(size):
    played = play(guard := Guard(4, seed=0), stream(4, 150), lambda step, rows: rows[3].add_(size * LEAN))
    (event,) = (event for _, step in played for event in step.events)
    assert (event.kind, event.workers, guard.named) == ("differs", (3,), {})
    assert event.step < 50
    assert "iid=True" in event.message
    assert "iid=False" in event.message
    assert all(torch.equal(step.update, aggregate(rows, "mean")) for rows, step in played)


def test_its_say_is_bounded():
    played = play(guard := Guard(4, seed=0), stream(4, 80), lambda step, rows: rows[3].add_(15 * LEAN))
    rows, step = played[-1]
    assert not guard.named
    assert 0 < step.update @ LEAN / (rows.mean(0) @ LEAN) < 0.6


def test_a_difference_that_grows_as_the_model_learns_is_no_change():
    played = play(
        guard := Guard(4, seed=0), stream(4, 200), lambda step, rows: rows[3].add_(min(step / 30, 3) * LEAN)
    )
    assert (guard.named, kinds_of_event(played)) == ({}, ["differs"])


@pytest.mark.parametrize(("start", "size"), [(30, 2.5), (150, 1.0)])
def test_a_worker_that_was_alike_and_changed_is_named(start, size):
    guard = Guard(4, seed=0)
    play(guard, stream(4, start + 60), lambda step, rows: step >= start and rows[3].add_(size * LEAN))
    assert list(guard.named) == [3]


@pytest.mark.parametrize("iid", [None, False])
def test_a_worker_with_other_data_that_opposes_the_others_is_named(iid):
    def tamper(step, rows):
        rows[3] = -(rows[3] + LEAN)

    play(guard := Guard(4, iid=iid, seed=0), stream(4, 150, signal=1), tamper)
    assert {worker: verdict.kind for worker, verdict in guard.named.items()} == {3: "angle"}


def test_opposing_a_steady_signal_is_harm_too():
    def tamper(step, rows):
        rows += LEAN
        rows[3] *= -1

    play(guard := Guard(6, seed=0), stream(6, 100, signal=0), tamper)
    assert {worker: verdict.kind for worker, verdict in guard.named.items()} == {3: "angle"}


def test_at_the_optimum_an_unlike_worker_cancels_the_others_and_that_is_no_harm():
    def tamper(step, rows):
        rows[:3] += 0.6 * LEAN
        rows[3] -= 1.8 * LEAN

    played = play(guard := Guard(4, seed=0), stream(4, 200, signal=0.1), tamper)
    assert not guard.named
    assert not any(step.excluded for _, step in played)


def test_workers_that_mirror_the_others_noise_are_named_where_nothing_else_agrees():
    guard, generator = Guard(7, seed=0), torch.Generator().manual_seed(0)
    for _ in range(60):
        rows = torch.randn(7, 2000, generator=generator)
        rows[5:] = -5 * rows[:5].mean(0)
        step = guard.step(rows)
    assert sorted(guard.named) == [5, 6]
    torch.testing.assert_close(step.update, rows[:5].mean(0))
