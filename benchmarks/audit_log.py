"""What the audit log costs to write and to verify.

    python benchmarks/audit_log.py
    python benchmarks/audit_log.py --workers 8 --records 10000

The step records are those of a real guard, with one worker left out. Times are processor time, the log's own
thread included. A million records take about 500 MB in the temporary folder, for a few minutes.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy reads them when it loads.

import argparse
import hashlib
import itertools
import json
import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from measuring import forget_peak, heading, in_fresh_process, line, machine, peak_bytes, resident_bytes

from gradward import Event, Guard
from gradward._base.signing import Signer
from gradward._evidence import AuditLog, log_name, verify
from gradward._evidence.audit.rotation import read

STEPS = 20
APPENDS = 2000
ROUNDS = 5


def real_steps(n: int) -> tuple[list[Event], float]:
    """A guard's step records, and the mean length of their lines."""
    generator = torch.Generator().manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        guard = Guard(n, run_dir=folder, seed=0)
        for _ in range(STEPS):
            rows = torch.randn(n, 256, generator=generator) + 1
            rows[0] *= 100
            guard.step(rows)
        guard.close()
        path = Path(folder, log_name(None))
        sizes = [len(row) for row in path.read_bytes().splitlines(keepends=True) if b'"kind":"step"' in row]
        records = [record for record in read(path) if record["kind"] == "step"]
    events = [Event("step", one["step"], "", tuple(one["workers"]), one["data"]) for one in records]
    return events, statistics.mean(sizes)


def seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def write(folder: str, events: Iterable[Event], count: int) -> None:
    """A log of `count` records, its start and end among them."""
    log = AuditLog(folder, log_name(None), Signer.fresh(), attempt="a", start=Event("start", 0, ""))
    for event in itertools.islice(itertools.cycle(events), count - 2):
        log.append(event)
    log.close(Event("end", 0, ""))


def append_seconds(events: list[Event]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return seconds(lambda: write(folder, events, APPENDS)) / APPENDS


def report_writing(workers: list[int]) -> None:
    columns = ["Workers", "One append, microseconds", "Bytes a step", "Bytes for each added worker"]
    heading("Writing", f"The median of {ROUNDS} rounds of {APPENDS:,} appends.", columns)
    before = None
    for n in workers:
        events, size = real_steps(n)
        cost = statistics.median(append_seconds(events) for _ in range(ROUNDS))
        slope = f"{(size - before[1]) / (n - before[0]):.1f}" if before else ""
        line([f"{n:,}", f"{cost * 1e6:.0f}", f"{size:,.0f}", slope])
        before = n, size


def measure_verifying(folder: str, count: int) -> list[str]:
    def parse() -> None:
        with path.open("rb") as file:
            for row in file:
                json.loads(row)

    def digest() -> None:
        with path.open("rb") as file:
            hashlib.file_digest(file, "sha256")

    path, results = Path(folder, log_name(None)), []
    forget_peak()
    before = resident_bytes()
    ours = seconds(lambda: results.append(verify(folder)))
    growth = peak_bytes() - before
    if (results[0].status, results[0].logs[0].records) != ("intact", count):
        raise SystemExit(results[0].summary)
    times = [f"{each:.2f}" for each in (ours, seconds(parse), seconds(digest))]
    return [f"{count:,}", f"{path.stat().st_size / 1e6:.0f}", *times, f"{growth / 1e6:.1f}"]


def report_verifying(counts: list[int]) -> None:
    note = "One log of 8 workers. Memory is the growth of peak resident memory, in a fresh process."
    columns = [
        "Records",
        "File, MB",
        "`verify`, s",
        "`json.loads` alone, s",
        "SHA-256 alone, s",
        "Memory, MB",
    ]
    heading("Verifying", note, columns)
    events, _ = real_steps(8)
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            write(folder, events, count)
            line(in_fresh_process(measure_verifying, folder, count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", nargs="*", type=int, default=[8, 64, 256, 1024], help="for writing")
    parser.add_argument("--records", nargs="*", type=int, default=[10**4, 10**6], help="for verifying")
    options = parser.parse_args()
    logging.getLogger("gradward").setLevel(logging.ERROR)  # Warnings would land in the middle of a table.
    print(f"# The audit log\n\n{machine()}.")
    report_writing(sorted(set(options.workers)))
    report_verifying(options.records)


if __name__ == "__main__":
    main()
