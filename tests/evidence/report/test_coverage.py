"""The report reassures only about steps that were checked, and that a genuine log shows."""

import errno
import os
import shutil

import numpy as np
import pytest

from gradward import Event, Guard
from gradward._evidence import write_report
from gradward._evidence.audit import backlog, files
from tests.distributed.jobs.jobs import Job
from tests.evidence.audit import logs
from tests.evidence.report.runs import NAMED, SUMMARY, guarded, keep, observing, said
from tests.ranks import run_ranks
from tests.server.jobs import Site, together
from tests.streams import play, scaling, stream

STEPS = [Event("step", one.step, "", data={**one.data, "loss": 1.0}) for one in logs.steps(60)]


def report_of(tmp_path, events, summary=SUMMARY, **options):
    """Of an authenticated log, so that only the events stand between it and good news."""
    run, vault = tmp_path / "run", tmp_path / "vault"
    logs.write(run, events, first=logs.start(summary=summary), heads_dir=vault, **options)
    return write_report(run, heads=[vault])


def tones(report):
    return {answer.tone for answer in report.answers.values()}


def test_the_same_log_without_any_such_event_is_good_news(tmp_path):
    report = report_of(tmp_path, STEPS)
    assert (report.answers["attacked"].tone, report.answers["hurt"].tone) == ("good", "good")
    assert report.advice == ["Nothing."]


@pytest.mark.parametrize(
    ("kind", "attacked", "hurt"),
    [
        *((kind, "Cannot tell", "Cannot tell") for kind in ("bypassed", "uncovered", "backward_collective")),
        *((kind, "Cannot tell", "No sign of it") for kind in ("short_step", "unequal_data", "replay_failed")),
        *((kind, "Possibly", "No sign of it") for kind in ("regrouped", "shared_certificate", "not_finite")),
        ("job_failed", "No sign of it", "Yes"),
        ("of_a_later_release", "No sign of it", "No sign of it"),
    ],
)
def test_no_warning_ends_in_nothing_to_do(tmp_path, kind, attacked, hurt):
    events = [*STEPS[:9], Event(kind, 9, "Look at this.", (1,)), *STEPS[9:]]
    report = report_of(tmp_path, events)
    assert (report.answers["attacked"].short, report.answers["hurt"].short) == (attacked, hurt)
    assert "Look at this." in report.advice
    assert attacked != "Cannot tell" or "good" not in tones(report)
    assert report_of(tmp_path, STEPS, attempt="b").answers["attacked"].short == attacked


def test_steps_without_a_comparison_are_counted(tmp_path):
    few = [Event("step", at, "", (0, 1), {"absent": [0, 1], "distance": [None] * 4}) for at in (60, 61)]
    overflow = Event("step", 62, "", (0, 1, 2, 3), {"distance": [None] * 4, "skipped": True})
    report = report_of(tmp_path, [*STEPS, *few, overflow])
    assert "on 2 of 63 steps, first at step 60" in report.answers["attacked"].detail
    assert (report.answers["attacked"].short, report.left_out) == ("Cannot tell", "")


def test_a_worker_that_counted_without_a_comparison_is_not_cleared(tmp_path):
    """As in a tree whose root has two groups, of which one has two ranks."""
    events = [Event("step", at, "", data={"distance": [100, 100, 100, None]}) for at in range(9)]
    assert report_of(tmp_path, events).answers["attacked"].short == "Cannot tell"


def test_two_masked_groups_cannot_be_judged(tmp_path):
    with (site := Site(tmp_path)).serving(workers=4, steps=3, secure_groups=2):
        together(*site.workers(4))
    answer = write_report(site.run_dir).answers["attacked"]
    assert answer.short == "Cannot tell"
    assert "on 3 of 3 steps, first at step 0: there were fewer than 3 masked groups" in answer.detail


@pytest.mark.parametrize("then", ["running", "closed", "copied", "restarted", "freed"])
def test_a_full_disk_that_hides_a_verdict_is_not_called_clean(tmp_path, monkeypatch, then):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    guard = Guard(5, run_dir=(run := tmp_path / "run"))
    play(guard, stream(5, 10))
    with monkeypatch.context() as patch:
        patch.setattr(files, "append", full)
        patch.setattr(backlog, "LIMIT", 0)
        play(guard, stream(5, 30, seed=1), scaling(2))
        assert list(guard.named) == [2]
        if then not in ("running", "freed"):
            guard.close()
        if then == "running":
            answers, _ = said(run)
    guard.close()
    if then == "copied":
        run = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    elif then == "restarted":
        guarded(run, steps=5)
    answers = answers if then == "running" else said(run)[0]
    assert (answers[0], answers[3]) == ("Cannot tell", "Cannot tell")
    assert "full" in write_report(run).answers["attacked"].detail


@pytest.mark.parametrize(("resumed", "attacked"), [(50, "No sign of it"), (70, "Cannot tell")])
def test_a_kill_leaves_no_doubt_once_the_job_resumes_from_within_the_log(tmp_path, resumed, attacked):
    run, first = tmp_path / "killed", logs.start(summary=SUMMARY)
    logs.write(run, STEPS, closed=False, first=first)
    assert said(run)[0][0] == "Cannot tell"
    again = Event("resumed", resumed, "Resumed.", data={"origin": "a/0"})
    logs.write(run, [again, logs.step(resumed)], attempt="b", first=first)
    assert said(run)[0][0] == attacked


