"""One rank of the demo: the same loop three times, and `protect` in the last."""

import logging
import os
import signal
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from gradward._base.errors import GradwardError
from gradward._distributed import MACHINE_VARIABLE, parse_topology, protect
from gradward._sim.datasets import Dataset
from gradward._sim.demo.attacker import Attacker, assumed_defence
from gradward._sim.demo.messages import LogForwarder, MessageFile, on_command_exit
from gradward._sim.demo.plan import PHASES, DemoPlan
from gradward._sim.demo.served import run_on_server
from gradward._sim.demo.task import BatchSource, DemoTask, optimizer_for

_PEER_TIMEOUT = timedelta(seconds=60)
_LINGER_SECONDS = 1.0
_VALIDATIONS = 20


def work(plan: DemoPlan, data: Dataset, scratch: Path) -> None:
    """The entry point of each process that the agent starts."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)  # Python's handlers cannot run during a collective
    on_command_exit(lambda: os._exit(1))
    rank, messages = int(os.environ["RANK"]), MessageFile(scratch)
    try:
        run = run_on_server if plan.topology == "server" else _run_rank
        run(plan, DemoTask(data, plan.seed), rank, scratch)
    except Exception as error:
        text = str(error) if isinstance(error, GradwardError) else f"{type(error).__name__}: {error}"
        messages.send("error", rank=rank, error=text)
        # If this is only the result of a peer's death, let the agent notice that death first.
        time.sleep(_LINGER_SECONDS)
        raise


def _run_rank(plan: DemoPlan, task: DemoTask, rank: int, scratch: Path) -> None:
    store = dist.FileStore(str(scratch / "store"), plan.workers)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=plan.workers, timeout=_PEER_TIMEOUT)
    send = MessageFile(scratch).send if rank == 0 else lambda *_, **__: None
    logging.getLogger("gradward").addHandler(LogForwarder(send))
    if plan.shape:
        os.environ[MACHINE_VARIABLE] = parse_topology(plan.topology).simulated_hosts(plan.workers)[rank]
    for phase in PHASES:
        guard = _train(phase, plan, task, send)
    if plan.shape == "gossip" and rank in plan.honest_ranks:  # Each knows only its own neighbours.
        for worker, verdict in guard.named.items():
            MessageFile(scratch).send("named", by=rank, worker=worker, verdict=str(verdict))
    dist.barrier()
    dist.destroy_process_group()


def _train(phase: str, plan: DemoPlan, task: DemoTask, send: Callable[..., None]) -> Any:
    """Returns the guard, if the phase has one."""
    rank, started = dist.get_rank(), time.monotonic()
    network = task.model()
    attacker = None
    if phase != "clean" and rank in plan.attacking_ranks:
        attacker = Attacker(network, plan, task, rank, assumed_defence(phase, plan))

    model = _distribute(network, plan.topology)
    optimizer, schedule = optimizer_for(model, plan.steps)
    batches = BatchSource(plan, task, rank, model, optimizer)
    guard: Any = None
    if phase == "defended":
        topology = plan.topology if plan.shape else None
        guard = protect(
            model,
            optimizer,
            rule=plan.rule,
            f=plan.f,
            iid=True,  # All ranks draw their batches from the same images.
            seed=plan.seed,
            topology=topology,
            replay=task.loss if plan.replay else None,
            replay_share=plan.replay,
            run_dir=plan.out,
        )

    diverged_at = None
    for step in range(plan.steps):
        if attacker:
            attacker.prepare(step)
        x, y = batches.batch(step)
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        schedule.step()
        if guard and plan.out:
            if plan.epsilon is None:
                guard.observe(loss=loss)
            if (step + 1) % max(plan.steps // _VALIDATIONS, 1) == 0:
                guard.observe(metric=task.accuracy(network))
        send("step", phase=phase, done=step + 1, loss=loss.item())
        if not _is_finite(network):
            diverged_at = step + 1
            break

    if guard:
        guard.close()
    accuracy = task.accuracy(network) if rank == 0 or plan.topology == "fsdp" else None  # FSDP needs all.
    if guard and plan.shape == "gossip":  # The models differ, so the worst honest one stands for all.
        worst = torch.tensor(task.accuracy(network) if rank in plan.honest_ranks else 1, dtype=torch.float64)
        dist.all_reduce(worst, dist.ReduceOp.MIN)
        accuracy = worst.item()
    named = guard.named if guard else {}
    if rank == 0:
        send("spent", phase=phase, epsilon=batches.epsilon)  # All ranks spend the same.
        send(
            "trained",
            phase=phase,
            accuracy=accuracy,
            diverged_at=diverged_at,
            seconds=time.monotonic() - started,
            # A verdict on a whole group names none of its ranks, and stays among the notes.
            verdicts=[(worker, str(verdict)) for worker, verdict in named.items() if isinstance(worker, int)],
        )
    return guard


def _distribute(network: nn.Module, topology: str) -> nn.Module:
    if topology != "fsdp":
        return DistributedDataParallel(network)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in network.get_submodule("hidden"), network:
        fully_shard(unit, mesh=mesh)
    return network


def _is_finite(network: nn.Module) -> bool:
    """The same answer on every rank, so that all stop at the same step."""
    weights = list(network.parameters())
    shards = [weight.to_local() for weight in weights if isinstance(weight, DTensor)]
    finite = torch.tensor(int(all(values.isfinite().all() for values in shards or weights)))
    if shards:
        dist.all_reduce(finite, dist.ReduceOp.MIN)
    return bool(finite)
