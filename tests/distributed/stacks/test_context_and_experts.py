"""Context and expert parallel, whose ranks FSDP2 takes for more of the data axis, as in torchtitan."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives, fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_gather
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import gradward
from tests.processes import run_processes

WIDTH, TOKENS, WARM = 10, 8, 14
each_axis = pytest.mark.parametrize("axis", ["cp", "ep"])


class Gather(torch.autograd.Function):
    """torch's own fails in a subgroup of Gloo's."""

    @staticmethod
    def forward(context, part, group):
        context.group, parts = group, [torch.empty_like(part) for _ in range(group.size())]
        dist.all_gather(parts, part, group)
        return torch.cat(parts)

    @staticmethod
    def backward(context, gradient):
        dist.all_reduce(gradient := gradient.contiguous().clone(), group=context.group)
        return gradient.chunk(context.group.size())[context.group.rank()], None


class Attention(nn.Module):
    """Each rank has a part of the sequence, and gathers the keys of the rest."""

    def __init__(self, mesh):
        super().__init__()
        self.group, self.keys = mesh.get_group(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        keys = Gather.apply(self.keys(x), self.group)
        return (x @ keys.T).softmax(1) @ keys


class Experts(nn.Module):
    """Three on each rank. The tokens go to them in turn, and come back."""

    def __init__(self, mesh):
        super().__init__()
        weights = torch.randn(3 * mesh.size(), WIDTH, WIDTH) / WIDTH
        self.group, self.weight = mesh.get_group(), nn.Parameter(distribute_tensor(weights, mesh, [Shard(0)]))

    def forward(self, x):
        routed = collectives.all_to_all_single_autograd(x, None, None, self.group)
        results = (routed @ self.weight.to_local()).tanh().sum(0)
        return collectives.all_to_all_single_autograd(results, None, None, self.group)


class Job:
    def __init__(self, axis, protect=True, copies=1):
        torch.manual_seed(0)
        sizes, names = (copies, dist.get_world_size() // 2 // copies, 2), ("copies", "shards", axis)
        self.device = "cuda" if dist.get_backend() == "nccl" else "cpu"
        self.mesh = mesh = init_device_mesh(self.device, sizes, mesh_dim_names=names)
        mesh["shards", axis]._flatten("all")
        middle, outer = (Experts if axis == "ep" else Attention)(mesh[axis]), ("copies",) * (copies > 1)
        self.model = nn.Sequential(nn.Linear(WIDTH, WIDTH), middle, nn.Linear(WIDTH, WIDTH))
        fully_shard(middle, mesh=mesh[(*outer, "shards" if axis == "ep" else "all")])
        fully_shard(self.model, mesh=mesh[(*outer, "all")])
        if axis == "ep":
            middle.set_gradient_divide_factor(dist.get_world_size())
            middle.set_force_sum_reduction_for_comms(True)
        self.start(protect)

    def start(self, protect):
        self.optimizer, self.events = torch.optim.AdamW(self.model.parameters(), foreach=False), []
        self.guard = protect and gradward.protect(
            self.model, self.optimizer, seed=0, iid=True, on_event=self.events.append
        )

    def train(self, steps, factor=1, gather=False):
        for step in steps:
            x = torch.randn(
                TOKENS, WIDTH, generator=torch.Generator().manual_seed(100 * step + dist.get_rank())
            )
            self.optimizer.zero_grad()
            output = self.model(x := x.to(self.device) + 1)
            loss = nn.functional.mse_loss(output, x.flip(1))
            (factor * loss + (sum(all_gather(output)).mean() if gather else 0)).backward()
            self.optimizer.step()
        return self

    def local(self):
        return torch.cat([each.to_local().detach().flatten() for each in self.model.parameters()])

    def kinds(self):
        self.guard.close()
        return {event.kind for event in self.events}


@each_axis
@pytest.mark.parametrize("copies", [1, 3])
def test_a_healthy_job_keeps_its_bits(axis, copies):
    def work(rank):
        stock, job = (Job(axis, protect, copies).train(range(WARM + 4)) for protect in (False, True))
        assert torch.equal(job.local(), stock.local())
        summary = job.guard.summary()
        assert (summary["n"], summary["protected_steps"], summary["left_out"]) == (3, WARM + 4, [])
        assert "context or expert parallel (2)" in str(summary)
        assert not job.kinds() & {"reduction_fault", "backward_collective"}

    run_processes(6, work)


@each_axis
def test_a_fault_is_traced_to_its_replica_and_a_collective_across_replicas_is_reported(axis):
    def work(rank):
        jobs = [Job(axis).train(range(WARM)) for _ in range(2)]
        for job, factor in zip(jobs, (math.nan, -1e4), strict=True):
            job.train([WARM], factor if rank == 3 else 1)
            assert job.guard.summary()["left_out"] == [{"worker": 2, "steps": 1}]
        assert torch.equal(jobs[0].local(), jobs[1].local())
        step = WARM
        while not job.guard.named and step < 150:
            job.train([step := step + 1], -4 if rank == 3 else 1)
        assert job.train([0], gather=True).kinds() & {"reduction_fault", "backward_collective"} == {
            "backward_collective"
        }
        return list(job.guard.named)

    assert run_processes(6, work) == [[2]] * 6


class Layer(nn.Module):
    """All of its weights are `DTensor`s before FSDP sees them, as torchtitan has it."""

    def __init__(self, dense, sparse):
        super().__init__()
        self.context, self.experts = dense.get_group("cp"), sparse.get_group("ep")
        weights = torch.randn(WIDTH, WIDTH) / 3, torch.randn(3 * sparse["ep"].size(), WIDTH, WIDTH) / WIDTH
        self.dense = nn.Parameter(distribute_tensor(weights[0], dense, [Replicate()] * dense.ndim))
        self.sparse = nn.Parameter(distribute_tensor(weights[1], sparse, [Replicate(), Shard(0)]))

    def forward(self, x):
        x = x @ self.dense.to_local(grad_placements=[Partial(), Partial(), Replicate()])
        x = collectives.all_to_all_single_autograd(
            x + Gather.apply(x, self.context).mean(0), None, None, self.experts
        )
        x = (x @ self.sparse.to_local(grad_placements=[Partial(), Shard(0)])).tanh().sum(0)
        return collectives.all_to_all_single_autograd(x, None, None, self.experts)


@functools.cache
def titan_meshes():
    world = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("world",))
    dense = world._unflatten(0, (3, 2, 2), ("dp_shard", "cp", "tp"))
    return dense, world._unflatten(0, (3, 4), ("edp_shard", "ep"))


class TitanJob(Job):
    """One unit for the layer and its experts, meshes that are cut from the world's, and sums for means."""

    def __init__(self, protect=True):
        from torch.distributed.fsdp._fully_shard._fsdp_common import ShardPlacementResult
        from torch.distributed.fsdp._fully_shard._fsdp_init import _get_mesh_info

        torch.manual_seed(0)
        self.device, (dense, sparse) = "cpu", titan_meshes()
        axes = (
            fsdp.DataParallelMeshDims(shard=("dp_shard", "cp")),
            fsdp.DataParallelMeshDims(shard="edp_shard"),
        )
        meshes = {2: _get_mesh_info(dense, axes[0]), 3: _get_mesh_info(sparse, axes[1])}
        self.model = fully_shard(
            Layer(dense, sparse),
            mesh=dense,
            dp_mesh_dims=axes[0],
            shard_placement_fn=lambda weight: ShardPlacementResult(Shard(0), meshes[weight.ndim]),
        )
        self.model.set_gradient_divide_factor(1.0)
        self.model.set_force_sum_reduction_for_comms(True)
        self.start(protect)


@pytest.mark.skipif(
    not hasattr(fsdp, "DataParallelMeshDims"), reason="This torch is too old for that layout."
)
def test_context_expert_and_tensor_parallel_on_torchtitans_meshes():
    def work(rank):
        stock, job = (TitanJob(protect).train(range(4)) for protect in (False, True))
        assert torch.equal(job.local(), stock.local())
        job.train(range(4, 8), math.nan if rank == dist.get_world_size() - 1 else 1)
        assert job.local().isfinite().all()
        assert not job.kinds() & {"reduction_fault", "backward_collective"}
        return list(job.guard.named), job.guard.summary()["protected_steps"]

    assert run_processes(12, work) == [([8], 8)] * 12