def test_one_log_of_three_cannot_clear_a_job(tmp_path):
    job = logs.Job(tmp_path / "run")
    for rank in job.signers:
        keep(job, rank, STEPS, heads_dir=tmp_path / "vault")
    for rank, attacked in (0, "No sign of it"), (2, "Cannot tell"):
        job.erase(rank)
        report = write_report(job.folder, heads=[tmp_path / "vault"], allow_missing=True)
        assert (report.verification.ok, report.answers["attacked"].short) == (True, attacked)
        assert "good" not in tones(report)


@pytest.mark.parametrize("bad", [(), (4,)])
def test_a_rotated_log_tells_the_same_and_keeps_its_verdicts_without_the_older_file(tmp_path, bad):
    def rotate(guard, step):
        observing(guard, step)
        if step == 40:
            (tmp_path / "audit.jsonl").rename(tmp_path / "audit.jsonl.1")
            guard.note_manifest(tmp_path / "audit.head")

    guarded(tmp_path, bad and scaling(*bad), before_step=rotate)
    report = write_report(tmp_path)
    assert (report.found.steps, report.answers["attacked"].short) == (60, NAMED if bad else "No sign of it")
    (tmp_path / "audit.jsonl.1").unlink()
    report = write_report(tmp_path, allow_missing=True)
    assert (report.found.steps, report.document()["named"]) == (20, list(bad))
    assert report.answers["attacked"].short == (NAMED if bad else "Cannot tell")
    assert report.answers["hurt"].short == "Cannot tell"


def test_a_worker_that_was_long_left_out_is_counted_once_a_step(tmp_path):
    def step(one):
        out = (3,) * (5 <= one.step < 25)
        yield Event("step", one.step, "", out, {**one.data, "suspect": out})
        if one.step == 30:
            yield Event("step", 30, "", (1,), {**one.data, "pass": 2})

    report = report_of(tmp_path, [each for one in STEPS for each in step(one)])
    assert report.left_out == "Of 60 steps: worker 3 in 20 and worker 1 in 1."
    assert [answer.short for answer in report.answers.values()][:3] == [
        "Possibly",
        "Nobody is named",
        "Step 5",
    ]


def test_a_loss_that_was_watched_only_at_first_clears_nothing(tmp_path):
    report = report_of(tmp_path, [*STEPS[:10], *logs.steps(60)[10:]])
    assert (report.answers["hurt"].short, "last at step 9" in report.answers["hurt"].detail) == (
        "Cannot tell",
        True,
    )


def test_a_privacy_count_that_starts_again_is_added_up(tmp_path):
    def spent(step, epsilon):
        claim = {"worker": 1, "epsilon": epsilon, "budget": 3.0, "delta": 1e-5}
        return Event("privacy", step, "Spent.", data={"workers": [claim]})

    report = report_of(tmp_path, [*STEPS, spent(10, 1.0), spent(30, 2.5), spent(31, 0.5), spent(59, 2.0)])
    (claim,) = report.document()["privacy"]
    assert (claim["epsilon"], claim["delta"], claim["reset"]) == (4.5, 2e-5, 31)
    assert "started again at step 31" in report.advice[0]
    assert "epsilon up to 4.5 of 3" in report.advice[1]


def test_a_worker_that_stops_working_is_not_good_news(tmp_path):
    def stop(step, rows):
        rows[2] *= step < 5

    guarded(tmp_path, stop)
    answer = write_report(tmp_path).answers["attacked"]
    assert (answer.short, "nothing but zeros" in answer.detail) == ("Possibly", True)


@pytest.mark.parametrize("loud", [0, 1])
def test_a_worker_counts_in_a_step_if_any_of_its_passes_did(tmp_path, loud):
    def work(group):
        job = Job(group, sizes=(20,), run_dir=tmp_path)
        for step, rows in enumerate(stream(4, 12, d=20)):
            job.optimizer.zero_grad()
            for number in range(2):
                scale = 1e6 if (group.rank(), step, number) == (3, 8, loud) else 1
                job.model(rows[group.rank()] * scale).backward()
            job.optimizer.step()
        job.guard.close()

    run_ranks(4, work)
    (segment,) = write_report(tmp_path).found.history.segments
    steps = segment.steps
    assert (steps.count, steps.left_out.tolist()) == (12, [0, 0, 0, 1])
    assert steps.counted(np.arange(4), np.zeros(4), np.full(4, 12)).tolist() == [12] * 4
    assert steps.columns[8].distance[3] > 10_000


@pytest.mark.parametrize(
    ("losses", "hurt"),
    [
        ([2, 200, 2e4, *[2e6] * 57], "Possibly"),
        ([*[2] * 59, 200], "No sign of it"),
        ([1e-9, -0.1, *[0.1] * 58], "No sign of it"),
    ],
)
def test_a_loss_that_blew_up_before_it_could_raise_an_alarm_is_not_good_news(tmp_path, losses, hurt):
    events = [Event("step", one.step, "", data={**one.data, "loss": losses[one.step]}) for one in STEPS]
    report = report_of(tmp_path, events)
    assert (report.answers["hurt"].short, report.advice == ["Nothing."]) == (hurt, hurt != "Possibly")
