"""How the work that `protect` adds to each rank grows with the number of ranks.

    python benchmarks/scaling.py
    python benchmarks/scaling.py --ranks 64 1024 --model mlp --steps 5

One rank's step on the native path under FSDP2 is measured on one core: it reads all ranks' summaries, checks
the reduction and judges. The other ranks' summaries are made up, and healthy. The rest is a projection.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy reads them when it loads.

import argparse
import statistics
import time
from dataclasses import dataclass

import numpy as np
import torch
from measuring import heading, line, machine

from gradward._core import (
    CELLS,
    Engine,
    Entry,
    Guard,
    Layout,
    OwnGradient,
    Placement,
    Rows,
    Spans,
    StepInputs,
)
from gradward._distributed.modes.native.receipts import Receipt
from gradward._distributed.options import JobOptions

WARM_UP_STEPS, STEP_SECONDS, TARGET = 14, 2.0, 0.01
MIB, CPU = 1 << 20, torch.device("cpu")
LLAMA_LAYER = [4096 * 4096] * 4 + [4096 * 11008] * 3 + [4096] * 2
MODELS = {
    "7b": [32000 * 4096, *LLAMA_LAYER * 32, 4096, 32000 * 4096],
    "mlp": [401408, 512, 262144, 512, 5120, 10],
}


@dataclass(frozen=True)
class Cost:
    seconds: float
    received: int  # Bytes in a step.


class OtherRanks:
    """Stands in for the all-gather. Each rank's line is this one's, with a sketch and sizes of its own."""

    def __init__(self, n: int, tensors: int) -> None:
        self.n, self.tensors, self.generator = n, tensors, torch.Generator().manual_seed(n)
        self.seconds, self.bytes = 0.0, 0

    def __call__(self, bits: torch.Tensor) -> torch.Tensor:
        began, table = time.process_time(), bits.repeat(self.n, 1)
        lines = table.view(torch.float64)
        lines[:, :CELLS] = torch.randn(self.n, CELLS, generator=self.generator).add_(0.3)
        sizes = torch.randn(self.n, 2 * self.tensors, generator=self.generator).mul_(0.1).exp_()
        lines[:, CELLS : CELLS + 2 * self.tensors] = sizes
        table[:, -1] = table[:, :-1].sum(1)
        self.seconds, self.bytes = time.process_time() - began, table.nbytes
        return table


def one_rank(n: int, sizes: list[int], steps: int) -> Cost:
    placements = tuple(Placement(f"host-{rank // 8}", f"cuda:{rank % 8}", 0) for rank in range(n))
    engine = Engine(
        JobOptions().check(n).settings, {str(at): size for at, size in enumerate(sizes)}, 0, placements
    )
    guard, others, times = Guard.around(engine), OtherRanks(n, len(sizes)), []
    nothing = Rows.of([torch.empty(n, 0)], Layout((), sum(sizes)))
    for _ in range(WARM_UP_STEPS + steps):
        began, summary = time.process_time(), engine.own_summary(CPU)
        engine.fault_sizes()
        weights, receipt = engine.admission.weights(engine.named), Receipt(summary)
        receipt.note_received(torch.zeros(1), Spans((0,), (1,)))
        inputs = StepInputs(own=OwnGradient(summary, others, receipt.line()), moments=[])
        with guard.stepping(nothing, inputs, readings={}) as step:
            receipts = receipt.read(step.measured.extra)
            spoiled = receipts.wrong_results(sum(sizes), np.arange(n)) is not None
            step.entry = Entry(weights, np.zeros(n, dtype=bool), receipts.largest_sent > 0, spoiled)
        times.append(time.process_time() - began - others.seconds)
    assert engine.tally.left_out.sum() <= 1, "These steps were to be healthy."
    return Cost(statistics.median(times[WARM_UP_STEPS:]), others.bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 64, 256, 1024, 4096, 16384])
    parser.add_argument("--model", choices=MODELS, default="7b")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument(
        "--network", type=float, default=50, help="each rank's link in GB/s, and as much to its host"
    )
    parser.add_argument("--memory", type=float, default=2000, help="the rate of the summary's read, in GB/s")
    options = parser.parse_args()
    sizes = MODELS[options.model]
    read = 2 * sum(sizes) / options.memory / 1e9
    note = (
        f"{machine()}. {sum(sizes):,} bfloat16 parameters in {len(sizes)} tensors. Measured: the host. "
        f"Projected: the summaries' way to device and host, at {options.network:g} GB/s each, and "
        f"{read * 1e3:.1f} ms for one read of the gradient at {options.memory:g} GB/s."
    )
    columns = [
        "Ranks",
        "Host, ms",
        "Summaries, MiB",
        "Projected in all, ms",
        f"Of a {STEP_SECONDS:g} s step",
        "Target",
    ]
    heading("Added work for each rank", note, columns)
    for n in options.ranks:
        cost = one_rank(n, sizes, options.steps)
        added = cost.seconds + 2 * cost.received / options.network / 1e9 + read
        verdict = f"{TARGET:.0%}, {'met' if added < TARGET * STEP_SECONDS else '**missed**'}"
        cells = f"{cost.seconds * 1e3:.1f}", f"{cost.received / MIB:.1f}", f"{added * 1e3:.1f}"
        line([f"{n:,}", *cells, f"{added / STEP_SECONDS:.2%}", verdict])


if __name__ == "__main__":
    main()
