"""A fault in the network or the collective, after each rank has summarised a sound gradient."""

import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter

import gradward
from tests.distributed.native.jobs import Job
from tests.processes import run_processes

FAULTS = {
    "an exponent bit": lambda values: values[3:4].mul_(2.0**32).add_(1),
    "a NaN": lambda values: values[:1].fill_(math.nan),
    "a lost packet": lambda values: values[len(values) // 2 :].zero_(),
    "swapped halves": lambda values: values.copy_(values.roll(len(values) // 2)),
    "a small error everywhere": lambda values: values.mul_(1.01),
}


def spoil(job, fault, times):
    """Alters the results of this rank's next reductions."""
    left = [times]

    def after(values):
        if left[0] > 0:
            fault(values)
        left[0] -= 1

    if job.stack == "fsdp":

        def reduce_scatter(self, output_tensor, stock=DefaultReduceScatter.__call__, **rest):
            stock(self, output_tensor, **rest)
            after(output_tensor)

        return mock.patch.object(DefaultReduceScatter, "__call__", reduce_scatter)

    def all_reduce(vector, stock=job.guard.mode.exchange.all_reduce):
        work = stock(vector)
        return SimpleNamespace(wait=lambda: (work.wait(), after(vector)))

    return mock.patch.object(job.guard.mode.exchange, "all_reduce", all_reduce)


@pytest.mark.parametrize("stack", ["ddp", "fsdp"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_passing_fault_never_reaches_the_weights(stack, dtype):
    # Short types round too much for a small error to show, unless the ranks' copies differ.
    faults = [each for name, each in FAULTS.items() if "small" not in name or dtype == torch.float32]

    def work(rank):
        job, stock = Job(stack, dtype=dtype), Job(stack, protect=False, dtype=dtype)
        for step, (fault, hit) in enumerate((fault, hit) for fault in faults for hit in ([2], [0, 1, 2])):
            with spoil(job, fault, rank in hit):
                job.backward(step)
            stock.backward(step)
            assert torch.equal(job.gradient(), stock.gradient() * (stack == "ddp")), step
            job.backward(99)
        assert job.guard.named == {}
        return job.said("reduction_fault")

    said = run_processes(3, work)[0]
    assert [step for step, _ in said] == list(range(0, 4 * len(faults), 2))
    assert [workers for _, workers in said[:4]] == [(2,), (), (2,), ()]


@pytest.mark.parametrize("stack", ["ddp", "fsdp"])
def test_a_lasting_fault_stops_every_rank(stack):
    def work(rank):
        job = Job(stack).train(range(2))
        with spoil(job, FAULTS["a NaN"], 100 * (rank == 1)):
            for step in range(2 * (stack == "fsdp")):
                job.backward(step)
            with pytest.raises(gradward.QuorumError, match=r"on rank 1 was not the sum .* 3 times running"):
                job.backward(2)
        with pytest.raises(gradward.QuorumError):
            job.optimizer.step()
        assert job.train([3]).weights().isfinite().all()

    run_processes(3, work)


@pytest.mark.parametrize("stack", ["ddp", "fsdp"])
def test_a_guard_that_watches_only_reports_it(stack):
    def work(rank):
        job = Job(stack, action="watch")
        for step in range(4):
            with spoil(job, FAULTS["a NaN"], 1):
                job.backward(step)
            assert job.gradient().isnan().any()
        return len(job.said("reduction_fault"))

    assert run_processes(3, work)[0] == 4


@pytest.mark.parametrize("stack", ["ddp", "fsdp"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_rounding_underflow_and_overflow_are_no_fault(stack, dtype):
    def work(rank):
        job, limits = Job(stack, dtype=dtype, rule="mean"), torch.finfo(dtype)
        for step, factor in enumerate(
            [
                limits.tiny / 50,
                limits.tiny * 30,
                1e-26,
                1e-24,
                1e-22,
                1,
                1e3,
                limits.max**0.5,
                limits.max / 30,
            ]
        ):
            job.backward(step, factor)
        return job.said("reduction_fault")

    assert run_processes(6, work)[0] == []


def test_summaries_that_were_altered_on_their_way_are_an_error():
    def work(rank):
        job = Job("ddp").train([0])
        exchange = job.guard.mode.exchange

        def all_gather(part, stock=exchange.all_gather):
            (table := stock(part))[1, 5] ^= 1
            return table

        exchange.all_gather = all_gather
        with pytest.raises(gradward.QuorumError, match="altered on their way"):
            job.backward(1)

    run_processes(3, work)


def test_ranks_whose_gates_were_told_different_things_drop_the_step():
    def work(rank):
        job = Job("fsdp").train([0])
        exchange = job.guard.mode.exchange

        def all_gather(part, stock=exchange.all_gather):
            table = stock(part)
            if rank == 0 and part.is_floating_point():
                table[1, 0] = math.inf
            return table

        exchange.all_gather = all_gather
        job.backward(1)
        assert not job.gradient().any()
        return job.said("reduction_fault")

    assert run_processes(3, work) == [[(1, (0,))]] * 3
