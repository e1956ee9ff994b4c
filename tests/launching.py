"""Ranks that fork from one process which has loaded some frameworks, since those take seconds to import."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import cloudpickle

from tests import processes
from tests.warm import warm_up

DEADLINE = 100


class Launcher(ProcessPoolExecutor):
    def __init__(self, *modules):
        super().__init__(1, processes.CONTEXT, _load, modules)

    def ranks(self, n, function):
        """Calls `function(rank)` in a job of `n` processes, and returns the results."""
        return self.submit(_launch, n, cloudpickle.dumps(function)).result(2 * DEADLINE)

    def alone(self, function):
        """Calls it in a new process that belongs to no job."""
        return self.submit(_launch_alone, cloudpickle.dumps(function)).result(2 * DEADLINE)


def as_under_torchrun(rank, n):
    for prefix in "", "LOCAL_":
        os.environ.update({f"{prefix}RANK": str(rank), f"{prefix}WORLD_SIZE": str(n)})


def _load(*modules):
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", MASTER_ADDR="127.0.0.1", DS_ACCELERATOR="cpu")
    processes.CONTEXT = multiprocessing.get_context("fork")
    warm_up(*modules)


def _launch(n, task):
    def work(rank):
        as_under_torchrun(rank, n)
        return cloudpickle.loads(task)(rank)

    return processes.run_processes(n, work, DEADLINE)


def _launch_alone(task):
    def as_a_plain_script(_):
        import torch.distributed as dist

        dist.destroy_process_group()
        cloudpickle.loads(task)()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    processes.run_processes(1, as_a_plain_script, DEADLINE)
