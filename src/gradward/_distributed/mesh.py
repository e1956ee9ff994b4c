"""Jobs in which one replica of the model spans several ranks, as under model parallelism.

Those ranks mix one rank's fault into each other's gradients before any reduction. So the guard's workers are
the replicas. A replica's gradient has those of its stages and slices side by side, and is the sum along the
axis of context or expert parallel.
"""

import hashlib
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch.distributed as dist

from gradward._base.text import listed
from gradward._core import Indices, Parts, Placement
from gradward._distributed.exchange import Exchange

Axis = Collection[int]


@dataclass(frozen=True)
class Mesh:
    """The global ranks that lie along each axis from this one, itself included."""

    data: tuple[int, ...]
    tensor: tuple[int, ...]
    pipeline: tuple[int, ...]
    shared: tuple[int, ...]  # Context and expert parallel, whose ranks FSDP takes for more of the data axis.

    @classmethod
    def of(cls, reduced: Axis, tensor: Axis = (), pipeline: Axis = (), shared: Iterable[Axis] = ()) -> Self:
        """`reduced` are all ranks whose gradients are averaged, and `shared` the axes that lie among them."""
        here = dist.get_rank()
        mixed = {here}
        for axis in sorted(map(set, shared), key=len):
            mixed = axis if mixed <= axis else {a + b - here for a in mixed for b in axis}
        data, left, first = [], set(reduced), min(mixed)
        while left:
            data.append(min(left) + here - first)
            left -= {data[-1] + each - here for each in mixed}
        return cls(tuple(data), *(tuple(sorted(each or [here])) for each in (tensor, pipeline, mixed)))

    @property
    def grid(self) -> Indices:
        """A row of ranks for each replica. Each axis has the same strides everywhere in a `DeviceMesh`."""
        parts = np.add.outer(np.add.outer(self.pipeline, self.shared), self.tensor).ravel()
        grid: Indices = np.add.outer(self.data, parts) - 3 * dist.get_rank()
        return grid

    @property
    def spans_job(self) -> bool:
        return np.array_equal(np.sort(self.grid, None), np.arange(dist.get_world_size()))


class Replica:
    """This rank's replica, and its ways to the other ranks. All of the job's ranks make theirs together.

    `everyone` joins them, and `sizes` are those of the tensors whose gradients this one computes.
    """

    def __init__(self, mesh: Mesh, everyone: Exchange, sizes: dict[str, int]) -> None:
        grid = mesh.grid
        self.worker, self.part = (int(at[0]) for at in np.nonzero(grid == dist.get_rank()))
        self.workers: tuple[int, ...] = tuple(grid[:, 0].tolist())  # Each goes by its first rank.
        self.mesh, self.members = mesh, grid
        self.peers, self.partners = everyone.split(grid.T), everyone.split(grid)
        # These hold copies of the tensors that are not split, and so must treat each unit alike.
        slices, in_stage = len(mesh.tensor), len(mesh.tensor) * len(mesh.shared)
        self.slices = self.partners if in_stage > 1 else None
        if self.slices and len(mesh.pipeline) > 1:
            self.slices = everyone.split(grid.reshape(-1, in_stage))
        mine = json.dumps(sizes).encode()
        longest = max(map(int.from_bytes, self.partners.all_gather_bytes(len(mine).to_bytes(8))))
        gathered = self.partners.all_gather_bytes(mine.ljust(longest))  # In the order of their ranks.
        places = grid[self.worker].argsort().argsort().reshape(len(mesh.pipeline), -1, slices)
        parts = [json.loads(gathered[at]) for at in places[:, 0].ravel()]
        self.sizes: dict[str, int] = {
            name + f" (slice {at % slices})" * (slices > 1): size
            for at, part in enumerate(parts)
            for name, size in part.items()
        }
        before = parts[: self.part // in_stage * slices + self.part % slices]
        self._counts = list(map(len, parts))
        self.first_tensor = sum(map(len, before))
        self.first_column: int = sum(sum(part.values()) for part in before)

    @property
    def ranks(self) -> list[int]:
        ranks: list[int] = self.members[self.worker].tolist()
        return ranks

    def gap(self) -> str:
        mesh = self.mesh
        axes = {"tensor": mesh.tensor, "pipeline": mesh.pipeline, "context or expert": mesh.shared}
        found = listed([f"{name} parallel ({len(axis)})" for name, axis in axes.items() if len(axis) > 1])
        return (
            f"Which of a replica's {self.partners.size} ranks is at fault, unless the fault is confined to "
            f"one rank's tensors. These axes have no peers to outvote it: {found}."
        )

    def nominates(self, step: int) -> bool:
        """Whether it is this rank's turn to choose weights to watch. A replica has one rank's places."""
        return self.part == (step + self.worker) % self.partners.size

    def worker_of(self, rank: int) -> int:
        return int(np.nonzero(self.members == rank)[0][0])

    def parts(self, of_ranks: tuple[Placement, ...]) -> Parts | None:
        """None where several ranks add to each tensor."""
        of_tensors = np.repeat(np.arange(len(self._counts)), self._counts)
        return Parts(of_tensors, self.members, of_ranks) if len(self.mesh.shared) == 1 else None

    def placements(self, of_ranks: tuple[Placement, ...]) -> tuple[Placement, ...]:
        """Each replica's. None equals a rank's, or on another mesh that rank would inherit its record."""
        return tuple(_joined([of_ranks[each] for each in ranks]) for ranks in self.members.tolist())


def _joined(places: list[Placement]) -> Placement:
    """Replicas of different ranks may have the same hosts and devices, so a digest tells them apart."""
    hosts = ",".join(dict.fromkeys(each.host for each in places))
    devices = ",".join(dict.fromkeys(each.device for each in places))
    members = hashlib.sha256(json.dumps(places).encode()).hexdigest()[:12]
    return Placement(hosts, f"{devices} ({len(places)} ranks, {members})", places[0].slot)
