"""Jobs in which one replica of the model spans several ranks, as under tensor and pipeline parallel.

Those ranks mix one rank's fault into each other's gradients before any reduction. So the guard's workers are
the replicas, and a replica's gradient is that of all its ranks, side by side.
"""

import json
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch.distributed as dist

from gradward._core import Indices, Placement
from gradward._distributed.exchange import Exchange


@dataclass(frozen=True)
class Mesh:
    """The global ranks that lie along each axis from this one, itself included."""

    data: tuple[int, ...]
    tensor: tuple[int, ...]
    pipeline: tuple[int, ...]

    @classmethod
    def of(cls, data: tuple[int, ...], tensor: tuple[int, ...]) -> Self:
        here = (dist.get_rank(),)
        return cls(data, tensor or here, here)

    @property
    def grid(self) -> Indices:
        """A row of ranks for each replica. Each axis has the same strides everywhere in a `DeviceMesh`."""
        parts = np.add.outer(self.pipeline, self.tensor).ravel()
        grid: Indices = np.add.outer(self.data, parts) - 2 * dist.get_rank()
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
        self.members = grid
        self.peers, self.partners = everyone.split(grid.T), everyone.split(grid)
        # These hold copies of the tensors that are not split, and so must treat each unit alike.
        self.slices = self.partners if len(mesh.tensor) > 1 else None
        if self.slices and len(mesh.pipeline) > 1:
            self.slices = everyone.split(grid.reshape(-1, len(mesh.tensor)))
        mine = json.dumps(sizes).encode()
        longest = max(map(int.from_bytes, self.partners.all_gather_bytes(len(mine).to_bytes(8))))
        gathered = self.partners.all_gather_bytes(mine.ljust(longest))  # In the order of their ranks.
        parts = [json.loads(gathered[at]) for at in grid[self.worker].argsort().argsort()]
        self.sizes: dict[str, int] = {
            name + f" (slice {at % len(mesh.tensor)})" * (len(mesh.tensor) > 1): size
            for at, part in enumerate(parts)
            for name, size in part.items()
        }
        self.first_tensor = sum(map(len, parts[: self.part]))
        self.first_column: int = sum(sum(part.values()) for part in parts[: self.part])

    def nominates(self, step: int) -> bool:
        """Whether it is this rank's turn to choose weights to watch. A replica has one rank's places."""
        return self.part == (step + self.worker) % self.partners.size

    def worker_of(self, rank: int) -> int:
        return int(np.nonzero(self.members == rank)[0][0])

    def placements(self, of_ranks: tuple[Placement, ...]) -> tuple[Placement, ...]:
        """Each replica's: its first rank's, with the hosts of all."""
        return tuple(
            of_ranks[ranks[0]]._replace(host=",".join(dict.fromkeys(of_ranks[each].host for each in ranks)))
            for ranks in self.members.tolist()
        )
