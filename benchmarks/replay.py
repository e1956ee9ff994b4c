"""What replay audits cost, and whether they ever name an honest worker.

python benchmarks/replay.py                # the cost, on real processes
python benchmarks/replay.py --audits 10000 # false verdicts, with stand-ins for other hardware
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradward

RANKS, SHARE, STEPS = 4, 0.1, 60


class Rounding(nn.Module):
    """Stands in for other hardware: each activation is off by a random share, differently on each rank."""

    def __init__(self, size, rank):
        super().__init__()
        self.size, self.generator = size, torch.Generator().manual_seed(rank)

    def forward(self, x):
        if not self.size:
            return x
        return x + self.size * x.detach().std() * torch.randn(x.shape, generator=self.generator)


def job(rank, inputs, width, size, rounding=0.0, **keywords):
    def loss_of(model, worker, step):
        x = torch.randn(size, inputs, generator=torch.Generator().manual_seed(step * RANKS + worker))
        return nn.functional.cross_entropy(model(x), x[:, :10].argmax(1))

    def block(inputs):
        rounded = Rounding(rounding, rank)
        return nn.Linear(inputs, width), nn.BatchNorm1d(width), rounded, nn.ReLU(), nn.Dropout(0.2)

    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(*block(inputs), *block(width), nn.Linear(width, 10)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    guard = gradward.protect(model, optimizer, replay=loss_of if keywords else None, **keywords)
    steps = iter(range(10**9))

    def step():
        started = time.perf_counter()
        optimizer.zero_grad()
        loss_of(model, rank, next(steps)).backward()
        optimizer.step()
        return time.perf_counter() - started

    return step, guard


def cost(rank):
    """Audited and other steps are timed apart, so that the luck of the draw does not show."""
    yield "| Batch | Step, ms | Not audited | Audited | A tenth audited adds |\n|--:|--:|--:|--:|--:|"
    for size in 32, 256:
        kinds = {}, {"replay_share": 1e-12}, {"replay_share": 1}
        steps = [job(rank, 784, 512, size, **keywords)[0] for keywords in kinds]
        times = [[step() for step in steps] for _ in range(STEPS)][5:]
        plain, idle, busy = map(statistics.median, zip(*times, strict=True))
        added = ((1 - SHARE) * idle + SHARE * busy) / plain - 1
        yield f"| {size} | {1e3 * plain:.1f} | {idle / plain:.2f} x | {busy / plain:.2f} x | {added:.1%} |"


def soundness(rank, audits):
    yield "| Activations off by | Audits | Beyond the tolerance | Void steps | Named |\n|--:|--:|--:|--:|--:|"
    for rounding in 0.0, 3e-7:
        step, guard = job(rank, 32, 64, 32, rounding, replay_share=1)
        close_calls, leeway = [], guard.mode._replayer.rounding_error
        guard.mode._replayer.rounding_error = lambda job, seen=close_calls, leeway=leeway: (
            seen.append(job) or leeway(job)
        )
        for _ in range(-(-audits // RANKS)):
            step()
        calls = torch.tensor(len(close_calls))
        dist.all_reduce(calls)  # Each was measured by all ranks but the suspect.
        found = guard.summary()["replay"]
        figures = found["audited"], int(calls) // (RANKS - 1), found["void_steps"], len(guard.named)
        yield f"| {rounding:g} | {' | '.join(f'{each:,}' for each in figures)} |"


def work(rank, folder, audits):
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    logging.getLogger("gradward").setLevel(logging.ERROR)
    store = dist.FileStore(str(Path(folder, "store")), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=120))
    for line in soundness(rank, audits) if audits else cost(rank):
        if rank == 0:
            print(line, flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--audits", type=int, default=0, help="count false verdicts in this many audits")
    audits = parser.parse_args().audits
    torch.optim.SGD([torch.zeros(1)])  # Its imports are slow, and the forks then share them.
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(work, (folder, audits), RANKS, start_method="fork")
