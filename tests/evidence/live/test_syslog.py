"""Syslog against real sockets."""

import json
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from gradward import Event, live
from gradward._evidence.live import syslog
from gradward._evidence.live.receiver import DeliveryError, QueuedEvent
from gradward._evidence.live.syslog import SyslogSender, record
from tests.evidence.live.samples import ALONE, HOSTILE, named, rank, start, until
from tests.evidence.live.servers import CountedOctets, Lines, Server, datagrams, parsed
from tests.tools import need


@pytest.fixture
def path():
    """pytest's own folders are too deep for a socket's address."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield f"{folder}/log"


def test_the_records_are_the_golden_ones():
    events = [start(mode="watch"), named("gpü"), Event("lost", 20, "Two are gone.", (1, 2))]
    records = [
        record(QueuedEvent(event, 1_800_000_000.25, 0), rank(0, writes_log=True), 4242) for event in events
    ]
    assert records == (Path(__file__).parent / "golden" / "syslog-v1.txt").read_bytes().splitlines()
    assert [parsed(each)["priority"] for each in records] == ["14", "12", "11"]


@pytest.mark.parametrize("transport", ["udp", "tcp", "unix datagrams", "unix stream"])
def test_a_name_cannot_forge_a_record(transport, deliver, keep, path, troubles):
    if transport == "udp":
        address = f"127.0.0.1:{(link := keep(datagrams())).getsockname()[1]}"
    elif transport == "tcp":
        address = f"tcp://127.0.0.1:{(server := keep(Server(CountedOctets).listen())).port}"
    elif transport == "unix datagrams":
        address, link = path, keep(datagrams(path))
    else:
        address, server = path, keep(Server(Lines, path).listen())
    place = replace(ALONE, host=HOSTILE, run=HOSTILE)
    deliver(live.Syslog(address), named(HOSTILE), named("a,b"), place=place)
    if transport in ("tcp", "unix stream"):
        records = until(lambda: server.received[1:] and server.received)
    else:
        records = [link.recv(4096), link.recv(4096)]
    first, second = (parsed(each, local=address == path) for each in records)
    assert records[0].decode().replace("\ufeff", "").isprintable()
    assert first["workers"].startswith('a\\n<13>1 forged\\r\\x00\\x1b[2J"] \\ ')
    assert (first["step"], second["workers"], troubles) == ("14", "a\\x2cb", [])


@pytest.mark.parametrize("character", ["x", "é", "]", "\0", "😀"])
def test_a_record_fits_what_every_receiver_should_take(character):
    text = character * 5000
    event = Event(text, 10**15, text, (text,) * 9, {"summary": {"mode": text}})
    line = record(QueuedEvent(event, 0, 0), replace(ALONE, host=text, run=text, attempt=text), 10**7)
    assert len(line) <= 2048
    assert len(parsed(line)["message"].encode()) > 500


@pytest.mark.usefixtures("persist")
def test_tcp_waits_for_its_server_and_reconnects_without_a_loss(dispatch, keep, troubles):
    server = keep(Server(CountedOctets))
    listener = live.Syslog(f"tcp://127.0.0.1:{server.port}")
    dispatcher = dispatch(listener, named(1), named(2))
    with pytest.raises(DeliveryError, match="refused"):
        SyslogSender(listener, ALONE).deliver(QueuedEvent(named(), 0, 0))
    server.listen()
    until(lambda: len(server.received) == 2)
    server.hang_up()
    dispatcher.send(named(3))
    until(lambda: len(server.received) == 3)
    assert [parsed(each)["workers"] for each in server.received] == ["1", "2", "3"]
    assert (len(server.clients), troubles) == (2, [])


def test_a_connection_that_was_long_silent_is_not_trusted(deliver, keep, monkeypatch):
    monkeypatch.setattr(syslog, "_STALE", -1)
    server = keep(Server(CountedOctets).listen())
    deliver(live.Syslog(f"tcp://127.0.0.1:{server.port}"), named(1), named(2))
    until(lambda: len(server.received) == 2)
    assert len(server.clients) == 2


@pytest.mark.usefixtures("persist")
def test_a_unix_daemon_may_restart(dispatch, keep, path):
    dispatcher = dispatch(live.Syslog(path))
    for worker in "ab":
        dispatcher.send(named(worker))
        with datagrams(path) as link:
            assert parsed(link.recv(4096), local=True)["workers"] == worker
        Path(path).unlink()


# In namespaces of its own, where the machine's sockets and journal are hidden. Its own are in the folder $1.
JOURNALD = """
mount -t tmpfs none /run && mount --bind "$1" /var/log && mount --bind "$1/id" /etc/machine-id &&
RUNTIME_DIRECTORY="$1" exec /lib/systemd/systemd-journald test
"""


def test_journalctl_finds_an_alert_by_its_tag(deliver, path):
    need("journald")
    folder = Path(path).parent
    (folder / "id").write_text("1" * 32 + "\n")
    command = ["unshare", "--map-root-user", "--mount", "--net", "sh", "-c", JOURNALD, "sh", folder]
    query = ["journalctl", f"--file={folder}/journal/*/*.journal", "-t", "gradward", "-o", "json"]
    with subprocess.Popen(command) as daemon:
        try:
            until((folder / "dev-log").exists)
            deliver(live.Syslog(folder / "dev-log"), named("gpü"))
            entry = json.loads(until(lambda: subprocess.run(query, capture_output=True, timeout=30).stdout))
        finally:
            daemon.kill()
    assert (entry["SYSLOG_IDENTIFIER"], entry["PRIORITY"]) == ("gradward", "4")
    assert entry["MESSAGE"].startswith('named [id="')
    assert entry["MESSAGE"].endswith(named("gpü").message)


def test_a_refused_datagram_is_reported(deliver, keep, troubles):
    link = keep(datagrams())
    link.connect(link.getsockname())  # It keeps the port, and refuses everyone else.
    deliver(live.Syslog(f"127.0.0.1:{link.getsockname()[1]}"), named())
    assert "failed: Connection refused" in troubles[0]


def test_a_daemon_that_stops_reading_times_out(keep, path, monkeypatch):
    monkeypatch.setattr(syslog, "_TIMEOUT", 0.01)
    keep(Server(Lines, path)).server_activate()
    sender, post = SyslogSender(live.Syslog(path), ALONE), QueuedEvent(named("x" * 2000), 0, 0)
    with pytest.raises(DeliveryError, match="timed out"):
        list(map(sender.deliver, [post] * 10_000))
