"""The host waits for the device once in a step. The modes are driven as their adapters drive them."""

import os
import warnings

import pytest
import torch

from gradward._distributed.modes.sharded import Unit
from gradward._distributed.replicas.digests import KeyedSums
from tests.devices import needs_cuda
from tests.distributed.native.jobs import Job
from tests.processes import run_processes
from tests.syncs import CUDA, PretendedDevice


def pretend(job, device):
    mode = job.guard.mode
    mode.exchange.device = CUDA
    for state in job.optimizer.state.values():
        for value in state["exp_avg"], state["exp_avg_sq"]:
            device.holding(getattr(value, "_local_tensor", value))
    mode.reducer.readings.add(device.holding(torch.ones(())), None, None, False)
    mode.note_tokens(device.holding(torch.ones(())))
    return mode


def test_under_ddp_with_the_check_of_the_replicas():
    def work(rank):
        os.environ["GRADWARD_KERNELS"] = "portable"
        job = Job("ddp", verify_every=1).train(range(10))
        assert (job.guard.mode.engine.watched_columns() >= 0).any()
        with PretendedDevice() as device:
            mode, parameters = pretend(job, device), list(job.model.parameters())
            mode.replicas._sums = KeyedSums("", CUDA)
            for index, parameter in enumerate(parameters):
                mode.submit(
                    index, device.holding(parameter.grad.flatten() * (rank + 1)), [device.holding(parameter)]
                )
            mode.reduce()
        assert mode.replicas.weights._agreed_at == 10
        return [wait.kind for wait in device.waits]

    assert run_processes(3, work) == [["read"]] * 3


@pytest.mark.parametrize("factor", [1, 1e6])
def test_under_fsdp_even_if_the_gate_closes(factor):
    def work(rank):
        os.environ["GRADWARD_KERNELS"] = "portable"
        job = Job("fsdp").train(range(10))
        with PretendedDevice() as device:
            mode = pretend(job, device)
            mode.begin_pass()
            for shard in job.guard.adapter._shards.values():
                device.holding(shard.gradient)
                rows = device.holding(torch.randn(3 * shard.padded) / 100 * (factor if rank == 1 else 1))
                result = device.holding(torch.empty(shard.padded))

                def reduce(rows=rows, result=result):
                    torch.distributed.all_reduce(total := rows / 3)
                    result.copy_(total.view(3, -1)[rank])

                mode.reduce_scatter(Unit([shard], rows, result, rank, (1, 1, 3), reduce))
                mode.note_result(result)
            mode.finish_pass(lambda: None)
        assert (job.guard.summary()["steps"], job.said("reduction_fault")) == (11, [])
        return [wait.kind for wait in device.waits]

    assert run_processes(3, work) == [["read"]] * 3


@needs_cuda
def test_torch_counts_one_on_a_real_device():
    def work(rank):
        job = Job("ddp", device="cuda", verify_every=1).train(range(10))
        job.optimizer.zero_grad()
        loss = job.loss(10)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            loss.backward()
            torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    assert set(run_processes(min(torch.cuda.device_count(), 8), work, backend="nccl")) == {1}
