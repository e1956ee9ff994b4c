"""Time and memory of `gradward.aggregate`, beside `rows.mean(0)`, `torch.median` and ByzFL.

    python benchmarks/speed.py
    python benchmarks/speed.py --parts round odd --rules krum median --no-peers

Contenders take turns, and each time is divided by the mean's in the same round. One that has used up its
`--budget` sits out the later rounds, so the slowest run only once.
"""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import psutil
import torch
from measuring import (
    against,
    can_read_peaks,
    forget_peak,
    heading,
    in_fresh_process,
    line,
    machine,
    peak_bytes,
    resident_bytes,
)
from peers import load_byzfl

from gradward import aggregate

Call = Callable[[], object]


@dataclass(frozen=True)
class Case:
    rule: str
    n: int
    d: int
    target: float  # The most time allowed, in multiples of the mean's.

    @property
    def f(self) -> int:
        return self.n // 5

    @property
    def nbytes(self) -> int:
        return 4 * self.n * self.d

    def cells(self) -> list[str]:
        return [f"`{self.rule}`", f"{self.n} x {self.d:,}"]


CASES = [
    Case("median", 16, 4_000_000, 2),
    Case("trimmed_mean", 16, 4_000_000, 2),
    Case("krum", 16, 4_000_000, 6),
    Case("multi_krum", 16, 4_000_000, 6),
    Case("geometric_median", 16, 4_000_000, 8),
    Case("nnm+trimmed_mean", 16, 4_000_000, 9),
    Case("median", 64, 1_000_000, 5),
    Case("trimmed_mean", 64, 1_000_000, 5),
]
SIZES: dict[str, tuple[str, Callable[[Case], Case]]] = {
    "round": ("Round sizes", lambda case: case),
    "odd": ("Odd sizes", lambda case: replace(case, n=case.n + 1, d=case.d + 37)),
    "binary": ("Powers of two", lambda case: replace(case, d=1 << case.d.bit_length())),
    "large": ("Ten times the columns", lambda case: replace(case, d=10 * case.d)),
}
PARTS = [*SIZES, "compile", "memory"]
COMPILE_TARGET, MEMORY_TARGET = 2, 0.25


def make_rows(n: int, d: int) -> torch.Tensor:
    return torch.empty(n, d).normal_(generator=torch.Generator().manual_seed(0))


def seconds(call: Call) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def byzfl_rule(case: Case) -> tuple[Callable[[object], object], int]:
    """ByzFL's version of the rule, and roughly how many copies of the input it makes."""
    byzfl = load_byzfl()
    trim, mix = byzfl.TrMean(case.f), byzfl.NNM(case.f)
    return {
        "median": (byzfl.Median(), 4),
        "trimmed_mean": (trim, 4),
        "krum": (byzfl.Krum(case.f), 2),
        "multi_krum": (byzfl.MultiKrum(case.f), 2),
        "geometric_median": (byzfl.GeometricMedian(), 3),
        "nnm+trimmed_mean": (lambda rows: trim(mix(rows)), case.n - case.f + 2),
    }[case.rule]


def peers(case: Case, rows: torch.Tensor, arrays: bool) -> dict[str, Call | str]:
    """A call for each peer, or the reason why there is none."""
    found: dict[str, Call | str] = {}
    if case.rule == "median":
        found["torch.median"] = lambda: torch.median(rows, 0)
    rule, copies = byzfl_rule(case)
    if copies * case.nbytes > 0.8 * psutil.virtual_memory().available:
        return found | {"ByzFL": f"would need {copies * case.nbytes / 1e9:.0f} GB"}
    found["ByzFL"] = functools.partial(rule, rows)
    if arrays:
        found["ByzFL on arrays"] = functools.partial(rule, rows.numpy())
    return found


