"""The arena through the real guard."""

import pytest

from gradward import ConfigError
from gradward._sim.arena import Settings, make_defence, run
from gradward._sim.arena.tournament import plan

SETTINGS = Settings(workers=8, attackers=2, steps=120)


@pytest.mark.parametrize(
    "defence", ["median", "multi_krum(m=3)", "momentum+nnm+trimmed_mean", "fltrust", "auto"]
)
def test_a_real_defence_withstands_what_wrecks_the_mean(digits, defence):
    assert run(digits, "scaling", make_defence(defence, SETTINGS), SETTINGS).accuracy > 0.8


def test_the_guard_names_those_who_send_nan(digits):
    record = run(digits, "nan(start=5)", make_defence("median", SETTINGS), SETTINGS)
    assert [worker for worker, _ in record.named] == list(record.attackers)
    assert record.steps_to_name <= 25


def test_a_search_probes_the_real_guard_without_moving_it(digits, monkeypatch):
    settings = Settings(workers=8, attackers=3, steps=10)
    defence, answers = make_defence("auto", settings), []
    probe = defence.probe
    monkeypatch.setattr(defence, "probe", lambda *given: answers.append(probe(*given)) or answers[-1])
    run(digits, "ipm_search", defence, settings)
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
        plan(["scaling"], [defence], SETTINGS)
