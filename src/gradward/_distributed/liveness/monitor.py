"""Names the rank that died or hangs, where the backend's error names nobody, or whoever gave up first.

Ranks that are kept waiting write a heartbeat to the job's store, and the cause is among those that have none.
A healthy job never touches the store.
"""

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType

import torch

from gradward._base.errors import WorkerLostError
from gradward._base.events import Event
from gradward._base.text import listed
from gradward._distributed.exchange import Exchange
from gradward._distributed.handshake import Handshake
from gradward._distributed.liveness.failure_detector import FailureDetector, is_connection_error, is_timeout
from gradward._distributed.liveness.heartbeats import Diagnosis, HeartbeatStore, Status

# In seconds. A healthy rank that is still computing gets three times the longest recent step to report.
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


class _SuspensionDetector:
    """Notices that this whole process was suspended, by a short sleep that took too long."""

    def __init__(self) -> None:
        self._longest, self._ended = 0.0, 0.0

    def tick(self) -> None:
        began = time.monotonic()
        time.sleep(_TICK)
        if (now := time.monotonic()) - began > self._longest or now - self._ended > _MOST_GRACE:
            self._longest, self._ended = now - began, now

    def was_suspended(self, seconds: float) -> bool:
        """Whether the process was recently suspended for that long."""
        return self._longest > seconds


class Liveness:
    """Watches this rank's waits for the others: warns of a late rank, and names one that is lost."""

    def __init__(self, exchange: Exchange, handshake: Handshake, emit: Callable[[Event], None]) -> None:
        self.step, self._emit = 0, emit
        self._rank, self._handshake = exchange.rank, handshake
        self.worker = handshake.workers[exchange.rank]
        self._exchange, self.device = exchange, exchange.device
        self.heartbeats = HeartbeatStore(exchange, handshake)
        self.suspensions = _SuspensionDetector()
        self._blocked_since: float | None = None
        self.last_wait_ended, self._step_seconds = time.monotonic(), 0.0
        self._error: WorkerLostError | None = None
        if exchange.size > 1:
            _watch(self)

    @property
    def _waiting_since(self) -> float | None:
        """A rank whose own device has yet to reach its next collective is waited for, and does not wait."""
        if (queued := self._exchange.in_flight.oldest()) is None:
            return self._blocked_since
        return queued.since if queued.is_reached() else None

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around anything that needs the other ranks. If they are gone, raises `WorkerLostError`."""
        if outermost := self._blocked_since is None:
            self._blocked_since = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            if is_connection_error(error):
                raise self.lost_error(error) from error
            raise
        finally:
            if outermost:
                now = time.monotonic()
                # Work and wait together take about as long on every rank, so all allow the same grace.
                self._step_seconds = max(0.999 * self._step_seconds, now - self.last_wait_ended)
                self._blocked_since, self.last_wait_ended = None, now

    def lost_error(self, error: BaseException) -> WorkerLostError:
        """The error that names the cause of a failed collective. The ranks diagnose it only once."""
        if self._error is None:
            status: Status = "expired" if is_timeout(error) else "failed"
            busy = (self._blocked_since or time.monotonic()) - self.last_wait_ended
            # The other ranks may have failed under another model's guard, and read that guard's heartbeats.
            for other in self._siblings():
                with contextlib.suppress(RuntimeError, TimeoutError):
                    other.heartbeats.report(status)
            grace = min(max(_LEAST_GRACE, 3 * self._step_seconds), _MOST_GRACE)
            diagnosis = FailureDetector(self._exchange, self.heartbeats, grace).diagnose(status, busy)
            # The others may have given up on this rank meanwhile, and would now look dead to it.
            was_suspended = self.suspensions.was_suspended(self._exchange.timeout / 2)
            if was_suspended and diagnosis != Diagnosis("hangs", (self._rank,)):
                diagnosis = Diagnosis("suspended", ())
            self._error = self._explain(diagnosis)
            self._emit(Event("lost", self.step, str(self._error), self._error.workers))
        return self._error

    def _siblings(self) -> list["Liveness"]:
        return [other for other in list(_WATCHED) if other is not self and other.worker == self.worker]

    def _explain(self, diagnosis: Diagnosis | None) -> WorkerLostError:
        ranks, named = (diagnosis.ranks, diagnosis.named) if diagnosis else ((), ())
        cause = _CAUSES[diagnosis.cause if diagnosis else None].format(who=self._describe(ranks))
        return WorkerLostError(
            f"At step {self.step}, {cause} The job cannot go on: restart it from its last checkpoint.",
            self._workers(named),
        )

    def _workers(self, ranks: Sequence[int]) -> tuple[int, ...]:
        return tuple(self._handshake.workers[rank] for rank in ranks)

    def _describe(self, ranks: Sequence[int]) -> str:
        workers, placements = self._handshake.workers, self._handshake.placements
        return listed(
            [
                f"rank {workers[r]} (host {placements[r].host!r}, device {placements[r].device!r})"
                for r in ranks
            ]
        )

    def warn_if_late(self) -> None:
        """NCCL ends the process at its timeout and raises nothing, so the name has to be out before then."""
        if (since := self._waiting_since) is None:
            return
        patience = min(self._exchange.timeout / 2, _LATEST_WARNING)
        # Reporting well before the heartbeats are read keeps a slightly later rank out of the warning.
        if not self._lasts(since, patience / 2):
            return
        late: list[int] = []
        try:
            self.heartbeats.report("waits")
            if self._lasts(since, patience) and not (reports := self.heartbeats.read()).failed:
                late = sorted(reports.missing)
        except TimeoutError:
            late = [rank for rank in [self.heartbeats.store_rank] if rank is not None and rank != self._rank]
        except RuntimeError:
            pass
        if late and self._waiting_since == since and self._error is None:
            waited = f"{time.monotonic() - since:.0f} s for {self._describe(late)}"
            message = f"At step {self.step}, the job has waited {waited}."
            self._emit(Event("late", self.step, message, self._workers(late)))
        self._lasts(since, float("inf"))
        if self._error is None:
            with contextlib.suppress(RuntimeError, TimeoutError):
                self.heartbeats.report("gone_on")

    def _lasts(self, since: float, seconds: float) -> bool:
        """Whether the wait that began at `since` goes on for that long."""
        while self._waiting_since == since and time.monotonic() - since < seconds:
            self.suspensions.tick()
        return self._waiting_since == since


def _watch(liveness: Liveness) -> None:
    reference, suspensions = weakref.ref(liveness), liveness.suspensions

    device = (
        None if liveness.device.type == "cpu" else torch.accelerator.current_stream(liveness.device).device
    )

    def watchdog() -> None:
        if device is not None:  # Or asking how far it has got would make a context on the first one.
            torch.accelerator.set_device_index(device)
        while (watched := reference()) is not None:
            watched.warn_if_late()
            del watched
            suspensions.tick()

    threading.Thread(target=watchdog, name="gradward-watchdog", daemon=True).start()
    _WATCHED.add(liveness)
    if not isinstance(sys.excepthook, _ExceptHook):
        sys.excepthook = _ExceptHook(sys.excepthook)


class _ExceptHook:
    """A `sys.excepthook` that diagnoses the failure of the script's own collective, such as a barrier."""

    def __init__(self, before: Callable[..., object]) -> None:
        self._before = before

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            # The guard that was last in use, as on the other ranks: they may be waiting under it.
            latest = max(list(_WATCHED), key=lambda liveness: liveness.last_wait_ended, default=None)
            if latest is not None and is_connection_error(error):
                latest.lost_error(error)
        finally:
            self._before(kind, error, trace)
