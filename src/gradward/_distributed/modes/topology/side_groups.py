"""Small Gloo groups of gradward's own, beside the job's. Only their members take part in making one."""

from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from gradward._base.errors import WorkerLostError
from gradward._base.torch_compat import gloo_group
from gradward._distributed.exchange import Exchange


def side_group(exchange: Exchange, token: str, members: Sequence[int]) -> dist.ProcessGroup:
    """All members call this together, and ranks make their groups in one order that all agree on."""
    store = dist.PrefixStore(f"gradward/{token}/{list(members)}", exchange.group.get_group_store())
    rank, timeout = members.index(exchange.rank), timedelta(seconds=exchange.timeout)
    # If the job runs on Gloo, keep to the network interfaces that it was given.
    like = exchange.backend if isinstance(exchange.backend, dist.ProcessGroupGloo) else None
    try:
        return gloo_group(store, rank, len(members), timeout, like)
    except RuntimeError as error:
        raise WorkerLostError(
            f"Ranks {list(members)} could not reach each other over Gloo, which this topology needs. Set "
            f"GLOO_SOCKET_IFNAME to an interface that joins their hosts. Gloo said: {error}"
        ) from error
