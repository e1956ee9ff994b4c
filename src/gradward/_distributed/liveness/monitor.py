"""Names the rank that died or hangs. A failed collective names nobody, or whoever gave up first.

Ranks that are kept waiting sign a roll in the job's store, and the cause is among those missing from it.
A healthy job never touches the store.
"""

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType

from gradward._base.errors import WorkerLostError
from gradward._base.events import Event
from gradward._base.text import listed
from gradward._distributed.exchange import Exchange
from gradward._distributed.handshake import Handshake
from gradward._distributed.liveness.failure_detector import FailureDetector
from gradward._distributed.liveness.heartbeats import Finding, HeartbeatStore, Mark
from gradward._distributed.liveness.links import Links, is_broken_link, is_timeout

# In seconds. A healthy rank that is still computing gets three of the longest recent rounds to sign.
_LEAST_GRACE, _MOST_GRACE = 6.0, 120.0
_LATEST_WARNING, _TICK = 300.0, 0.25

_CAUSES = {
    "died": "{who} died, or left the job early.",
    "hangs": "the job waited in vain for {who}: hung, suspended or out of reach.",
    "unsure": "the ranks lost contact, and {who} gave no answer. Not all of those need be at fault.",
    "alive": "the ranks lost contact, though all are alive. Look at the network, and for a collective "
    "that only some of them call.",
    "suspended": "the ranks lost contact, after this one had been suspended. See the others' logs.",
    None: "the ranks lost contact, and the job's store does not answer. Look at the store's host, and at "
    "the logs of the ranks that ended first.",
}

_WATCHED: "weakref.WeakSet[Liveness]" = weakref.WeakSet()


class _Pulse:
    """Notices that the whole process has stood still."""

    def __init__(self) -> None:
        self._lapse, self._ended = 0.0, 0.0

    def tick(self) -> None:
        began = time.monotonic()
        time.sleep(_TICK)
        if (now := time.monotonic()) - began > self._lapse or now - self._ended > _MOST_GRACE:
            self._lapse, self._ended = now - began, now

    def lapsed(self, seconds: float) -> bool:
        """Whether it has lately done so for that long."""
        return self._lapse > seconds


class Liveness:
    def __init__(self, exchange: Exchange, handshake: Handshake, tell: Callable[[Event], None]) -> None:
        self.step, self._tell = 0, tell
        self._rank, self._meeting = exchange.rank, handshake
        self._exchange, self._links = exchange, Links(exchange)
        self._roll = HeartbeatStore(exchange, handshake, lambda: exchange.timeout)
        self._pulse = _Pulse()
        self._since: float | None = None
        self._left, self._round = time.monotonic(), 0.0
        self._error: WorkerLostError | None = None
        if exchange.size > 1:
            _watch(self)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around anything that needs the other ranks. If they are gone, raises `WorkerLostError`."""
        if outermost := self._since is None:
            self._since = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            if is_broken_link(error):
                raise self.loss(error) from error
            raise
        finally:
            if outermost:
                now = time.monotonic()
                # Work and wait together take about as long on every rank, so all allow the same grace.
                self._round = max(0.999 * self._round, now - self._left)
                self._since, self._left = None, now

    def loss(self, error: BaseException) -> WorkerLostError:
        """Hold the roll call, once."""
        if self._error is None:
            mark: Mark = "expired" if is_timeout(error) else "failed"
            away = (self._since or time.monotonic()) - self._left
            # The other ranks may have failed under another model's guard, and read its roll.
            for other in self._siblings():
                with contextlib.suppress(RuntimeError, TimeoutError):
                    other._roll.sign(mark)
            grace = min(max(_LEAST_GRACE, 3 * self._round), _MOST_GRACE)
            call = FailureDetector(self._roll, self._links, self._rank, len(self._meeting.workers), grace)
            finding = call.hold(mark, away)
            # The others may have given up on this rank meanwhile, and would now look dead to it.
            if self._pulse.lapsed(self._exchange.timeout / 2) and finding != Finding("hangs", (self._rank,)):
                finding = Finding("suspended", ())
            self._error = self._explain(finding)
            self._tell(Event("lost", self.step, str(self._error), self._error.workers))
        return self._error

    def _siblings(self) -> list["Liveness"]:
        worker = self._meeting.workers[self._rank]
        return [o for o in list(_WATCHED) if o is not self and o._meeting.workers[o._rank] == worker]

    def _explain(self, finding: Finding | None) -> WorkerLostError:
        ranks, named = (finding.ranks, finding.named) if finding else ((), ())
        cause = _CAUSES[finding.cause if finding else None].format(who=self._spell(ranks))
        return WorkerLostError(
            f"At step {self.step}, {cause} The job cannot go on: restart it from its last checkpoint.",
            self._workers(named),
        )

    def _workers(self, ranks: Sequence[int]) -> tuple[int, ...]:
        return tuple(self._meeting.workers[rank] for rank in ranks)

    def _spell(self, ranks: Sequence[int]) -> str:
        workers, seats = self._meeting.workers, self._meeting.seats
        return listed(
            [f"rank {workers[r]} (host {seats[r].host!r}, device {seats[r].device!r})" for r in ranks]
        )

    def _warn_if_late(self) -> None:
        """NCCL ends the process at its timeout and raises nothing, so the name has to be out before then."""
        if (since := self._since) is None:
            return
        patience = min(self._exchange.timeout / 2, _LATEST_WARNING)
        # Signing well before the roll is read keeps a rank that arrived a little later off the warning.
        if not self._lasts(since, patience / 2):
            return
        late: list[int] = []
        try:
            self._roll.sign("waits")
            if self._lasts(since, patience) and not (signatures := self._roll.read()).failed:
                late = sorted(signatures.missing)
        except TimeoutError:
            late = [rank for rank in [self._roll.keeper] if rank is not None and rank != self._rank]
        except RuntimeError:
            pass
        if late and self._since == since and self._error is None:
            waited = f"{time.monotonic() - since:.0f} s for {self._spell(late)}"
            message = f"At step {self.step}, the job has waited {waited}."
            self._tell(Event("late", self.step, message, self._workers(late)))
        self._lasts(since, float("inf"))
        if self._error is None:
            with contextlib.suppress(RuntimeError, TimeoutError):
                self._roll.sign("goes")

    def _lasts(self, since: float, seconds: float) -> bool:
        """Whether the wait that began at `since` goes on for that long."""
        while self._since == since and time.monotonic() - since < seconds:
            self._pulse.tick()
        return self._since == since


def _watch(liveness: Liveness) -> None:
    reference, pulse = weakref.ref(liveness), liveness._pulse

    def watchdog() -> None:
        while (watched := reference()) is not None:
            watched._warn_if_late()
            del watched
            pulse.tick()

    threading.Thread(target=watchdog, name="gradward-watchdog", daemon=True).start()
    _WATCHED.add(liveness)
    if not isinstance(sys.excepthook, _LastWords):
        sys.excepthook = _LastWords(sys.excepthook)


class _LastWords:
    """Holds the roll call when the script dies of a collective of its own, such as a barrier."""

    def __init__(self, before: Callable[..., object]) -> None:
        self._before = before

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            # The guard that was last in use, as on the other ranks: they may be waiting under it.
            latest = max(list(_WATCHED), key=lambda liveness: liveness._left, default=None)
            if latest is not None and is_broken_link(error):
                latest.loss(error)
        finally:
            self._before(kind, error, trace)
