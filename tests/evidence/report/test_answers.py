"""What the first screen says of runs whose truth is known."""

import math
from dataclasses import replace

import pytest
import torch

from gradward import Guard, QuorumError
from gradward._evidence import write_report
from tests.distributed.jobs.jobs import Job
from tests.evidence.audit import logs
from tests.evidence.report.runs import NAMED, SUMMARY, guarded, named, observing, said, saving_in
from tests.ranks import run_ranks
from tests.streams import play, scaling, stream


def test_a_clean_run_accuses_nobody_and_claims_only_what_was_watched(tmp_path):
    guarded(tmp_path / "a", before_step=observing, heads_dir=tmp_path / "vault")
    assert said(tmp_path / "a", heads=[tmp_path / "vault"]) == (
        ["No sign of it", "Nobody is named", "Does not apply", "No sign of it"],
        "Nothing.",
    )
    guarded(tmp_path / "b")
    answers, advice = said(tmp_path / "b")
    assert answers[3] == "Not watched"
    assert "guard.observe" in advice


@pytest.mark.parametrize(
    ("keywords", "hurt", "why"),
    [
        ({}, "No sign of it", "no named worker's gradient counted"),
        ({"action": "watch"}, "Probably", "counted in 25 steps in full: the guard only watched"),
        ({"rule": "mean"}, "Probably", "rule mean bounds nothing"),
        ({"rule": "median"}, "Possibly", "rule median bounds"),
    ],
)
def test_an_attack_is_told_with_its_harm_and_the_guards_own_way_back(keywords, hurt, why, tmp_path):
    guard = guarded(tmp_path, scaling(4, start=35), before_step=saving_in(tmp_path), **keywords)
    answers, advice = said(tmp_path)
    assert answers == [NAMED, "Worker 4", "Step 35", hurt]
    assert why in write_report(tmp_path).answers["hurt"].detail
    assert "Take worker 4 out of service" in advice
    assert f"Resume from {guard.last_clean_checkpoint()}, saved at step 30," in advice
    assert ("not protected" in advice) == (hurt == "Probably")


def test_a_worker_that_differs_is_given_with_both_settings(tmp_path):
    def lean(step, rows):
        rows[4] += rows.std(0).mean() * torch.randn(rows.shape[1], generator=torch.Generator().manual_seed(0))

    assert not guarded(tmp_path, lean, before_step=observing).named
    answers, advice = write_report(tmp_path).answers, said(tmp_path)[1]
    assert (answers["attacked"].short, answers["hurt"].short) == ("Possibly", "Possibly")
    for words in "worker 4 differ", "iid=True", "iid=False":
        assert words in answers["attacked"].detail
        assert advice.count(words) == 1


@pytest.mark.parametrize(("iid", "words"), [(None, "Without iid=True"), (False, "data differ"), (True, "")])
def test_a_clean_run_claims_only_what_its_iid_setting_lets_the_guard_know(iid, words, tmp_path):
    guarded(tmp_path, steps=5, iid=iid)
    detail = write_report(tmp_path).answers["attacked"].detail
    assert words in detail
    assert ("differ" in detail) == (not iid)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("tensor", "Worker 1 stood out in single tensors (norm.weight)"),
        ("slowing", "Worker 1 kept holding training back"),
        ("driving", "Worker 1 alone drove weights that Adam amplifies (norm.weight)"),
        ("repetition", "Take worker 1 out of service"),  # Only in older logs.
    ],
)
def test_the_advice_follows_the_kind_of_verdict(kind, words, tmp_path):
    log, event = logs.begin(tmp_path, first=logs.start(0, summary=SUMMARY)), named(1, 0, 0)
    log.append(replace(event, data={**event.data, "kind": kind, "parameters": ["norm.weight"]}))
    log.close(logs.END)
    assert words in said(tmp_path)[1]


