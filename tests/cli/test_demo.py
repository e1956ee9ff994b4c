"""`gradward demo` up to the point where it would start a process."""

import json

import pytest

from gradward import Guard
from gradward._cli import main
from gradward._sim.demo.plan import PHASES, DemoResult, PhaseResult


@pytest.fixture
def started(monkeypatch):
    plans = []

    def run(plan, **_):
        plans.append(plan)
        Guard(plan.workers, run_dir=plan.out).close()
        return DemoResult(plan, dict.fromkeys(PHASES, PhaseResult(0.5, None, 1.0)), {}, ())

    monkeypatch.setattr("gradward._sim.run_demo", run)
    return plans


def demo(*options) -> int:
    with pytest.raises(SystemExit) as caught:
        main(["demo", *map(str, options)])
    return caught.value.code


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ("--topology ring", "Choose from: ddp, fsdp"),
        ("--workers 0", "from 1 to 32"),
        ("--workers 100000", "from 1 to 32"),
        ("--workers 4 --attackers 2", "--attackers 1 or fewer, or --workers 5 or more"),
        ("--workers 2 --attackers 1", "--attackers 0, or --workers 3"),
        ("--attackers -1", "0 or more"),
        ("--attack sing_flip", "Did you mean 'sign_flip'"),
        ("--attack [/red]", "'[/red]'"),
        ("--rule mediam", "Did you mean 'median'"),
        ("--rule krum --workers 4 --attackers 1", "5"),
        ("--rule trimmed_mean --f 4", "9"),
        ("--rule fltrust", "needs a trusted gradient"),
        ("--f -1", "-1"),
        ("--steps 0", "--steps"),
        ("--seed -1", "--seed"),
        ("--dataset digit", "Did you mean 'digits'"),
        ("--dataset fashion-mnist --data-dir no-such-folder", "lacks train-images-idx3-ubyte"),
    ],
)
def test_bad_options_are_refused_before_anything_is_started_or_made(options, says, started, tmp_path, capsys):
    assert demo(*options.split(), "--json", "--out", tmp_path / "out") == 2
    output, errors = capsys.readouterr()
    assert says in errors
    assert (output, started, list(tmp_path.iterdir())) == ("", [], [])


@pytest.mark.parametrize("out", ["file", "file/below", "taken"])
def test_an_unusable_out_is_refused(out, started, tmp_path, capsys):
    (tmp_path / "file").touch()
    (tmp_path / "taken" / "result.json").mkdir(parents=True)
    assert demo("--out", tmp_path / out) == 2
    assert "--out" in capsys.readouterr().err
    assert started == []


@pytest.mark.parametrize(
    ("options", "attackers", "f"),
    [
        ("", 2, None),
        ("--workers 2", 0, None),
        ("--workers 3", 1, None),
        ("--rule median", 2, None),
        ("--rule trimmed_mean --attackers 3", 3, 3),
        ("--rule trimmed_mean --f 1", 2, 1),
    ],
)
def test_defaults_follow_the_other_options(options, attackers, f, started):
    assert demo(*options.split()) == 0
    assert (started[0].attackers, started[0].f) == (attackers, f)


@pytest.mark.usefixtures("started")
def test_out_saves_what_json_prints(tmp_path, capsys):
    out = tmp_path / "[/a]" / "[red]"
    assert demo("--json", "--out", out) == 0
    output, errors = capsys.readouterr()
    assert json.loads(output) == json.loads((out / "result.json").read_text())
    assert f"Saved {out / 'result.json'}" in errors
    assert f"Saved {out / 'report.html'}" in errors
