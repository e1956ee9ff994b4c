"""The bound on false alarms: the bets are fair, whatever a third worker sends, and the bound then holds."""

import contextlib
import math

import numpy as np
import pytest
import torch

from gradward import Guard, QuorumError
from gradward._core.detection import trials
from gradward._core.detection.bets import Aim
from gradward._core.detection.records import Test as Kind
from gradward._core.detection.summaries import CELLS
from tests.streams import play, stream

PARAMETERS = {"a": 200, "b": 400}


def on_trial(n=5, column=1, sign=1):
    """A guard with a history, in which worker 0 has a stake of 1 in every test."""
    play(guard := Guard(n, iid=True, seed=0, parameters=PARAMETERS), stream(n, 15, seed=1))
    centre, lean = np.linalg.qr(np.random.default_rng(0).normal(size=(CELLS, 2)))[0].T
    aim = Aim(column, sign, 0.01, False, centre, 2.0, lean, 0.0)
    guard.engine.detector.trials.open[0] = trials.Trial(
        np.zeros((len(Kind), n)), np.zeros((2, n)), 15, 15, aim
    )
    return guard


def outcomes_against_1(guard, rows):
    trial = guard.engine.detector.trials.open[0]
    with contextlib.suppress(QuorumError):
        guard.step(rows)
    return np.expm1(trial.wealth[:, 1]) / trials._BET[:, 0] + trials._FEE


@pytest.mark.parametrize(("column", "sign"), [(0, 1), (0, -1), (1, 1), (2, 1), (5, 1)])
def test_swapping_two_workers_gradients_reverses_the_bet(column, sign):
    rows = next(stream(5, 1, seed=2))
    rows[0] *= 1.1
    one = outcomes_against_1(on_trial(5, column, sign), rows)
    other = outcomes_against_1(on_trial(5, column, sign), rows[[1, 0, 2, 3, 4]])
    assert abs(one[Kind.SIZE]) > 0.01
    assert abs(one[Kind.DRIFT]) > 0.01
    tests = [Kind.SIZE, Kind.DRIFT, Kind.DRIFT_BURSTS]
    np.testing.assert_allclose(one[tests], -other[tests], atol=1e-9)


@pytest.mark.parametrize("n", [3, 5, 40])
@pytest.mark.parametrize("third", ["zero", "nan", "huge", "copy", "opposite"])
def test_no_third_worker_can_change_a_bet_or_call_it_off(n, third):
    rows = next(stream(n, 1, seed=2))
    rows[0] *= 1.1
    expected = outcomes_against_1(on_trial(n), rows)
    rows[2:] = {"zero": 0, "nan": torch.nan, "huge": 1e30, "copy": rows[1], "opposite": -rows[0]}[third]
    np.testing.assert_allclose(outcomes_against_1(on_trial(n), rows), expected, atol=1e-4)  # A new stake.
    assert np.count_nonzero(expected.round(6)) >= 4


def test_all_of_a_runs_stakes_add_up_to_the_bound():
    held, n = trials.Trials(4), 4
    held.admit(0, None, 0)
    for count in range(1, 5000):
        held.stake(0, list(Kind)[: 1 + count % 3], count, n, count)
    assert 0.9 * trials.FALSE_ALARMS < n * np.exp(held.open[0].wealth).sum() <= trials.FALSE_ALARMS


def test_by_simulation_fair_bets_reach_a_verdict_no_more_often_than_the_bound(monkeypatch):
    """The worst case: the suspect is always staked, and has already lost against the whole minority."""
    monkeypatch.setattr(trials, "FALSE_ALARMS", bound := 0.5)
    random, n, runs, everyone, named = np.random.default_rng(0), 3, 400, np.arange(3), 0
    for _ in range(runs):
        held = trials.Trials(n)
        held.admit(0, None, 0)
        for step, outcome in enumerate(random.choice([-1.0, 1.0], 60), 1):
            held.stake(0, [Kind.SIZE], step, n, step)
            held.open[0].wealth[:, 2] = 0
            held.bet(0, everyone[:2], np.full((len(Kind), 2), outcome), 1.0)
            if held.lost(0).any():
                named += 1
                break
    # One of the three workers, against one of its two opponents. The bound is not far from tight.
    share = bound / (n * (n - 1))
    assert share / 4 < named / runs < share + 2 * math.sqrt(share / runs)


@pytest.mark.parametrize(("n", "f"), [(3, 1), (7, 3)])
def test_by_simulation_a_guard_names_no_honest_worker_that_it_is_made_to_suspect(n, f, monkeypatch):
    """Heavy tails in few dimensions, attackers that crowd the second worker, and a trial at every step."""
    monkeypatch.setattr("gradward._core.detection.detector._TRIAL_LEVELS", dict.fromkeys(Kind, -math.inf))
    generator, guard = torch.Generator().manual_seed(n), Guard(n, iid=True, seed=0)

    def tamper(step, rows):
        rows *= torch.randn(n, 1, generator=generator).mul(0.7).exp()
        rows[n - f :] = rows[1] - 0.2 * (rows[0] - rows[1])

    play(guard, stream(n, 500, d=8), tamper)
    assert guard.engine.detector.standing.stakes[0] > 400
    assert all(worker >= n - f for worker in guard.named)
