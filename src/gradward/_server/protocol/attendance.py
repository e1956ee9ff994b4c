"""Which workers a step waits for. One that keeps missing the deadline is waited for ever more rarely."""

from collections import Counter
from collections.abc import Collection

_LONGEST_PAUSE = 256


class Attendance:
    def __init__(self) -> None:
        self.active: set[str] = set()
        self.awaited: set[str] = set()
        self.last_step: dict[str, int] = {}  # The latest in which each was counted.
        self._misses: Counter[str] = Counter()
        self._ignored_until: dict[str, int] = {}

    def leave(self, name: str, without_sending: int | None = None) -> None:
        """Leaving a step that waited for it is a miss, or a worker could hold up each one unseen."""
        if without_sending is not None and name in self.awaited:
            self._miss(name, without_sending)
        self.active.discard(name)
        self.awaited.discard(name)

    def close(self, step: int, senders: Collection[str]) -> list[str]:
        """Returns those that were waited for in vain."""
        late = sorted(self.awaited.difference(senders))
        for name in late:
            self.active.discard(name)
            self._miss(name, step)
        for name in senders:
            self.last_step[name] = step
            self._misses[name] = max(self._misses[name] - 1, 0)
        return late

    def open(self, step: int) -> None:
        self.awaited = {name for name in self.active if self._ignored_until.get(name, 0) <= step}

    def _miss(self, name: str, step: int) -> None:
        misses = self._misses[name] = min(self._misses[name] + 1, _LONGEST_PAUSE.bit_length() - 1)
        self._ignored_until[name] = step + 1 + (2**misses if misses > 1 else 0)
