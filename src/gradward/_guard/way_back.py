"""The checkpoints that the guard has been told of, and which of them a named worker cannot have touched."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from gradward._events import Verdict

_MOST_CHECKPOINTS = 1000


@dataclass
class WayBack:
    """A checkpoint at step s holds the updates of the steps before s."""

    checkpoints: dict[str, int] = field(default_factory=dict)  # The step of each path, the oldest first.
    undone: set[tuple[int, int]] = field(default_factory=set)  # The spans of verdicts that were rolled back.

    def state(self) -> dict[str, Any]:
        return {"checkpoints": tuple(self.checkpoints.items()), "undone": tuple(sorted(self.undone))}

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> Self:
        checkpoints = {str(path): int(step) for path, step in state["checkpoints"]}
        return cls(checkpoints, {(int(since), int(step)) for since, step in state["undone"]})

    def note(self, path: str, step: int) -> None:
        self.checkpoints.pop(path, None)  # What the path held before has been overwritten.
        self.checkpoints[path] = step
        if len(self.checkpoints) > _MOST_CHECKPOINTS:
            del self.checkpoints[next(iter(self.checkpoints))]

    def roll_back(self, to_step: int, verdicts: Iterable[Verdict]) -> None:
        self.checkpoints = {path: step for path, step in self.checkpoints.items() if step <= to_step}
        self.undone.update((verdict.since, verdict.step) for verdict in verdicts)

    def last_clean(self, verdicts: Iterable[Verdict], margin: int) -> Path | None:
        limits = [each.since - margin for each in verdicts if (each.since, each.step) not in self.undone]
        # The latest first, and the same on every rank, in whatever order it heard of them.
        for step, path in sorted(((step, path) for path, step in self.checkpoints.items()), reverse=True):
            if step <= min(limits, default=step) and Path(path).exists():
                return Path(path)
        return None
