"""Each mode and stack with CUDA tensors, over NCCL. `make gpu-check` runs these."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

import gradward
from tests.devices import needs_cuda
from tests.distributed.jobs.jobs import batch, network
from tests.distributed.native.jobs import Job
from tests.distributed.native.test_same_bits import accumulating, assert_same_bits, plain, scaled, uneven
from tests.distributed.stacks.test_meshes import Job as MeshJob
from tests.processes import run_processes

pytestmark = needs_cuda
BAD, WARM = 1, 15
HALF = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("stack", "script", "wrapping"),
    [
        ("ddp", accumulating, {}),
        ("ddp", scaled, {"gradient_as_bucket_view": True}),
        ("ddp", uneven(True), {}),
        ("fsdp", accumulating, {"mp_policy": HALF}),
        ("fsdp", plain, {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}),
        ("fsdp", plain, {"offload_policy": CPUOffloadPolicy()}),
        ("hsdp", accumulating, {}),
    ],
)
def test_a_healthy_job_keeps_its_bits(stack, script, wrapping):
    n = 4 if stack == "hsdp" else 3
    assert_same_bits(stack, script, n=n, backend="nccl", device="cuda", wrapping=wrapping)


def replay(model, worker, step):
    x, y = (each.cuda() for each in batch(step, worker))
    return nn.functional.cross_entropy(model(x), y)


@pytest.mark.parametrize(
    ("stack", "keywords"),
    [
        ("ddp", {"rollback": True, "snapshot_every": 5}),
        ("ddp", {"rule": "median"}),
        ("ddp", {"rule": "krum", "f": 1, "momentum": 0.9}),
        ("ddp", {"verify": True}),
        ("ddp", {"replay": replay, "replay_share": 0.5}),
        ("ddp", {"topology": "tree(fanout=5)"}),
        ("fsdp", {}),
        ("fsdp", {"rule": "median"}),
        ("hsdp", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_a_faulty_rank_is_kept_out_and_named(stack, keywords, tmp_path):
    def work(rank):
        job = Job(stack, device="cuda", run_dir=tmp_path / "run", **keywords).train(range(WARM))
        for step in range(WARM, WARM + 6):
            job.guard.observe(loss=torch.ones((), device="cuda"), tokens=torch.tensor(32, device="cuda"))
            job.train([step], (math.nan if step % 2 else -1e4) if rank == BAD else 1)
        job.guard.load_state_dict(job.guard.state_dict())
        assert job.train([WARM + 6]).weights().abs().max() < 2
        assert not job.said("reduction_fault")
        return list(job.guard.named)

    n = 5 if "f" in keywords else 4
    assert run_processes(n, work, backend="nccl") == [[BAD]] * n


def test_a_vote_names_the_rank_that_differs():
    def work(rank):
        job = Job("ddp", device="cuda", redundancy=3)
        job.rank = 0
        return list(job.train(range(3)).train(range(3, 8), 1.5 if rank == BAD else 1).guard.named)

    assert run_processes(3, work, backend="nccl") == [[BAD]] * 3


def test_gossip_learns():
    def work(rank):
        job = Job("ddp", device="cuda", topology="gossip")
        before = float(job.loss(99).detach())
        after = float(job.train(range(30)).loss(99).detach())
        job.guard.close()
        return after < before

    assert all(run_processes(4, work, backend="nccl"))


def test_a_corrupt_replica_is_repaired_and_buffers_are_kept():
    def work(rank):
        model = nn.parallel.DistributedDataParallel(network(0, nn.BatchNorm1d(16)).cuda())
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        guard = gradward.protect(model, optimizer, verify_every=2)
        for step in range(8):
            optimizer.zero_grad()
            replay(model, rank, step).backward()
            optimizer.step()
            if (step, rank) == (3, BAD):
                model.module[0].weight.data[0, 0] += 1
        return list(guard.named), guard.vouch(), model.module[0].weight.tolist()

    first, *others = run_processes(3, work, backend="nccl")
    assert first[0] == [BAD]
    assert others == [first] * 2


def test_a_private_model_takes_its_steps():
    def work(rank):
        model = nn.parallel.DistributedDataParallel(network().cuda())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*batch(0, rank, 320)), 32)
        loader = gradward.make_private(model, optimizer, loader, epsilon=8, delta=1e-5, steps=10, ledger=None)
        guard = gradward.protect(model, optimizer)
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.cuda()), y.cuda()).backward()
            optimizer.step()
        return guard.summary()["protected_steps"]

    pytest.importorskip("opacus")
    assert run_processes(3, work, backend="nccl") == [10] * 3


@pytest.mark.parametrize(("stages", "slices"), [(1, 2), (2, 1)])
def test_on_a_mesh_of_two_axes(stages, slices):
    def work(rank):
        stock, job = (MeshJob(stages, slices, 1, protect).train(range(3)) for protect in (False, True))
        assert torch.equal(job.local(), stock.local())
        job.train([3], math.nan if rank == dist.get_world_size() - 1 else 1)
        assert job.local().isfinite().all()
        assert "reduction_fault" not in job.kinds()
        return [each["steps"] for each in job.guard.summary()["left_out"]]

    assert run_processes(6, work, backend="nccl") == [[1]] * 6
