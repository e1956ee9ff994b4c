"""From a guard's steps to every kind of receiver."""

import logging
import threading

from gradward import Guard, live
from gradward._core.guard import recorder
from tests.distributed.jobs.jobs import Job
from tests.evidence.live.samples import DEADLINE, scalars, scrape, until
from tests.evidence.live.servers import CountedOctets, Hook, Server, datagrams, parsed
from tests.ports import free_port
from tests.ranks import run_ranks
from tests.streams import play, scaling, stream

STEPS = 30


def test_a_verdict_reaches_every_receiver(keep, tmp_path, caplog):
    hook, udp, port, heard = keep(Hook().listen()), keep(datagrams()), free_port(), []
    listeners = [
        heard.append,
        live.Prometheus(port),
        live.TensorBoard(tmp_path),
        live.Webhook(hook.url),
        live.Syslog(f"127.0.0.1:{udp.getsockname()[1]}"),
    ]
    guard = keep(Guard(list("abcde"), on_event=listeners))
    guard.observe(loss=2.5, metric=0.75)
    play(guard, stream(5, STEPS), scaling(3))
    guard.pardon("d")  # Unlike a step, this wakes the receivers at once.
    metrics = until(lambda: (now := scrape(port))["gradward_events_total", "pardoned"] and now)
    guard.close()

    kinds = [event.kind for event in heard]
    alerts = [*["outlier"] * 4, "left_out", "named", "pardoned", "end"]
    assert kinds == ["start", "joined", "metric", *alerts]
    verdict = heard[-3]
    assert (logging.WARNING, verdict) in [(each.levelno, each.event) for each in caplog.records]
    assert [metrics[f"gradward_{name}",] for name in ("steps_total", "loss", "metric")] == [STEPS, 2.5, 0.75]
    assert metrics["gradward_worker_left_out_total", "d"] == STEPS
    curves = scalars(tmp_path)
    assert [at for at, _ in curves["gradient_norm"]] == list(range(STEPS))
    assert [at for at, _ in curves["gradient_variance"]] == [1, 11, 21]
    assert [alert["kind"] for alert in hook.received] == ["start", *alerts]
    assert (hook.received[-3]["message"], hook.received[-3]["data"]["worker"]) == (verdict.message, "d")
    assert [parsed(udp.recv(4096))["id"] for _ in hook.received] == [alert["id"] for alert in hook.received]


def test_steps_go_on_while_every_receiver_hangs_or_is_dead(keep, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "_DRAIN_SECONDS", 0.05)
    silent, dead = keep(Hook(None).listen()), keep(Server(CountedOctets))
    gate, entered, returned = threading.Event(), threading.Event(), []

    def hang(event):
        entered.set()
        returned.append(gate.wait(DEADLINE))

    listeners = [hang, live.Webhook(silent.url, timeout=300), live.Syslog(f"tcp://127.0.0.1:{dead.port}")]
    guard = Guard(5, on_event=listeners)
    until(lambda: entered.is_set() and silent.requests)
    play(guard, stream(5, STEPS), scaling(3))
    guard.close()
    assert (list(guard.named), returned, len(silent.requests)) == ([3], [], 1)
    gate.set()
    until(lambda: sum(each.event.kind == "receiver_failed" for each in caplog.records) == 3)


def test_in_a_job_three_ranks_send_copies_and_all_call_back(keep, tmp_path):
    hook, rows = keep(Hook().listen()), list(stream(5, STEPS, d=100))
    for each in rows:
        each[0] *= -100
    shared = [live.Webhook(hook.url), live.Prometheus(free_port()), live.TensorBoard(tmp_path)]

    def work(group):
        heard = []
        job = Job(group, sizes=(100,), on_event=[heard.append, *shared])
        job.run(rows)
        job.guard.close()
        return [event.workers for event in heard if event.kind == "named"]

    assert run_ranks(5, work) == [[(0,)]] * 5
    copies = [alert for alert in hook.received if alert["kind"] == "named"]
    assert sorted(alert["sender"]["worker"] for alert in copies) == [0, 1, 3]
    assert len({alert["id"] for alert in copies}) == len(list(tmp_path.iterdir())) == 1
