"""FSDP2 with tensor and pipeline parallel, where each worker is a replica of several ranks."""

import functools
import math
import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradward
from gradward._evidence import write_report
from tests.commands import warm_torchrun
from tests.devices import CPU
from tests.processes import run_processes

WIDTH, WARM, REPLICAS = 12, 14, 3
pipelines = pytest.mark.skipif(
    not hasattr(PipelineStage, "perform_reduce_grad"), reason="This torch is refused."
)


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        torch.manual_seed(number)
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 20), nn.Linear(20, WIDTH)
        self.factor = 1  # Of the gradient that this rank computes inside the block.

    def forward(self, x):
        hidden = self.up(self.norm(x)).tanh()
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient * self.factor)
        return x + self.down(hidden)


class Job:
    """A mesh of pipeline, data and tensor axes, in that order. `loops` is the number of stages on a rank."""

    def __init__(self, stages=1, slices=1, loops=1, protect=True, shard=fully_shard, **keywords):
        sizes = stages, dist.get_world_size() // stages // slices, slices
        self.device = (
            torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else CPU
        )
        mesh = init_device_mesh(self.device.type, sizes, mesh_dim_names=("pp", "dp", "tp"))
        self.stage, self.replica, _ = mesh.get_coordinate()
        numbers, self.is_last = range(self.stage, stages * loops, stages), self.stage == stages - 1
        self.blocks = nn.ModuleList(map(Block, numbers))
        for block in self.blocks:
            if slices > 1:
                parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
            shard(block.down, mesh=mesh["dp"])
            shard(block, mesh=mesh["dp"])
        self.schedule = None
        if stages > 1:
            parts = [
                PipelineStage(block, number, stages * loops, self.device, group=mesh.get_group("pp"))
                for number, block in zip(numbers, self.blocks, strict=True)
            ]
            kind, parts = (Schedule1F1B, parts[0]) if loops == 1 else (ScheduleInterleaved1F1B, parts)
            self.schedule = kind(parts, 2, loss_fn=nn.functional.mse_loss)
        self.optimizer = torch.optim.AdamW(self.blocks.parameters(), lr=1e-3, foreach=False)
        self.events, protected = [], self.schedule or self.blocks[0]
        self.guard = protect and gradward.protect(
            protected, self.optimizer, seed=0, iid=True, on_event=self.events.append, **keywords
        )

    def backward(self, step, factor=1):
        x = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(100 * step + self.replica))
        x, self.blocks[-1].factor = x.to(self.device), factor
        self.optimizer.zero_grad()
        if self.schedule is None:
            nn.functional.mse_loss(self.blocks[0](x), x.flip(1)).backward()
        else:
            self.schedule.step(*[x] * (self.stage == 0), target=x.flip(1) if self.is_last else None)

    def train(self, steps, factor=1):
        for step in steps:
            self.backward(step, factor)
            self.optimizer.step()
        return self

    def local(self, of=lambda parameter: parameter):
        return torch.cat([of(each).to_local().detach().flatten() for each in self.blocks.parameters()])

    def gradient(self):
        return self.local(lambda parameter: parameter.grad)

    def resume(self, other):
        other.guard.close()
        self.guard.load_state_dict(other.guard.state_dict())
        return self

    def kinds(self):
        self.guard.close()
        return {event.kind for event in self.events}


@pytest.mark.parametrize(
    ("stages", "slices", "loops"),
    [(1, 2, 1), pytest.param(2, 1, 2, marks=pipelines), pytest.param(2, 2, 1, marks=pipelines)],
)
def test_a_healthy_job_keeps_its_bits(stages, slices, loops):
    def work(rank):
        stock, job = (Job(stages, slices, loops, protect).train(range(4)) for protect in (False, True))
        assert torch.equal(job.local(), stock.local())
        summary = job.guard.summary()
        assert (summary["n"], summary["tolerance"], summary["left_out"]) == (REPLICAS, 1, [])
        assert summary["steps"] == summary["protected_steps"] == 4
        assert f"Which of a replica's {stages * slices} ranks" in str(summary)
        assert not job.kinds() & {"reduction_fault", "backward_collective", "uncovered"}

    run_processes(REPLICAS * stages * slices, work)


