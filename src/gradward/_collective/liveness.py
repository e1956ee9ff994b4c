"""Names the rank that died or hangs. A failed collective names nobody, or whoever gave up first.

Ranks that are kept waiting sign a list in the job's store, and whoever is missing from it is the cause.
A healthy job never touches the store.
"""

import contextlib
import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

import torch.distributed as dist

from gradward._aggregation.aggregate import listed
from gradward._collective.exchange import Exchange
from gradward._collective.meeting import Meeting
from gradward._errors import GradwardError, WorkerLostError
from gradward._events import Event, announce

_BROKEN = re.compile(r"gloo|nccl|connection (closed|reset)|timed out", re.IGNORECASE)
# In seconds. A healthy rank that is still computing gets three of the longest recent pauses to sign.
_LEAST_GRACE, _MOST_GRACE, _STORE_PATIENCE, _POLL = 3.0, 120.0, 5.0, 0.05
_LATEST_WARNING, _USUAL_TIMEOUT = 300.0, 600.0

_WATCHED: "weakref.WeakSet[Liveness]" = weakref.WeakSet()


class Liveness:
    def __init__(self, exchange: Exchange, meeting: Meeting) -> None:
        self.step = 0
        self._rank, self._meeting = exchange.rank, meeting
        self._store: Any = dist.PrefixStore(f"gradward/{meeting.token}", exchange.group.get_group_store())
        self._patience = min(_timeout(exchange) / 2, _LATEST_WARNING)
        self._keeper = _keeper(self._store, meeting)
        self._since: float | None = None
        self._left, self._pause = time.monotonic(), 0.0
        self._error: WorkerLostError | None = None
        if exchange.size > 1:
            _watch(self, min(1.0, self._patience / 4))

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around anything that needs the other ranks. If they are gone, raises `WorkerLostError`."""
        outer = self._since
        if outer is None:
            self._since = time.monotonic()
            self._pause = max(0.99 * self._pause, self._since - self._left)
        try:
            yield
        except RuntimeError as error:
            if _is_broken_link(error):
                raise self.loss() from error
            raise
        finally:
            self._since, self._left = outer, time.monotonic()

    def loss(self) -> WorkerLostError:
        """Hold the roll call, once. The store may be as dead as the rank, so a thread does the asking."""
        if self._error is None:
            answers: list[list[int]] = []
            asking = threading.Thread(target=self._ask, args=(answers,), daemon=True)
            asking.start()
            asking.join(self._grace + 2 * _STORE_PATIENCE)
            self._error = self._explain(answers[0] if answers else None)
            announce(Event("lost", self.step, str(self._error), self._error.workers))
        return self._error

    @property
    def _grace(self) -> float:
        return min(max(_LEAST_GRACE, 3 * self._pause), _MOST_GRACE)

    def _ask(self, answers: list[list[int]]) -> None:
        with contextlib.suppress(RuntimeError):
            self._store.append("waiting", f"+{self._rank}")
            missing = self._missing(lambda: not self._store.check(["lost"]), enough=1)
            # The first answer stands for all, also for a rank that wakes up later.
            agreed = self._store.compare_set("lost", "", f"ranks {missing}")
            answers.append([rank for rank in map(int, re.findall(rb"\d{1,4}", agreed)) if rank < self._n])
            self._store.add("told", 1)
            deadline = time.monotonic() + _STORE_PATIENCE / 2
            # The store ends with its keeper, and the others would take that for the cause.
            while self._rank == self._keeper and time.monotonic() < deadline:
                if self._store.add("told", 0) >= self._n - len(answers[0]):
                    break
                time.sleep(_POLL)

    @property
    def _n(self) -> int:
        return len(self._meeting.workers)

    def _missing(self, go_on: Callable[[], bool], enough: int) -> list[int]:
        """Who has not signed by the end of the grace, or as soon as only `enough` have not."""
        deadline = time.monotonic() + self._grace
        while True:
            latest = {
                int(rank): sign for sign, rank in re.findall(rb"([+-])(\d{1,4})", self._store.get("waiting"))
            }
            missing = [rank for rank in range(self._n) if latest.get(rank) != b"+"]
            if len(missing) <= enough or time.monotonic() > deadline or not go_on():
                return missing
            time.sleep(_POLL)

    def _explain(self, missing: list[int] | None) -> WorkerLostError:
        advice = "The job cannot go on: restart it from its last checkpoint."
        if missing is None and self._keeper not in (None, self._rank):
            missing, cause = [self._keeper or 0], "died or hangs, along with the job's store that it keeps"
        elif missing:
            cause = "died or hangs: the other ranks arrived, and waited in vain"
        else:
            cause = "Every rank is alive" if missing == [] else "The job's store does not answer either"
            text = f"At step {self.step} the ranks lost contact. {cause}, so look at the network, at the "
            return WorkerLostError(f"{text}store's host, and for a collective that only some call. {advice}")
        workers = [self._meeting.workers[rank] for rank in missing]
        return WorkerLostError(f"At step {self.step}, {self._spell(missing)} {cause}. {advice}", workers)

    def _spell(self, ranks: list[int]) -> str:
        workers, seats = self._meeting.workers, self._meeting.seats
        return listed(
            [f"rank {workers[r]} (host {seats[r].host!r}, device {seats[r].device!r})" for r in ranks]
        )

    def _warn_if_late(self) -> None:
        """NCCL ends the process at its timeout and raises nothing, so the name has to be out before then."""
        since = self._since
        if since is None or time.monotonic() - since < self._patience:
            return
        with contextlib.suppress(RuntimeError):
            self._store.append("waiting", f"+{self._rank}")
            late = self._missing(lambda: self._since == since, enough=0)
            if late and self._since == since and self._error is None:
                waited = f"{time.monotonic() - since:.0f} s for {self._spell(late)}"
                workers = tuple(self._meeting.workers[rank] for rank in late)
                announce(
                    Event("late", self.step, f"At step {self.step}, the job has waited {waited}.", workers)
                )
            while self._since == since:
                time.sleep(_POLL)
            if self._error is None:
                self._store.append("waiting", f"-{self._rank}")


def _is_broken_link(error: BaseException) -> bool:
    if isinstance(error, GradwardError) or not isinstance(error, RuntimeError):
        return False
    return isinstance(error, dist.DistError) or bool(_BROKEN.search(str(error)))


def _timeout(exchange: Exchange) -> float:
    try:
        backend = exchange.group._get_backend(exchange.device)
        return float(backend.options._timeout.total_seconds())
    except (AttributeError, RuntimeError):  # MPI has none.
        return _USUAL_TIMEOUT


def _keeper(store: dist.Store, meeting: Meeting) -> int | None:
    """The rank in whose process the store lives. Under torchrun that is the launcher's instead."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    by_rank_0 = isinstance(store, dist.TCPStore) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return meeting.workers.index(0) if by_rank_0 and 0 in meeting.workers else None


def _watch(liveness: Liveness, interval: float) -> None:
    reference = weakref.ref(liveness)

    def watchdog() -> None:
        while (watched := reference()) is not None:
            watched._warn_if_late()
            del watched
            time.sleep(interval)

    threading.Thread(target=watchdog, name="gradward-watchdog", daemon=True).start()
    _WATCHED.add(liveness)
    if not isinstance(sys.excepthook, _LastWords):
        sys.excepthook = _LastWords(sys.excepthook)


class _LastWords:
    """Holds the roll call when the script dies of a collective of its own, such as a barrier."""

    def __init__(self, before: Callable[..., object]) -> None:
        self._before = before

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self._before(kind, error, trace)
        if _is_broken_link(error):
            for liveness in list(_WATCHED):
                liveness.loss()
