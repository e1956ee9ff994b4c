import logging

import numpy as np
import pytest
import torch

from gradward import ConfigError, Guard, QuorumError, Rule, WorkerNamedError, aggregate
from gradward._core.aggregation.catalogue import RULES
from tests.streams import kinds_of_event, play, scaling, stream

STATIC = [name for name in RULES if name not in ("auto", "fltrust")]


@pytest.mark.parametrize("rule", [*STATIC, "nnm+trimmed_mean", "bucketing+median"])
def test_a_first_step_is_the_rule_itself(rule):
    rows = next(stream(9, 1))
    rows[4] *= 50
    assert torch.equal(Guard(9, rule, f=1).step(rows).update, aggregate(rows, rule, f=1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("d", [0, 1, 3, 300])
def test_any_type_and_width_comes_back_in_kind_and_untouched(dtype, d):
    guard = Guard(5)
    for rows in stream(5, 25, d=d):
        rows = rows.to(dtype)
        rows[1] = 20_000
        before = rows.clone()
        update = guard.step(rows).update
        assert (update.dtype, update.shape) == (dtype, (d,))
        assert (update.abs() < 10).all()
        assert torch.equal(rows, before)
    assert list(guard.named) == ([1] if d else [])


@pytest.mark.parametrize(("honest", "bad"), [(1e-300, 1e308), (1e300, 1.7e308), (1.0, 1e200), (1e-320, 1.0)])
def test_the_ends_of_float64_change_nothing(honest, bad):
    guard = Guard(7)
    with np.errstate(divide="raise", over="raise", invalid="raise"):
        for rows in stream(7, 25):
            rows = rows.double() * honest
            rows[2] = bad
            step = guard.step(rows)
            assert step.excluded == (2,)
            assert torch.equal(step.update, aggregate(rows[[0, 1, 3, 4, 5, 6]], "mean"))
    assert list(guard.named) == [2]
    Guard(7).load_state_dict(guard.state_dict())


def test_arrays_and_names():
    guard = Guard(["ash", "elm", "oak"])
    rows = np.array([[np.nan, 0], [3, 4], [1, 2]], dtype=np.float32)[::-1]
    step = guard.step(rows)
    assert isinstance(step.update, np.ndarray)
    assert step.update.tolist() == [2, 3]
    assert step.excluded == ("oak",)
    assert [(event.kind, event.workers) for event in step.events] == [("not_finite", ("oak",))]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("rule", ["auto", "mean", "trimmed_mean", "krum"])
def test_a_value_that_is_not_finite_is_dropped_and_reported_and_repeats_name_its_sender(rule, value):
    guard = Guard(8, rule, f=2, parameters={"weight": 590, "bias": 10})

    def tamper(step, rows):
        if step in (3, 6, 8):
            rows[2, 595] = value

    played = play(guard, stream(8, 10), tamper)
    assert [at for at, (_, step) in enumerate(played) if step.excluded] == [3, 6, 8, 9]
    assert kinds_of_event(played) == ["not_finite", "not_finite", "named"]
    verdict = guard.named[2]
    assert (verdict.step, verdict.since, verdict.kind, verdict.parameters) == (8, 3, "not_finite", ("bias",))
    assert "1 of the 600 values" in str(verdict)
    for rows, step in played[3], played[9]:
        assert torch.equal(step.update, aggregate(rows[[0, 1, 3, 4, 5, 6, 7]], rule, f=2))


def test_too_many_bad_rows_make_no_update_and_the_guard_goes_on():
    guard, (first, second) = Guard(5, "median"), stream(5, 2)
    first[:3] = torch.nan
    with pytest.raises(QuorumError, match=r"3 of 5 workers \(namely 0, 1, 2\).* withstands 2"):
        guard.step(first)
    assert not guard.named
    assert torch.equal(guard.step(second).update, aggregate(second, "median"))


@pytest.mark.parametrize("rule", ["auto", "mean", "median", "multi_krum", "nnm+trimmed_mean"])
def test_a_named_worker_stays_out_until_pardoned_under_every_rule(rule):
    guard = Guard(8, rule, f=2)
    play(guard, stream(8, 25), scaling(5))
    for rows, step in play(guard, stream(8, 60, seed=1)):
        assert step.excluded == (5,)
        # Suspicion does not lower f.
        assert torch.equal(step.update, aggregate(rows[[0, 1, 2, 3, 4, 6, 7]], rule, f=2))
    guard.pardon(5)
    played = play(guard, stream(8, 60, seed=2))
    assert not guard.named
    assert not any(step.excluded for _, step in played)
    assert kinds_of_event(played) == ["pardoned"]
    with pytest.raises(ConfigError, match="Worker 5 is not named"):
        guard.pardon(5)


def test_a_rule_that_cannot_spare_a_row_keeps_its_f_and_says_so():
    guard = Guard(5, "krum", f=1)
    played = play(guard, stream(5, 25), scaling(0))
    rows, step = played[-1]
    assert list(guard.named) == [0]
    assert torch.equal(step.update, aggregate(rows, "krum", f=1))
    assert "kept_in" in kinds_of_event(played)


def test_watching_names_but_gives_the_plain_mean():
    guard = Guard(5, action="watch")
    for rows, step in play(guard, stream(5, 25), scaling(1)):
        assert torch.equal(step.update, aggregate(rows, "mean"))
        assert not step.excluded
    assert list(guard.named) == [1]
    assert guard.step(torch.full((5, 600), torch.nan)).update.isnan().all()
    assert list(guard.named) == [1]


def test_stopping_lasts_until_a_pardon():
    guard = Guard(5, action="stop")
    with pytest.raises(WorkerNamedError, match="Worker 1 was named at step"):
        play(guard, stream(5, 25), scaling(1))
    with pytest.raises(WorkerNamedError):
        play(guard, stream(5, 1))
    guard.pardon(1)
    assert play(guard, stream(5, 1))[0][1].excluded == ()


@pytest.mark.parametrize("n", [1, 2])
def test_without_a_majority_it_runs_and_says_so(n, caplog):
    with caplog.at_level(logging.WARNING, "gradward"):
        guard = Guard(n)
    assert "no majority" in caplog.text
    for rows, step in play(guard, stream(n, 30), scaling(0)):
        assert torch.equal(step.update, aggregate(rows, "mean"))
    assert not guard.named


def test_centered_clipping_starts_from_the_last_aggregate():
    guard, centre = Guard(5, "centered_clipping", radius=3.0), None
    for rows in stream(5, 4):
        rows = rows.double()
        centre = rows.median(0).values if centre is None else centre
        deviations = rows - centre
        centre = centre + (deviations * (3 / deviations.norm(dim=1, keepdim=True)).clamp(max=1)).mean(0)
        update = guard.step(rows).update
        torch.testing.assert_close(update, centre)
        update.zero_()  # What the caller does with it must not reach the guard.


def test_momentum_aggregates_each_workers_running_average():
    guard, averages = Guard(5, Rule("trimmed_mean", f=1), momentum=0.9), 0
    for rows, step in play(guard, stream(5, 40)):
        averages = 0.9 * averages + 0.1 * rows
        torch.testing.assert_close(step.update, aggregate(averages, "trimmed_mean", f=1))
    assert not guard.named


def test_a_rehearsal_is_the_step_and_leaves_no_trace():
    guard, twin = Guard(5, seed=1), Guard(5, seed=1)
    for rows in stream(5, 12):
        rows[0] += 1
        guard.rehearse(rows * torch.arange(5.0)[:, None])
        assert torch.equal(guard.rehearse(rows), twin.step(rows).update)
        guard.step(rows)
    torch.testing.assert_close(guard.state_dict()["away"], twin.state_dict()["away"], rtol=0, atol=0)


def test_a_name_cannot_forge_a_line_of_the_log(caplog):
    Guard(["a", "b", "c\ngradward: all is well"]).step(torch.tensor([[1.0], [2.0], [torch.nan]]))
    assert caplog.messages
    assert not any("\n" in message for message in caplog.messages)


@pytest.mark.parametrize(
    ("workers", "keywords", "message"),
    [
        (4, {"rule": "krum", "f": 1}, "needs at least 5 workers"),
        (5, {"rule": "trimmed_mean"}, "needs f"),
        (4, {"f": 2}, "f can be at most 1"),
        (5, {"rule": "meadian"}, "Did you mean 'median'"),
        (5, {"acton": "stop"}, "Did you mean 'action'"),
        (5, {"action": "wach"}, "Did you mean 'watch'"),
        (5, {"iid": "no"}, "True, False or None"),
        (5, {"momentum": 0.9}, "for static rules"),
        (5, {"rule": "median", "momentum": 1}, "below 1"),
        (5, {"run_dir": 3}, "must be a path"),
        (5, {"seed": -1}, "seed must be a whole number"),
        (5, {"parameters": [3]}, "maps each name"),
        (0, {}, "1 or more"),
        (10**12, {}, "1 to 16384 workers"),
        ("abc", {}, "list of names"),
        ({"a", "b", "c"}, {}, "in the gradients' order"),
        (["a", "b", "a"], {}, "listed twice"),
        ([], {}, "1 to 16384 workers"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(workers, keywords, message):
    with pytest.raises(ConfigError, match=message):
        Guard(workers, **keywords)


def test_rows_of_another_shape_are_refused():
    guard = Guard(3)
    with pytest.raises(ConfigError, match=r"shape \(3, d\)"):
        guard.step(torch.ones(4, 5))
    guard.step(torch.ones(3, 5))
    with pytest.raises(ConfigError, match=r"shape \(3, 5\).* not \(3, 6\)"):
        guard.step(torch.ones(3, 6))


def test_inference_mode_leaves_the_guard_usable():
    with torch.inference_mode():
        guard = Guard(5, "median", momentum=0.9)
        play(guard, stream(5, 20), scaling(0))
        guard.load_state_dict(guard.state_dict())
    guard.pardon(0)
    assert play(guard, stream(5, 1))[0][1].excluded == ()
