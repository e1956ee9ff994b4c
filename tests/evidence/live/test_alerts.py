"""Who sends which alert, and under which id."""

from dataclasses import replace

import pytest

from gradward import Event, live
from gradward._evidence.live.alerts import AlertSender
from tests.evidence.live.samples import ALONE, named, rank, start, step
from tests.evidence.live.servers import Hook, datagrams, parsed


def senders(event, workers=range(1000), writers=(0, 333, 666)):
    """Of the ranks that are left to see the event."""
    beginning, sending = start(workers), []
    for worker in workers:
        sender = AlertSender("", rank(worker, writes_log=worker in writers))
        sender.wants(beginning)
        if sender.wants(event) and not (event.kind in ("late", "lost") and worker in event.workers):
            sending.append(worker)
    return sending


@pytest.mark.parametrize("kind", ["start", "end", "named", "loss_spike", "receiver_failed", "new_kind"])
def test_what_every_rank_sees_goes_out_from_the_writers(kind):
    assert senders(Event(kind, 3, "")) == [0, 333, 666]


@pytest.mark.parametrize("kind", ["late", "lost"])
@pytest.mark.parametrize("missing", [(), (5,), (0, 333, 666), tuple(range(997))], ids=len)
def test_a_few_ranks_tell_of_the_missing_even_if_no_writer_is_left(kind, missing):
    sending = senders(Event(kind, 3, "", missing))
    assert len(set(sending) - {0, 333, 666}) == 3


def test_so_do_the_ranks_of_a_subgroup():
    assert senders(Event("lost", 3, "", (8, 9, 10)), range(8, 12), writers=(8, 9, 10)) == [11]


def test_any_rank_tells_of_its_own_log():
    assert senders(Event("log_failed", 3, ""), range(5)) == [0, 1, 2, 3, 4]


def test_both_kinds_send_the_same_alerts_under_the_same_ids(deliver, keep):
    hook, udp = keep(Hook().listen()), keep(datagrams())
    routine = [step(0), *(Event(kind, 1, "") for kind in ("metric", "checkpoint", "joined", "resumed"))]
    listeners = [live.Webhook(hook.url), live.Syslog(f"127.0.0.1:{udp.getsockname()[1]}")]
    deliver(listeners, start(), *routine, named(), Event("end", 20, ""))
    assert [alert["kind"] for alert in hook.received] == ["start", "named", "end"]
    assert [parsed(udp.recv(4096))["id"] for _ in range(3)] == [alert["id"] for alert in hook.received]


def test_copies_share_an_id_and_nothing_else_does(deliver, keep):
    hook = keep(Hook().listen())

    def ids(place):
        events = [
            *(replace(start(), message=f"On rank {place.worker}."), named(3), named(4), named(3, at=15)),
            *(Event("resumed", 0, ""), named(3), Event("metric_drop", 1, "a"), Event("metric_drop", 1, "b")),
            *(Event("late", 9, f"Waited {place.worker} s.", (2,)), Event("log_failed", 9, "Full.")),
        ]
        hook.received.clear()
        deliver(live.Webhook(hook.url), *events, place=place)
        assert {alert["sender"]["worker"] for alert in hook.received} == {place.worker}
        return [alert["id"] for alert in hook.received]

    first, second = ids(rank(0, writes_log=True)), ids(rank(1, writes_log=True))
    assert len(set(first)) == 9
    assert [a == b for a, b in zip(first, second, strict=True)] == [True] * 8 + [False]
    assert not set(ids(replace(ALONE, attempt="another"))) & set(first)
