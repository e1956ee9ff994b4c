"""Time of `median` and `auto` on a CUDA device, beside `rows.mean(0)` and `torch.median`.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --device cpu --rounds 1

The second only shows that the script works: it runs Triton's interpreter, and its times mean nothing.
Contenders take turns. A time runs from an idle device to the end of the call's last kernel, so it includes
whatever the device waits for the host.
"""

import argparse
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from measuring import against, heading, line

from gradward import ConfigError, Guard, aggregate


@dataclass(frozen=True)
class Contender:
    name: str
    call: Callable[[], torch.Tensor]
    kernels: str = ""
    target: float | None = None  # The most time allowed, in multiples of the mean's.

    def run(self) -> torch.Tensor:
        os.environ["GRADWARD_KERNELS"] = self.kernels
        return self.call()


def contenders(rows: torch.Tensor, kernels: list[str]) -> list[Contender]:
    found = [
        Contender("rows.mean(0)", lambda: rows.mean(0)),
        Contender("torch.median", lambda: rows.median(0).values),
    ]
    for choice in kernels:
        guard = Guard(len(rows), seed=0)
        found += [
            Contender('aggregate(rows, "median")', functools.partial(aggregate, rows, "median"), choice, 2),
            Contender('aggregate(rows, "auto")', functools.partial(aggregate, rows, "auto"), choice, 3),
            Contender("Guard.step, auto", lambda guard=guard: guard.step(rows).update, choice, 3),
        ]
    return found


def milliseconds(contender: Contender, cuda: bool) -> float:
    if not cuda:
        began = time.perf_counter()
        contender.run()
        return 1000 * (time.perf_counter() - began)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    start.record()
    contender.run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def warm_up(field: list[Contender]) -> None:
    """Compile everything, and refuse to time kernels that disagree."""
    first: dict[str, torch.Tensor] = {}
    for contender in field:
        result = contender.run()
        torch.testing.assert_close(result, first.setdefault(contender.name, result))


def compare(rows: torch.Tensor, kernels: list[str], rounds: int) -> None:
    field = contenders(rows, kernels)
    warm_up(field)
    times: list[list[float]] = [[] for _ in field]
    for _ in range(rounds):
        rows.normal_()  # A guard that saw the same rows again and again would start to leave some out.
        for contender, own in zip(field, times, strict=True):
            own.append(milliseconds(contender, rows.is_cuda))
    for contender, own in zip(field, times, strict=True):
        ratio = statistics.median(taken / mean for taken, mean in zip(own, times[0], strict=True))
        cells = [str(rows.dtype).removeprefix("torch."), f"`{contender.name}`", contender.kernels]
        verdict = against(ratio, contender.target if rows.is_cuda else None)
        line([*cells, f"{statistics.median(own):.3f}", *verdict])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--columns", type=int, help="64,000,000 by default, and 1,000 on the CPU")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument(
        "--kernels", nargs="+", choices=["portable", "triton"], default=["portable", "triton"]
    )
    options = parser.parse_args()
    cuda = options.device == "cuda"
    if cuda and not torch.cuda.is_available():
        parser.exit(
            2, "torch sees no CUDA device, so nothing was measured. To try the script: --device cpu\n"
        )
    os.environ["TRITON_INTERPRET"] = "0" if cuda else "1"
    columns = options.columns or (64_000_000 if cuda else 1000)
    versions = [f"torch {torch.__version__}"]
    for choice in options.kernels:
        try:
            Contender("", lambda: aggregate(torch.ones(3, 1, device=options.device)), choice).run()
        except ConfigError as error:
            parser.exit(2, f"{error} Or pass --kernels portable.\n")
    if "triton" in options.kernels:
        versions.append(f"Triton {sys.modules['triton'].__version__}")
    where = torch.cuda.get_device_name() if cuda else "A trial on the CPU, whose times mean nothing"
    heading(
        f"{options.rows} x {columns:,}",
        f"{where}; {', '.join(versions)}. Medians of {options.rounds} rounds.",
        ["Type", "Call", "Kernels", "ms", "Over the mean", "Target"],
    )
    torch.manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16):
        compare(
            torch.randn(options.rows, columns, dtype=dtype, device=options.device),
            options.kernels,
            options.rounds,
        )


if __name__ == "__main__":
    main()
