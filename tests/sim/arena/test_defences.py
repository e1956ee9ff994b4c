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
        ("auto(iid=3)", "iid must be"),
        ("megatron(treshold=3)", "Did you mean 'threshold'"),
        ("clip_grad_norm(max_norm=0)", "positive number"),
    ],
)
def test_an_impossible_defence_is_refused_before_any_training(defence, message):
    with pytest.raises(ConfigError, match=message):
        plan_experiment(["scaling"], [defence], SETTINGS)


@pytest.mark.parametrize(
    ("defence", "settings", "iid"),
    [
        ("auto", {}, True),
        ("auto", {"dirichlet": 0.5}, False),
        ("auto", {"dirichlet": 0.5, "iid": True}, True),
        ("auto(iid=False)", {}, False),
        ("momentum+multi_krum(iid=True, m=3)", {"dirichlet": 0.5}, True),
    ],
)
def test_the_guard_is_told_the_truth_about_the_data_unless_its_options_differ(defence, settings, iid):
    assert f"iid={iid}" in repr(make_defence(defence, RunSettings(**settings)).guard)


def test_a_verdict_names_the_models_tensors(digits):
    settings = RunSettings(workers=8, attackers=1, steps=30)
    defence = make_defence("auto", settings)
    simulate(digits, "tensor_scaling(tensor='3.weight',factor=1e4)", defence, settings)
    (verdict,) = defence.guard.named.values()
    assert verdict.parameters[0] == "3.weight"


@pytest.mark.parametrize("attack", ["frame(horizon=4)", "shield(horizon=4)"])
def test_a_search_on_copies_leaves_no_trace_in_the_real_guard_or_its_warnings(digits, attack):
    settings = RunSettings(workers=5, attackers=2, steps=4)
    defence, copies = make_defence("auto", settings), []
    copy_guard = defence.copy_guard
    defence.copy_guard = lambda: copies.append(copy_guard()) or copies[-1]
    record = simulate(digits, attack, defence, settings)
    assert len(copies) == 15
    assert (record.warnings, record.named) == ((), ())
    assert record.accuracy == simulate(digits, "none", make_defence("auto", settings), settings).accuracy
