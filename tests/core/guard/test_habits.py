"""What healthy jobs do costs them nothing, and nothing is dropped without a word."""

import pytest
import torch

from gradward import Guard, aggregate
from gradward._core.aggregation.rows import Rows
from gradward._core.guard.engine import Engine
from gradward._core.guard.settings import check_settings
from gradward._core.guard.step import StepInputs
from tests.streams import kinds_of_event, play, stream


def events_of(played, kind):
    return [event for _, step in played for event in step.events if event.kind == kind]


@pytest.mark.parametrize("rule", ["auto", "median"])
def test_a_passing_nan_on_each_of_two_workers_costs_two_gradients(rule):
    def tamper(step, rows):
        if step in (10, 40):
            rows[3 if step == 10 else 1, 7] = torch.nan

    played = play(guard := Guard(4, rule, seed=0), stream(4, 60), tamper)
    assert {at: step.excluded for at, (_, step) in enumerate(played) if step.excluded} == {10: (3,), 40: (1,)}
    assert [(event.step, event.workers) for event in events_of(played, "not_finite")] == [
        (10, (3,)),
        (40, (1,)),
    ]
    assert not guard.named
    assert guard.summary()["left_out"] == [{"worker": 1, "steps": 1}, {"worker": 3, "steps": 1}]
    assert "Left out, of 60 steps: worker 1 in 1" in str(guard.summary())


@pytest.mark.parametrize(("n", "rate"), [(4, 0.01), (8, 0.04), (32, 0.002)])
def test_bad_samples_that_reach_every_worker_name_nobody(n, rate):
    generator = torch.Generator().manual_seed(n)

    def tamper(step, rows):
        if torch.rand((), generator=generator) < n * rate:
            rows[torch.randint(n, (), generator=generator)] = torch.nan

    played = play(guard := Guard(n, seed=0), stream(n, 400, d=50), tamper)
    assert len(events_of(played, "not_finite")) >= 4
    assert not guard.named


@pytest.mark.parametrize(("n", "bad"), [(3, [0]), (7, [1, 2, 3]), (16, [0, 1, 2, 3, 4, 5])])
def test_workers_that_send_nan_on_every_step_are_named_at_the_third(n, bad):
    def tamper(step, rows):
        rows[bad] = torch.nan

    play(guard := Guard(n, seed=0), stream(n, 3), tamper)
    assert sorted(guard.named) == bad


@pytest.mark.parametrize("iid", [True, False])
@pytest.mark.parametrize("signal", [0.1, 10.0])
@pytest.mark.parametrize(("n", "padding"), [(3, [2]), (4, [3]), (5, [0, 4]), (8, [1, 2, 3])])
def test_padding_an_epoch_with_zeros_gives_the_plain_mean(n, padding, signal, iid):
    def tamper(step, rows):
        if step % 50 >= 30:
            rows[padding] = 0

    played = play(guard := Guard(n, iid=iid, seed=0), stream(n, 120, signal=signal), tamper)
    assert not guard.named
    assert not kinds_of_event(played)
    for rows, step in played:
        assert not step.excluded
        assert not iid or torch.equal(step.update, aggregate(rows, "mean"))


def test_a_worker_that_has_gone_silent_is_reported_and_not_named():
    played = play(
        guard := Guard(4, seed=0), stream(4, 170), lambda step, rows: step >= 10 and rows[1].zero_()
    )
    assert [(event.kind, event.step) for _, step in played for event in step.events] == [
        ("idle", 59),
        ("idle", 109),
    ]
    assert not guard.named


@pytest.mark.parametrize("keywords", [{}, {"iid": False}, {"rule": "median"}, {"action": "watch"}])
def test_a_gross_outlier_is_an_event_the_first_time(keywords):
    def tamper(step, rows):
        rows[2] *= 1e7 if step % 50 == 20 else 1

    played = play(Guard(4, seed=0, **keywords), stream(4, 200), tamper)
    outliers = events_of(played, "outlier")
    assert [(event.step, event.data["count"]) for event in outliers] == [(20, 1), (70, 2)]
    assert [event.step for event in events_of(played, "named")] == [120]
    assert outliers[0].workers == (2,)
    assert outliers[0].data["times"] == pytest.approx(1e7, rel=0.2)


def test_a_worker_that_is_often_left_out_is_an_event():
    played = play(
        guard := Guard(8, seed=0), stream(8, 72), lambda step, rows: step < 12 or step % 4 or rows[5].mul_(5)
    )
    (event,) = events_of(played, "left_out")
    assert (event.workers, event.step, dict(event.data)) == ((5,), 52, {"steps": 11, "of": 50, "count": 11})
    assert guard.summary()["left_out"] == [{"worker": 5, "steps": 15}]


def test_steps_and_strikes_count_optimizer_steps():
    engine = Engine(check_settings(4, "auto", None, "exclude", True, 0.0, 0, {}), None)
    for at, rows in enumerate(stream(4, 80)):
        rows[1] *= -100
        engine.step(Rows.of([rows]), StepInputs(same_step=at % 4 > 0))
        assert engine.steps == at // 4 + 1
    assert 13 <= engine.roster.verdicts[1].step <= 17
    assert engine.tally.left_out.tolist() == [0, 20, 0, 0]


def test_a_minority_of_zeros_cannot_keep_the_loss_scale_high_until_honest_workers_are_named():
    engine, scale = Engine(check_settings(16, "auto", None, "exclude", True, 0.0, 0, {}), None), 2.0**12
    for step, rows in enumerate(stream(16, 120)):
        scale *= 1 + (step % 20 == 19)
        rows *= scale
        rows[rows.abs().amax(1) > 14.2 * 2**12] = torch.inf
        rows[9:] = 0 if step else rows[9:]
        outcome = engine.step(Rows.of([rows]), StepInputs(scale=torch.tensor(scale)))
        scale *= 2.0**outcome.refund / (1 + outcome.skip)
    assert not engine.roster.verdicts
