"""Finds out which rank is at fault, once a collective has failed.

A missing heartbeat proves little: a healthy rank may be busy, or wait for another healthy rank. So a rank is
named only if its connection has closed as well, or the group's timeout has passed.
"""

import contextlib
import re
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradward._base.errors import GradwardError
from gradward._distributed.exchange import Exchange
from gradward._distributed.liveness.heartbeats import (
    Cause,
    Diagnosis,
    HeartbeatStore,
    Reports,
    Status,
    call_with_timeout,
)

# Gloo raises a bare RuntimeError, which starts with the path of its source file.
_BROKEN = re.compile(r"gloo[/\\]transport|pair closure|nccl (error|communicator)", re.IGNORECASE)
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_UNUSED_TAG = 0x67726164

# In seconds: for the ranks of one host to die together, and for a rank to report its failed collective.
_STRAGGLER_SECONDS, _REPORT_SECONDS = 0.5, 3.0
_POLL_SECONDS = 0.2


def is_connection_error(error: BaseException) -> bool:
    """Whether the error comes from the backend's transport."""
    if isinstance(error, GradwardError) or not isinstance(error, RuntimeError):
        return False
    return isinstance(error, dist.DistError) or bool(_BROKEN.search(str(error)))


def is_timeout(error: BaseException) -> bool:
    return bool(_TIMED_OUT.search(str(error)))


class Connections:
    """Probes and closes this rank's connections to the others. Only Gloo allows that."""

    def __init__(self, exchange: Exchange) -> None:
        self._backend = exchange.backend
        self.can_probe = type(self._backend).__name__ == "ProcessGroupGloo"
        self._peers = [rank for rank in range(exchange.size) if rank != exchange.rank and self.can_probe]

    def closed(self) -> set[int]:
        """The ranks that have closed their end, as the system does for a dead process."""
        closed = set()
        for peer in self._peers:
            try:
                self._listen(peer)
            except RuntimeError as error:
                if not is_timeout(error):  # After a timeout it is Gloo that has closed our own ends.
                    closed.add(peer)
        return closed

    def disconnect(self) -> None:
        """Fail the ranks that wait for this one. Gloo has no call for that, but one timeout closes all."""
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                self._listen(peer).wait(timedelta(milliseconds=1))

    def _listen(self, peer: int) -> Any:
        return self._backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)


class FailureDetector:
    """Agrees with the surviving ranks on the cause of one failure.

    `grace` is how many seconds a busy rank gets to report.
    """

    def __init__(self, exchange: Exchange, heartbeats: HeartbeatStore, grace: float) -> None:
        self._heartbeats, self._connections = heartbeats, Connections(exchange)
        self._rank, self._n = exchange.rank, exchange.size
        self._grace, self._began = grace, time.monotonic()

    def diagnose(self, status: Status, busy: float) -> Diagnosis | None:
        """The cause, or None if the store cannot tell. `busy` is how long this rank computed beforehand."""
        try:
            self._heartbeats.report(status)
            diagnosis = self._find()
        except (RuntimeError, TimeoutError) as error:
            return self._without_store(isinstance(error, TimeoutError), busy)
        finally:
            self._disconnect()
        if self._rank == self._heartbeats.store_rank:
            self._keep_store_open(diagnosis)
        return diagnosis

    def _find(self) -> Diagnosis:
        heartbeats, closed = self._heartbeats, self._closed()
        # This rank is among the first to notice. Once it disconnects, it can probe no more.
        if not closed & heartbeats.read().failed:
            time.sleep(_STRAGGLER_SECONDS)
            closed = self._closed()
        self._disconnect()
        while True:
            reports, waited = heartbeats.read(), time.monotonic() - self._began
            dead = closed - reports.failed
            everyone = len(reports.failed) == self._n
            if everyone or waited > (_REPORT_SECONDS if dead else self._grace) or heartbeats.is_settled():
                return heartbeats.settle(*_conclude(reports, dead))
            time.sleep(_POLL_SECONDS)

    def _without_store(self, silent: bool, busy: float) -> Diagnosis | None:
        store_rank = self._heartbeats.store_rank
        if store_rank is None or store_rank == self._rank:
            return None
        if silent:
            return Diagnosis("hangs", (store_rank,))
        # A healthy rank that hosts the store exits too, once it has waited out the grace period.
        if busy > 0.75 * self._grace:
            return None
        time.sleep(_STRAGGLER_SECONDS)
        died = not self._connections.can_probe or store_rank in self._closed()
        return Diagnosis("died", (store_rank,)) if died else None

    def _keep_store_open(self, diagnosis: Diagnosis) -> None:
        """The store ends with the rank that hosts it, and the others would take that for the cause."""
        deadline = max(self._began + self._grace, time.monotonic() + _REPORT_SECONDS)
        survivors = self._n - len(diagnosis.named)
        with contextlib.suppress(RuntimeError, TimeoutError):
            while time.monotonic() < deadline and self._heartbeats.count_readers() < survivors:
                time.sleep(_POLL_SECONDS)

    def _closed(self) -> set[int]:
        try:
            return call_with_timeout(_REPORT_SECONDS, self._connections.closed)
        except TimeoutError:  # Gloo can be set to connect on first use, which waits for the peer.
            return set()

    def _disconnect(self) -> None:
        with contextlib.suppress(TimeoutError):
            call_with_timeout(_REPORT_SECONDS, self._connections.disconnect)


def _conclude(reports: Reports, dead: set[int]) -> tuple[Cause, set[int]]:
    if dead:
        return "died", dead
    if not reports.missing:
        return "alive", set()
    return "hangs" if reports.expired else "unsure", reports.missing
