"""The file of finished runs."""

import dataclasses
from pathlib import Path

import pytest

from gradward import ArtefactError, ConfigError
from gradward._sim.arena import ResultStore, RunRecord, RunSettings, run_key

GOLDEN = (Path(__file__).parent / "golden" / "runs-v1.jsonl").read_bytes()
RECORD = RunRecord(
    task="digits",
    attack="backdoor(start=10)",
    defence="auto",
    settings=RunSettings(workers=8, attackers=2, steps=100, dirichlet=0.5, iid=False, seed=3),
    accuracy=0.9,
    backdoor=0.25,
    attackers=(1, 6),
    start=10,
    named=((1, 29), (6, 34)),
    honest_left_out=0.0,
    attackers_left_out=0.875,
    warnings=("unequal data",),
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.jsonl"


def test_version_1_is_written_and_read_as_it_always_was(path):
    ResultStore(path).add("golden", RECORD)
    assert path.read_bytes() == GOLDEN
    assert ResultStore(path).records == {"golden": RECORD}


@pytest.mark.parametrize("written", [1, 20, 200, len(GOLDEN) - 2])
def test_a_kill_in_the_middle_of_a_line_loses_that_run_only(path, written):
    path.write_bytes(GOLDEN + GOLDEN.replace(b"golden", b"killed")[:written])
    ResultStore(path).add("next", RECORD)
    assert list(ResultStore(path).records) == ["golden", "next"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GOLDEN.replace(b'"version": 1', b'"version": 2'), "Line 1 .* version 2"),
        (GOLDEN + b"[]\n" + GOLDEN, "Line 2 .* not an arena record"),
        (GOLDEN.replace(b"0.9", b"NaN"), "not an arena record"),
        (GOLDEN.replace(b'"start"', b'"begin"'), "not an arena record"),
        (b"somebody's notes", "not an arena record"),
    ],
)
def test_other_content_is_refused_and_left_alone(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ArtefactError, match=message):
        ResultStore(path)
    assert path.read_bytes() == content


def test_a_place_that_cannot_be_written_is_refused_at_the_start(path):
    path.touch()
    with pytest.raises(ConfigError, match="Cannot keep results"):
        ResultStore(path / "runs.jsonl")


def test_every_setting_is_part_of_the_key():
    base = RunSettings(dirichlet=1)
    changed = [dataclasses.replace(base, **{k: v + 1}) for k, v in dataclasses.asdict(base).items()]
    keys = {run_key("task", "zero", "mean", settings) for settings in (base, *changed)}
    assert len(keys) == len(changed) + 1


@pytest.mark.parametrize("ending", [b"", b"\n\n", b"\r\n"])
def test_a_file_saved_by_an_editor_loses_no_record(tmp_path, ending):
    golden = (Path(__file__).parent / "golden" / "runs-v1.jsonl").read_bytes()
    (path := tmp_path / "runs.jsonl").write_bytes(golden.rstrip() + ending)
    store = ResultStore(path)
    store.add("one more", next(iter(store.records.values())))
    assert len(ResultStore(path).records) == len(golden.splitlines()) + 1
