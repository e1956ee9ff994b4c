"""The guard inside a torch.distributed job, where each rank aggregates a shard of the columns."""

from gradward._collective.job import JobGuard
from gradward._collective.protect import Request, protect_job
from gradward._collective.voting.groups import voting_group

__all__ = ["JobGuard", "Request", "protect_job", "voting_group"]
