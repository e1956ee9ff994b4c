"""A job's workers: who has ever taken part, and whom a step waits for."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from gradward._server.protocol.privacy_claims import PrivacyRecord

_LONGEST_PAUSE = 256


@dataclass
class Members:
    """Who has taken part, and what the operator has decided for each name. It is saved in the roster."""

    joined: list[str] = field(default_factory=list)  # In the order in which they first joined.
    evicted: dict[str, str] = field(default_factory=dict)  # Each with the operator's reason.
    admitted: set[str] = field(default_factory=set)
    decoys: set[str] = field(default_factory=set)
    left: set[str] = field(default_factory=set)  # They said so, and need not be told of the job's end.
    privacy: dict[str, PrivacyRecord] = field(default_factory=dict)  # Each record is replaced, never changed.

    def state(self) -> dict[str, Any]:
        return {
            "seats": list(self.joined),
            "evicted": dict(self.evicted),
            "admitted": sorted(self.admitted),
            "decoys": sorted(self.decoys),
            "left": sorted(self.left),
            "privacy": dict(self.privacy),
        }

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> Self:
        return cls(
            list(state["seats"]),
            dict(state["evicted"]),
            set(state["admitted"]),
            set(state["decoys"]),
            set(state["left"]),
            dict(state.get("privacy", {})),
        )


class Attendance:
    """Which workers a step waits for. One that keeps missing the deadline is waited for ever more rarely."""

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
