"""The arena through the real guard."""

import pytest

from gradward import ConfigError
from gradward._arena import Settings, make_defence, run
from gradward._arena.tournament import plan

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


def test_a_search_probes_the_guard_and_beats_a_fixed_guess(digits):
    # With iid=False nobody is named, so the attackers face the rule itself to the end.
    settings = Settings(workers=8, attackers=3, steps=40, iid=False)
    fixed, searched = (
        run(digits, attack, make_defence("median", settings), settings)
        for attack in ("ipm(e=-1)", "ipm_search")
    )
    assert searched.accuracy < fixed.accuracy - 0.02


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
