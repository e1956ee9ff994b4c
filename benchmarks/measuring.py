"""What the speed benchmarks share: memory readings, fresh processes and Markdown tables."""

import multiprocessing
import os
import platform
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def forget_peak() -> None:
    """Restart the kernel's record of this process's peak resident memory. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def can_read_peaks() -> bool:
    return Path("/proc/self/clear_refs").exists()


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    processor = names[0] if names else platform.machine()
    return f"{processor}, {os.cpu_count()} cores, torch {torch.__version__}"


def heading(title: str, note: str, columns: list[str]) -> None:
    print(f"\n## {title}\n\n{note}\n")
    line(columns)
    print("|---" * len(columns) + "|", flush=True)


def line(cells: Iterable[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def against(value: float, target: float | None, digits: int = 2) -> list[str]:
    """Two cells: the figure, and the target with whether it is met."""
    verdict = "" if target is None else f"{target:g}, {'met' if value <= target else '**missed**'}"
    return [f"{value:.{digits}f}", verdict]
