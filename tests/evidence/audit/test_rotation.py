"""Rotation by logrotate and by hand, and what deleting the older files can and cannot hide."""

import bz2
import gzip
import lzma
import os
import shutil
import subprocess

import pytest

from gradward import Event
from gradward._base.signing import Signer
from gradward._evidence import verify
from gradward._evidence.audit import files, log as audit_log
from gradward._evidence.audit.rotation import read
from tests.evidence.audit.logs import (
    END,
    Job,
    begin,
    first_problem,
    lines_of,
    put,
    step,
    steps,
    wait_for,
    write,
)
from tests.tools import need

NAMED = Event("named", 3, "Worker 1 was named.", (1,))
NOTE = Event("checkpoint", 4, "Saved.")


def logrotate(run, *directives):
    need("logrotate")
    program = shutil.which("logrotate") or shutil.which("logrotate", path="/usr/sbin")
    (config := run.with_name("rotate.conf")).write_text(
        "\n".join([f"{run}/audit*.jsonl {{", *directives, "}"])
    )
    config.chmod(0o644)
    subprocess.run([program, "--force", "--state", run.with_name("state"), config], check=True, timeout=60)


def rotate(log, number=1):
    log.rename(older := log.with_name(f"{log.name}.{number}"))
    return older


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("how", "kind"),
    [("create", "log_rotated"), ("nocreate", "log_rotated"), ("copytruncate", "log_truncated")],
)
def test_logrotate_bounds_a_running_log_and_loses_no_verdict(run, tmp_path, how, kind):
    told, vault = [], tmp_path / "vault"
    log = begin(run, heads_dir=vault, on_trouble=lambda kind, _: told.append(kind))
    for event in [*steps(4), NAMED]:
        log.append(event)
    for turn in range(4):
        logrotate(run, "rotate 2", how)
        for event in step(4 + turn), NOTE:
            log.append(event)
        assert verify(run, heads=[vault]).status == ("running" if turn < 2 else "incomplete")
    log.close(END)
    assert told == [kind] * 4
    assert [b"\0" in path.read_bytes() for path in run.glob("audit.jsonl*")] == [False] * 3
    assert "rotated away" in verify(run).problems[0].message
    result = verify(run, heads=[vault], allow_missing=True)
    assert (result.ok, result.authenticated, result.verdict) == (True, True, "incomplete")
    assert [record["kind"] for record in read(log.path)][:3] == ["start", "named", "continued"]


def test_the_files_end_to_end_are_the_whole_log(run, tmp_path):
    log = begin(run)
    older = rotate(log.path, 20270115)
    log.append(NAMED)
    log.close(END)
    put(log.path, lines_of(older) + lines_of(log.path))
    older.unlink()
    assert verify(run).status == "intact"


@pytest.mark.parametrize("damage", ["emptied", "deleted", "cut", "appended to", "replaced"])
def test_damage_to_a_running_log_is_an_event_and_leaves_no_zeros(run, tmp_path, monkeypatch, damage):
    monkeypatch.setattr(audit_log, "SYNC_EVERY", 0.01)
    told = []
    log = begin(run, on_trouble=lambda kind, _: told.append(kind))
    for event in steps(5):
        log.append(event)
    if damage == "deleted":
        log.path.unlink()
    elif damage == "replaced":
        write(tmp_path / "other").replace(log.path)
    elif damage == "appended to":
        with log.path.open("ab") as file:
            file.write(b"{}\n")
    else:
        os.truncate(log.path, 0 if damage == "emptied" else 1000)
    wait_for(lambda: told)
    log.append(NAMED)
    log.close(END)
    assert (told, b"\0" in log.path.read_bytes()) == (["log_truncated"], False)
    assert verify(run).status == ("incomplete" if damage in ("emptied", "deleted") else "tampered")
    assert [record["kind"] for record in read(log.path)][-2:] == ["named", "end"]


def test_a_truncation_in_the_instant_before_a_write_loses_only_what_it_cut(run, monkeypatch):
    def append(descriptor, data):
        monkeypatch.undo()
        os.truncate(log.path, 0)
        files.append(descriptor, data)

    log = begin(run, on_trouble=lambda *_: None)
    log.append(step(0))
    put(run / "audit.jsonl.1", lines_of(log.path))
    log.append(step(1))
    monkeypatch.setattr(files, "append", append)
    log.append(step(2))
    log.close(END)
    assert "records 2 to 2 are in no file" in verify(run).problems[0].message
    assert verify(run, allow_missing=True).ok
    assert [record["step"] for record in read(log.path) if record["kind"] == "step"] == [0, 2]