def test_a_checkpoint_that_was_overwritten_or_deleted_is_passed_over(tmp_path):
    def save(guard, step):
        saving_in(tmp_path)(guard, step)
        if step == 55:
            guard.note_checkpoint(tmp_path / "30.pt")

    guarded(tmp_path, scaling(4, start=35), before_step=save, action="watch")
    assert "20.pt, saved at step 20" in said(tmp_path)[1]
    (tmp_path / "20.pt").write_text("Overwritten without a note.")
    assert "10.pt, saved at step 10" in said(tmp_path)[1]
    for step in 0, 10, 20:
        (tmp_path / f"{step}.pt").unlink()
    assert "20.pt, saved at step 20, 15 steps before the suspicion. It is not on this" in said(tmp_path)[1]


@pytest.mark.parametrize(
    ("resumed", "hurt", "counted"), [(30, "Undone", 0), (40, "Probably", 15), (70, "Probably", 45)]
)
def test_the_harm_follows_the_checkpoint_that_the_job_went_on_from(resumed, hurt, counted, tmp_path):
    states = {}
    guarded(tmp_path, scaling(4, start=35), 75, before_step=saving_in(tmp_path, states), action="watch")
    guarded(tmp_path, steps=10, state=states[resumed], action="watch")
    report = write_report(tmp_path)
    assert [incident.counted for incident in report.found.incidents] == [counted]
    assert (report.answers["attacked"].short, report.answers["hurt"].short) == (NAMED, hurt)


def test_what_the_log_cannot_know_is_not_called_safe(tmp_path):
    first = guarded(tmp_path / "a", scaling(4))
    guarded(tmp_path / "a", steps=5)
    guarded(tmp_path / "b", steps=5, state=first.state_dict())
    for folder in "ab":
        assert said(tmp_path / folder)[0] == [NAMED, "Worker 4", "Step 0", "Cannot tell"]
    guarded(tmp_path / "two", scaling(1, factor=-1), workers=2)
    guarded(tmp_path / "none", steps=0)
    for folder in "two", "none":
        assert said(tmp_path / folder)[0][:3] == ["Cannot tell", "Not known", "Not known"]


def test_a_pardon_ends_the_accusation_and_stays_on_record(tmp_path):
    guarded(
        tmp_path,
        lambda step, rows: step < 30 and scaling(4)(step, rows),
        before_step=lambda guard, step: step == 40 and guard.pardon(4),
    )
    answers, advice = said(tmp_path)
    assert answers[:2] == ["Named, then pardoned", "Nobody is named"]
    assert "out of service" not in advice


@pytest.mark.parametrize(("last", "hurt"), [(50.0, "Possibly"), (math.nan, "Yes")])
def test_an_alarm_without_a_verdict_blames_nobody(last, hurt, tmp_path):
    def observe(guard, step):
        guard.observe(loss=last if step >= 55 else 1 + 0.01 * (step % 3))

    guarded(tmp_path, before_step=observe)
    answers, advice = said(tmp_path)
    assert (answers[1], answers[3]) == ("Nobody is named", hurt)
    assert "Nobody is named for the alarm at step 5" in advice


def test_a_state_says_which_of_two_branches_it_is_from(tmp_path):
    states = {}
    guarded(tmp_path, scaling(4, start=35), before_step=saving_in(tmp_path, states), action="watch")
    guarded(tmp_path, state=states[20], action="watch")
    assert said(tmp_path)[0][3] == "Undone"
    guarded(tmp_path, steps=5, state=states[40], action="watch")
    assert said(tmp_path)[0][3] == "Probably"
    guarded(tmp_path, scaling(4), 5, state=states[20], action="watch")
    assert said(tmp_path)[0][3] == "Possibly"


