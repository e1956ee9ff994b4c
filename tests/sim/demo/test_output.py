"""The saved result, the table, the progress and the messages behind it."""

import io
import json
from dataclasses import replace
from pathlib import Path

import pytest
from rich.console import Console

from gradward import ArtefactError
from gradward._sim.demo.display import demo_progress, show_demo_result
from gradward._sim.demo.messages import MessageFile
from gradward._sim.demo.plan import DemoResult, PhaseResult

GOLDEN = Path(__file__).with_name("result-v1.json")


@pytest.fixture
def result(plan):
    outcomes = {
        "clean": PhaseResult(0.975, None, 1.0),
        "undefended": PhaseResult(0.1, 6, 0.25),
        "defended": PhaseResult(0.97, None, 2.004),
    }
    return DemoResult(
        plan, outcomes, {4: "Rank 4 sent [/odd] rows.", 0: "Rank 0 was far off."}, ("Take care.",)
    )


def recording(**options):
    return Console(file=io.StringIO(), width=100, markup=False, color_system=None, **options)


def test_the_saved_result_matches_version_1(result, tmp_path):
    assert json.loads(result.save(tmp_path).read_text()) == json.loads(GOLDEN.read_text())


def test_a_result_that_cannot_be_saved_says_so(result, tmp_path):
    with pytest.raises(ArtefactError, match="Choose another --out"):
        result.save(tmp_path / "gone")


def test_the_table_tells_the_whole_story(result):
    console = recording()
    show_demo_result(result, console)
    lines = [" ".join(line.split()) for line in console.file.getvalue().splitlines() if line.strip()]
    assert lines[2:] == [
        "clean none none (plain DDP) 97.5%",
        "undefended scaling none (plain DDP) 10.0% -87.5",
        "defended scaling gradward (trimmed_mean, f=2) 97.0% -0.5",
        "The undefended run ended at step 6: its weights were no longer finite.",
        "Attacking: ranks 3, 4. Named by the guard: ranks 0, 4.",
        "Rank 0 was far off.",
        "Rank 4 sent [/odd] rows.",
        "Named though honest: rank 0.",
        "Note: Take care.",
    ]


def follow(plan, console):
    with demo_progress(replace(plan, steps=100), console) as show:
        for done in range(1, 101):
            show({"kind": "step", "phase": "clean", "done": done, "loss": 1 / done})
        show({"kind": "trained", "phase": "clean", "accuracy": 0.5})
        show({"kind": "end"})
    return console.file.getvalue()


def test_progress_in_a_log_is_a_few_plain_lines(plan):
    lines = follow(plan, recording(force_terminal=False)).splitlines()
    assert len(lines) == 5
    assert lines[-2:] == ["clean       step 100/100, loss 0.01", "clean       accuracy 50.0%"]


def test_progress_on_a_terminal_is_a_bar_for_each_run(plan):
    shown = follow(plan, recording(force_terminal=True, force_interactive=True, _environ={"TERM": "xterm"}))
    assert "100/100 accuracy 50.0%" in shown
    assert "0/100 waiting" in shown


def test_half_a_message_waits_for_the_rest(tmp_path):
    messages = MessageFile(tmp_path)
    assert messages.receive() == []
    MessageFile(tmp_path).send("note", text="two\nlines")
    with (tmp_path / "messages.jsonl").open("ab", buffering=0) as file:
        file.write(b'{"kind": ')
        assert messages.receive() == [{"kind": "note", "text": "two\nlines"}]
        file.write(b'"end"}\n')
        assert messages.receive() == [{"kind": "end"}]
