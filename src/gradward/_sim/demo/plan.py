"""The options of one demo, and its result with the versioned JSON form of that. Imports no torch."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gradward._base.errors import ArtefactError, explaining_os_errors
from gradward._base.files import write_atomically

PHASES = ("clean", "undefended", "defended")
TOPOLOGIES = {"ddp": "DDP", "fsdp": "FSDP2", "server": "server"}
# These take options, and are set beside plain DDP. Nine workers make three groups of three.
SHAPES, SHAPE_WORKERS, WORKERS = ("hierarchical", "tree", "gossip"), 9, 7
MAX_WORKERS = 32  # Each is a process with a socket to every other.
DELTA = 1e-5
FORMAT = "gradward-demo"
VERSION = 1
RESULT_FILE = "result.json"


@dataclass(frozen=True, kw_only=True)
class DemoPlan:
    """The options of `gradward demo`, as plain values that can cross to another process."""

    topology: str
    workers: int
    attackers: int
    attack: str
    rule: str
    f: int | None
    dataset: str
    data_dir: str | None
    steps: int
    seed: int
    out: str | None = None  # Where the defended run keeps its audit log.
    replay: float | None = None  # The share of gradients that it audits.
    epsilon: float | None = None  # Each worker's privacy budget, in each run.
    secure_groups: int | None = None  # The size of the groups in which the defended run masks its gradients.

    @property
    def shape(self) -> str | None:
        return shape_of(self.topology)

    @property
    def honest_ranks(self) -> range:
        return range(self.workers - self.attackers)

    @property
    def attacking_ranks(self) -> range:
        return range(self.workers - self.attackers, self.workers)


def shape_of(topology: str) -> str | None:
    name = topology.partition("(")[0].strip()
    return name if name in SHAPES else None


def default_workers(topology: str, secure_groups: int | None) -> int:
    if secure_groups:  # Three groups are left once the attacker is named.
        return min(max(3 * secure_groups + 1, 1), MAX_WORKERS)
    return SHAPE_WORKERS if shape_of(topology) else WORKERS


def default_attackers(workers: int) -> int:
    """Just under a third of the workers, and at least one wherever one is a minority."""
    return max(1, (workers - 1) // 3) if workers >= 3 else 0


@dataclass(frozen=True)
class PhaseResult:
    """One training run. It stops at step `diverged_at` if its weights are no longer finite."""

    accuracy: float
    diverged_at: int | None
    seconds: float


@dataclass(frozen=True)
class DemoResult:
    """The outcome of each phase, the guard's verdict on each rank that it named, and its warnings."""

    plan: DemoPlan
    outcomes: Mapping[str, PhaseResult]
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
        path = folder / RESULT_FILE
        with explaining_os_errors(f"Could not save {path}", "Choose another --out.", ArtefactError):
            write_atomically(path, (json.dumps(self.document(), indent=2, allow_nan=False) + "\n").encode())
        return path
