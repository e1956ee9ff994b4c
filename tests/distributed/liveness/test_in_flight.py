"""A late rank is named under NCCL's rules too, where `wait()` returns at once and no error is raised."""

import time

import pytest
import torch
import torch.distributed as dist

from tests.distributed.native.jobs import Job
from tests.processes import run_processes


@pytest.mark.parametrize("stuck", ["host", "device"])
def test_ranks_that_block_in_the_script_name_the_one_that_is_stuck(stuck, tmp_path):
    def work(rank):
        job = Job("ddp").train([0])
        exchange, liveness, late = job.guard.mode.exchange, job.guard.mode.reducer.liveness, []
        liveness._emit = lambda event: (late.append(event.workers), (tmp_path / str(rank)).touch())
        dist.barrier()
        type(exchange).timeout = 8.0

        def until_named():
            deadline = time.monotonic() + 60
            while not all((tmp_path / name).exists() for name in "02") and time.monotonic() < deadline:
                time.sleep(0.1)

        if rank != 1:
            work = exchange.all_reduce(torch.ones(3))
            until_named()  # As in loss.item().
        elif stuck == "host":
            until_named()
        else:  # Its host has queued the collective behind a kernel that does not end, and waits for it.
            ended, stock = [], exchange.in_flight.mark
            exchange.in_flight.mark = lambda: lambda: bool(ended)
            exchange.in_flight.launch(lambda: None)
            with liveness.waiting():
                until_named()
            exchange.in_flight.mark = stock
            ended.append(True)
        (exchange.all_reduce(torch.ones(3)) if rank == 1 else work).wait()
        return late

    assert run_processes(3, work) == [[(1,)], [], [(1,)]]
