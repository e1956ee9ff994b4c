import dataclasses

import pytest

from gradward import Event
from gradward._base.signing import Signer
from gradward._evidence import verify
from gradward._evidence.audit import backlog
from tests.evidence.audit.logs import END, Job, begin, first_problem, forge, lines_of, put, start, step, steps

NAMED = Event("named", 4, "Worker 0 was named.", (0,), {"since": 2, "kind": "distance"})
TRUTH = [*steps(5), NAMED, step(5), step(6), step(7)]


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path).write_all(TRUTH)


def outvoted(result):
    return [log.name for log in result.logs if log.outvoted]


def test_logs_may_differ_in_their_own_records_and_in_the_order_of_keys(job):
    job.erase(2)
    log = begin(job.folder, rank=2, **job.options(2))
    for event in TRUTH:
        log.append(dataclasses.replace(event, data=dict(reversed(event.data.items()))))
        log.append(Event("late", event.step, "Rank 1 is late."), shared=False)
    log.close(END)
    result = verify(job.folder)
    assert (result.status, result.notes) == ("intact", ())


def another_key(job, events):
    job.signers[0] = Signer.fresh()
    job.write(0, events)


REWRITES = {
    "a verdict left out": (lambda job: job.write(0, steps(8)), 6),
    "another worker blamed": (
        lambda job: job.write(0, [*steps(5), dataclasses.replace(NAMED, workers=(1,)), *TRUTH[6:]]),
        6,
    ),
    "cut short and closed": (lambda job: job.write(0, steps(5)), 6),
    "made longer": (lambda job: job.write(0, [*TRUTH, step(8), step(9)]), 11),
    "other settings": (lambda job: job.write(0, TRUTH, first=start(0, settings={"rule": "mean"})), 0),
    "another key": (lambda job: job.write(0, TRUTH, signer=Signer.fresh()), 0),
    "another key, in its list too": (lambda job: another_key(job, TRUTH), 0),
    "as the only writer": (lambda job: job.write(0, TRUTH, writers=[]), 0),
    "another attempt": (lambda job: job.write(0, steps(8), attempt="z"), 0),
    "another attempt, alone": (lambda job: job.write(0, [], attempt="z", writers=[]), 0),
}


@pytest.mark.parametrize("name", REWRITES)
def test_a_log_that_its_own_writer_rewrote_is_outvoted(job, name):
    rewrite, record = REWRITES[name]
    job.erase(0)
    rewrite(job)
    result = verify(job.folder)
    assert [(one.log, one.record) for one in result.problems] == [("audit-rank0.jsonl", record)]
    assert outvoted(result) == ["audit-rank0.jsonl"]
    assert [log.status for log in result.logs] == ["tampered", "intact", "intact"]
    assert result.logs[0].records == record


def test_a_shared_record_cannot_be_taken_out_or_passed_off_as_local(job):
    rows = lines_of(log := job.folder / "audit-rank0.jsonl")
    for changed, record in [([], 6), ([rows[6].replace(b'"shared":5', b'"shared":null')], 7)]:
        forge(log, [*rows[:6], *changed, *rows[7:]], job.signers[0])
        assert first_problem(verify(job.folder)) == ("order", record)


def test_two_logs_that_disagree_both_fail_and_neither_is_outvoted(tmp_path):
    job = Job(tmp_path, ranks=(0, 1))
    job.write(0, steps(8))
    job.write(1, TRUTH)
    result = verify(tmp_path)
    assert [(one.kind, one.record) for one in result.problems] == [("disagreement", 6)] * 2
    assert outvoted(result) == []


def test_attempts_put_in_another_order_are_outvoted(job):
    later = Job(job.folder, "b").write_all()
    job.erase(0)
    later.write(0)
    job.write(0, TRUTH)
    assert outvoted(verify(job.folder)) == ["audit-rank0.jsonl"]


def test_logs_may_end_apart_after_a_crash(tmp_path):
    job = Job(tmp_path)
    job.write(0, TRUTH[:2], closed=False)
    job.write(2, TRUTH[:4])
    job.write(4, TRUTH[:6])
    result = verify(tmp_path)
    assert (result.ok, result.status) == (True, "crashed")
    assert (
        result.notes[1]
        == "audit-rank2.jsonl: in the attempt a it lacks records that other logs have: 1 step, 1 named."
    )


def test_a_restart_may_have_other_writers(tmp_path):
    Job(tmp_path).write_all(closed=False)
    Job(tmp_path, "b", ranks=(0, 1, 2)).write_all(steps(3))
    result = verify(tmp_path)
    assert result.status == "intact"
    assert [log.status for log in result.logs] == ["intact", "intact", "intact", "crashed"]


def test_a_declared_gap_is_no_tampering_and_what_it_hides_is_noted(job, monkeypatch):
    job.erase(0)
    log = begin(job.folder, rank=0, **job.options(0))
    for number, event in enumerate(TRUTH):
        monkeypatch.setattr(backlog, "LIMIT", 0 if number in (4, 5, 7, 8) else 2**20)
        log.append(event)
    monkeypatch.undo()
    log.close(END)
    assert verify(job.folder).status == "incomplete"
    result = verify(job.folder, allow_missing=True)
    assert (result.status, result.whole) == ("intact", False)
    assert "3 step, 1 named" in result.notes[0]


@pytest.mark.parametrize("whole", [True, False])
def test_a_writer_without_its_log_or_its_attempt_is_incomplete(job, whole):
    later = Job(job.folder, "b")
    later.write(0)
    later.write(2)
    if whole:
        job.erase(4)
    result = verify(job.folder)
    assert (result.ok, result.status) == (False, "incomplete")
    assert {(one.log, one.kind) for one in result.problems} == {("audit-rank4.jsonl", "missing")}
    assert "--allow-missing" in result.problems[0].message
    result = verify(job.folder, allow_missing=True)
    assert result.ok
    assert "audit-rank4.jsonl" in result.notes[0]


def test_a_writer_that_has_not_started_yet_is_not_missing(tmp_path):
    log = begin(tmp_path, rank=0, **Job(tmp_path).options(0))
    assert verify(tmp_path).status == "running"
    log.append(step(0))
    assert verify(tmp_path).status == "incomplete"
    log.close(END)


def test_a_log_swapped_for_another_ranks_fails(job):
    for suffix in (".jsonl", ".head"):
        (job.folder / f"audit-rank0{suffix}").write_bytes((job.folder / f"audit-rank2{suffix}").read_bytes())
    result = verify(job.folder, allow_missing=True)
    assert [(one.log, one.kind) for one in result.problems] == [("audit-rank0.jsonl", "renamed")]


def test_damage_to_one_log_is_not_held_against_the_others(job):
    Job(job.folder, "b").write_all()
    rows = lines_of(log := job.folder / "audit-rank2.jsonl")
    put(log, rows[:3] + rows[4:])
    result = verify(job.folder)
    assert [(one.log, one.record) for one in result.problems] == [("audit-rank2.jsonl", 3)]
    assert result.notes == ()
