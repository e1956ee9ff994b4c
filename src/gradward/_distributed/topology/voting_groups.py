"""Which ranks compute the same batch."""

from typing import NamedTuple, cast

import numpy as np
import torch.distributed as dist

from gradward._base.errors import ConfigError
from gradward._base.options import whole_number
from gradward._core import Indices


class VotingGroup(NamedTuple):
    """What a sampler takes in place of the world size and the rank."""

    groups: int
    group: int


def voting_group(redundancy: int, process_group: dist.ProcessGroup | None = None) -> VotingGroup:
    """The number of groups under `protect(..., redundancy=redundancy)`, and the one that this rank is in.

    All members of a group must get the same batches: `DistributedSampler(data, *voting_group(3))`.
    """
    if process_group is None and not dist.is_initialized():
        raise ConfigError("voting_group() needs the job's ranks. Call it after init_process_group().")
    group = process_group or cast(dist.ProcessGroup, dist.group.WORLD)
    groups = count_groups(group.size(), redundancy)
    return VotingGroup(groups, group.rank() % groups)


def count_groups(n: int, redundancy: object) -> int:
    if (size := whole_number("redundancy", redundancy, least=1)) > n:
        raise ConfigError(f"redundancy={size} needs at least {size} ranks, and there are {n}.")
    return n // size


def members_of(n: int, groups: int) -> list[Indices]:
    """Dealt out in turn, since neighbouring ranks share a host. Any that are left over add to a group."""
    return [np.arange(first, n, groups) for first in range(groups)]


def voting_tolerance(members: list[Indices], bad_groups: int) -> int:
    """The most bad ranks, however placed, that cannot hold half of more than `bad_groups` groups."""
    return sum(sorted((len(group) + 1) // 2 for group in members)[: bad_groups + 1]) - 1
