"""What `gradward.protect` adds to a training step of plain DDP or FSDP2: time, bytes and memory.

    python benchmarks/step_time.py
    python benchmarks/step_time.py --parts mlp --variants auto --batches 32
    python benchmarks/step_time.py --device cuda

Ranks are real processes with one thread each, over Gloo on loopback, or one for each GPU over NCCL. For time
and bytes, all variants live in the same processes and take turns. For memory, each gets processes of its own.
"""

import argparse
import ctypes
import math
import statistics
from dataclasses import replace

import psutil
import torch
import torch.distributed as dist
from measuring import against, can_read_peaks, forget_peak, heading, line, machine, peak_bytes, resident_bytes
from step_jobs import (
    DDP,
    FSDP,
    GATHER,
    LOGGED,
    LOOPBACK,
    PLAIN,
    VERIFIED,
    VIEWS,
    Workload,
    launch,
    make_step,
    seconds_per_step,
)

PARTS = ("mlp", "fsdp", "transformer", "logging", "memory")
VARIANTS = ("auto", "median", "trimmed_mean", "krum", VERIFIED, GATHER)
MLP_TARGETS = {("auto", 256): 1.10, ("auto", 32): 1.25, (VERIFIED, 256): 1.5}
TRANSFORMER_TARGETS, BYTES_TARGET = {"cpu": 1.02, "cuda": 1.01}, 1.01
LOGGING_TARGET, LOGGING_ROUNDS = 1.02, 150
WARM_UP_STEPS, MEMORY_STEPS = 2, 5
M_MMAP_THRESHOLD = -3

Rounds = dict[str, list[tuple[float, float]]]  # For each variant and round: a step's seconds, and its bytes.


def time_rounds(variants: list[str], workload: Workload, rounds: int, count: int) -> Rounds:
    steps = {variant: make_step(variant, workload) for variant in variants}
    for step in steps.values():
        seconds_per_step(step, WARM_UP_STEPS * count)

    def sent() -> int:
        return psutil.net_io_counters(pernic=True)[LOOPBACK].bytes_sent

    found: Rounds = {variant: [] for variant in variants}
    for number in range(rounds):
        for variant in variants[:: -1 if number % 2 else 1]:
            before, seconds = sent(), seconds_per_step(steps[variant], count)
            found[variant].append((seconds, (sent() - before) / count))
    return found


def ratio(found: Rounds, variant: str, field: int = 0) -> float:
    pairs = zip(found[variant], found[PLAIN], strict=True)
    return statistics.median(ours[field] / plain[field] for ours, plain in pairs)


def milliseconds(found: Rounds, variant: str) -> str:
    return f"{statistics.median(seconds for seconds, _ in found[variant]) * 1000:.1f}"


def report_mlp(stack: str, batch: int, options: argparse.Namespace) -> None:
    variants = [PLAIN, *(each for each in options.variants if stack == DDP or each not in (VERIFIED, GATHER))]
    found = launch(
        options.ranks, "cpu", time_rounds, variants, Workload("mlp", stack, batch, 1024), options.rounds, 4
    )
    note = f"2.9M parameters. The median of {options.rounds} rounds, each against the unprotected job's."
    heading(f"An MLP under {stack}, batch {batch}", note, ["Variant", "ms", "Time", "Target"])
    for variant in variants:
        target = MLP_TARGETS.get((variant, batch)) if stack == DDP else None
        line([variant, milliseconds(found, variant), *against(ratio(found, variant), target)])


