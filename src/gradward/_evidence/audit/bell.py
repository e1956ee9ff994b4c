"""Waking a thread, from anywhere."""

import contextlib
import queue


class Bell:
    """A finalizer or a signal handler may ring it, even on a thread that was ringing or waiting.

    `threading.Event` would deadlock there, on a lock that the interrupted call holds.
    """

    def __init__(self) -> None:
        self._rings = queue.SimpleQueue[None]()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, seconds: float | None) -> None:
        """Until it rings, or has rung since the last wait."""
        with contextlib.suppress(queue.Empty):
            self._rings.get(timeout=seconds)
