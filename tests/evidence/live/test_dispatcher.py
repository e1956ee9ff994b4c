"""No receiver stalls the sender, another receiver or the exit."""

import functools
import socket
import subprocess
import sys
import textwrap
import threading
import weakref

import pytest

from gradward import ConfigError, Event, live
from gradward._evidence import Dispatcher
from gradward._evidence.live import channel
from gradward._evidence.live.receiver import Callback, QueuedEvent
from tests.evidence.live.samples import ALONE, DEADLINE, named, rank, scrape, start, step, until
from tests.evidence.live.servers import Hook
from tests.ports import free_port


@pytest.fixture
def gate():
    """What a hung receiver waits for."""
    yield (gate := threading.Event())
    gate.set()


def run_script(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.check_output(command, text=True, timeout=DEADLINE)


def test_a_callback_on_any_rank_gets_all_but_the_steps_in_order(dispatch, troubles):
    heard, events = [], [start(), step(0), Event("metric", 1, ""), Event("new_kind", 1, ""), named()]
    dispatcher = dispatch(heard.append, *events, place=rank(7))
    assert not dispatcher.wants_steps
    dispatcher.close(DEADLINE)
    dispatcher.close(DEADLINE)
    dispatcher.send(named())
    assert heard == [events[0], *events[2:]]
    assert not troubles


def test_a_rank_opens_only_what_it_should_run(dispatch, tmp_path):
    port, folder = free_port(), tmp_path / "tb"
    listeners = [live.Prometheus(port), live.TensorBoard(folder)]
    assert not dispatch(listeners, place=rank(1, writes_log=True)).wants_steps
    assert dispatch(listeners, place=rank(8, first_on_host=True)).wants_steps
    assert scrape(port)
    assert not folder.exists()


def test_what_was_opened_is_closed_if_a_later_listener_cannot_be(dispatch, tmp_path):
    port = free_port()
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"TensorBoard.* cannot write there: Not a directory"):
        dispatch([live.Prometheus(port), live.TensorBoard(tmp_path / "file" / "tb")])
    socket.create_server(("127.0.0.1", port)).close()


def test_closing_ends_every_thread(deliver, keep, tmp_path):
    hook = keep(Hook().listen())
    before = set(threading.enumerate())
    deliver(
        [print, live.Prometheus(free_port()), live.TensorBoard(tmp_path), live.Webhook(hook.url)], start()
    )
    assert until(lambda: set(threading.enumerate()) <= before)


def test_many_threads_may_send(dispatch):
    heard = []
    dispatcher = dispatch(heard.append)
    batches = [[named(worker, at) for at in range(200)] for worker in range(4)]
    threads = [threading.Thread(target=lambda b=batch: [*map(dispatcher.send, b)]) for batch in batches]
    for action in (threading.Thread.start, lambda thread: thread.join(DEADLINE)):
        for thread in threads:
            action(thread)
    dispatcher.close(DEADLINE)
    assert [[event for event in heard if event.workers == (worker,)] for worker in range(4)] == batches


def test_a_hung_receiver_holds_up_nobody_and_keeps_a_bounded_queue(dispatch, troubles, gate):
    port, alive, count = free_port(), weakref.WeakSet(), 3 * channel.CAPACITY

    def hang(event):
        gate.wait()

    dispatcher = dispatch(hang)
    for at in range(count):
        alive.add(event := named(at=at))
        dispatcher.send(event)
    assert len(alive) <= channel.CAPACITY + 1
    until(lambda: troubles)
    dispatcher.close(1)
    assert len(alive) <= 2
    until(lambda: troubles[1:])
    full, late = troubles
    assert "hang does not keep up" in full
    assert f"Events that it has missed: {count}." in late

    heard = []
    dispatcher = dispatch([hang, heard.append, live.Prometheus(port)], named())
    until(lambda: heard)
    dispatcher.close(0.05)
    socket.create_server(("127.0.0.1", port)).close()


