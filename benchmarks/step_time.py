"""What `gradward.protect` adds to a training step of plain DDP or FSDP2, in time and in memory.

    python benchmarks/step_time.py
    python benchmarks/step_time.py --parts time --rules median --batches 32

Ranks are real processes with one thread each, over Gloo on loopback. For time, all variants live in the same
processes and take turns. For memory, each gets processes of its own.
"""

import argparse
import ctypes
import logging
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from measuring import against, can_read_peaks, forget_peak, heading, line, machine, peak_bytes, resident_bytes
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradward

PLAIN, GATHER = "plain DDP", "all-gather + torch.median"
SHARDED, STREAMED = "plain FSDP2", "auto, streamed"
LOGGED, VERIFIED = "auto, with run_dir and observe", "auto, verify=True"
BASELINES = (PLAIN, GATHER, SHARDED)
PARTS = ("time", "fsdp", "logging", "memory")
RULES = ("auto", "median", "trimmed_mean", "krum")
TIME_TARGETS, FSDP_TARGETS, MEMORY_TARGET = {256: 1.15, 32: 1.4}, {256: 1.25}, 2
VERIFIED_TARGETS = {256: 1.5}
LOGGING_TARGET, LOGGING_ROUNDS = 1.02, 150
WARM_UP_STEPS, STEPS_PER_ROUND, MEMORY_STEPS = 3, 4, 8
M_MMAP_THRESHOLD = -3


def make_model(hidden: int = 1024) -> nn.Module:
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for width in (784, hidden, hidden):
        layers += [nn.Linear(width, hidden), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(hidden, 10))


def gather_median(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """The obvious way to defend DDP: every rank gets every gradient."""
    mine = bucket.buffer()
    rows = mine.new_empty(dist.get_world_size(), len(mine))
    gathered = dist.all_gather(list(rows), mine, async_op=True).get_future()
    return gathered.then(lambda _: rows.median(0).values)


def tolerance(rule: str, ranks: int) -> int | None:
    """1 where the rule can withstand a bad rank among these, else 0. None if it cannot run at all."""
    return next((f for f in (1, 0) if gradward.Rule(rule).needs(f) <= ranks), None)


def label(variant: str, ranks: int) -> str:
    if variant in (*BASELINES, STREAMED, VERIFIED):
        return variant
    f = tolerance(variant, ranks)
    return f"`{variant}`" if f is None else f"`{variant}`, f={f}"


def can_run(variant: str, ranks: int) -> bool:
    if variant == VERIFIED:
        return ranks >= 3
    return variant in (*BASELINES, STREAMED) or tolerance(variant, ranks) is not None


def make_sharded() -> nn.Module:
    """Each layer is a unit of its own."""
    model = make_model()
    for unit in *(layer for layer in model.children() if isinstance(layer, nn.Linear)), model:
        fully_shard(unit)
    return model


def make_step(variant: str, batch: int, hidden: int = 1024, sharded: bool = False) -> Callable[[], None]:
    model = make_sharded() if sharded else DistributedDataParallel(make_model(hidden))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    guard = None
    if variant == LOGGED:
        guard = gradward.protect(model, optimizer, run_dir=os.environ["RUN_DIR"])
    elif variant == VERIFIED:
        gradward.protect(model, optimizer, verify=True)
    elif variant == GATHER:
        model.register_comm_hook(None, gather_median)
    elif variant == STREAMED:
        with mock.patch("gradward._distributed.modes.sharded.MOST_KEPT_BYTES", 0):
            gradward.protect(model, optimizer)
    elif variant not in BASELINES:
        gradward.protect(model, optimizer, rule=variant, f=tolerance(variant, dist.get_world_size()))
    generator = torch.Generator().manual_seed(1 + dist.get_rank())

    def step() -> None:
        inputs = torch.rand(batch, 784, generator=generator)
        labels = torch.randint(10, (batch,), generator=generator)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        if guard is not None:
            guard.observe(loss=loss)
        loss.backward()
        optimizer.step()

    return step


def seconds_per_step(step: Callable[[], None], count: int) -> float:
    dist.barrier()
    began = time.perf_counter()
    for _ in range(count):
        step()
    dist.barrier()
    return (time.perf_counter() - began) / count


def time_rounds(variants: list[str], batch: int, rounds: int) -> dict[str, list[float]]:
    steps = {variant: make_step(variant, batch, sharded=variants[0] == SHARDED) for variant in variants}
    for step in steps.values():
        seconds_per_step(step, WARM_UP_STEPS)
    times: dict[str, list[float]] = {variant: [] for variant in variants}
    for _ in range(rounds):
        for variant, step in steps.items():
            times[variant].append(seconds_per_step(step, STEPS_PER_ROUND))
    return times


def peak_growth(variant: str) -> int:
    """The most that any rank grows by to train. A tiny model goes first, to load and compile the code."""
    # Left alone, glibc keeps freed tensors for reuse, by an amount that differs from run to run.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)
    seconds_per_step(make_step(variant, 32, hidden=16), WARM_UP_STEPS)
    forget_peak()
    before = resident_bytes()
    seconds_per_step(make_step(variant, 32), MEMORY_STEPS)
    growth = torch.tensor(peak_bytes() - before)
    dist.all_reduce(growth, dist.ReduceOp.MAX)
    return int(growth)


def run_rank(rank: int, ranks: int, folder: Path, results: Any, job: Callable[..., Any], *given: Any) -> None:
    torch.set_num_threads(1)
    logging.getLogger("gradward").setLevel(logging.ERROR)  # Warnings would land in the middle of a table.
    os.environ["RUN_DIR"] = str(folder / "run")
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(minutes=3))
    result = job(*given)
    if rank == 0:
        results.put(result)
    dist.barrier()
    dist.destroy_process_group()


