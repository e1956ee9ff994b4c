"""A collective in the backward pass mixes the ranks' gradients before the guard sees them."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, init_device_mesh
from torch.nn.modules._functions import SyncBatchNorm
from torch.utils.checkpoint import checkpoint

import gradward
from gradward._distributed import backward_graph
from tests.distributed.jobs.jobs import batch, heard, network, protected, train
from tests.processes import run_processes, run_processes_after

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def summed(gradient):
    dist.all_reduce(gradient := gradient.clone())
    return gradient


class GatherAndKeepOwn(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        dist.all_gather(parts := [torch.empty_like(x) for _ in range(dist.get_world_size())], x)
        return torch.cat(parts)

    @staticmethod
    def backward(_, gradient):
        return gradient.chunk(dist.get_world_size())[dist.get_rank()]


class GatherAndSum(GatherAndKeepOwn):
    @staticmethod
    def backward(_, gradient):
        return summed(gradient).chunk(dist.get_world_size())[dist.get_rank()]


def by_functional(x):
    return functional.all_gather_tensor_autograd(x, 0, dist.group.WORLD)


def by_dtensor(x):
    return DTensor.from_local(x, init_device_mesh("cpu", (3,)), [Shard(0)]).full_tensor(
        grad_placements=[Partial()]
    )


def contrastive(model, step, rank, gather):
    x = batch(step, rank)[0]
    own = model(x)
    loss = nn.functional.cross_entropy(own @ gather(own).T, torch.arange(len(x)))
    dist.all_reduce(loss.detach().clone())  # For a log.
    return loss


def check(wrap, gather, rank, found):
    model = wrap(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    guard = gradward.protect(model, optimizer)
    for step, used in enumerate([None, None, gather, gather, None]):
        optimizer.zero_grad()
        with heard() as kinds:
            contrastive(model, step, rank, used or (lambda x: x)).backward()
        assert ("backward_collective" in kinds) == (found and step == 2), (gather, step)
        optimizer.step()
    summary = guard.summary()
    assert (summary["protected_steps"], summary["optimizer_steps"]) == (3 if found else 5, 5)
    assert ("collective in its backward pass" in str(summary), summary["tolerance"]) == (found, not found)


@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, fully_shard], ids=["ddp", "fsdp"])
def test_the_job_is_told_before_the_update_and_such_steps_do_not_count(wrap):
    def work(rank):
        for gather in (
            lambda x: torch.cat(differentiable.all_gather(x)),
            lambda x: differentiable.all_reduce(x),
            by_functional,
            by_dtensor,
            GatherAndSum.apply,
        ):
            check(wrap, gather, rank, found=True)
        for gather in GatherAndKeepOwn.apply, lambda x: checkpoint(torch.tanh, x, use_reentrant=True):
            check(wrap, gather, rank, found=False)

    run_processes(3, work)


def load_the_compiler():
    torch.compile(torch.tanh, backend="aot_eager")(torch.ones(2, requires_grad=True)).sum().backward()


def test_a_compiled_loss_is_looked_into():
    def work(rank):
        for gather, found in (by_functional, True), (lambda x: x.tanh(), False):
            compiled = torch.compile(gather, backend="aot_eager", fullgraph=True)
            check(nn.parallel.DistributedDataParallel, compiled, rank, found)

    run_processes_after(load_the_compiler, 3, work)


def test_sync_batch_norm_is_told_of_at_once():
    """It trains only on a GPU, so here it stands unused in the model."""
    assert backward_graph._communicates(SyncBatchNorm)

    def work(rank):
        model = nn.parallel.DistributedDataParallel(network())
        model.module[0].norm = norm = nn.SyncBatchNorm(4, affine=False, track_running_stats=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with heard() as kinds:
            guard = gradward.protect(model, optimizer)
        train(model, optimizer, rank, range(2))
        norm.eval()
        train(model, optimizer, rank, range(3))
        return kinds, guard.summary()["protected_steps"]

    assert run_processes(3, work) == [(["backward_collective"], 3)] * 3


def test_a_graph_is_read_once_while_its_size_stays():
    def work(rank):
        read, reads = backward_graph._collectives, []
        backward_graph._collectives = lambda *roots: reads.append(len(roots)) or read(*roots)
        train(*protected(network())[:2], rank, range(20))
        return len(reads)

    assert max(run_processes(3, work)) <= 5
