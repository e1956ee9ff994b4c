"""The arena through the real guard."""

import pytest

from gradward import ConfigError
from gradward._sim.arena import RunSettings, make_defence, simulate
from gradward._sim.arena.experiment import plan_experiment

SETTINGS = RunSettings(workers=8, attackers=2, steps=120)


@pytest.mark.parametrize(
    "defence", ["median", "multi_krum(m=3)", "momentum+nnm+trimmed_mean", "fltrust", "auto"]
)
def test_a_real_defence_withstands_what_wrecks_the_mean(digits, defence):
    assert simulate(digits, "scaling", make_defence(defence, SETTINGS), SETTINGS).accuracy > 0.8


def test_the_guard_names_those_who_send_nan(digits):
    record = simulate(digits, "nan(start=5)", make_defence("median", SETTINGS), SETTINGS)
    assert [worker for worker, _ in record.named] == list(record.attackers)
    assert record.steps_to_name <= 25


def test_a_search_probes_the_real_guard_without_moving_it(digits, monkeypatch):
    settings = RunSettings(workers=8, attackers=3, steps=10)
    defence, answers = make_defence("auto", settings), []
    probe = defence.probe
    monkeypatch.setattr(defence, "probe", lambda *given: answers.append(probe(*given)) or answers[-1])
    simulate(digits, "ipm_search", defence, settings)
    assert len(answers) == 12 * settings.steps
    assert not answers[0].equal(answers[1])
    assert defence.guard.state_dict()["steps"] == settings.steps


@pytest.mark.parametrize(
    ("defence", "message"),
    [
        ("medain", "Did you mean 'median'"),
        ("bulyan", "11"),
        ("momentum(beta=1)+median", "below 1"),
        ("momentum(bet=0.5)+median", "Did you mean 'beta'"),
    ],
)
def test_an_impossible_defence_is_refused_before_any_training(defence, message):
    with pytest.raises(ConfigError, match=message):
        plan_experiment(["scaling"], [defence], SETTINGS)
