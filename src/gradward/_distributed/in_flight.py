"""Tracks the collectives that a rank has queued, since under NCCL `wait()` does not wait for them.

The host then blocks wherever it next needs the device, which may be in the script. So whether a rank waits
for the others, or they for it, shows only in how far its device has got.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Probe = Callable[[], bool]


class Queued(NamedTuple):
    since: float
    is_reached: Probe  # Whether the device has done all that comes before it.
    is_done: Probe


class InFlight:
    """The collectives that are not done yet, in the order of their launch."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._queued, self._lock = device, deque[Queued](), threading.Lock()

    def launch(self, start: Callable[[], Any]) -> Any:
        """`start` returns the work, or None if the collective runs on the current stream. So does this."""
        self.oldest()
        since, is_reached, work = time.monotonic(), self.mark(), start()
        self._queued.append(Queued(since, is_reached, self.mark() if work is None else work.is_completed))
        return work

    def add(self, is_reached: Probe) -> None:
        """One that the framework has just put on the current stream. `is_reached` is a `mark` before it."""
        self._queued.append(Queued(time.monotonic(), is_reached, self.mark()))

    def oldest(self) -> Queued | None:
        """Any thread may ask."""
        with self._lock:
            while self._queued and self._queued[0].is_done():
                self._queued.popleft()
            return self._queued[0] if self._queued else None

    def mark(self) -> Probe:
        """Tells whether the device has done what its current stream holds now."""
        if self._device.type == "cpu":
            return lambda: True
        event = torch.Event(self._device)
        event.record(torch.accelerator.current_stream(self._device))
        return event.query
