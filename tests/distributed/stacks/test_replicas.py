"""HSDP, and torch's two functions called `replicate`."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import MixedPrecisionPolicy

import gradward
from tests.distributed.native.jobs import Job
from tests.distributed.native.test_same_bits import accumulating, assert_same_bits, plain, summed
from tests.processes import run_processes

BAD, WARM = 3, 15
STACKS = ["hsdp", "replicate", "composable"]


@pytest.mark.parametrize(
    ("stack", "script", "wrapping"),
    [
        *((stack, accumulating, {}) for stack in STACKS),
        ("hsdp", summed, {}),
        ("one shard", summed, {}),
        ("hsdp", plain, {"mp_policy": MixedPrecisionPolicy(torch.float16)}),
        ("one shard", plain, {"mp_policy": MixedPrecisionPolicy(torch.float16)}),
    ],
)
def test_a_healthy_job_keeps_its_bits(stack, script, wrapping):
    assert_same_bits(stack, script, n=4, wrapping=wrapping)


@pytest.mark.parametrize("stack", STACKS)
def test_a_nan_a_loud_rank_and_a_quiet_one_are_kept_out_and_named(stack, tmp_path):
    def work(rank):
        job = Job(stack, iid=True).train(range(WARM))
        state, wanted = job.guard.state_dict(), job.rows(WARM)[:BAD].mean(0)
        for factor in math.nan, -1e4:
            job.guard.load_state_dict(state)
            job.backward(WARM, factor if rank == BAD else 1)
            torch.testing.assert_close(job.gradient(), wanted)
            assert job.guard.summary()["left_out"] == [{"worker": BAD, "steps": 1}]
        job.guard.load_state_dict(state)
        step = WARM
        while not job.guard.named and step < 150:
            job.train([step := step + 1], -2 if rank == BAD else 1)
        dcp.save({"guard": job.guard}, checkpoint_id=tmp_path)
        resumed = Job(stack, iid=True)
        dcp.load({"guard": resumed.guard}, checkpoint_id=tmp_path)
        resumed.backward(0)
        torch.testing.assert_close(resumed.gradient(), resumed.rows(0)[:BAD].mean(0))
        return list(job.guard.named), job.said("reduction_fault")

    assert run_processes(4, work) == [([BAD], [])] * 4


def test_under_hsdp_a_fault_in_the_all_reduce_is_caught():
    def work(rank):
        def faulty(values, stock=dist.all_reduce, **rest):
            stock(values, **rest)
            values[::3] *= 1.01 if rank == 1 else 1

        job = Job("hsdp").train(range(2))
        with mock.patch.object(dist, "all_reduce", faulty):
            job.backward(2)
        assert not job.gradient().any()
        ((step, ranks),) = job.said("reduction_fault")
        assert step == 2
        assert set(ranks) <= {1, 3}  # The two that hold that shard.

    run_processes(4, work)


def test_under_hsdp_what_is_not_covered_is_refused_by_name():
    def work(rank):
        with pytest.raises(gradward.ConfigError, match=r"Under HSDP.*rule median"):
            Job("hsdp", rule="median")
        job = Job("hsdp").train([0])
        job.optimizer.zero_grad()
        job.module.last.weight.grad = torch.ones_like(job.module.last.weight)
        with pytest.raises(gradward.ConfigError, match="did not pass through"):
            job.optimizer.step()
        job.model.set_requires_all_reduce(False)
        with pytest.raises(gradward.ConfigError, match=r"set_requires_all_reduce\(False\)"):
            job.backward(1)

    run_processes(4, work)


def test_a_distributed_checkpoint_opens_on_another_number_of_ranks(tmp_path):
    def save(rank):
        job = Job("fsdp").train(range(2)).train(range(2, 8), math.nan if rank == 1 else 1)
        dcp.save({"model": job.model.state_dict(), "guard": job.guard}, checkpoint_id=tmp_path)
        return job.weights()

    def resume(rank):
        job = Job("fsdp")
        dcp.load({"model": job.model.state_dict(), "guard": job.guard}, checkpoint_id=tmp_path)
        assert torch.equal(job.weights(), saved)
        return list(job.train([8]).guard.named), job.guard.summary()["steps"]

    saved = run_processes(4, save)[0]
    for n in 3, 5:
        assert run_processes(n, resume) == [([1], 9)] * n
