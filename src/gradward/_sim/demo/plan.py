"""What one demo is to do."""

import json
from dataclasses import asdict, dataclass

PHASES = ("clean", "undefended", "defended")
TOPOLOGIES = {"ddp": "DDP", "fsdp": "FSDP2", "server": "server"}
# These take options, and are set beside plain DDP. Nine workers make three groups of three.
SHAPES, SHAPE_WORKERS, WORKERS = ("hierarchical", "tree", "gossip"), 9, 7
MAX_WORKERS = 32  # Each is a process with a socket to every other.
DELTA = 1e-5


@dataclass(frozen=True, kw_only=True)
class Plan:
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

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        return cls(**json.loads(text))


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
