"""How the cost of `protect` grows with the number of ranks.

    python benchmarks/scaling.py
    python benchmarks/scaling.py --ranks 4 8 --alone 64 --steps 2

First whole jobs, with ranks as threads over Gloo on loopback, beside plain DDP. They share this machine's
cores and one interpreter lock, so their bytes are exact and their times are only a comparison. Then one
rank's own work, up to 1,024 ranks: a 1/n shard through the engine, with no network. Last, a projection
from that to a real job.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy reads them when it loads.

import argparse
import io
import logging
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from measuring import heading, line, machine
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradward
from gradward._core.aggregation.rows import Layout, Rows
from gradward._core.guard import state
from gradward._core.guard.engine import Engine
from gradward._core.guard.roster import Placement
from gradward._core.guard.step import StepInputs
from gradward._distributed.adapters import ddp
from gradward._distributed.exchange import ONE_ROUND, Exchange
from gradward._distributed.options import JobOptions

WARM_UP_STEPS, BATCH, DEADLINE = 2, 32, 120
MIB = 1 << 20


class CountingExchange(Exchange):
    """Counts the bytes that a rank sends to others."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        self.sent = self.statistics = 0

    def total(self, part: torch.Tensor) -> torch.Tensor:
        before = self.sent
        summed = super().total(part)
        self.statistics += self.sent - before
        return summed

    def all_to_all(self, into: torch.Tensor, out: torch.Tensor, into_sizes: Any, out_sizes: Any) -> Any:
        kept = out_sizes[self.rank] if out_sizes else len(out) // self.size
        self.sent += (len(out) - kept) * out.element_size()
        return super().all_to_all(into, out, into_sizes, out_sizes)


@dataclass(frozen=True)
class Timing:
    wall: float
    cpu: float  # Of the whole process, Gloo's threads included.


@dataclass(frozen=True)
class Alone:
    seconds: float
    statistics: float  # Bytes sent in a step.
    messages: float  # Sent in a step, for the gradient too.
    state: int


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))


def saved_size(value: object) -> int:
    torch.save(value, file := io.BytesIO())
    return file.tell()


def join(store: dist.Store, rank: int, n: int) -> dist.ProcessGroup:
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=DEADLINE)
    gloo = dist.ProcessGroup.BackendType.GLOO
    group = dist.ProcessGroup(store, rank, n)
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, n, options))
    return group


