"""Alerts as syslog records: RFC 5424 over a network, and the form of the C library on a Unix socket."""

import contextlib
import os
import re
import socket
import time
from typing import Any

from gradward._base.errors import ConfigError
from gradward._base.events import severity
from gradward._base.text import printable
from gradward._evidence.live.addresses import split_syslog
from gradward._evidence.live.alerts import AlertSender, alert_id, timestamp
from gradward._evidence.live.listeners import Syslog
from gradward._evidence.live.receiver import DeliveryError, QueuedEvent, RankInfo, cause_of, clipped

_FACILITY = 1  # user
_SEVERITIES = {"error": 3, "warning": 4, "info": 6}
# gradward has no enterprise number. This is the one that RFC 5612 keeps for examples.
_ELEMENT = "gradward@32473"
# The size that RFC 5424 asks every receiver to accept, and shares of it that leave the message room.
_LONGEST, _LONGEST_WORKERS, _LONGEST_VALUE = 2048, 256, 64
_BOM = "\ufeff"

# In seconds: for the server to take a record, for word that a datagram was refused, and after which a
# firewall may have forgotten a silent connection without telling either end.
_TIMEOUT, _REFUSAL, _STALE = 5.0, 0.02, 60.0


class SyslogSender(AlertSender):
    """Sends each alert to a syslog server over UDP, TCP or a Unix socket, and reconnects when needed."""

    def __init__(self, syslog: Syslog, rank_info: RankInfo) -> None:
        super().__init__(repr(syslog), rank_info)
        self._address = split_syslog(syslog.address)
        if self._address.transport == "unix" and not hasattr(socket, "AF_UNIX"):
            raise ConfigError(f"{syslog!r} needs Unix sockets, which this system lacks. Give 'host:514'.")
        self._socket: socket.socket | None = None
        self._used = 0.0

    def deliver(self, queued: QueuedEvent) -> None:
        form = local_record if self._address.transport == "unix" else record
        line = form(queued, self._rank_info, os.getpid())
        try:
            if self._socket is not None and self._is_fresh(self._socket):
                self._send(self._socket, line)
            else:
                self._send_anew(line)
        except OSError as error:
            self.close()
            raise DeliveryError(cause_of(error), retryable=True) from None
        self._used = time.monotonic()

    def close(self) -> None:
        if (link := self._socket) is not None:
            self._socket = None
            link.close()

    def _is_fresh(self, link: socket.socket) -> bool:
        """A write to a connection that the server has closed succeeds, and is lost. Only a read shows it."""
        if time.monotonic() - self._used > _STALE:
            return False
        link.settimeout(0)
        try:
            return bool(link.recv(4096))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def _send_anew(self, line: bytes) -> None:
        """A name may have several addresses, and a Unix socket may be of either type."""
        failures = []
        for family, kind, address in self._candidates():
            self.close()
            try:
                self._socket = link = socket.socket(family, kind)
                link.settimeout(_TIMEOUT)
                link.connect(address)
                return self._send(link, line)
            except OSError as error:
                failures.append(error)
        raise failures[0]

    def _candidates(self) -> list[tuple[int, int, Any]]:
        transport, where, port = self._address
        if transport == "unix":
            return [(socket.AF_UNIX, kind, where) for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM)]
        kind = socket.SOCK_STREAM if transport == "tcp" else socket.SOCK_DGRAM
        return [(found[0], kind, found[4]) for found in socket.getaddrinfo(where, port, type=kind)]

    def _send(self, link: socket.socket, line: bytes) -> None:
        if self._address.transport == "tcp":
            line = b"%d %b" % (len(line), line)  # Octet counting, from RFC 6587.
        elif link.type == socket.SOCK_STREAM:
            line += b"\n"
        link.settimeout(_TIMEOUT)
        link.sendall(line)
        if self._address.transport == "udp":
            link.settimeout(_REFUSAL)
            with contextlib.suppress(TimeoutError):
                link.recv(1)


def record(queued: QueuedEvent, rank_info: RankInfo, process: int) -> bytes:
    event = queued.event
    header = f"<{_priority(queued)}>1 {timestamp(queued)} {_token(rank_info.host, 255)} gradward {process}"
    front = f"{header} {_token(event.kind, 32)} [{_ELEMENT} {_parameters(queued, rank_info)}] "
    message = clipped(printable(event.message), _LONGEST - len(f"{front}{_BOM}".encode()))
    return (front + (message if message.isascii() else _BOM + message)).encode()


def local_record(queued: QueuedEvent, rank_info: RankInfo, process: int) -> bytes:
    """journald takes the tag from `TAG[PID]:` after such a date, and does not parse RFC 5424."""
    event = queued.event
    date = time.asctime(time.localtime(queued.time))[4:19]  # As in "Jan  5 12:00:00", in any locale.
    header = f"<{_priority(queued)}>{date} gradward[{process}]:"
    front = f"{header} {_token(event.kind, 32)} [{_parameters(queued, rank_info)}] "
    return (front + clipped(printable(event.message), _LONGEST - len(front.encode()))).encode()


def _priority(queued: QueuedEvent) -> int:
    return 8 * _FACILITY + _SEVERITIES[severity(queued.event.kind)]


def _parameters(queued: QueuedEvent, rank_info: RankInfo) -> str:
    event = queued.event
    values = {
        "id": alert_id(queued, rank_info),
        "run": rank_info.run,
        "attempt": rank_info.attempt,
        "sender": rank_info.worker,
        "step": event.step,
        "mode": (event.data.get("summary") or {}).get("mode"),
        "workers": ",".join(str(worker).replace(",", r"\x2c") for worker in event.workers) or None,
    }
    return " ".join(f'{name}="{_value(name, value)}"' for name, value in values.items() if value is not None)


def _value(name: str, value: object) -> str:
    text = clipped(printable(value), _LONGEST_WORKERS if name == "workers" else _LONGEST_VALUE)
    return re.sub(r'["\\\]]', r"\\\g<0>", text)


def _token(text: str, size: int) -> str:
    return re.sub("[^!-~]", "_", text)[:size] or "-"
