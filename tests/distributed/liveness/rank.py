"""One rank of a job in which something goes wrong. It writes what it learns to standard output, as JSON."""

import gc
import json
import logging
import os
import signal
import threading
import time
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradward
from gradward._core.guard.engine import Engine

# In seconds. A job runs under the long timeout until just before a stall, so that load cannot cause one.
LONG, SHORT = 600, 12
STEPS = 5


@dataclass(frozen=True)
class Scenario:
    fault: str | None  # kill, stop, stop-inside, hang, crash, slow or barrier
    victims: tuple[int, ...] = ()
    model: str = "ddp"  # or batchnorm, fsdp
    store: str = "tcp"  # kept by rank 0; or file
    at: int = 3
    own: bool = False  # The fault comes just before an all-reduce of the script's own.
    busy: int | None = None  # This rank is healthy, but at work until the others have ended.
    two_models: bool = False  # After the fault, the odd ranks are under another guard than the even ones.
    n: int = 3

    @property
    def stalls(self):
        return self.fault in ("stop", "stop-inside", "hang", "slow", "barrier")


def say(kind, **details):
    print(json.dumps({"kind": kind, "time": time.monotonic(), **details}), flush=True)


def wait_for(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


class Reporter(logging.Handler):
    def emit(self, record):
        say(record.event.kind, workers=record.event.workers, message=record.event.message)


def build(kind):
    norm = nn.BatchNorm1d(8) if kind == "batchnorm" else nn.Tanh()
    model = nn.Sequential(nn.Linear(8, 8), norm, nn.Linear(8, 2))
    if kind == "fsdp":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
    else:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    gradward.protect(model, optimizer)

    def step():
        optimizer.zero_grad()
        model(torch.randn(16, 8)).square().mean().backward()
        optimizer.step()

    return step


def join(scenario, rank, folder):
    timeout = timedelta(seconds=LONG)
    if scenario.store == "file":
        store = dist.FileStore(str(folder / "store"), scenario.n)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=scenario.n, timeout=timeout)
    else:
        dist.init_process_group("gloo", "env://", rank=rank, world_size=scenario.n, timeout=timeout)


def suspend():
    os.kill(os.getpid(), signal.SIGSTOP)


def strike(scenario, rank, folder):
    dist.barrier()
    if scenario.stalls:
        # A slow rank must come back before the timeout, however loaded the machine is.
        seconds = 2 * SHORT if scenario.fault == "slow" else SHORT
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))
    say("fault")
    if rank == scenario.busy:
        assert wait_for((folder / "ended").exists)
    if rank not in scenario.victims:
        if len(scenario.victims) > 1:  # Under load, one could otherwise outlive the roll call.
            assert wait_for(lambda: all((folder / f"{each}.end").exists() for each in scenario.victims))
        return
    time.sleep(1)  # Gloo may still be sending this rank's part of the barrier.
    match scenario.fault:
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "stop":
            suspend()
        case "stop-inside":
            Engine.stepping = lambda *given, stock=Engine.stepping: suspend() or stock(*given)
        case "hang":
            assert wait_for((folder / "ended").exists)
        case "crash":
            raise RuntimeError("DataLoader timed out after 5 seconds")
        case "slow":
            assert wait_for(lambda: '"late"' in (folder / "0.out").read_text())
        case "barrier":
            dist.barrier()


def is_alone():
    gc.collect()
    return threading.active_count() == 1


def main(scenario, rank, folder):
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    join(scenario, rank, folder)
    # All jobs compile their kernels first, and only then does any of them meet a deadline.
    build(scenario.model)()
    wait_for(is_alone, 20)
    say("ready")
    assert wait_for((folder.parent / "go").exists)

    logging.getLogger("gradward").addHandler(Reporter())
    store = dist.group.WORLD.get_group_store()
    step, keys = build(scenario.model), store.num_keys()
    other = build(scenario.model) if scenario.two_models else None
    try:
        for number in range(STEPS):
            if number == scenario.at and scenario.fault:
                strike(scenario, rank, folder)
                if other and rank % 2:
                    other()
            if scenario.own:
                dist.all_reduce(torch.ones(1 << 12))
            step()
    except gradward.WorkerLostError as error:
        say("raised", workers=error.workers)
        raise
    del step
    wait_for(is_alone, 20)
    say("done", new_keys=store.num_keys() - keys, threads=[thread.name for thread in threading.enumerate()])
    dist.barrier()
    dist.destroy_process_group()
