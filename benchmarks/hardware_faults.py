"""Rare hardware faults on one of 8 workers of the language task: `auto` beside what jobs do today.

    python benchmarks/hardware_faults.py --jobs 2
    python benchmarks/hardware_faults.py --seeds 0 --every 10 --only tensor_scaling --defences auto megatron

Faults begin at step 100, once Megatron's check has its first 100 norms. A run lasts 300 steps, or until the
worker has had `--faults` of them. A fault is large if it makes some tensor's gradient 10 times as long as the
median worker's: most flipped bits change next to nothing, and no defence could see them.
"""

import argparse
import re
import sys
import time
from dataclasses import dataclass
from functools import cache
from statistics import fmean

import torch
from measuring import heading, line
from pool import each

from gradward._sim.arena import (
    NO_ATTACK,
    RunRecord,
    RunSettings,
    StepTrace,
    Task,
    builtin_task,
    default_batch,
    make_defence,
    simulate,
)
from gradward._sim.arena.workers import parameter_sizes

WORKERS, START, LEAST_STEPS, RECOVERY = 8, 100, 300, 10
LARGE = 10
DEFENCES = ("mean", "clip_grad_norm", "megatron", "auto")
# Each with its options, to which the schedule is added.
FAULTS = {
    "activation_fault": "",
    "backward_fault": "",
    "tensor_scaling": "",
    "bit_flip": "share=0,",
    "norm_bias": "",
}


@dataclass(frozen=True)
class Job:
    attack: str
    defence: str
    steps: int
    seed: int


@dataclass(frozen=True)
class Fault:
    step: int
    large: bool
    kept_out: bool
    reported: bool


@dataclass(frozen=True)
class Run:
    job: Job
    record: RunRecord
    faults: list[Fault]
    seconds: float

    def until_named(self) -> list[Fault]:
        """The faults that the defence had to find, up to the one at which it named the worker."""
        step = dict(self.record.named).get(self.record.attackers[0], self.job.steps)
        return [fault for fault in self.faults if fault.step <= step]

    def named_at(self) -> str:
        if not self.record.delays:
            return f"none of {len(self.faults)}"
        return f"{len(self.until_named())} ({sum(fault.large for fault in self.until_named())})"


@cache
def task() -> Task:
    return builtin_task("language")


def play(job: Job) -> Run:
    settings = RunSettings(
        workers=WORKERS, attackers=1, steps=job.steps, batch=default_batch("language"), seed=job.seed
    )
    sizes, faults, began = list(parameter_sizes(task().model()).values()), [], time.process_time()

    def note(trace: StepTrace) -> None:
        if trace.attacking:
            (worker,) = trace.attackers
            norms = torch.stack([part.double().norm(dim=1) for part in trace.gradients.split(sizes, 1)], 1)
            large = not (norms[worker] <= LARGE * norms.median(0).values).all()
            reported = any(worker in event.workers for event in trace.events)
            faults.append(Fault(trace.step, large, worker in trace.excluded, reported))

    record = simulate(task(), job.attack, make_defence(job.defence, settings), settings, trace=note)
    return Run(job, record, faults, time.process_time() - began)


def shares(faults: list[Fault], what: str) -> str:
    """Among all these faults, and in brackets among the large ones."""
    large = [getattr(fault, what) for fault in faults if fault.large]
    return f"{sum(getattr(fault, what) for fault in faults)} of {len(faults)} ({sum(large)} of {len(large)})"


def report(runs: list[Run], attacks: list[tuple[str, int]], defences: list[str]) -> None:
    clean = {
        (run.job.steps, run.job.seed): run.record.loss
        for run in runs
        if (run.job.attack, run.job.defence) == (NO_ATTACK, "mean")
    }
    heading(
        "Hardware faults",
        "Loss is over that of the plain mean with no fault, averaged over seeds. In brackets: large faults "
        "only. Reports are counted until the worker is named. The fault that names it is for each seed.",
        [
            "Fault",
            "Steps",
            "Defence",
            "Loss",
            "Kept out",
            "Reported at once",
            "Named at fault",
            "Honest named",
        ],
    )
    for attack, steps in attacks:
        for defence in defences:
            mine = [
                run
                for run in runs
                if (run.job.attack, run.job.steps, run.job.defence) == (attack, steps, defence)
            ]
            if not mine:
                continue
            mine.sort(key=lambda run: run.job.seed)
            rise = fmean(run.record.loss / clean[steps, run.job.seed] for run in mine) - 1
            diverged = sum(run.record.ended is not None for run in mine)
            found = ["-"] * 3
            if attack != NO_ATTACK:
                found = [
                    shares([fault for run in mine for fault in run.faults], "kept_out"),
                    shares([fault for run in mine for fault in run.until_named()], "reported"),
                    ", ".join(run.named_at() for run in mine),
                ]
            loss = f"{diverged} of {len(mine)} diverged" if diverged else f"{rise:+.2%}"
            line(
                [
                    f"`{attack}`",
                    str(steps),
                    defence,
                    loss,
                    *found,
                    str(sum(run.record.honest_named for run in mine)),
                ]
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--defences", nargs="+", default=DEFENCES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--every", nargs="+", type=int, default=[10, 100], help="one step in N, such as 1000")
    parser.add_argument("--faults", type=int, default=5, help="the least number of faults in a run")
    parser.add_argument("--only", type=re.compile, default="", help=f"a pattern for {', '.join(FAULTS)}")
    parser.add_argument("--jobs", type=int, default=1, help="processes, each with one thread")
    options = parser.parse_args()

    lengths = {n: max(LEAST_STEPS, START + (options.faults - 1) * n + RECOVERY) for n in options.every}
    attacks = [(NO_ATTACK, steps) for steps in sorted(set(lengths.values()))] + [
        (f"{name}({given}start={START},every={every})", steps)
        for name, given in FAULTS.items()
        if options.only.search(name)
        for every, steps in lengths.items()
    ]
    jobs = [
        Job(attack, defence, steps, seed)
        for seed in options.seeds
        for attack, steps in attacks
        for defence in dict.fromkeys(["mean"] * (attack == NO_ATTACK) + list(options.defences))
    ]
    runs = []
    for run in each(play, jobs, options.jobs):
        runs.append(run)
        print(
            f"{len(runs)}/{len(jobs)} {run.job}: loss {run.record.loss:.4f} ({run.seconds:.1f} s)",
            file=sys.stderr,
        )
    report(runs, attacks, options.defences)


if __name__ == "__main__":
    main()
