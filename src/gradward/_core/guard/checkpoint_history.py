"""The checkpoints that the guard knows of, and which of them a named worker cannot have touched."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from gradward._base.events import Verdict

_MOST_CHECKPOINTS = 1000
_PLACES, _BYTES = 32, 4096  # How much of a checkpoint is read, to recognise it later.


@dataclass
class CheckpointHistory:
    """Remembers each checkpoint's step, to find the last one from before a named worker was suspect.

    A checkpoint at step s holds the updates of the steps before s.
    """

    checkpoints: dict[str, int] = field(default_factory=dict)  # The step of each path, the oldest first.
    samples: dict[str, str | None] = field(default_factory=dict)  # A digest of what each path held then.
    undone: set[tuple[int, int]] = field(default_factory=set)  # The spans of verdicts that were rolled back.

    def state(self) -> dict[str, Any]:
        notes = tuple((path, step, self.samples.get(path)) for path, step in self.checkpoints.items())
        return {"checkpoints": notes, "undone": tuple(sorted(self.undone))}

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> Self:
        notes: list[Any] = [(*note, None)[:3] for note in state["checkpoints"]]  # Version 1 has no samples.
        checkpoints = {str(path): int(step) for path, step, _ in notes}
        samples = {str(path): sample and str(sample) for path, _, sample in notes}
        return cls(checkpoints, samples, {(int(since), int(step)) for since, step in state["undone"]})

    def note(self, path: str, step: int, written: bool = True) -> None:
        self.checkpoints.pop(path, None)  # What the path held before has been overwritten.
        self.checkpoints[path], self.samples[path] = step, _sample(Path(path)) if written else None
        if len(self.checkpoints) > _MOST_CHECKPOINTS:
            del self.checkpoints[oldest := next(iter(self.checkpoints))]
            self.samples.pop(oldest, None)

    def roll_back(self, to_step: int, verdicts: Iterable[Verdict]) -> None:
        self.checkpoints = {path: step for path, step in self.checkpoints.items() if step <= to_step}
        self.undone.update((verdict.since, verdict.step) for verdict in verdicts)

    def last_clean(self, verdicts: Iterable[Verdict], margin: int) -> Path | None:
        limits = [each.since - margin for each in verdicts if (each.since, each.step) not in self.undone]
        # The latest first, and the same on every rank, in whatever order it learnt of them.
        for step, path in sorted(((step, path) for path, step in self.checkpoints.items()), reverse=True):
            if step <= min(limits, default=step) and self._is_as_noted(path):
                return Path(path)
        return None

    def _is_as_noted(self, path: str) -> bool:
        then = self.samples.get(path)
        return Path(path).exists() and (then is None or _sample(Path(path)) in (then, None))


def _sample(path: Path) -> str | None:
    """A digest of bytes from all over a file, or a folder's largest. Unlike a time, it survives a copy."""
    try:
        files = sorted(each for each in (path.iterdir() if path.is_dir() else [path]) if each.is_file())
        with max(files, key=lambda each: each.stat().st_size).open("rb") as file:
            size = file.seek(0, 2)
            digest = hashlib.sha256(str(size).encode())
            for place in range(_PLACES + 1):
                file.seek(max(size - _BYTES, 0) * place // _PLACES)
                digest.update(file.read(_BYTES))
    except (OSError, ValueError):  # It is on another rank's machine, or holds no file.
        return None
    return digest.hexdigest()[:16]
