"""The metrics, as a scraper reads them."""

import contextlib
import math
import re
import socket
import time
from pathlib import Path

import psutil
import pytest

from gradward import ConfigError, Event, live
from gradward._evidence.live import prometheus
from tests.evidence.live.samples import DEADLINE, HOSTILE, named, scrape, start, step, until
from tests.ports import free_port

ROOT = Path(__file__).parents[3]
EVERYTHING = [
    start(),
    step(0, (4,), loss=2.5, lr=0.1, mean=-0.5, variance=4.0),
    named(3),
    step(1, (3, 4), norm=math.inf),
    Event("metric", 2, "", data={"value": 0.9}),
]


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def after(dispatch, port):
    """The metrics once these further events have been taken."""
    dispatcher, marks = dispatch(live.Prometheus(port)), []

    def after(*events):
        marks.append(Event("mark", 0, ""))
        for event in (*events, marks[-1]):
            dispatcher.send(event)
        until(lambda: scrape(port).get(("gradward_events_total", "mark")) == len(marks))
        return {(name.removeprefix("gradward_"), *rest): v for (name, *rest), v in scrape(port).items()}

    return after


def of(metrics, name):
    return {key[1]: value for key, value in metrics.items() if key[0] == name}


def test_the_figures(after):
    began, metrics = time.time(), after(*EVERYTHING)
    assert began <= metrics.pop(("last_step_timestamp_seconds",)) <= time.time()
    assert {key[0]: value for key, value in metrics.items() if len(key) == 1} == {
        **{"workers": 5, "named_workers": 1, "tolerance": 2, "tolerance_left": 1, "audit_log_failing": 0},
        **{"step": 1, "steps_total": 2, "loss": 2.5, "learning_rate": 0.1, "metric": 0.9},
        **{"gradient_norm": math.inf, "gradient_spread": 0.25, "gradient_mean": -0.5, "gradient_variance": 4},
    }
    assert metrics["info", "exclude", "a77e", "local", "auto", "run-a", "", "0.1.0"] == 1
    assert of(metrics, "worker_named") == {"3": 1}
    assert of(metrics, "worker_left_out_total") == {"0": 0, "1": 0, "2": 0, "3": 1, "4": 2}
    assert of(metrics, "worker_distance_ratio") == {"0": 1, "1": 0.9, "2": 1.1, "4": 9.5}
    assert (metrics["events_total", "named"], metrics["events_total", "lost"]) == (1, 0)


def test_left_out_counts_only_gradients_that_an_update_went_without(after):
    metrics = after(
        start(), step(0, (3, 4), absent=[4]), step(0, (2,), **{"pass": 2}), step(1, range(5), skipped=True)
    )
    assert of(metrics, "worker_left_out_total") == {"0": 0, "1": 0, "2": 1, "3": 1, "4": 0}
    assert metrics["steps_total",] == 2


def test_verdicts_pardons_resumes_and_the_log_are_followed(after):
    def state(*events):
        metrics = after(*events)
        return set(of(metrics, "worker_named")), metrics["tolerance_left",], metrics["audit_log_failing",]

    assert state(start(), named(1), named(2), named(3)) == ({"1", "2", "3"}, 0, 0)
    assert state(Event("pardoned", 20, "", (1, 2)), Event("log_failed", 20, "")) == ({"3"}, 1, 1)
    assert state(Event("resumed", 5, "", (4,)), Event("log_recovered", 5, "")) == ({"4"}, 1, 0)
    assert state(Event("resumed", 0, "")) == (set(), 2, 0)


def test_a_lone_step_shows_without_a_further_event(dispatch, port):
    dispatch(live.Prometheus(port), step(7))
    assert until(lambda: scrape(port).get(("gradward_step",))) == 7


@pytest.mark.parametrize(("mode", "awaited"), [("local", True), ("off", False)])
def test_only_a_guard_that_is_on_can_look_stalled(mode, awaited, after):
    assert (("last_step_timestamp_seconds",) in after(start(mode=mode))) == awaited


def test_a_name_stays_a_label(after):
    names = [HOSTILE, 'x"} 1\ngradward_forged{a="b']
    metrics = after(start(names), *map(named, names))
    assert set(of(metrics, "worker_named")) == {HOSTILE.replace("\ud800", "\\ud800"), names[1]}
    assert not of(metrics, "forged")


def test_the_example_rules_use_only_what_is_served_and_kinds_that_start_at_zero(after):
    rules = (ROOT / "examples" / "alerts.yml").read_text()
    kinds = {kind for group in re.findall(r'kind=~?"(.*?)"', rules) for kind in group.split("|")}
    counters = of(after(start()), "events_total")
    assert len(kinds) > 5
    assert {kind: counters.get(kind) for kind in kinds} == dict.fromkeys(kinds, 0)
    assert {key[0] for key in after(named())} > set(re.findall(r"gradward_(\w+)", rules)) > {"tolerance"}


def test_the_manual_lists_exactly_what_is_served(after):
    listed = re.findall(r"`gradward_(\w+)", (ROOT / "docs" / "monitoring.md").read_text())
    assert set(listed) == {key[0] for key in after(*EVERYTHING)}


def test_it_listens_on_loopback_only(dispatch, port):
    dispatch(live.Prometheus(port))
    addresses = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert [address.ip for address in addresses if address.port == port] == ["127.0.0.1"]


def test_a_port_is_taken_until_its_guard_closes(dispatch, port):
    listener = live.Prometheus(port, host="localhost")
    for _ in range(3):
        dispatcher = dispatch(listener)
        assert scrape(port)
        with pytest.raises(ConfigError, match=rf"port={port}.*already in use.*Choose a free port"):
            dispatch(listener)
        dispatcher.close(0)


def test_silent_clients_are_limited_and_then_dismissed(dispatch, keep, port, monkeypatch):
    def connect():
        return keep(socket.create_connection(("127.0.0.1", port), DEADLINE))

    def scrapes():
        with contextlib.suppress(OSError):
            return scrape(port)

    monkeypatch.setattr(prometheus, "_CLIENT_TIMEOUT", 10 * DEADLINE)
    dispatch(live.Prometheus(port))
    silent = [connect() for _ in range(prometheus.MOST_CLIENTS)]
    assert connect().recv(1) == b""
    silent[0].close()
    until(scrapes)
    monkeypatch.setattr(prometheus, "_CLIENT_TIMEOUT", 0.01)
    silent[1].close()
    assert connect().recv(1) == b""
