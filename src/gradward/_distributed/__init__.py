"""The guard inside a torch.distributed job, where each rank aggregates a shard of the columns."""

from gradward._distributed.job import JobGuard
from gradward._distributed.modes.voting.groups import voting_group
from gradward._distributed.set_up import Request, protect_job

__all__ = ["JobGuard", "Request", "protect_job", "voting_group"]
