"""Short messages through the job's store, for a guard that is off and so must run no collective."""

import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from gradward._distributed.exchange import Exchange
from gradward._distributed.liveness.links import Links

# The exchanges that each group has had. All of its ranks count alike, which keeps the keys apart.
_ROUNDS: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()


class StoreExchange(Exchange):
    """NCCL allocates buffers for every pair of ranks at the first all-to-all, and keeps them."""

    def __init__(self, plain: Exchange) -> None:
        super().__init__(plain.group, plain.device)

    def all_gather_bytes(self, mine: bytes) -> list[bytes]:
        store: Any = self.group.get_group_store()
        if store is None:  # MPI has none.
            return super().all_gather_bytes(mine)
        _ROUNDS[self.group] = number = _ROUNDS.get(self.group, 0) + 1
        keys = [f"gradward/exchange/{number}/{rank}" for rank in range(self.size)]
        store.set(keys[self.rank], mine)
        store.wait(keys, timedelta(seconds=Links(self).timeout))
        return list(store.multi_get(keys))
