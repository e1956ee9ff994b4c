"""The facts of a job that has passed its checks, from which a mode is built."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.optim import Optimizer

from gradward._core import Budgets, Engine, PrivacyAccount, Settings
from gradward._distributed.exchange import Exchange
from gradward._distributed.handshake import Handshake
from gradward._distributed.mesh import Replica
from gradward._distributed.options import CheckedOptions, JobOptions
from gradward._distributed.refusals import Features


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What an adapter tells the modes of the model."""

    module: nn.Module  # Not DDP's wrapper: its reducer holds the guard where no collector can see.
    parameters: dict[str, torch.Tensor]  # Those whose gradients are reduced, in the order of the columns.
    stack: str = "none"  # The summary's `topology`.
    shards: int = 0  # If FSDP2 reduces the gradients: how many ranks share each parameter out,
    shard: int = 0  # and which of them this is.
    flat: bool = False  # Whether the framework reduces flat buffers, whose results the guard does not see.
    ignored: frozenset[str] = frozenset()  # Parameters and buffers that each rank keeps to itself.
    shares_buffers: bool = False
    divides_buckets: bool = False  # Whether the framework divides whole buckets, after it has filled them.
    bucket_views: bool = False  # Whether `.grad` lies in the framework's bucket, and is reduced in place.
    local_sizes: Mapping[str, int] | None = None  # Of the gradients on this rank, if not the parameters' own.
    gaps: tuple[str, ...] = ()  # What this stack leaves uncovered.

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self.local_sizes or {}) or {
            name: parameter.numel() for name, parameter in self.parameters.items()
        }


@dataclass(frozen=True, kw_only=True)
class Job:
    """One rank's view of a job."""

    model: ModelFacts
    optimizers: Sequence[Optimizer]
    exchange: Exchange | None  # None in a process that trains alone.
    handshake: Handshake
    replica: Replica | None  # If each worker spans several ranks.
    switch: str  # The value of GRADWARD_MODE.
    options: JobOptions
    checked: CheckedOptions
    features: Features  # The keywords that are in force.
    protected: Container[int]  # The ids of the parameters that any guard in this process covers.
    account: PrivacyAccount | None  # If the model is private,
    budgets: Budgets | None  # and then what every rank has spent.

    @property
    def rank(self) -> int:
        return self.exchange.rank if self.exchange else 0

    def worker_of(self, rank: int) -> int:
        """The position among the guard's workers of the one that this rank computes for."""
        return self.replica.worker_of(rank) if self.replica else rank

    @property
    def worker(self) -> int:
        return self.replica.worker if self.replica else self.rank

    @property
    def settings(self) -> Settings:
        """With the job's ranks, or its replicas, as the workers."""
        return replace(self.checked.settings, workers=(self.replica or self.handshake).workers)

    def need_exchange(self) -> Exchange:
        assert self.exchange is not None, "Only the counting mode runs without other ranks."
        return self.exchange

    def plain_engine(self) -> Engine:
        replica, placements = self.replica, self.handshake.placements
        if replica is None:
            return Engine(self.settings, self.model.sizes or None, self.rank, placements)
        engine = Engine(self.settings, replica.sizes, self.worker, replica.placements(placements))
        engine.roster.parts = replica.parts(placements)
        return engine
