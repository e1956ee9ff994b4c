"""The report believes no single writer, and no record that does not verify."""

import json

import pytest
from hypothesis import given, settings, strategies as st

from gradward import Event
from gradward._base.signing import write_pair
from gradward._cli import main
from gradward._evidence import write_report
from tests.evidence.audit import logs
from tests.evidence.report.runs import NAMED, SUMMARY, guarded, keep, named, said
from tests.streams import scaling

STEPS = logs.steps(30)
TRUTH = [*STEPS[:20], named(0, 10, 20), *STEPS[20:]]


def run_command(capsys, *arguments):
    with pytest.raises(SystemExit) as caught:
        main(["report", *map(str, arguments)])
    return caught.value.code, *capsys.readouterr()


@pytest.mark.parametrize("liar", [0, 2, 4])
@pytest.mark.parametrize("lie", ["hide", "frame", "pardon", "resume"])
def test_one_writer_can_neither_hide_a_verdict_nor_frame_a_worker(liar, lie, tmp_path):
    own = {
        "frame": named(3, 5, 25),
        "pardon": Event("pardoned", 25, "Pardoned.", (0,)),
        "resume": Event("resumed", 0, "Resumed.", data={"verdicts": [named(3, 0, 0).data]}),
    }.get(lie)
    job = logs.Job(tmp_path)
    for rank in job.signers:
        if rank != liar:
            keep(job, rank, TRUTH)
        else:
            keep(job, rank, [*TRUTH[:26], own, *TRUTH[26:]] if own else STEPS, local=[own])
    answers, advice = said(tmp_path)
    assert answers == [NAMED, "Worker 0", "Step 10", "Possibly"]
    assert (f"audit-rank{liar}.jsonl" in advice) == (lie in ("hide", "frame"))
    assert write_report(tmp_path).found.steps == 30


def test_a_verdict_in_one_log_alone_is_a_doubt_and_no_accusation(tmp_path):
    job = logs.Job(tmp_path)
    for rank in job.signers:
        keep(job, rank, STEPS if rank else TRUTH, local=[TRUTH[20]])
    assert said(tmp_path)[0][:2] == ["Possibly", "Nobody is named"]


def test_a_lasting_suspect_is_mentioned(tmp_path):
    events = [
        Event("step", one.step, "", data={**one.data, "suspect": [2] * (one.step >= 5)}) for one in STEPS
    ]
    logs.write(tmp_path, events, first=logs.start(summary=SUMMARY))
    answers, advice = said(tmp_path)
    assert answers[:3] == ["Possibly", "Nobody is named", "Step 5"]
    assert "worker 2" in advice


def test_a_log_with_its_verdict_cut_out_is_not_called_clean(tmp_path, capsys):
    guarded(tmp_path, scaling(4))
    log = tmp_path / "audit.jsonl"
    logs.put(log, [row for row in logs.lines_of(log) if b'"kind":"named"' not in row])
    code, output, _ = run_command(capsys, tmp_path)
    assert code == 1
    assert "Was the run attacked? Cannot tell" in output
    assert "records were removed" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("ranks", [(0, 2, 4), (None,)])
def test_a_clean_log_in_place_of_the_real_one_fails_against_kept_heads(tmp_path, capsys, ranks):
    logs.Job(tmp_path / "real").write_all(TRUTH, heads_dir=tmp_path / "vault")
    logs.Job(tmp_path / "run", "fresh", ranks).write_all(STEPS)
    code, output, _ = run_command(capsys, tmp_path / "run", "--heads", tmp_path / "vault", "--allow-missing")
    assert (code, output.count("? Cannot tell")) == (1, 2)


def test_the_command_checks_the_signer_and_answers_in_json(tmp_path, capsys):
    run, (public, _), (other, _) = tmp_path / "run", write_pair(tmp_path / "k"), write_pair(tmp_path / "o")
    guarded(run, scaling(4), audit_key=tmp_path / "k")
    code, output, _ = run_command(capsys, run, "--key", public, "--json", "--out", tmp_path / "a.html")
    document = json.loads(output)
    assert (code, document["named"], document["verification"]["signer_checked"]) == (0, [4], True)
    assert [path.name for path in tmp_path.rglob("*.html")] == ["a.html"]
    code, output, _ = run_command(capsys, run, "--key", other, "--json")
    assert (code, json.loads(output)["answers"]["attacked"]["short"]) == (1, "Cannot tell")


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["nowhere"], "Give the job's run_dir"),
        (["."], "no audit log"),
        (["run", "--out", "run/audit.jsonl"], "ends in .html"),
        (["run", "--out", "nowhere/a.html"], "no folder nowhere"),
    ],
)
def test_wrong_usage_is_explained(arguments, says, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logs.write(tmp_path / "run")
    code, _, errors = run_command(capsys, *arguments)
    assert code == 2
    assert says in errors


_SCALARS = st.sampled_from([None, True, 0, 1, -3, 10**30, 1e308, -1e308, 5e-324, 0.5, "NaN", "", "<b>", "\0"])
_KEYS = "suspect absent distance length loss norm mean value worker since step verdicts to_step path summary"
_DATA = st.dictionaries(st.sampled_from(_KEYS.split()), _SCALARS | st.lists(_SCALARS, min_size=4, max_size=4))
_KINDS = "step step step metric named pardoned resumed rolled_back checkpoint loss_spike lost from_the_future"
_EVENTS = st.builds(
    Event,
    st.sampled_from(_KINDS.split()),
    st.sampled_from([0, 1, 2, 7, -1, 10**17]),
    st.just("Text."),
    st.sampled_from([(), (1,), ("x", 3)]),
    _DATA,
)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(_EVENTS, min_size=5, max_size=25))
def test_whatever_a_writer_signs_gives_a_page(tmp_path_factory, events):
    logs.write(folder := tmp_path_factory.mktemp("run"), events)
    report = write_report(folder)
    assert report.found.steps == sum(event.kind == "step" for event in events)
    assert "<b>" not in report.path.read_text()
    json.dumps(report.document(), allow_nan=False)
