import os
import shutil
import threading

import pytest

from gradward import ConfigError, Event
from gradward._base.signing import Signer, write_pair
from gradward._evidence import verify
from gradward._evidence.audit import log as audit_log
from tests.evidence.audit.logs import END, Job, begin, first_problem, step, steps, wait_for, write


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def vault(tmp_path):
    return tmp_path / "vault"


@pytest.mark.parametrize("form", ["folder", "file", "copy", "mailed"])
def test_a_rollback_of_log_and_head_together_is_caught(run, vault, tmp_path, form):
    log = write(run, closed=True, heads_dir=vault)
    kept = {"folder": vault, "file": vault / "audit.heads"}.get(form, tmp_path / "note.txt")
    older = begin(run, attempt="b", heads_dir=vault)
    shutil.copytree(run, tmp_path / "old")
    older.append(step(0))
    older.close(END)
    head = log.with_suffix(".head").read_bytes()
    (tmp_path / "note.txt").write_bytes(head if form == "copy" else b"\xef\xbb\xbf" + head.strip() + b"\r\n")

    result = verify(run, heads=[kept])
    assert (result.status, result.notes) == ("intact", ())
    assert result.heads_checked >= 1
    assert verify(tmp_path / "old").ok
    assert first_problem(verify(tmp_path / "old", heads=[kept])) == ("truncated", 11)


@pytest.mark.parametrize(
    ("same_key", "attempt", "kind"),
    [(True, "a", "rewritten"), (False, "a", "head"), (False, "z", "replaced")],
)
def test_a_complete_rewrite_is_caught(run, vault, same_key, attempt, kind):
    write(run, signer=(signer := Signer.fresh()), heads_dir=vault)
    shutil.rmtree(run)
    write(run, steps(9)[1:], signer=signer if same_key else Signer.fresh(), attempt=attempt)
    assert verify(run).ok
    result = verify(run, heads=[vault])
    assert (result.status, first_problem(result)[0]) == ("tampered", kind)


@pytest.mark.parametrize("allow_missing", [False, True])
@pytest.mark.parametrize("token", ["a", "z"])
@pytest.mark.parametrize("ranks", [(0, 2, 4), (0,), (1, 3), (None,)])
def test_a_fresh_log_in_place_of_a_jobs_is_tampering_under_any_name(run, vault, ranks, token, allow_missing):
    Job(run).write_all(heads_dir=vault)
    shutil.rmtree(run)
    Job(run, token, ranks).write_all()
    assert verify(run, allow_missing=allow_missing).verdict == "unauthenticated"
    assert verify(run, heads=[vault], allow_missing=allow_missing).status == "tampered"


def test_allow_missing_excuses_neither_a_replaced_log_nor_a_lost_attempt(run, vault, tmp_path):
    job = Job(run).write_all(heads_dir=vault)
    old = shutil.copytree(run, tmp_path / "old")
    Job(run, "b").write_all(heads_dir=vault)
    assert verify(old, heads=[vault], allow_missing=True).status == "tampered"
    job.erase(2)
    assert verify(run, heads=[vault], allow_missing=True).verdict == "incomplete"
    Job(run, "z", ranks=(2,)).write_all()
    assert verify(run, heads=[vault], allow_missing=True).status == "tampered"


def test_heads_authenticate_only_the_attempts_that_they_cover(run, vault):
    write(run)
    assert verify(run, heads=[run]).verdict == "unauthenticated"
    write(run, attempt="b", heads_dir=vault)
    assert verify(run, heads=[vault]).verdict == "intact"
    write(run, attempt="added")
    assert verify(run, heads=[vault]).verdict == "unauthenticated"


def test_an_emptied_folder_fails_against_kept_heads(run, vault):
    write(run, heads_dir=vault)
    for path in run.iterdir():
        path.unlink()
    assert first_problem(verify(run, heads=[vault])) == ("missing", None)
    assert not verify(run, heads=[vault], allow_missing=True).ok


def test_a_verdict_is_vouched_for_while_the_job_runs(run, vault, monkeypatch):
    monkeypatch.setattr(audit_log, "SYNC_EVERY", 600)
    log = begin(run, heads_dir=vault)
    log.append(Event("named", 0, "Worker 1 was named.", (1,)))
    wait_for(
        lambda: (vault / "audit.heads").exists() and '"records":2' in (vault / "audit.heads").read_text()
    )
    assert verify(run, heads=[vault]).status == "running"
    log.close(END)


def test_half_a_kept_head_or_a_forged_one_is_noted_and_accuses_nobody(run, vault):
    write(run, heads_dir=vault)
    kept = (vault / "audit.heads").read_bytes()
    (vault / "audit.heads").write_bytes(
        kept + kept[-512:].replace(b'"records":10', b'"records":99') + kept[:99]
    )
    write(run, attempt="b", heads_dir=vault)
    result = verify(run, heads=[vault])
    assert result.ok
    assert "2 lines are no signed head" in result.notes[0]


@pytest.mark.parametrize("dead", [False, True])
def test_a_heads_dir_that_fails_or_hangs_is_told_once_and_stalls_nothing(run, vault, monkeypatch, dead):
    if dead:
        monkeypatch.setattr(audit_log, "CLOSE_WITHIN", 0.5)
        vault.mkdir()
        os.mkfifo(vault / "audit.heads")  # Opening it waits, as on a dead mount.
    else:
        vault.touch()
    told = []
    write(run, heads_dir=vault, on_trouble=lambda *trouble: told.append(trouble))
    assert [kind for kind, _ in told] == ["heads_failed"]
    assert str(vault) in told[0][1]
    assert verify(run).status == "intact"
    if dead:
        reader = os.open(vault / "audit.heads", os.O_RDONLY | os.O_NONBLOCK)
        wait_for(lambda: all(thread.name != "gradward-heads" for thread in threading.enumerate()))
        os.close(reader)


@pytest.mark.parametrize("make", [lambda _: None, os.mkdir, os.mkfifo, lambda path: path.write_text("hello")])
def test_a_path_without_heads_is_the_callers_mistake(run, vault, make):
    write(run)
    make(vault)
    with pytest.raises(ConfigError, match="Cannot read heads from"):
        verify(run, heads=[vault])


@pytest.mark.parametrize("what", ["heads", "keys"])
def test_a_key_or_head_that_a_forger_could_replace_too_authenticates_nothing(run, tmp_path, what):
    (inside := run / "proof").mkdir(parents=True)
    write_pair(inside / "key")
    write(run, signer=Signer.load(inside / "key"), heads_dir=inside)
    outside = shutil.copytree(inside, tmp_path / "copy")
    (link_in := tmp_path / "in").symlink_to(inside)
    (link_out := run / "out").symlink_to(outside)
    for place in inside, link_in, link_out, outside:
        result = verify(run, **{what: [place / "key.pub" if what == "keys" else place]})
        assert result.verdict == ("intact" if place == outside else "unauthenticated")
        assert ("inside the run's folder" in result.summary) == (place != outside)
