"""Ranks fork from one process that has loaded the trainers, which take seconds to import."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import cloudpickle
import pytest

from tests import processes
from tests.warm import warm_up

DEADLINE = 100


def _load() -> None:
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", MASTER_ADDR="127.0.0.1")
    processes.CONTEXT = multiprocessing.get_context("fork")
    warm_up("tests.distributed.trainers.hugging_face_jobs", "tests.distributed.trainers.lightning_jobs")


def _launch(n: int, task: bytes) -> list:
    def as_under_torchrun(rank):
        for prefix in "", "LOCAL_":
            os.environ.update({f"{prefix}RANK": str(rank), f"{prefix}WORLD_SIZE": str(n)})
        return cloudpickle.loads(task)(rank)

    return processes.run_processes(n, as_under_torchrun, DEADLINE)


def _launch_alone(task: bytes) -> None:
    def as_a_plain_script(_):
        import torch.distributed as dist

        dist.destroy_process_group()
        cloudpickle.loads(task)()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    processes.run_processes(1, as_a_plain_script, DEADLINE)


@pytest.fixture(scope="session")
def launcher():
    with ProcessPoolExecutor(1, processes.CONTEXT, _load) as pool:
        yield pool


@pytest.fixture
def ranks(launcher):
    """`ranks(n, function)` calls `function(rank)` in a job of `n` processes, and returns the results."""
    return lambda n, function: launcher.submit(_launch, n, cloudpickle.dumps(function)).result(2 * DEADLINE)


@pytest.fixture
def alone(launcher):
    """`alone(function)` calls it in a new process that belongs to no job."""
    return lambda function: launcher.submit(_launch_alone, cloudpickle.dumps(function)).result(2 * DEADLINE)