def report_transformer(options: argparse.Namespace) -> None:
    cuda = options.device == "cuda"
    workload = Workload("transformer", DDP, 2048, 512)
    if cuda:
        tokens = 65536 if torch.cuda.get_device_properties(0).total_memory > 60e9 else 8192
        workload = replace(workload, batch=tokens, width=2048, device="cuda")
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in workload.module()[0].parameters())
    rounds = min(options.rounds, 9)
    note = f"{size:,} parameters, AdamW, {workload.batch:,} tokens a rank. The median of {rounds} rounds."
    heading("A transformer", note, ["Stack", "ms", "Time", "Target", "Bytes on loopback", "Target"])
    for stack in (DDP, FSDP) if options.ranks > 1 else (DDP,):  # On one rank FSDP2 reduces nothing.
        given = [PLAIN, "auto"], replace(workload, stack=stack), rounds, 1 + 2 * cuda
        found = launch(options.ranks, options.device, time_rounds, *given)
        sent = ["", ""] if cuda else against(ratio(found, "auto", 1), BYTES_TARGET, digits=4)
        time = against(ratio(found, "auto"), TRANSFORMER_TARGETS[options.device], digits=3)
        line([stack, milliseconds(found, "auto"), *time, *sent])


def report_logging(options: argparse.Namespace) -> None:
    note = f"Over `auto` without them: the mean of {LOGGING_ROUNDS} rounds, and twice its standard error."
    heading("`run_dir` and `observe`", note, ["Batch", "ms", "Error", "Time", "Target"])
    for batch in options.batches:
        given = ["auto", LOGGED], Workload("mlp", DDP, batch, 1024), LOGGING_ROUNDS, 4
        found = launch(options.ranks, "cpu", time_rounds, *given)
        logs = [math.log(logged[0] / bare[0]) for bare, logged in zip(*found.values(), strict=True)]
        error = f"{2 * statistics.stdev(logs) / len(logs) ** 0.5:.3f}"
        time = against(math.exp(statistics.mean(logs)), LOGGING_TARGET, digits=3)
        line([str(batch), milliseconds(found, LOGGED), error, *time])


def peak_growth(variant: str, workload: Workload) -> int:
    """The most that any rank grows by to train. A tiny model goes first, to load and compile the code."""
    # Left alone, glibc keeps freed tensors for reuse, by an amount that differs from run to run.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)
    seconds_per_step(make_step(variant, replace(workload, width=16)), WARM_UP_STEPS)
    before, step = resident_bytes(), make_step(variant, workload)
    forget_peak()  # Before it is sharded, the model is whole.
    seconds_per_step(step, MEMORY_STEPS)
    growth = torch.tensor(peak_bytes() - before)
    dist.all_reduce(growth, dist.ReduceOp.MAX)
    return int(growth)


def report_memory(options: argparse.Namespace) -> None:
    if not can_read_peaks():
        print("\nMemory is measured on Linux only.")
        return
    note = "The transformer. Peak resident memory of the largest rank, less that of the unprotected job."
    heading("Extra memory", note, ["Stack", "Variant", "In", "Extra", "Target"])
    for stack in DDP, VIEWS, FSDP:
        workload = Workload("transformer", stack, 32, 512)
        model, units = workload.module()
        unit = max(
            sum(each.nbytes for each in part.parameters()) for part in (units if stack == FSDP else [model])
        )
        plain = launch(options.ranks, "cpu", peak_growth, PLAIN, workload)
        for variant in (each for each in ("auto", "median") if each in options.variants):
            extra = (launch(options.ranks, "cpu", peak_growth, variant, workload) - plain) / unit
            cells = against(extra, 1 if variant == "auto" else None)
            line([stack, variant, "layers" if stack == FSDP else "gradients", *cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--variants", nargs="+", default=VARIANTS, help="any rules")
    parser.add_argument("--batches", nargs="+", type=int, default=[256, 32])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="cuda runs only the transformer"
    )
    options = parser.parse_args()
    if options.device == "cuda":
        options.ranks, options.parts = torch.cuda.device_count(), ["transformer"]
        if not options.ranks:
            parser.exit(2, "torch sees no CUDA device, so nothing was measured.\n")
    print(f"# Cost of `protect`\n\n{machine()}. {options.ranks} ranks on {options.device}.")
    for part, stack in ("mlp", DDP), ("fsdp", FSDP):
        for batch in options.batches if part in options.parts else ():
            report_mlp(stack, batch, options)
    for part, report in (
        ("transformer", report_transformer),
        ("logging", report_logging),
        ("memory", report_memory),
    ):
        if part in options.parts:
            report(options)


if __name__ == "__main__":
    main()