def launch(ranks: int, job: Callable[..., Any], *given: Any) -> Any:
    """What `job(*given)` returns on rank 0."""
    results = mp.get_context("forkserver").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (ranks, Path(folder), results, job, *given)
        mp.start_processes(run_rank, arguments, nprocs=ranks, start_method="forkserver")
    return results.get()


def report_time(variants: list[str], ranks: int, batch: int, rounds: int) -> None:
    """The first variant is the baseline."""
    variants = [variant for variant in variants if can_run(variant, ranks)]
    base, times = variants[0], launch(ranks, time_rounds, variants, batch, rounds)
    note = f"The median of {rounds} rounds, each compared with {base} in the same round."
    heading(f"Step time, {ranks} ranks, batch {batch}", note, ["Variant", "ms", f"Over {base}", "Target"])
    for variant, values in times.items():
        ratio = statistics.median(value / plain for value, plain in zip(values, times[base], strict=True))
        targets = (
            VERIFIED_TARGETS if variant == VERIFIED else FSDP_TARGETS if base == SHARDED else TIME_TARGETS
        )
        target = None if variant in BASELINES else targets.get(batch)
        line([label(variant, ranks), f"{statistics.median(values) * 1000:.1f}", *against(ratio, target)])


def report_logging(ranks: int, batches: list[int]) -> None:
    note = f"Over `auto` without them: the mean of {LOGGING_ROUNDS} rounds, and twice its standard error."
    heading(f"`run_dir` and `observe`, {ranks} ranks", note, ["Batch", "ms", "Time", "Error", "Target"])
    for batch in batches:
        times = launch(ranks, time_rounds, ["auto", LOGGED], batch, LOGGING_ROUNDS)
        logs = [math.log(logged / bare) for bare, logged in zip(*times.values(), strict=True)]
        ratio, error = math.exp(statistics.mean(logs)), 2 * statistics.stdev(logs) / len(logs) ** 0.5
        cells = f"{statistics.median(times[LOGGED]) * 1000:.1f}", f"{ratio:.3f}", f"{error:.3f}"
        line([str(batch), *cells, against(ratio, LOGGING_TARGET)[1]])


def report_memory(variants: list[str], sizes: list[int], gradient_bytes: int) -> None:
    if not can_read_peaks():
        print("\nMemory is measured on Linux only.")
        return
    note = "Peak resident memory of the largest rank, less that of plain DDP, in multiples of the gradient."
    heading("Memory per rank", note, ["Variant", "Ranks", "Extra", "Target"])
    for ranks in sizes:
        plain = launch(ranks, peak_growth, PLAIN)
        for variant in variants:
            cells = ["needs more ranks", ""]
            if can_run(variant, ranks):
                extra = (launch(ranks, peak_growth, variant) - plain) / gradient_bytes
                cells = against(extra, None if variant in (VERIFIED, GATHER) else MEMORY_TARGET)
            line([label(variant, ranks), str(ranks), *cells])


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rules", nargs="*", default=RULES)
    parser.add_argument("--batches", nargs="+", type=int, default=list(TIME_TARGETS))
    parser.add_argument("--ranks", type=int, default=4, help="for the timings")
    parser.add_argument("--memory-ranks", nargs="+", type=int, default=[2, 4, 8])
    parser.add_argument("--rounds", type=int, default=21)
    return parser.parse_args()


def main() -> None:
    options = parse()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if "lo" in psutil.net_if_addrs() else "lo0"
    os.environ["OMP_NUM_THREADS"] = "1"
    # Ranks fork from one process that has these loaded, which saves each of them seconds.
    mp.set_forkserver_preload(["torch", "torch._dynamo", "gradward._distributed.entry"])
    variants = [*options.rules, VERIFIED, GATHER]
    parameters = sum(parameter.numel() for parameter in make_model().parameters())
    print(f"# Cost of `protect`\n\n{machine()}. An MLP of {parameters:,} float32 parameters.")
    if "time" in options.parts:
        for batch in options.batches:
            report_time([PLAIN, *variants], options.ranks, batch, options.rounds)
    if "fsdp" in options.parts:
        for batch in options.batches:
            report_time([SHARDED, *options.rules, STREAMED], options.ranks, batch, options.rounds)
    if "logging" in options.parts:
        report_logging(options.ranks, options.batches)
    if "memory" in options.parts:
        report_memory(variants, options.memory_ranks, 4 * parameters)


if __name__ == "__main__":
    main()
