import itertools
import json
import os
import shutil
import signal
import threading
from hashlib import sha256

import pytest

from gradward import ArtefactError
from gradward._base.signing import Signer
from gradward._evidence import verify
from gradward._evidence.audit.rotation import read
from tests.evidence.audit.logs import END, Job, begin, first_problem, forge, lines_of, put, step, steps, write

WRITER = """
import itertools, sys
from tests.evidence.audit.logs import begin, step
log = begin(sys.argv[1], attempt=sys.argv[2])
for number in itertools.count():
    log.append(step(number))
    print(number, flush=True)
"""


def test_every_record_that_append_returned_from_outlives_kill_9(tmp_path, python):
    total = 0
    for attempt in "ab":
        child = python(WRITER, tmp_path, attempt)
        child.stdout.readline()
        for _ in range(4):
            assert verify(tmp_path).status == "running"
        child.send_signal(signal.SIGKILL)
        total += 2 + len(child.communicate(timeout=30)[0].split())
        result = verify(tmp_path)
        assert (result.ok, result.status) == (True, "crashed")
        assert "a crash, not tampering" in result.summary
        assert result.logs[0].records >= total
    write(tmp_path, attempt="c")
    assert verify(tmp_path).status == "intact"


def states(folder, monkeypatch, work):
    """The folder before each call that changes it, and with half of each line: all that a kill can leave."""
    seen = []

    def look():
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        seen.extend([files] * (files not in seen))

    def watched(name, real):
        def call(*arguments, **options):
            look()
            if name == "write" and arguments[1].startswith(b'{"seq"'):
                return real(arguments[0], arguments[1][:150])
            return real(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("open", "write", "pwrite", "ftruncate"):
            patch.setattr(os, name, watched(name, getattr(os, name)))
        work()
    return seen


def restore(folder, files):
    shutil.rmtree(folder)
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)


def test_a_kill_at_any_moment_of_a_start_or_a_restart_is_a_crash(tmp_path, monkeypatch):
    signer, checked = Signer.fresh(), 0
    for first in states(tmp_path, monkeypatch, lambda: write(tmp_path, [], signer=signer)):
        restore(tmp_path, first)
        for second in states(tmp_path, monkeypatch, lambda: write(tmp_path, [], signer=signer, attempt="b")):
            restore(tmp_path, second)
            if any(second.values()):
                assert verify(tmp_path, [signer.public]).status in ("crashed", "intact"), second
            write(tmp_path, [], attempt="c", on_trouble=lambda *told: pytest.fail(str(told)))
            assert verify(tmp_path).status == "intact", second
            checked += 1
    assert checked > 50


@pytest.mark.parametrize("length", [1, 150, -2, -1])
@pytest.mark.parametrize("zeros", [0, 5000])
def test_half_a_last_line_is_a_crash_and_appending_resumes(tmp_path, length, zeros):
    log = begin(tmp_path)
    log.append(step(0))
    head = log.path.with_suffix(".head").read_bytes()
    log.close(END)
    *whole, last = lines_of(log.path)
    put(log.path, [*whole, half := last[:length] + bytes(zeros)])
    log.path.with_suffix(".head").write_bytes(head)
    result = verify(tmp_path)
    assert (result.ok, result.status, result.logs[0].records) == (True, "crashed", 2)
    assert "half a line" in result.notes[0]

    write(tmp_path, attempt="b")
    assert verify(tmp_path).status == "intact"
    dropped = list(read(log.path))[2]["data"]["found"]["dropped"]
    assert (dropped["bytes"], dropped["sha256"]) == (len(half), sha256(half).hexdigest())
    assert (tmp_path / dropped["file"]).read_bytes() == half


def test_a_head_that_lost_power_left_behind_is_no_alarm(tmp_path):
    log = begin(tmp_path)
    head = log.path.with_suffix(".head").read_bytes()
    for event in steps(20):
        log.append(event)
    log.close(END)
    log.path.with_suffix(".head").write_bytes(head)
    assert verify(tmp_path).logs[0].records == 22
    write(tmp_path, attempt="b")
    assert verify(tmp_path).status == "intact"