def time_case(
    case: Case, rows: torch.Tensor, others: dict[str, Call | str], options: argparse.Namespace
) -> None:
    mean, ours = functools.partial(rows.mean, 0), functools.partial(aggregate, rows, case.rule, f=case.f)
    mean(), ours()
    calls = {"ours": ours} | {name: call for name, call in others.items() if callable(call)}
    means: list[float] = []
    spent = dict.fromkeys(calls, 0.0)
    ratios: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(options.repeats):
        means.append(seconds(mean))
        for name, call in calls.items():
            if name == "ours" or spent[name] < options.budget:
                took = seconds(call)
                spent[name] += took
                ratios[name].append(took / means[-1])
    cells = {name: call for name, call in others.items() if isinstance(call, str)}
    cells |= {name: f"{statistics.median(values):.0f}" for name, values in ratios.items()}
    line(
        [
            *case.cells(),
            f"{statistics.median(means) * 1000:.1f}",
            *against(statistics.median(ratios["ours"]), case.target),
            *(cells.get(name, "") for name in ("torch.median", "ByzFL", "ByzFL on arrays")),
        ]
    )


def report_times(size: str, cases: list[Case], options: argparse.Namespace) -> None:
    title, resize = SIZES[size]
    columns = ["Rule", "Rows", "Mean, ms", "gradward", "Target", "`torch.median`", "ByzFL", "ByzFL on arrays"]
    heading(title, "Time in multiples of `rows.mean(0)`, for float32 and f = n // 5.", columns)
    for (n, d), alike in itertools.groupby(map(resize, cases), lambda case: (case.n, case.d)):
        if 2 * 4 * n * d > psutil.virtual_memory().available:
            line(["all", f"{n} x {d:,}", "too large for this machine's memory"])
            continue
        rows = make_rows(n, d)
        for case in alike:
            time_case(case, rows, peers(case, rows, size == "round") if options.peers else {}, options)
        del rows


def first_call(case: Case, threads: int) -> float:
    """How much longer the first call of a process takes than the second."""
    torch.set_num_threads(threads)
    call = functools.partial(aggregate, make_rows(case.n, 10_000), case.rule, f=case.f)
    return seconds(call) - seconds(call)


def extra_memory(case: Case, threads: int) -> float:
    torch.set_num_threads(threads)
    aggregate(make_rows(case.n, 10_000), case.rule, f=case.f)
    rows = make_rows(case.n, case.d)
    forget_peak()
    before = resident_bytes()
    aggregate(rows, case.rule, f=case.f)
    return (peak_bytes() - before) / case.nbytes


def report_compile(cases: list[Case], threads: int) -> None:
    note = "Seconds that the first call in a fresh process adds, to load LLVM and compile."
    heading("First call", note, ["Rule", "n", "Seconds", "Target"])
    for case in cases:
        took = in_fresh_process(first_call, case, threads)
        line([f"`{case.rule}`", str(case.n), *against(took, COMPILE_TARGET)])


def report_memory(cases: list[Case], threads: int) -> None:
    if not can_read_peaks():
        print("\nMemory is measured on Linux only.")
        return
    note = "Growth of peak resident memory in a fresh process, result included, as a share of the input."
    heading("Memory", note, ["Rule", "Rows", "Share", "Target"])
    for case in cases:
        line([*case.cells(), *against(in_fresh_process(extra_memory, case, threads), MEMORY_TARGET)])


def parse() -> argparse.Namespace:
    rules = list(dict.fromkeys(case.rule for case in CASES))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rules", nargs="+", choices=rules, default=rules)
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="time only ours and the mean")
    parser.add_argument("--repeats", type=int, default=7, help="rounds for each case")
    parser.add_argument("--budget", type=float, default=1, help="seconds after which a peer sits out")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--shrink", type=int, default=1, help="divide d by this, for a trial run")
    options = parser.parse_args()
    if min(options.repeats, options.budget, options.threads, options.shrink) <= 0:
        parser.error("--repeats, --budget, --threads and --shrink must be above 0")
    return options


def main() -> None:
    options = parse()
    torch.set_num_threads(options.threads)
    cases = [replace(case, d=case.d // options.shrink) for case in CASES if case.rule in options.rules]
    print(f"# Speed of `aggregate`\n\n{machine()}. Threads: {options.threads}.")
    for part in options.parts:
        if part == "compile":
            report_compile(cases, options.threads)
        elif part == "memory":
            report_memory(cases, options.threads)
        else:
            report_times(part, cases, options)


if __name__ == "__main__":
    main()