@pytest.mark.parametrize(
    ("stages", "slices", "bad", "replica"), [(1, 2, 3, 2), pytest.param(2, 1, 4, 1, marks=pipelines)]
)
def test_one_ranks_fault_is_kept_out_everywhere_and_traced_to_its_replica(
    stages, slices, bad, replica, tmp_path
):
    def work(rank):
        job = Job(stages, slices, run_dir=tmp_path / "run").train(range(WARM))
        state, gradients = job.guard.state_dict(), []
        for factor in math.nan, -1e4:
            job.guard.load_state_dict(state)
            job.backward(WARM, factor if rank == bad else 1)
            gradients.append(job.gradient())
            assert job.guard.summary()["left_out"] == [{"worker": replica, "steps": 1}]
        assert torch.equal(*gradients)
        assert 0 < gradients[0].abs().max() < 1
        job.guard.load_state_dict(state)
        step = WARM
        while not job.guard.named and step < 150:
            job.train([step := step + 1], -8 if rank == bad else 1)
        dcp.save({"guard": job.guard}, checkpoint_id=tmp_path / "checkpoint")
        if rank == bad:
            job.guard.note_checkpoint(tmp_path / "checkpoint")
        job.train([step + 1])
        assert "reduction_fault" not in job.kinds()
        resumed = Job(stages, slices)
        dcp.load({"guard": resumed.guard}, checkpoint_id=tmp_path / "checkpoint")
        resumed.train([0], math.nan if rank == bad else 1)
        assert resumed.local().isfinite().all()
        if slices > 1:
            dcp.load({"guard": (unsplit := Job()).guard}, checkpoint_id=tmp_path / "checkpoint")
            summary = unsplit.train([0]).guard.summary()  # The replica's first rank is healthy.
            assert (summary["named"], summary["left_out"], len(summary["named_elsewhere"])) == ([], [], 1)
            resumed.guard.load_state_dict(unsplit.guard.state_dict())
        return list(job.guard.named), list(resumed.guard.named), job.blocks[0].norm.weight.to_local().tolist()

    named, resumed, copies = zip(*run_processes(REPLICAS * 2, work), strict=True)
    assert named == resumed == ([replica],) * 6
    assert slices == 1 or copies[::2] == copies[1::2]
    assert f"Worker {replica}" in write_report(tmp_path / "run").path.read_text()


@pipelines
def test_stages_may_differ_in_their_groups_and_types_and_one_may_be_frozen():
    def work(rank):
        dist.new_group([0, 1])
        policy = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16 if rank < REPLICAS else None)
        jobs = [
            Job(2, protect=on, shard=functools.partial(fully_shard, mp_policy=policy)) for on in (False, True)
        ]
        for job in jobs:
            job.train(range(3)).blocks.requires_grad_(job.stage == 0)
            job.train(range(3, 5))
        assert torch.equal(jobs[0].local(), jobs[1].local())
        assert jobs[1].guard.summary()["steps"] == 5
        assert "reduction_fault" not in jobs[1].kinds()

    run_processes(2 * REPLICAS, work)


@pipelines
def test_what_goes_around_the_schedule_or_is_not_covered_is_refused():
    def work(rank):
        with pytest.raises(gradward.ConfigError, match=r"Under pipeline parallel.*rule median"):
            Job(2, rule="median")
        with pytest.raises(gradward.ConfigError, match="Stage 0 is not sharded"):
            Job(2, shard=fully_shard if rank > 1 else lambda *_, **__: None)
        job = Job(2).train([0])
        assert "no_majority" in job.kinds()
        job.blocks[0](torch.ones(2, WIDTH)).square().sum().backward()
        with pytest.raises(gradward.ConfigError, match="did not pass through"):
            job.optimizer.step()

    run_processes(4, work)


