"""Heartbeats in the job's store, which a rank writes when it is kept waiting or its collective fails."""

import atexit
import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch.distributed as dist

from gradward._distributed.exchange import Exchange
from gradward._distributed.handshake import Handshake

Result = TypeVar("Result")
Status = Literal["waits", "gone_on", "failed", "expired"]
Cause = Literal["died", "hangs", "unsure", "alive", "suspended"]

_CAUSES: tuple[Cause, ...] = ("died", "hangs", "unsure", "alive")
_LEAST_PATIENCE, _MOST_PATIENCE = 3.0, 10.0
_THREAD, _STARTING, _EXITING = "gradward-heartbeat", threading.Lock(), threading.Event()


@dataclass(frozen=True)
class Reports:
    """What the ranks have reported so far."""

    failed: set[int]  # Their collective has failed, and they are still alive.
    missing: set[int]  # They have neither failed nor are they waiting.
    expired: bool  # Somebody has waited for the whole timeout.


@dataclass(frozen=True)
class Diagnosis:
    """The cause of a failure, and the ranks that it points to."""

    cause: Cause
    ranks: tuple[int, ...]

    @property
    def named(self) -> tuple[int, ...]:
        return () if self.cause == "unsure" else self.ranks


class HeartbeatStore:
    """Reads and writes the ranks' statuses, and the diagnosis that they agree on.

    Each call raises `RuntimeError` if the store is gone, and `TimeoutError` if it does not answer.
    """

    def __init__(self, exchange: Exchange, handshake: Handshake) -> None:
        self._rank, self._n, self._exchange = exchange.rank, exchange.size, exchange
        self._store: Any = dist.PrefixStore(f"gradward/{handshake.token}", exchange.group.get_group_store())
        self.store_rank = _store_rank(self._store, handshake)

    def report(self, status: Status) -> None:
        self._call(self._store.append, "roll", f"{status[0]}{self._rank}")

    def read(self) -> Reports:
        """Call `report` first, since a store blocks on a key that it does not have."""
        found = re.findall(rb"([wgfe])(\d{1,4})", self._call(self._store.get, "roll"))
        statuses = [(status, int(rank)) for status, rank in found]
        failed = {rank for status, rank in statuses if status in b"fe"}
        latest = {rank: status for status, rank in statuses}
        missing = {rank for rank in range(self._n) if latest.get(rank) != b"w"} - failed
        return Reports(failed, missing, any(status == b"e" for status, _ in statuses))

    def is_settled(self) -> bool:
        return bool(self._call(self._store.check, ["finding"]))

    def settle(self, cause: Cause, ranks: Iterable[int]) -> Diagnosis:
        """Propose a diagnosis. The first one stands for all ranks, also for one that wakes up later."""
        agreed = self._call(self._store.compare_set, "finding", "", f"{cause} {sorted(ranks)}")
        self._call(self._store.add, "told", 1)
        return Diagnosis(
            next((known for known in _CAUSES if agreed.startswith(known.encode())), "unsure"),
            tuple(rank for rank in map(int, re.findall(rb"\d{1,4}", agreed)) if rank < self._n),
        )

    def count_readers(self) -> int:
        """How many ranks have read the diagnosis."""
        return int(self._call(self._store.add, "told", 0))

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        patience = min(max(self._exchange.timeout / 4, _LEAST_PATIENCE), _MOST_PATIENCE)
        return call_with_timeout(patience, lambda: function(*arguments))


def call_with_timeout(seconds: float, function: Callable[[], Result]) -> Result:
    """Call it in a thread of its own, since a call to a suspended process never returns."""
    outcome: futures.Future[Result] = futures.Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    with _STARTING:
        if _EXITING.is_set():
            raise RuntimeError("The process is ending.")
        threading.Thread(target=call, name=_THREAD, daemon=True).start()
    # In two halves, so that time for which this process was itself suspended cannot use it all up.
    futures.wait([outcome], seconds / 2)
    return outcome.result(seconds / 2)


@atexit.register
def _finish_calls() -> None:
    """A thread that returns from the store while Python shuts down aborts the process."""
    with _STARTING:
        _EXITING.set()
    deadline = time.monotonic() + _LEAST_PATIENCE
    for thread in threading.enumerate():
        if thread.name == _THREAD:
            thread.join(deadline - time.monotonic())


def _store_rank(store: dist.Store, handshake: Handshake) -> int | None:
    """The rank in whose process the store lives. Under torchrun that is the launcher's instead."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    by_rank_0 = isinstance(store, dist.TCPStore) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return handshake.workers.index(0) if by_rank_0 and 0 in handshake.workers else None