def make_step(group: dist.ProcessGroup, protected: bool) -> tuple[Callable[[], None], Any]:
    model = DistributedDataParallel(make_model(), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    # The replicas' comparison comes once in 20 steps or more, and is left out of the count.
    guard = gradward.protect(model, optimizer, verify_every=10**6) if protected else None
    generator = torch.Generator().manual_seed(group.rank())

    def step() -> None:
        inputs = torch.rand(BATCH, 784, generator=generator)
        labels = torch.randint(10, (BATCH,), generator=generator)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    return step, guard


def whole_job(n: int, steps: int) -> list[str]:
    store, together = dist.HashStore(), threading.Barrier(n, timeout=DEADLINE)

    def timed(step: Callable[[], None]) -> Timing:
        together.wait()
        wall, cpu = time.perf_counter(), time.process_time()
        together.wait()
        step()
        together.wait()
        return Timing(time.perf_counter() - wall, time.process_time() - cpu)

    def run_rank(rank: int) -> list[str]:
        group = join(store, rank, n)
        (plain, _), (protected, guard) = make_step(group, False), make_step(group, True)
        for step in (plain, protected) * WARM_UP_STEPS:
            step()
        exchange = guard.mode.exchange
        exchange.sent = exchange.statistics = 0
        pairs = [(timed(plain), timed(protected)) for _ in range(steps)]
        return [
            str(n),
            f"{statistics.median(ours.wall / theirs.wall for theirs, ours in pairs):.2f}",
            *(f"{statistics.median(t.cpu for t in each) / n * 1e3:.1f}" for each in zip(*pairs, strict=True)),
            f"{(exchange.sent - exchange.statistics) / steps / MIB:.2f}",
            f"{exchange.statistics / steps / MIB:.3f}",
            f"{saved_size(guard.state_dict()) / MIB:.2f}",
        ]

    with ThreadPoolExecutor(n) as pool:
        return list(pool.map(run_rank, range(n)))[0]  # noqa: RUF015  Any rank's error must come out.


def sent_for_total(part: torch.Tensor, n: int) -> tuple[float, int]:
    """The bytes and messages of `Exchange.total`. The whole jobs' counts are the check on this."""
    if part.numel() * n <= ONE_ROUND:
        return part.nbytes * (n - 1), n - 1
    return 2 * part.nbytes * (n - 1) / n, 2 * (n - 1)


def one_rank(n: int, width: int, steps: int) -> Alone:
    """Rank 0's step, as if every other shard's sums were the same as its own."""
    placements = tuple(Placement(f"host-{rank}", "cpu", 0) for rank in range(n))
    engine = Engine(JobOptions().check(n).settings, {"weight": width}, 0, placements)
    layout, sums, times = Layout(((0, width // n),), width), [], []

    def total(part: torch.Tensor) -> torch.Tensor:
        sums.append(sent_for_total(part, n))
        return part * n

    generator = torch.Generator().manual_seed(n)
    for step in range(WARM_UP_STEPS + steps):
        if step == WARM_UP_STEPS:
            sums.clear()
            times.clear()
        rows = torch.randn(n, width // n, generator=generator).add_(0.3)
        began = time.process_time()
        engine.step(Rows.of([rows], layout, total), StepInputs())
        times.append(time.process_time() - began)
    sent, messages = (sum(column) / steps for column in zip(*sums, strict=True))
    return Alone(statistics.median(times), sent, messages + 2 * (n - 1), saved_size(state.save_state(engine)))


def report_jobs(sizes: list[int], steps: int) -> None:
    ddp.Exchange = CountingExchange
    note = f"The median of {steps} steps. Bytes are for one rank and one step, in MiB."
    columns = ["Ranks", "Time over plain DDP", "CPU ms a rank, plain", "CPU ms a rank, protected"]
    heading("Measured: ranks as threads", note, [*columns, "Gradient sent", "Statistics sent", "State"])
    for n in sizes:
        line(whole_job(n, steps))


def report_alone(sizes: list[int], width: int, steps: int) -> dict[int, Alone]:
    note = (
        f"A 1/n shard of {width:,} float32 values, all honest, on one core. Sizes are in MiB, for one rank."
    )
    columns = ["Ranks", "CPU ms a step", "Statistics to send", "Messages to send", "State"]
    heading("Measured: one rank's work, without a network", note, columns)
    found = {}
    for n in sizes:
        found[n] = cost = one_rank(n, width, steps)
        cells = [f"{cost.seconds * 1e3:.1f}", f"{cost.statistics / MIB:.3f}", f"{cost.messages:.0f}"]
        line([str(n), *cells, f"{cost.state / MIB:.2f}"])
    return found


def report_projection(found: dict[int, Alone], width: int, gigabits: float, microseconds: float) -> None:
    note = (
        f"Not measured. One rank's work from above, plus its statistics at {gigabits:g} Gbit/s, plus "
        f"{microseconds:g} microseconds for each message, with no congestion and no overlap. The gradient's "
        f"bytes are those of plain DDP, and are not counted. For {width:,} parameters in one bucket: "
        "a larger model adds the work that grows with its size."
    )
    columns = ["Ranks", "Work, ms", "Network, ms", "Added to a step, ms", "Under 10% of a step of, s"]
    heading("Projection: a real job", note, columns)
    for n, cost in found.items():
        network = cost.statistics * 8 / (gigabits * 1e9) + cost.messages * microseconds / 1e6
        added = cost.seconds + network
        cells = [f"{seconds * 1e3:.1f}" for seconds in (cost.seconds, network, added)]
        line([str(n), *cells, f"{added * 10:.2f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", nargs="*", type=int, default=[4, 8, 16, 32], help="for whole jobs")
    parser.add_argument("--alone", nargs="*", type=int, default=[4, 8, 16, 32, 64, 128, 256, 512, 1024])
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--gigabits", type=float, default=25, help="each rank's link, for the projection")
    parser.add_argument("--microseconds", type=float, default=20, help="the cost of a message, likewise")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("gradward").setLevel(logging.ERROR)  # Warnings would land in the middle of a table.
    width = sum(parameter.numel() for parameter in make_model().parameters())
    print(f"# Cost against the number of ranks\n\n{machine()}. An MLP of {width:,} parameters, rule `auto`.")
    report_jobs(options.ranks, options.steps)
    found = report_alone(options.alone, width, options.steps)
    report_projection(found, width, options.gigabits, options.microseconds)


if __name__ == "__main__":
    main()
