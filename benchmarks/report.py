"""What `gradward report` costs on a long, wide run, and how fast Chromium shows the page.

    python benchmarks/report.py
    python benchmarks/report.py --workers 16 --steps 10000 --keep run

The first steps are a real guard's. The rest repeat them, while 8 workers turn bad one after another. At the
default size the three logs take 750 MB in the temporary folder.
"""

import argparse
import json
import logging
import random
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch
from measuring import forget_peak, heading, in_fresh_process, line, machine, peak_bytes, resident_bytes
from playwright.sync_api import sync_playwright

from gradward import Event, Guard, Verdict
from gradward._base.signing import Signer
from gradward._evidence import AuditLog, WriterIdentity, log_name, write_report
from gradward._evidence.audit.rotation import read

BAD, TO_NAME, WRITERS = 8, 14, 3


def honest_records(n: int) -> list[dict]:
    generator = torch.Generator().manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        guard = Guard(n, run_dir=folder, seed=0)
        for _ in range(50):
            guard.step(torch.randn(n, 64, generator=generator) + 1)
        guard.close()
        return list(read(Path(folder, log_name(None))))


def events(records: list[dict], n: int, steps: int) -> Iterator[Event]:
    samples, chance = [record["data"] for record in records if record["kind"] == "step"], random.Random(0)
    turns = dict(zip(chance.sample(range(steps // 4, steps), BAD), chance.sample(range(n), BAD), strict=True))
    for step in range(steps):
        bad = {since: worker for since, worker in turns.items() if since <= step}
        data = chance.choice(samples) | {
            "loss": (0.5 + 3 * 0.01 ** (step / steps)) * chance.uniform(0.9, 1.1)
        }
        data["suspect"] = [worker for since, worker in bad.items() if step <= since + TO_NAME]
        if (worker := bad.get(step - TO_NAME)) is not None:
            verdict = Verdict(worker, step - TO_NAME, step, "distance", "its gradient is far off", ())
            yield Event("named", step, str(verdict), (worker,), asdict(verdict))
        yield Event("step", step, "", tuple(bad.values()), data)
        if step % 100 == 0:
            yield Event("metric", step, "", data={"value": 0.9 - 0.8 * 0.001 ** (step / steps)})
        if step % 1000 == 0:
            yield Event("checkpoint", step, "A checkpoint.", data={"path": f"/checkpoints/{step}.pt"})


def write_run(folder: Path, n: int, steps: int) -> None:
    records, signer = honest_records(n), Signer.fresh()
    writers = [WriterIdentity(log_name(rank), signer.public) for rank in range(WRITERS)]
    start = Event(
        "start", 0, "", data={key: records[0]["data"][key] for key in ("workers", "settings", "summary")}
    )
    for writer in writers:
        log = AuditLog(folder, writer.log, signer, attempt="a", writers=writers, start=start)
        for event in events(records, n, steps):
            log.append(event)
        log.close(Event("end", steps, "The end."))


def parse(folder: Path) -> float:
    began = time.perf_counter()
    for path in folder.glob("*.jsonl"):
        with path.open("rb") as file:
            for row in file:
                json.loads(row)
    return time.perf_counter() - began


def report(folder: Path) -> tuple[float, int]:
    forget_peak()
    before, began = resident_bytes(), time.perf_counter()
    written = write_report(folder)
    seconds = time.perf_counter() - began
    if not written.verification.ok or len(written.found.incidents) != BAD:
        raise SystemExit(f"The report is wrong: {written.document()}")
    return seconds, peak_bytes() - before


def show(page_file: Path) -> float:
    """From the request to the first frame after loading."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(page_file.resolve().as_uri())
        return (
            page.evaluate("new Promise(done => requestAnimationFrame(() => done(performance.now())))") / 1000
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workers", type=int, default=256)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the run")
    options = parser.parse_args()
    logging.disable()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        write_run(folder, options.workers, options.steps)
        size = sum(path.stat().st_size for path in folder.glob("*.jsonl"))
        parsing, (seconds, memory) = parse(folder), in_fresh_process(report, folder)
        page = folder / "report.html"
        columns = ["Logs", "Making it", "Over `json.loads` of the logs", "Memory", "Page", "Shown in"]
        heading("Report", f"{options.workers} workers, {options.steps:,} steps. {machine()}", columns)
        line(
            [
                f"{size / 1e6:.0f} MB",
                f"{seconds:.1f} s",
                f"{seconds / parsing:.1f}",
                f"{memory / 1e6:.0f} MB",
                f"{page.stat().st_size / 1e3:.0f} kB",
                f"{show(page):.2f} s",
            ]
        )


if __name__ == "__main__":
    main()