def test_a_refused_step_is_a_doubt_and_no_lost_record(tmp_path):
    guard = Guard(4, run_dir=tmp_path)
    play(guard, stream(4, 5))
    with pytest.raises(QuorumError):
        guard.step(next(stream(4, 1)) * math.nan)
    assert said(tmp_path)[0] == ["Possibly", "Not known", "Step 5", "Possibly"]
    play(guard, stream(4, 5))
    assert "refused" in write_report(tmp_path).answers["attacked"].detail
    assert said(tmp_path)[0][3] == "Not watched"
    guard.close()


@pytest.mark.parametrize(("factor", "steps", "spike"), [(-1e4, 4, 0), (-30, 1, 50)])
def test_a_burst_too_short_for_a_verdict_is_pointed_out(factor, steps, spike, tmp_path):
    def observe(guard, step):
        guard.observe(loss=1 + 0.01 * (step % 3) + spike * (step == 41))

    def burst(step, rows):
        rows[1] *= factor if 40 <= step < 40 + steps else 1

    guarded(tmp_path, burst, before_step=observe, action="watch")
    answers, advice = said(tmp_path)
    assert answers == ["Possibly", "Nobody is named", "Step 40", "Possibly"]
    assert "hardware of worker 1" in advice


def test_a_pardon_or_a_restart_does_not_make_unprotected_steps_safe(tmp_path):
    def pardon(guard, step):
        if step == 59:
            guard.pardon(4)

    guarded(
        tmp_path / "a",
        lambda step, rows: step < 30 and scaling(4)(step, rows),
        before_step=pardon,
        action="watch",
    )
    assert said(tmp_path / "a")[0][3] == "Possibly"
    guarded(tmp_path / "b", workers=2)
    guarded(tmp_path / "b", steps=2)
    answers, advice = said(tmp_path / "b")
    assert (answers[0], answers[3]) == ("Cannot tell", "Cannot tell")
    assert "Attempt 1 was not protected" in advice


@pytest.mark.parametrize(
    ("hosts", "who", "now"), [("acdb", "Worker 3", [3]), ("acde", "Worker 1 of attempt 1", [])]
)
def test_a_rank_that_is_another_machines_now_is_not_accused(hosts, who, now, tmp_path):
    for attempt, (names, events) in enumerate(
        [("abcd", [named(1, 0, 0), logs.step(0)]), (hosts, [logs.step(0)])]
    ):
        start = logs.start(summary=SUMMARY, seats=[[name, "cpu"] for name in names])
        logs.write(tmp_path, events, attempt=str(attempt), first=start)
    report = write_report(tmp_path)
    assert (report.answers["by_whom"].short, report.document()["named"]) == (who, now)


def test_a_running_job_is_reported_as_far_as_it_has_come(tmp_path):
    guard = Guard(5, run_dir=tmp_path)
    for steps, by_whom in (5, "Nobody is named"), (30, "Worker 2"):
        play(guard, stream(5, steps, seed=steps), scaling(2))
        report = write_report(tmp_path)
        assert (report.verification.status, report.answers["by_whom"].short) == ("running", by_whom)
        assert "Still running" in report.path.read_text()
    assert report.found.steps == 35
    guard.close()


def test_a_jobs_rollback_and_its_being_off_are_told(tmp_path, monkeypatch):
    rows = list(stream(3, 150, d=20))

    def work(group, folder, steps):
        job = Job(group, sizes=(20,), run_dir=folder, rule="mean", rollback=8, snapshot_every=20)
        for step in range(steps):
            job.step(rows[step] * (1 if step < 125 or group.rank() != 1 else -100))
        job.guard.close()

    run_ranks(3, lambda group: work(group, tmp_path / "on", 150))
    assert said(tmp_path / "on")[0] == [NAMED, "Worker 1", "Step 125", "Undone"]
    monkeypatch.setenv("GRADWARD_MODE", "off")
    run_ranks(3, lambda group: work(group, tmp_path / "off", 2))
    answers, advice = said(tmp_path / "off")
    assert answers[0] == "Cannot tell"
    assert "the guard was off" in advice
