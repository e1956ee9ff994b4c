"""Starts the workers through torch's elastic agent, the engine of `torchrun`, with no TCP store.

torchrun's own rendezvous opens a store that listens on every interface and takes writes from anyone.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous.api import RendezvousHandler, RendezvousInfo, RendezvousStoreInfo

from gradward._sim.datasets import load_dataset
from gradward._sim.demo.plan import DemoPlan
from gradward._sim.demo.task import privacy_parameters
from gradward._sim.demo.worker import work

# Forked workers share one import of torch, which costs seconds a process. Only Linux forks safely.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


class _OneMachine(RendezvousHandler):
    """The rendezvous of one agent with itself, in memory. Workers meet through a file instead."""

    def get_backend(self) -> str:
        return "gradward-demo"

    def get_run_id(self) -> str:
        return "gradward-demo"

    def next_rendezvous(self) -> RendezvousInfo:
        unused = RendezvousStoreInfo(master_addr="127.0.0.1", master_port=0)
        return RendezvousInfo(dist.HashStore(), rank=0, world_size=1, bootstrap_store_info=unused)

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        """No other agent could join, so there is nothing to close."""

    def shutdown(self) -> bool:
        return True


def launch(plan: DemoPlan, scratch: Path) -> dict[int, int]:
    """Run the workers to their end. Returns the exit code of each rank that failed."""
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    data = load_dataset(plan.dataset, None if plan.data_dir is None else Path(plan.data_dir))
    # The first optimizer imports torch's compiler, which is as slow as torch: once here, not in each fork.
    torch.optim.SGD([torch.zeros(1)])
    if plan.epsilon is not None:  # Likewise Opacus, and the search for the noise.
        privacy_parameters(plan, data)
    spec = WorkerSpec(
        role="worker",
        local_world_size=plan.workers + (plan.topology == "server"),
        rdzv_handler=_OneMachine(),
        entrypoint=work,
        args=(plan, data, scratch),
        max_restarts=0,
        monitor_interval=0.05,
    )
    logs = DefaultLogsSpecs(log_dir=str(scratch / "elastic"))
    result = LocalElasticAgent(spec, logs_specs=logs, start_method=_START_METHOD).run()
    if result.is_failed() and not result.failures:
        raise RuntimeError(f"torch's agent gave up on the workers, in state {result.state.name}")
    return {rank: failure.exitcode for rank, failure in result.failures.items()}
