"""The collector may close a dropped guard on any thread, and a signal handler may run inside `append`.

A profile function stands in for both, and breaks in at each call and return in turn.
"""

import itertools
import sys
import threading
import time

import pytest

from gradward import Event
from gradward._evidence import verify
from gradward._evidence.audit import locks, log as audit_log
from gradward._evidence.audit.rotation import read
from tests.evidence.audit.logs import END, begin, step, wait_for

THREADS = ("gradward-audit", "gradward-heads")
NAMED = Event("named", 0, "Worker 1 was named.", (1,))


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr("gradward._evidence.audit.writer.sync_file", lambda _: None)
    monkeypatch.setattr(audit_log, "_SYNC_PAUSE", 0.001)
    monkeypatch.setattr(audit_log, "SYNC_EVERY", 0.001)
    monkeypatch.setattr(audit_log, "CLOSE_WITHIN", 20)


class BreakIn:
    """Calls `action` once, at the `moment`th event of the thread named `where` after it is set."""

    def __init__(self, where, moment):
        self.where, self.left, self.action = where, moment, None
        self.done = threading.Event()

    def __call__(self, *_):
        if self.action and threading.current_thread().name == self.where:
            self.left -= 1
            if self.left == -1:
                self.action()
                self.done.set()


def settled_kinds(log):
    wait_for(lambda: not locks.has_writer(log.path))
    assert verify(log.path.parent).status == "intact"
    return [record["kind"] for record in read(log.path)]


@pytest.mark.parametrize(("where", "moments"), [("gradward-audit", 100), ("gradward-heads", 80)])
def test_a_log_may_be_closed_at_any_moment_of_its_own_threads(tmp_path, caplog, where, moments):
    for moment in range(moments):
        threading.setprofile(intruder := BreakIn(where, moment))
        try:
            log = begin(tmp_path / str(moment), heads_dir=tmp_path / "vault")
        finally:
            threading.setprofile(None)
        intruder.action, deadline = lambda log=log: log.close(END), time.monotonic() + 10
        while not intruder.done.wait(0.001):
            assert time.monotonic() < deadline, moment
            log.append(NAMED)
        assert settled_kinds(log)[-1] == "end"
    wait_for(lambda: not any(thread.name in THREADS for thread in threading.enumerate()))
    assert caplog.messages == []


@pytest.mark.parametrize("closes", [False, True])
def test_a_log_may_be_appended_to_or_closed_at_any_moment_of_an_append(tmp_path, caplog, closes):
    for moment in itertools.count():
        log, intruder = begin(tmp_path / str(moment)), BreakIn(threading.current_thread().name, moment)
        intruder.action = lambda log=log: log.close(END) if closes else log.append(NAMED)
        began = time.monotonic()
        sys.setprofile(intruder)
        try:
            log.append(step(0))
        finally:
            sys.setprofile(None)
        assert time.monotonic() - began < 10, moment
        log.close(END)
        kinds = settled_kinds(log)
        if not intruder.done.is_set():
            break
        assert closes or sorted(kinds) == ["end", "named", "start", "step"]
    assert moment > 50
    assert caplog.messages == []
