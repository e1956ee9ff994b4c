"""A bounded queue and a thread between the guard and one receiver."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable

from gradward._base.events import severity
from gradward._base.text import printable
from gradward._evidence.live.receiver import DeliveryError, QueuedEvent, Receiver, clipped

# Each category of event has this many places in the queue, so that no other can crowd out an alert.
CAPACITY = 1000
_STEPS, _ROUTINE, _ALERTS = range(3)
_CATEGORIES = {"step": _STEPS, "start": _ALERTS, "resumed": _ALERTS, "end": _ALERTS}

# Waking a thread costs the sender more than all the rest, so steps wait for a batch or for a tick.
_BATCH, _TICK = 64, 0.5

# In seconds: between the tries of one delivery, and before the same trouble is reported again.
PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0, 15.0)
_LAST_PAUSE, _SILENCE = 0.1, 3600.0


def _category(kind: str) -> int:
    if kind in _CATEGORIES:
        return _CATEGORIES[kind]
    return _ROUTINE if severity(kind) == "info" else _ALERTS


class Channel:
    """Delivers events to one receiver from a bounded queue, on a thread of its own.

    `report` is called with a sentence, on any thread, and must not block.
    """

    def __init__(self, receiver: Receiver, report: Callable[[str], None]) -> None:
        self.receiver, self.dropped = receiver, 0
        self._report = report
        self._reported: dict[str, float] = {}
        self._queue: deque[tuple[int, QueuedEvent]] = deque()
        self._waiting = [0, 0, 0]
        # Re-entrant, because a signal handler or a finalizer may send or close in the middle of either.
        self._lock = threading.RLock()
        self._arrived = threading.Condition(self._lock)
        self._closing = self._abandoned = False
        self._thread = threading.Thread(target=self._run, name="gradward-live", daemon=True)
        self._thread.start()

    def put(self, queued: QueuedEvent) -> None:
        category = _category(queued.event.kind)
        with self._lock:
            if self._waiting[category] < CAPACITY:
                self._waiting[category] += 1
                self._queue.append((category, queued))
                if category != _STEPS or self._waiting[category] == _BATCH:
                    self._arrived.notify()
                return
        self._drop(1, "full", f"does not keep up: {CAPACITY} events wait for it, and more are dropped")

    def finish(self) -> None:
        """Have the thread deliver what waits, and end."""
        with self._lock:
            self._closing = True
            self._arrived.notify()

    def wait(self, deadline: float) -> None:
        # A callback may itself close the guard.
        if threading.current_thread() is not self._thread:
            self._thread.join(min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))

    def abandon(self) -> None:
        if threading.current_thread() is self._thread:
            return
        with self._lock:
            self._abandoned, left = True, sum(self._waiting)
            self._queue.clear()
        if left:
            self._drop(left, "late", f"had {left} event{'s' * (left > 1)} left to take when the guard closed")

    def _run(self) -> None:
        while self._await_events():
            while entry := self._next():
                category, queued = entry
                self._attempt(self._deliver_with_retries, queued)
                with self._lock:
                    self._waiting[category] -= 1
            self._attempt(self.receiver.flush)
        with contextlib.suppress(OSError):
            self.receiver.close()

    def _await_events(self) -> bool:
        with self._lock:
            while not self._queue and not self._closing:
                self._arrived.wait(_TICK if self.receiver.wants_steps else None)
            return bool(self._queue)

    def _next(self) -> tuple[int, QueuedEvent] | None:
        with self._lock:
            return self._queue.popleft() if self._queue else None

    def _deliver_with_retries(self, queued: QueuedEvent) -> None:
        for pause in PAUSES:
            try:
                return self.receiver.deliver(queued)
            except DeliveryError as error:
                if not error.retryable or self._abandoned:
                    raise
            with self._lock:
                self._arrived.wait_for(lambda: self._closing, pause)
            # A receiver that refuses should not cost the exit its whole deadline: one more try, then.
            if self._closing:
                time.sleep(_LAST_PAUSE)
                break
        return self.receiver.deliver(queued)

    def _attempt(self, action: Callable[..., None], *arguments: QueuedEvent) -> None:
        try:
            action(*arguments)
        except BaseException as error:  # Also a callback's sys.exit(), which would end only this thread.
            if not self._abandoned:
                self._drop(1, "failed", f"failed: {_describe(error)}")

    def _drop(self, count: int, trouble: str, words: str) -> None:
        """A report is itself an event that may be dropped. It cannot loop, as each is made once an hour."""
        now = time.monotonic()
        with self._lock:
            self.dropped += count
            if trouble in self._reported and now - self._reported[trouble] < _SILENCE:
                return
            self._reported[trouble] = now
        self._report(
            f"The receiver {printable(self.receiver.name)} {words}. "
            f"Events that it has missed: {self.dropped}. Training is not affected."
        )


def _describe(error: BaseException) -> str:
    if isinstance(error, DeliveryError):
        return str(error)
    with contextlib.suppress(Exception):
        return clipped(printable(repr(error)), 300)
    return type(error).__name__
