"""What a demo found, and its versioned JSON form."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gradward._base.errors import ArtefactError
from gradward._base.files import write_atomically
from gradward._sim.demo.plan import DELTA, Plan

FORMAT = "gradward-demo"
VERSION = 1
FILE_NAME = "result.json"


@dataclass(frozen=True)
class Outcome:
    """One training run. It stops at step `diverged_at` if its weights are no longer finite."""

    accuracy: float
    diverged_at: int | None
    seconds: float


@dataclass(frozen=True)
class Result:
    """The outcome of each phase, the guard's verdict on each rank that it named, and its warnings."""

    plan: Plan
    outcomes: Mapping[str, Outcome]
    verdicts: Mapping[int, str]
    notes: tuple[str, ...]
    withstood: Mapping[str, Any] | None = None  # By a topology of groups or neighbourhoods.
    spent: Mapping[str, float] = field(default_factory=dict)  # The largest epsilon of any worker, by phase.

    def document(self) -> dict[str, Any]:
        optional = "replay", "epsilon", "secure_groups"
        left_out = {"out", *(name for name in optional if getattr(self.plan, name) is None)}
        return {
            "format": FORMAT,
            "version": VERSION,
            "options": {name: value for name, value in asdict(self.plan).items() if name not in left_out},
            "accuracy": {phase: outcome.accuracy for phase, outcome in self.outcomes.items()},
            "diverged_at": {phase: outcome.diverged_at for phase, outcome in self.outcomes.items()},
            "seconds": {phase: round(outcome.seconds, 2) for phase, outcome in self.outcomes.items()},
            "attackers": list(self.plan.attacking_ranks),
            "named": sorted(self.verdicts),
            "verdicts": {str(rank): self.verdicts[rank] for rank in sorted(self.verdicts)},
            "notes": list(self.notes),
            **({"withstands": dict(self.withstood)} if self.withstood else {}),
            **({"privacy": {"epsilon": dict(self.spent), "delta": DELTA}} if self.spent else {}),
        }

    def save(self, folder: Path) -> Path:
        path = folder / FILE_NAME
        try:
            write_atomically(path, (json.dumps(self.document(), indent=2, allow_nan=False) + "\n").encode())
        except OSError as error:
            raise ArtefactError(f"Could not save {path}: {error.strerror}. Choose another --out.") from error
        return path
