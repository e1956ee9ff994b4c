"""The guard inside a torch.distributed job, where each rank aggregates a shard of the columns."""

from gradward._collective.protect import protect

__all__ = ["protect"]
