"""The list in the job's store that ranks sign when they are kept waiting."""

import os
import queue
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch.distributed as dist

from gradward._distributed.exchange import Exchange
from gradward._distributed.handshake import Handshake

Result = TypeVar("Result")
Mark = Literal["waits", "goes", "failed", "expired"]
Cause = Literal["died", "hangs", "unsure", "alive", "suspended"]

_CAUSES: tuple[Cause, ...] = ("died", "hangs", "unsure", "alive")
_LEAST_PATIENCE, _MOST_PATIENCE = 3.0, 10.0


@dataclass(frozen=True)
class Signatures:
    failed: set[int]  # Their collective has failed, and they lived to say so.
    missing: set[int]  # They have neither failed nor are they waiting.
    expired: bool  # Somebody has waited for the whole timeout.


@dataclass(frozen=True)
class Finding:
    cause: Cause
    ranks: tuple[int, ...]

    @property
    def named(self) -> tuple[int, ...]:
        return () if self.cause == "unsure" else self.ranks


class HeartbeatStore:
    """Each call raises `RuntimeError` if the store is gone, and `TimeoutError` if it is silent."""

    def __init__(self, exchange: Exchange, handshake: Handshake, timeout: Callable[[], float]) -> None:
        self._rank, self._n, self._timeout = exchange.rank, exchange.size, timeout
        self._store: Any = dist.PrefixStore(f"gradward/{handshake.token}", exchange.group.get_group_store())
        self.keeper = _keeper(self._store, handshake)

    def sign(self, mark: Mark) -> None:
        self._ask(self._store.append, "roll", f"{mark[0]}{self._rank}")

    def read(self) -> Signatures:
        """Sign first: a store waits for a key that it does not have."""
        found = re.findall(rb"([wgfe])(\d{1,4})", self._ask(self._store.get, "roll"))
        marks = [(mark, int(rank)) for mark, rank in found]
        failed = {rank for mark, rank in marks if mark in b"fe"}
        latest = {rank: mark for mark, rank in marks}
        missing = {rank for rank in range(self._n) if latest.get(rank) != b"w"} - failed
        return Signatures(failed, missing, any(mark == b"e" for mark, _ in marks))

    def is_settled(self) -> bool:
        return bool(self._ask(self._store.check, ["finding"]))

    def settle(self, cause: Cause, ranks: Iterable[int]) -> Finding:
        """The first finding stands for all, also for a rank that wakes up later."""
        agreed = self._ask(self._store.compare_set, "finding", "", f"{cause} {sorted(ranks)}")
        self._ask(self._store.add, "told", 1)
        return Finding(
            next((known for known in _CAUSES if agreed.startswith(known.encode())), "unsure"),
            tuple(rank for rank in map(int, re.findall(rb"\d{1,4}", agreed)) if rank < self._n),
        )

    def told(self) -> int:
        """How many ranks have the finding."""
        return int(self._ask(self._store.add, "told", 0))

    def _ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        patience = min(max(self._timeout() / 4, _LEAST_PATIENCE), _MOST_PATIENCE)
        return within(patience, lambda: function(*arguments))


def within(seconds: float, function: Callable[[], Result]) -> Result:
    """Call it in a thread of its own, since a call to a suspended process never returns."""
    outcomes: queue.SimpleQueue[tuple[Result] | Exception] = queue.SimpleQueue()

    def call() -> None:
        try:
            outcomes.put((function(),))
        except Exception as error:
            outcomes.put(error)

    threading.Thread(target=call, name="gradward-roll", daemon=True).start()
    # In two halves, so that time for which this process was itself suspended cannot use it all up.
    for _ in range(2):
        try:
            outcome = outcomes.get(timeout=seconds / 2)
        except queue.Empty:
            continue
        if isinstance(outcome, Exception):
            raise outcome
        return outcome[0]
    raise TimeoutError


def _keeper(store: dist.Store, handshake: Handshake) -> int | None:
    """The rank in whose process the store lives. Under torchrun that is the launcher's instead."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    by_rank_0 = isinstance(store, dist.TCPStore) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return handshake.workers.index(0) if by_rank_0 and 0 in handshake.workers else None
