"""Ranks as threads of this process, joined by real Gloo process groups on loopback."""

import gc
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

Result = TypeVar("Result")


def run_ranks(n: int, function: Callable[[dist.ProcessGroup], Result], deadline: float = 60) -> list[Result]:
    """Call `function(group)` on `n` ranks at once, and return the results in rank order.

    The first error on any rank is raised here. Ranks still running after `deadline` seconds are a
    `TimeoutError`. There is no default group, so ask `group.rank()` and `group.size()`.
    """
    gc.collect()  # Earlier jobs are cycles, which keep their groups' sockets and threads until then.
    store = dist.HashStore()
    results: dict[int, Result] = {}
    errors: list[BaseException] = []
    # A group that is freed closes its sockets, which would break a rank that is still reading.
    groups: list[dist.ProcessGroup] = []
    progress = threading.Condition()

    def work(rank: int) -> None:
        try:
            groups.append(group := _join(store, rank, n, deadline))
            results[rank] = function(group)
        except BaseException as error:
            error.add_note(f"Raised on rank {rank} of {n}.")
            errors.append(error)
        with progress:
            progress.notify()

    threads = [threading.Thread(target=work, args=(rank,), daemon=True) for rank in range(n)]
    for thread in threads:
        thread.start()
    with progress:
        progress.wait_for(lambda: errors or len(results) == n, deadline)
    # Ranks that wait for a failed one would hold the test up until the deadline, so the wait is short.
    patience = time.monotonic() + 2
    for thread in threads:
        thread.join(max(0, patience - time.monotonic()))
    if errors:
        raise errors[0]
    if late := [rank for rank in range(n) if rank not in results]:
        raise TimeoutError(f"Ranks {late} of {n} were still running after {deadline} s.")
    return [results[rank] for rank in range(n)]


def _join(store: dist.Store, rank: int, n: int, deadline: float) -> dist.ProcessGroup:
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=deadline)
    gloo = dist.ProcessGroup.BackendType.GLOO
    group = dist.ProcessGroup(store, rank, n)
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, n, options))
    return group
