"""Paces the tries after a void or short step. Those count, so one worker could use up a job's steps."""

from collections import Counter
from collections.abc import Hashable

from gradward._server.protocol.limits import Clock

_FIRST_TRIES = 2  # A worker that has been restarted gets its second at once.


class Retries:
    """For one run of such steps. A seating that has failed waits for a pause, which doubles each time."""

    def __init__(self, pause: float, clock: Clock) -> None:
        self._pause, self._clock, self._allowed = pause, clock, _FIRST_TRIES
        self._until = 0.0
        self.refused = False  # The latest seating that was asked about.
        self._failures: Counter[Hashable] = Counter()
        self._restarted: set[str] = set()

    @property
    def seconds_left(self) -> float:
        return self._until - self._clock()

    def note_failure(self, seating: Hashable) -> None:
        self._failures[seating] += 1
        self._until = self._clock() + self._pause

    def note_restart(self, name: str) -> None:
        """It may have been repaired. That counts once in each pause, since a new key costs nothing."""
        if self._failures and name not in self._restarted:
            self._restarted.add(name)
            self._failures.clear()

    def allows(self, seating: Hashable) -> bool:
        if self._failures[seating] >= self._allowed and self.seconds_left <= 0:
            self._pause, self._allowed = 2 * self._pause, 1
            self._failures.clear()
            self._restarted.clear()
        self.refused = self._failures[seating] >= self._allowed
        return not self.refused