def test_steps_and_routine_events_do_not_crowd_out_an_alert(gate):
    heard, reports, flood = [], [], 2 * channel.CAPACITY
    queue = channel.Channel(Callback(lambda event: gate.wait() and heard.append(event.kind)), reports.append)
    for event in [step(0), Event("metric", 0, "")] * flood + [named(), Event("end", 0, "")]:
        queue.put(QueuedEvent(event, 0.0, 0))
    gate.set()
    until(lambda: "end" in heard)
    queue.finish()
    assert heard == ["step", "metric"] * channel.CAPACITY + ["named", "end"]
    assert (queue.dropped, len(reports)) == (flood, 1)


@pytest.mark.parametrize("error", [ValueError("no\nluck"), SystemExit(3)])
def test_a_raising_callback_is_reported_once_and_still_called(error, dispatch, troubles):
    port, heard = free_port(), []

    def fail(token, event):
        heard.append(event)
        raise error

    dispatcher = dispatch([functools.partial(fail, "SECRET"), live.Prometheus(port)], *[named()] * 20)
    until(lambda: scrape(port)["gradward_dropped_events_total", "callback partial"] == len(heard) == 20)
    dispatcher.close(DEADLINE)
    (message,) = troubles
    assert f"callback partial failed: {error!r}" in message
    assert "SECRET" not in message


def test_trouble_that_lasts_is_reported_again_in_time(deliver, troubles, monkeypatch):
    monkeypatch.setattr(channel, "_SILENCE", 0)
    deliver(lambda event: 1 / 0, named(), named())
    assert len(troubles) == 2


def test_reports_that_are_sent_on_do_not_loop():
    reports, calls = [], []

    def on_trouble(kind, message):
        reports.append(message)
        dispatcher.send(Event(kind, 0, message))

    dispatcher = Dispatcher([lambda event: calls.append(event) + 1] * 2, ALONE, on_trouble)
    dispatcher.send(named())
    until(lambda: len(calls) == 6)
    dispatcher.close(DEADLINE)
    assert (len(reports), len(calls)) == (2, 6)


def test_a_hung_report_stalls_neither_sending_nor_closing(gate):
    reporting = threading.Event()
    dispatcher = Dispatcher([lambda event: gate.wait()], ALONE, lambda *_: reporting.set() or gate.wait())
    for _ in range(2 * channel.CAPACITY):
        dispatcher.send(named())
    assert reporting.wait(DEADLINE)
    dispatcher.close(0.05)


def test_a_callback_may_close_the_guard(dispatch, troubles):
    closed = threading.Event()
    dispatcher = dispatch(lambda event: dispatcher.close(10 * DEADLINE) or closed.set())
    dispatcher.send(named())
    assert closed.wait(DEADLINE)
    assert not troubles


def test_a_hung_receiver_does_not_hang_the_exit():
    code = """
        import threading, gradward, gradward._evidence as area
        hung = threading.Event()
        place = area.RankInfo("a", None, "h", True, True, True, None)
        dispatcher = area.Dispatcher([lambda event: hung.set() or threading.Event().wait()], place, print)
        dispatcher.send(gradward.Event("named", 0, ""))
        print(hung.wait())
    """
    assert run_script(code) == "True\n"


def test_a_forked_child_keeps_no_port_and_sends_nothing(tmp_path):
    code = """
        import os, socket, sys, psutil, gradward, gradward._evidence as area
        from gradward.live import Prometheus, TensorBoard

        def held():
            me = psutil.Process()
            return len(me.net_connections()), sum("tfevents" in file.path for file in me.open_files())

        address = ("127.0.0.1", int(sys.argv[1]))
        place = area.RankInfo("a", None, "h", True, True, True, None)
        listeners = [Prometheus(address[1]), TensorBoard(sys.argv[2]), lambda event: print(event.message)]
        dispatcher = area.Dispatcher(listeners, place, print)
        if os.fork() == 0:
            dispatcher.send(gradward.Event("named", 0, "from the child"))
            dispatcher.close(1000)
            print(held(), dispatcher.wants_steps)
            sys.exit()
        os.wait()
        print(held(), dispatcher.wants_steps)
        socket.create_connection(address).close()
        dispatcher.send(gradward.Event("named", 0, "from the parent"))
        dispatcher.close(1000)
    """
    assert run_script(code, free_port(), tmp_path) == "(0, 0) False\n(1, 1) True\nfrom the parent\n"