@pytest.mark.parametrize(("stages", "slices"), [(1, 2), pytest.param(2, 1, marks=pipelines)])
def test_only_a_fault_that_stays_in_one_ranks_tensors_gets_its_host_drained(stages, slices, tmp_path):
    def spoil(module, _):
        module.weight.register_hook(lambda gradient: gradient * 1e3)

    def work(rank):
        os.environ["GRADWARD_MACHINE"] = f"node-{rank}"
        spread, confined = (
            Job(stages, slices, drain_dir=tmp_path / name).train(range(WARM)) for name in "ab"
        )
        spread.train(range(WARM, WARM + 8), math.nan if rank == 5 else 1)
        if rank == 5:
            confined.blocks[0].up.register_forward_pre_hook(spoil)
        confined.train(range(WARM, WARM + 8))
        assert "not_drained" in spread.kinds()
        (other := Job(slices=stages)).guard.load_state_dict(confined.guard.state_dict())
        assert list(other.train([0]).guard.named) == [5 if stages == 1 else 4]
        confined.guard.load_state_dict(other.guard.state_dict())
        assert list(confined.guard.named) == list(spread.guard.named)
        return [
            (each.host, "only rank 5" in each.reason)
            for job in (spread, confined)
            for each in job.guard.named.values()
        ]

    both = "node-4,node-5" if slices > 1 else "node-2,node-5"
    assert run_processes(6, work) == [[(both, False), ("node-5", True)]] * 6
    assert [each.relative_to(tmp_path).as_posix() for each in tmp_path.glob("*/*")] == ["b/node-5"]


def test_a_pardon_ends_all_verdicts_on_a_replicas_ranks():
    def work(rank):
        os.environ["GRADWARD_MACHINE"] = f"node-{rank}"
        apart = Job().train(range(2)).train(range(2, 12), math.nan if rank >= 4 else 1)
        joined = Job(1, 2).resume(apart)
        assert list(joined.guard.named) == [4]
        assert sorted(Job().resume(joined).guard.named) == [4, 5]
        away = joined.guard.summary()["named_elsewhere"]
        joined.guard.pardon(4)
        return away, *(list(Job(1, slices).resume(joined).guard.named) for slices in (1, 2))

    assert run_processes(6, work) == [([], [], [])] * 6


@pipelines
def test_a_verdict_stays_off_a_replica_that_shares_only_its_host_and_first_rank(tmp_path):
    def work(rank):
        sliced = Job(1, 2, run_dir=tmp_path).train(range(2)).train(range(2, 10), math.nan if rank == 3 else 1)
        sliced.guard.close()
        staged = Job(2, run_dir=tmp_path).resume(sliced).train([10])  # Ranks 2 and 5, in place of 2 and 3.
        return [list(job.guard.named) for job in (sliced, staged, Job(1, 2).resume(staged))]

    assert run_processes(6, work) == [[[2], [], [2]]] * 6
    (incident,) = (found := write_report(tmp_path).found).incidents
    assert incident.worker_in(found.history.segments[-1]) is None


@pytest.mark.parametrize(("bad", "hosts", "pardoned"), [([5], 6, [4]), ([4, 5], 6, [4, 4]), ([1, 5], 1, [4])])
def test_the_report_follows_a_ranks_verdict_into_its_replica(bad, hosts, pardoned, tmp_path):
    def work(rank):
        os.environ["GRADWARD_MACHINE"] = f"node-{rank % hosts}"
        apart = Job(run_dir=tmp_path).train(range(2)).train(range(2, 12), math.nan if rank in bad else 1)
        apart.guard.close()
        joined = Job(1, 2, run_dir=tmp_path).resume(apart).train([12])
        joined.guard.pardon(4)
        joined.train([13]).guard.close()

    run_processes(6, work)
    incidents = write_report(tmp_path).found.incidents
    assert [(each.verdict.worker, each.who) for each in incidents] == [(rank, rank // 2 * 2) for rank in bad]
    assert [each.who for each in incidents if each.pardon] == pardoned


def test_the_llama_example_learns_and_its_report_names_the_faulty_rank(tmp_path):
    script = Path(__file__).parents[3] / "examples" / "pretrain_llama.py"
    output = warm_torchrun("--nproc-per-node=6", script, "--faulty-rank=3", "--steps=40", cwd=tmp_path)
    assert float(re.findall(r"step 40: loss (\S+)", output)[0]) < 3
    assert "rank 3 of it shows the fault" in (tmp_path / "runs/llama/report.html").read_text()
