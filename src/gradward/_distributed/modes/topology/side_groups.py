"""Small Gloo groups of gradward's own, beside the job's. Only their members take part in making one."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradward._base.errors import WorkerLostError
from gradward._distributed.exchange import Exchange
from gradward._distributed.liveness.links import Links


def side_group(exchange: Exchange, token: str, members: Sequence[int]) -> dist.ProcessGroup:
    """All members call this together, and ranks make their groups in one order that all agree on."""
    store = dist.PrefixStore(f"gradward/{token}/{list(members)}", exchange.group.get_group_store())
    rank, size = members.index(exchange.rank), len(members)
    links = Links(exchange)
    timeout = timedelta(seconds=links.timeout)
    gloo: Any = dist.ProcessGroupGloo
    try:
        if links.can_probe:  # The job runs on Gloo, so keep to the interfaces that it was given.
            options = gloo._Options()
            options._devices, options._timeout = links._backend.options._devices, timeout
            backend = gloo(store, rank, size, options)
        else:
            backend = gloo(store, rank, size, timeout)
    except RuntimeError as error:
        raise WorkerLostError(
            f"Ranks {list(members)} could not reach each other over Gloo, which this topology needs. Set "
            f"GLOO_SOCKET_IFNAME to an interface that joins their hosts. Gloo said: {error}"
        ) from error
    group, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, backend)
    return group
