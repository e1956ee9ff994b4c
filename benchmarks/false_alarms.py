"""Healthy jobs under `auto`: how many workers are named, and on how many steps any gradient is left out.

    python benchmarks/false_alarms.py --jobs 2
    python benchmarks/false_alarms.py --workers 64 --only fixed --fresh

A job on equal data runs as if its loader had been found, which is the stricter case. Each finished run is
kept in a file of its own, and is not run again.
"""

import argparse
import json
import logging
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from clean_jobs import RECIPES, Job
from pool import each
from robustness_report import markdown

from gradward._base.files import write_atomically

WORKERS = (4, 16, 256, 1024)
STEPS = 500
# Beyond 16 workers only the cheap jobs run.
MOST_WORKERS = {"digits": 1024, "fashion": 256, "transformer": 256}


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
    logging.getLogger("gradward").setLevel(logging.ERROR)  # The report lists them instead.
    guard, warnings = job.guard(run.seed), []
    for _ in range(run.steps):
        rows = job.rows()
        if job.tokens is not None:
            guard.observe(tokens=job.tokens)
        step = guard.step(rows)
        left_out += bool(step.excluded)
        warnings += [f"{event.kind} at step {event.step}" for event in step.events]
        job.apply(step.update)
    return run, {
        "named": {str(worker): str(verdict) for worker, verdict in guard.named.items()},
        "left_out": left_out,
        "warnings": warnings,
        "seconds": round(time.process_time() - began, 1),
    }


def report(results: dict[Run, dict[str, Any]], planned: int) -> str:
    def row(label: object, runs: Sequence[Run]) -> list[object]:
        found = [results[run] for run in runs]
        named, warned = sum(len(r["named"]) for r in found), sum(bool(r["warnings"]) for r in found)
        return [
            label,
            len(runs),
            named,
            sum(r["left_out"] for r in found),
            sum(run.steps for run in runs),
            warned,
        ]

    def table(title: str, label_of: Callable[[Run], Any]) -> str:
        labels = sorted(set(map(label_of, results)))
        header = [title, "Runs", "Workers named", "Steps with a gradient left out", "Of", "Runs that warned"]
        return markdown(
            header, (row(each, [run for run in results if label_of(run) == each]) for each in labels)
        )

    named = sum(len(result["named"]) for result in results.values())
    details = [
        f"- {run}: {text}"
        for run, result in results.items()
        for text in (*result["named"].values(), *result["warnings"])
    ]
    by_size = table(
        "Data, workers", lambda run: ("unlike" if RECIPES[run.job].unlike else "equal", run.workers)
    )
    headline = f"Target: no honest worker named. Measured: {named}, in {len(results)} of {planned} runs."
    return "\n\n".join([headline, by_size, table("Job", lambda run: run.job), "\n".join(details)]).strip()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", nargs="+", type=int, default=WORKERS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[100])
    parser.add_argument("--steps", type=int, default=STEPS)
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
        Run(job, workers, seed + workers, options.steps)
        for seed in options.seeds
        for workers in options.workers
        for job in RECIPES
        if workers <= MOST_WORKERS.get(job, 16)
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
