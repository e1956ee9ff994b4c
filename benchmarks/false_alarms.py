"""How often `Guard(n)` names a worker when nobody attacks: 20 runs of 2,000 steps for each n.

    python benchmarks/false_alarms.py --jobs 2
    python benchmarks/false_alarms.py --workers 3 64 --only fixed --fresh

Each finished run is kept in a file of its own, and is not run again.
"""

import argparse
import json
import logging
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from clean_jobs import RECIPES, Job
from pool import each
from robustness_report import markdown

import gradward
from gradward._base.files import write_atomically

WORKERS = (3, 4, 8, 16, 64)
# Run number i of each n trains job i of this list, with seed i. The cheap jobs make up the twenty.
ROTATION = (*RECIPES, *RECIPES, "digits-fixed", "fashion-fixed", "digits", "fashion")


class Run(NamedTuple):
    job: str
    workers: int
    seed: int
    steps: int

    def __str__(self) -> str:
        return f"{self.job}-n{self.workers}-seed{self.seed}-steps{self.steps}"


def play(run: Run) -> tuple[Run, dict[str, Any]]:
    began = time.process_time()
    job, left_out = Job(run.job, run.workers, run.seed), 0
    first_loss = job.loss()
    logging.getLogger("gradward").setLevel(logging.ERROR)  # The report lists them instead.
    guard, warnings = gradward.Guard(run.workers, seed=run.seed), []
    for _ in range(run.steps):
        step = guard.step(job.rows())
        left_out += len(step.excluded)
        warnings += [f"{event.kind} at step {event.step}" for event in step.events]
        job.apply(step.update)
    return run, {
        "named": {str(worker): str(verdict) for worker, verdict in guard.named.items()},
        "left_out": left_out / (run.workers * run.steps),
        "warnings": warnings,
        "loss": [round(first_loss, 3), round(job.loss(), 3)],
        "seconds": round(time.process_time() - began, 1),
    }


def report(results: dict[Run, dict[str, Any]], planned: int) -> str:
    def row(label: object, found: Sequence[dict[str, Any]]) -> list[object]:
        shares = [result["left_out"] for result in found]
        named, warned = sum(len(r["named"]) for r in found), sum(bool(r["warnings"]) for r in found)
        return [label, len(found), named, f"{sum(shares) / len(shares):.3%}", f"{max(shares):.3%}", warned]

    def table(title: str, field: str) -> str:
        labels = sorted({getattr(run, field) for run in results})
        rows = (
            row(label, [r for run, r in results.items() if getattr(run, field) == label]) for label in labels
        )
        header = [
            title,
            "Runs",
            "Workers named",
            "Worker-steps left out",
            "In the worst run",
            "Runs that warned",
        ]
        return markdown(header, rows)

    named = sum(len(result["named"]) for result in results.values())
    details = [
        f"- {run}: {text}"
        for run, result in results.items()
        for text in (*result["named"].values(), *result["warnings"])
    ]
    headline = f"Target: no honest worker named. Measured: {named}, in {len(results)} of {planned} runs."
    return "\n\n".join(
        [headline, table("Workers", "workers"), table("Job", "job"), "\n".join(details)]
    ).strip()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", nargs="+", type=int, default=WORKERS)
    parser.add_argument("--runs", type=int, default=len(ROTATION), help="for each number of workers")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--only", type=re.compile, default="", help=f"a pattern for: {', '.join(RECIPES)}")
    parser.add_argument(
        "--fresh", action="store_true", help="run stored runs again, as after a change of code"
    )
    parser.add_argument("--jobs", type=int, default=1, help="processes, each with one thread")
    parser.add_argument("--report", action="store_true", help="run nothing, and report what is stored")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent.parent / "runs" / "false-alarms")
    return parser.parse_args()


def main() -> None:
    options = parse()
    options.out.mkdir(parents=True, exist_ok=True)
    runs = [
        Run(ROTATION[seed % len(ROTATION)], workers, seed, options.steps)
        for seed in range(options.runs)
        for workers in options.workers
    ]
    paths = {run: options.out / f"{run}.json" for run in runs if options.only.search(run.job)}
    waiting = [
        run for run, path in paths.items() if not options.report and (options.fresh or not path.exists())
    ]
    for done, (run, result) in enumerate(each(play, waiting, options.jobs), 1):
        write_atomically(paths[run], json.dumps(result).encode())
        print(f"{done}/{len(waiting)} {run}: {result}", file=sys.stderr)
    print(
        report(
            {run: json.loads(path.read_text()) for run, path in paths.items() if path.exists()}, len(paths)
        )
    )


if __name__ == "__main__":
    main()
