"""`gradward arena`, as a user runs it."""

import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gradward._cli import main

SMALL = ["--workers", "4", "--steps", "30", "--defence", "mean"]


@pytest.fixture
def arena(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*arguments, code=0):
        with pytest.raises(SystemExit) as stopped:
            main(["arena", *SMALL, *arguments])
        captured = capsys.readouterr()
        assert stopped.value.code == code, captured.err
        return captured

    return call


def test_json_averages_the_seeds_and_says_who_wins(arena):
    shown = arena("--attack", "ipm(e=9,start=1),mimic(start=29)", "--seeds", "2", "--json")
    document = json.loads(shown.out)
    clean, wrecked, harmless = document["cells"]
    assert [cell["attack_wins"] for cell in (clean, wrecked, harmless)] == [False, True, False]
    seeds = [run["accuracy"] for run in document["runs"] if run["attack"] == "none"]
    assert clean["accuracy"] == pytest.approx(sum(seeds) / 2)
    assert clean["accuracy_range"] == sorted(seeds)
    assert "6/6" in shown.err


def test_it_resumes_and_never_reuses_runs_of_other_settings(arena):
    arguments = ["--attack", "zero", "--out", "results", "--json"]
    whole = arena(*arguments, "--seeds", "2")
    runs = Path("results/runs.jsonl")
    runs.write_bytes(runs.read_bytes()[:-30])
    resumed = arena(*arguments, "--seeds", "2")
    assert "Resuming: 3 of 4" in resumed.err
    assert resumed.out == whole.out == Path("results/summary.json").read_text()
    assert "Resuming" not in arena(*arguments, "--dirichlet", "0.5").err


def test_a_narrow_terminal_loses_no_figure(arena, monkeypatch):
    monkeypatch.setenv("COLUMNS", "12")
    shown = arena("--attack", "nan,model_replacement(share=1)").out
    assert re.search(r"nan +\*0\.0", shown)
    assert re.search(r"model_replacement\(share=1\) +\*(9\d|100)\.\d", shown)
    assert "mean is beaten by: nan, model_replacement(share=1)" in shown


def test_the_manuals_task_runs_from_the_current_directory_and_odd_names_stay_text(arena):
    manual = (Path(__file__).parents[3] / "docs" / "attacks.md").read_text()
    source = manual.split("# Your own model and data\n")[1].split("```python\n")[1].split("```")[0]
    Path("[red]<b>&.py").write_text(source + "\nprint('loading')\n")
    arguments = ["--task", "[red]<b>&:task", "--attack", "backdoor", "--out", "results"]
    assert arena(*arguments).out.startswith("[red]<b>&:task: 1 of 4")
    picture = ElementTree.parse("results/heat-map.svg").getroot()
    texts = [element.text for element in picture.iter("{http://www.w3.org/2000/svg}text")]
    accuracy = json.loads(Path("results/summary.json").read_text())["cells"][0]["accuracy"]
    assert texts[0].startswith("[red]<b>&:task")
    assert {"Backdoor success, %", f"{100 * accuracy:.1f}"} <= set(texts)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--attack", "aile"], "Did you mean 'alie'"),
        (["--attack", "zero(start=30)"], "never start"),
        (["--attackers", "4"], "nobody honest"),
        (["--attackers", "0"], "at least 1 attacker"),
        (["--seeds", "0"], "at least 1"),
        (["--dirichlet", "nan"], "positive number"),
        (["--workers", "2000"], "fewer workers"),
        (["--task", "digit"], "Did you mean 'digits'"),
        (["--task", "no_such_module:task"], "Cannot import 'no_such_module'"),
        (["--task", "json:dumbs"], "Did you mean 'dumps'"),
        (["--task", "os:getcwd"], "returned str"),
        (["--task", "builtins:dict"], "gave no 'model'"),
    ],
)
def test_wrong_usage_exits_with_2_and_the_fix(arena, arguments, message):
    shown = arena(*arguments, code=2)
    assert message in shown.err
    assert not shown.out
