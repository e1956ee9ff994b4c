import errno
import fcntl
import json
import math
import os
import signal
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from gradward import ConfigError, Event, Verdict
from gradward._evidence import verify
from gradward._evidence.audit import lines, locks
from gradward._evidence.audit.rotation import read
from tests.evidence.audit.logs import END, begin, lines_of, start, step, steps, wait_for, write


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(locks, "LOCK_TIMEOUT", 0.05)


@pytest.mark.parametrize("deleted", [None, ".head", ".jsonl"])
def test_a_second_writer_is_refused_until_the_first_closes(tmp_path, deleted):
    first = begin(tmp_path)
    if deleted:
        first.path.with_suffix(deleted).unlink()
    with pytest.raises(ConfigError, match=r"own run_dir, or close\(\)"):
        begin(tmp_path, attempt="b")
    first.append(step(0))
    first.close(END)
    write(tmp_path, attempt="c")
    assert verify(tmp_path).status == {None: "intact", ".head": "tampered", ".jsonl": "incomplete"}[deleted]


def test_writers_that_start_at_once_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LOCK_TIMEOUT", 60)
    threads = [threading.Thread(target=write, args=[tmp_path], kwargs={"attempt": name}) for name in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    result = verify(tmp_path)
    assert (result.status, result.logs[0].records) == ("intact", 40)


def test_without_locks_the_later_writer_takes_over_and_nothing_forks(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    told = []
    first = begin(tmp_path, on_trouble=lambda *trouble: told.append(trouble))
    first.append(step(0))
    write(tmp_path, attempt="b")
    first.append(step(1))
    first.close(END)
    assert [kind for kind, _ in told[:2]] == ["log_unlocked", "log_failed"]
    assert "Another writer" in told[1][1]
    result = verify(tmp_path, allow_missing=True)  # The first one's last records are lost.
    assert (result.status, result.logs[0].records) == ("intact", 12)


FORKS = """
import os, sys
from tests.evidence.audit.logs import END, begin, step
log = begin(sys.argv[1])
if os.fork() == 0:
    log.append(step(99))
    log.close(END)
    print("forked", flush=True)
    sys.stdin.read()
    os._exit(0)
log.append(step(0))
print("appended", flush=True)
sys.stdin.read()
"""


def test_a_forked_child_neither_writes_nor_keeps_the_lock(tmp_path, python):
    parent = python(FORKS, tmp_path)
    for _ in range(2):
        parent.stdout.readline()
    assert verify(tmp_path).status == "running"
    parent.kill()
    parent.wait(30)
    assert verify(tmp_path).status == "crashed"
    log = write(tmp_path, [], attempt="b")
    assert [(one["kind"], one["step"]) for one in read(log)][:3] == [("start", 0), ("step", 0), ("start", 0)]


def test_threads_share_a_log(tmp_path):
    log = begin(tmp_path)
    threads = [threading.Thread(target=lambda: [log.append(one) for one in steps(200)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    log.close(END)
    log.close(END)
    log.append(step(0))
    result = verify(tmp_path)
    assert (result.status, result.logs[0].records) == ("intact", 802)


@pytest.mark.parametrize("call", [1, 2])
@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("interrupts", [False, True])
def test_a_signal_handler_may_append_or_interrupt_during_a_write(
    tmp_path, monkeypatch, call, after, interrupts
):
    def handler(*_):
        log.append(step(1))
        if interrupts:
            raise KeyboardInterrupt

    def write(real, *arguments):
        calls.append(arguments)
        due = len(calls) == call
        count = 0 if due and not after else real(*arguments)
        if due:
            signal.raise_signal(signal.SIGUSR1)
        return count or real(*arguments)

    log, calls = begin(tmp_path), []
    for name in "write", "pwrite":
        monkeypatch.setattr(os, name, partial(write, getattr(os, name)))
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        log.append(step(0))
    except KeyboardInterrupt:
        pass
    finally:
        signal.signal(signal.SIGUSR1, before)
    log.close(END)
    assert verify(tmp_path).status == "intact"
    assert [record["step"] for record in read(log.path) if record["kind"] == "step"] == [0, 1]


def test_a_folder_that_cannot_be_made_is_the_callers_mistake(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"file/run/audit.jsonl: Not a directory. Give a run_dir"):
        begin(tmp_path / "file" / "run")


FULL = """
import json, os, resource, sys
from gradward import ConfigError, Event
from gradward._evidence.audit import backlog
from gradward._evidence import verify
from tests.evidence.audit.logs import END, begin, step

def limit(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))

def trouble(kind, message):
    told.append([kind, message])
    log.append(Event(kind, 0, message), shared=False)

told, folder, backlog.LIMIT = [], sys.argv[1], int(sys.argv[2])
log = begin(folder, on_trouble=trouble)
limit(log.path.stat().st_size + 1200)
for number in range(100):
    log.append(step(number))
    if number == 10:
        log.append(Event("named", 10, "Worker 1 was named.", (1,)))
during = [log.failing, verify(folder).status]
try:
    begin(folder + "/other", first=Event("start", 0, "x" * 9000))
except ConfigError as error:
    told.append(["refused", str(error)])
if sys.argv[3] == "freed":
    limit(resource.getrlimit(resource.RLIMIT_FSIZE)[1])
    log.append(step(100))
log.close(END)
print(json.dumps([told, during, log.failing]))
"""


def fill(python, folder, limit, then):
    told, during, failing = json.loads(python(FULL, folder, limit, then).communicate(timeout=60)[0])
    assert during == [True, "incomplete"]
    assert [kind for kind, _ in told] == [
        "log_failed",
        "refused",
        "log_failed" if failing else "log_recovered",
    ]
    assert f"{folder}/audit.jsonl: File too large. Raise the limit" in told[0][1]
    assert verify(folder / "other").status == "crashed"
    assert (folder / "audit.jsonl").read_bytes().endswith(b"\n")
    return told, list(read(folder / "audit.jsonl"))


def test_records_wait_out_a_full_disk(tmp_path, python):
    _, records = fill(python, tmp_path, 2**20, "freed")
    assert [one["step"] for one in records if one["kind"] == "step"] == list(range(101))
    assert verify(tmp_path).status == "intact"


def test_past_the_limit_steps_go_first_and_a_gap_counts_them(tmp_path, python):
    _, records = fill(python, tmp_path, 5000, "freed")
    kinds = [record["kind"] for record in records]
    assert [kind for kind in kinds if kind != "step"] == [
        "start",
        "gap",
        "log_failed",
        "named",
        "log_recovered",
        "end",
    ]
    gap = records[kinds.index("gap")]["data"]
    lost = sorted({*range(101)} - {one["step"] for one in records if one["kind"] == "step"})
    count = len(lost)
    assert gap == {"records": count, "steps": count, "shared": count, "first_step": 2, "last_step": lost[-1]}
    result = verify(tmp_path)
    assert result.status == "incomplete"
    assert f"{count} records lost" in result.problems[0].message


def test_closing_on_a_full_disk_says_what_is_lost(tmp_path, python):
    told, records = fill(python, tmp_path, 2**20, "still full")
    assert f"{104 - len(records)} records unwritten" in told[-1][1]
    assert "could not write its latest records" in verify(tmp_path).problems[0].message
    assert verify(tmp_path, allow_missing=True).status == "crashed"
    write(tmp_path, attempt="b")
    assert verify(tmp_path).status == "incomplete"


def test_no_space_left_is_told_once_with_the_fix(tmp_path, monkeypatch):
    def write(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    told = []
    log = begin(tmp_path, on_trouble=lambda *trouble: told.append(trouble))
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write)
        for event in steps(3):
            log.append(event)
    log.close(END)
    assert [kind for kind, _ in told] == ["log_failed", "log_recovered"]
    assert "No space left on device. Free some space on that disk. Training goes on." in told[0][1]
    assert verify(tmp_path).logs[0].records == 5


def test_a_sync_that_fails_is_told_and_one_that_hangs_holds_up_no_append(tmp_path, monkeypatch):
    def fdatasync(_):
        entered.set()
        answer.wait(30)
        raise OSError(errno.EIO, "Input/output error")

    told, entered, answer = [], threading.Event(), threading.Event()
    log = begin(tmp_path, on_trouble=lambda kind, _: told.append(kind))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fdatasync", fdatasync, raising=False)
        log.append(Event("named", 0, "Worker 1 was named.", (1,)))
        assert entered.wait(30)
        log.append(step(0))
        assert (told, len(lines_of(log.path))) == ([], 3)
        answer.set()
        wait_for(lambda: told)
    log.close(END)
    assert told == ["log_failed", "log_recovered"]


@pytest.mark.parametrize(
    ("suffix", "says"), [(".jsonl", "deleted or replaced"), (".head", "head was deleted")]
)
def test_a_file_deleted_under_its_writer_is_told_even_to_a_listener_that_raises(
    tmp_path, caplog, suffix, says
):
    log = begin(tmp_path, on_trouble=lambda *_: 1 / 0)
    log.path.with_suffix(suffix).unlink()
    log.close(END)
    assert says in caplog.text


class Unprintable:
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("kind", ["step", "named"])
def test_every_line_is_strict_json_whatever_the_event_holds(tmp_path, kind):
    name, loop = 'a\n"b"\0\x1b\u2028é😀', []
    loop.append(loop)
    given_and_written = [
        ([math.nan, math.inf, -math.inf, np.float32("nan")], ["NaN", "Infinity", "-Infinity", "NaN"]),
        ([name, "x\udc80"], [name, "x\\udc80"]),
        ([np.arange(2), np.int64(3), {4}, Path("p"), (5,)], [[0, 1], 3, [4], "p", [5]]),
        ({1: "a", "1": "b"}, {"1": "b"}),
        (loop, json.loads("[" * 30 + '"..."' + "]" * 30)),
    ]
    events = [Event(kind, 0, "", data={"value": given}) for given, _ in given_and_written]
    events += [Event(kind, 0, "", data={"value": one}) for one in (Unprintable(), "x" * lines.LONGEST_LINE)]
    verdict = Verdict(name, 1, 2, "nan", "it sent NaN", ("w",))
    log = write(tmp_path, [*events, Event(kind, np.int64(2), name, (name, np.int64(1)), {"v": verdict})])
    assert verify(tmp_path).status == "intact"
    records = [json.loads(row.decode("ascii"), parse_constant=pytest.fail) for row in lines_of(log)][1:-1]
    assert [record["data"]["value"] for record in records[:5]] == [one for _, one in given_and_written]
    assert [list(record["data"]) for record in records[5:7]] == [["omitted"]] * 2
    assert (records[-1]["workers"], records[-1]["data"]["v"]["worker"]) == ([name, 1], name)


def test_a_record_grows_in_proportion_to_the_workers(tmp_path):
    first = start(workers=list(range(4096)))
    rows = lines_of(write(tmp_path, [step(0, n) for n in (256, 4096)], first=first))
    assert len(rows[2]) < 16 * len(rows[1]) < 16 * 2560