@pytest.mark.parametrize("how", ["create", "nocreate", "copytruncate"])
def test_a_job_restarts_on_a_log_that_was_rotated_meanwhile(run, tmp_path, how):
    options = {"heads_dir": tmp_path / "vault", "on_trouble": lambda *told: pytest.fail(str(told))}
    write(run, **options)
    logrotate(run, "rotate 2", how)
    for attempt in "bc":
        assert verify(run, heads=[tmp_path / "vault"]).verdict == "intact"
        write(run, attempt=attempt, **options)
    assert verify(run).logs[0].records == 30
    (run / "audit.jsonl.1").unlink()
    assert verify(run, heads=[tmp_path / "vault"]).status == "incomplete"
    assert verify(run, heads=[tmp_path / "vault"], allow_missing=True).ok


def test_a_compressed_log_is_incomplete_until_it_is_unpacked(run):
    write(run)
    logrotate(run, "rotate 2", "create", "compress")
    result = verify(run, allow_missing=True)
    assert (result.status, "Unpack" in result.problems[0].message) == ("incomplete", True)
    subprocess.run(["gunzip", run / "audit.jsonl.1.gz"], check=True, timeout=60)
    assert verify(run).status == "intact"


def test_writers_that_rotate_at_different_steps_agree(run):
    job = Job(run)
    for rank in job.signers:
        log = begin(run, rank=rank, on_trouble=lambda *_: None, **job.options(rank))
        for event in steps(8):
            if event.step == rank + 1:
                rotate(log.path)
                log.append(NOTE, shared=False)
            log.append(event)
        log.close(END)
    assert verify(run).status == "intact"
    for path in run.glob("*.1"):
        path.unlink()
    assert verify(run, allow_missing=True).ok


def rotated_once(run, **options):
    log = begin(run, on_trouble=lambda *_: None, **options)
    for event in steps(4):
        log.append(event)
    older = rotate(log.path)
    log.append(NAMED)
    log.close(END)
    return older, log.path


def test_an_edit_in_an_older_file_or_in_what_a_new_one_repeats_is_tampering(run):
    older, log = rotated_once(run)
    older.write_bytes(older.read_bytes().replace(b"0.25", b"0.26"))
    assert first_problem(verify(run, allow_missing=True)) == ("edited", 1)
    older.unlink()
    log.write_bytes(log.read_bytes().replace(b"Guarding 4", b"Guarding 5"))
    assert verify(run, allow_missing=True).status == "tampered"


@pytest.mark.parametrize("token", ["a", "z"])
def test_a_forged_log_cannot_pass_as_the_rest_of_a_rotated_one(run, tmp_path, token):
    write(run, [], signer=(signer := Signer.fresh()), heads_dir=tmp_path / "vault")
    shutil.rmtree(run)
    rotated_once(run, attempt=token)[0].unlink()
    assert verify(run, heads=[tmp_path / "vault"], allow_missing=True).status == "tampered"
    assert verify(run, [signer.public], allow_missing=True).status == "tampered"


@pytest.mark.parametrize("packer", [gzip, bz2, lzma])
def test_a_job_restarts_on_a_log_that_was_compressed_meanwhile(run, tmp_path, packer):
    options = {"heads_dir": tmp_path / "vault", "on_trouble": lambda *told: pytest.fail(str(told))}
    suffix, plain = {gzip: "gz", bz2: "bz2", lzma: "xz"}[packer], {}
    for number, attempt in enumerate("ab"):
        older = rotate(write(run, attempt=attempt, **options), number)
        plain[older] = older.read_bytes()
        older.with_name(f"{older.name}.{suffix}").write_bytes(packer.compress(plain[older]))
        older.unlink()
    (run / f"audit.jsonl.7.{suffix}").write_bytes(b"damaged")
    write(run, attempt="c", **options)
    assert verify(run, heads=[tmp_path / "vault"], allow_missing=True).ok
    for path, content in plain.items():
        path.write_bytes(content)
    result = verify(run, heads=[tmp_path / "vault"])
    assert (result.verdict, result.logs[0].records) == ("intact", 30)


def test_a_restart_still_records_that_a_compressed_log_was_cut(run):
    log = write(run)
    (run / "audit.jsonl.1.gz").write_bytes(gzip.compress(b"".join(lines_of(log)[:-1])))
    log.unlink()
    write(run, attempt="b")
    assert verify(run, allow_missing=True).status == "tampered"