def test_verifying_beside_writers_that_keep_restarting_raises_no_alarm(tmp_path):
    def attempts():
        for number in range(15):
            job = Job(tmp_path, f"a{number}")
            logs = [begin(tmp_path, rank=rank, heads_dir=vault, **job.options(rank)) for rank in job.signers]
            for event, log in itertools.product(steps(10), logs):
                log.append(event)
            for log in logs:
                log.close(END)

    vault = tmp_path / "vault"
    Job(tmp_path).write_all(heads_dir=vault)
    thread = threading.Thread(target=attempts)
    thread.start()
    results = []
    while thread.is_alive() or not results:
        results.append(verify(tmp_path, heads=[vault]))
    assert [result.problems for result in results if not result.ok] == []
    assert verify(tmp_path).logs[0].records == 10 + 15 * 12


def test_a_head_read_while_it_is_written_is_read_again(tmp_path, monkeypatch):
    log = begin(tmp_path)
    old = log.path.with_suffix(".head").read_bytes()
    log.append(step(0))
    torn, real = [old[:256]] * 3, os.pread

    def pread(*arguments):
        data = real(*arguments)
        return torn.pop() + data[256:] if torn and data.startswith(b'{"format"') else data

    monkeypatch.setattr(os, "pread", pread)
    assert (verify(tmp_path).status, torn) == ("running", [])
    log.close(END)


def test_opening_reads_only_the_ends_of_a_log(tmp_path):
    log = write(tmp_path)
    rows = lines_of(log)
    with log.open("r+b") as file:
        file.seek(2**40)  # A hole, which would take many minutes to read.
        file.write(b"\n" + rows[-1])
    begin(tmp_path, attempt="b").close(END)
    with log.open("rb") as file:
        file.seek(-2000, os.SEEK_END)
        assert json.loads(file.readlines()[-1])["seq"] == 11
    log.unlink()


def test_a_restart_does_not_hide_an_edit(tmp_path):
    rows = lines_of(log := write(tmp_path))
    put(log, [*rows[:3], rows[3].replace(b"0.25", b"0.26"), *rows[4:]])
    write(tmp_path, attempt="b")
    assert first_problem(verify(tmp_path)) == ("edited", 3)


@pytest.mark.parametrize("suffix", [".jsonl", ".head"])
@pytest.mark.parametrize("plant", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("precious")])
def test_a_job_restarts_past_something_else_in_a_files_place(tmp_path, suffix, plant):
    (tmp_path / "precious").write_text("mine")
    (path := write(tmp_path).with_suffix(suffix)).unlink()
    plant(path)
    assert verify(tmp_path).status == "tampered"
    write(tmp_path, attempt="b")
    assert verify(tmp_path).status == "tampered"
    assert (tmp_path / "precious").read_text() == "mine"
    assert list(tmp_path.glob(f"{path.name}.found-*"))


@pytest.mark.parametrize("where", ["log", "head"])
def test_a_newer_format_is_refused_and_left_as_it_is(tmp_path, where):
    rows = lines_of(log := write(tmp_path, signer=(signer := Signer.fresh())))
    if where == "log":
        forge(log, [rows[0].replace(b'"version":1', b'"version":2'), *rows[1:]], signer)
    else:
        log.with_suffix(".head").write_text('{"format":"gradward-head","version":2,"other":"things"}')
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ArtefactError, match=r"version 2.*Upgrade"):
        begin(tmp_path, attempt="b")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    result = verify(tmp_path)
    assert (result.status, first_problem(result)[0]) == ("incomplete", "version")


@pytest.mark.parametrize("suffix", [".jsonl", ".head"])
def test_an_edited_version_number_is_tampering_and_stops_no_job(tmp_path, suffix):
    path = write(tmp_path).with_suffix(suffix)
    path.write_bytes(path.read_bytes().replace(b'"version":1', b'"version":2'))
    assert verify(tmp_path).status == "tampered"
    write(tmp_path, attempt="b")
    assert verify(tmp_path).status == "tampered"
