"""Who has taken part, and what the operator has said of each name. It outlives a restart."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from gradward._server.protocol.spending import Record


@dataclass
class Members:
    seats: list[str] = field(default_factory=list)  # In the order in which they first joined.
    evicted: dict[str, str] = field(default_factory=dict)  # Each with the operator's reason.
    admitted: set[str] = field(default_factory=set)
    decoys: set[str] = field(default_factory=set)
    left: set[str] = field(default_factory=set)  # They said so, and need not be told of the job's end.
    privacy: dict[str, Record] = field(default_factory=dict)  # Each record is replaced, never changed.

    def state(self) -> dict[str, Any]:
        return {
            "seats": list(self.seats),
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
