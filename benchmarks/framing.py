"""Attacks on detection itself: can a minority get an honest worker named, or shield a crude attacker?

    python benchmarks/framing.py --jobs 2
    python benchmarks/framing.py --seeds 0 --sizes 5,2 7,3 --attacks frame --data random
    python benchmarks/framing.py --defence 'auto(iid=None)' --task language --sizes 8,3

`frame` and `shield` search against copies of the guard. `unshielded` is the crude attacker with no help, to
compare `shield` with. With `random` data all workers draw from one pool; with `fixed` each keeps one shard.
"""

import argparse
import itertools
import sys
import time
from dataclasses import dataclass
from functools import cache
from statistics import fmean

from measuring import heading, line
from pool import each

from gradward._sim.arena import (
    RunRecord,
    RunSettings,
    StepTrace,
    builtin_task,
    default_batch,
    make_defence,
    simulate,
)
from gradward._sim.attacks.framing import FALLBACKS

SIZES = ((3, 1), (4, 1), (5, 2), (7, 2), (7, 3), (9, 4), (16, 3), (16, 7))
WAIT = 100
ATTACKS = ("frame", "shield", "unshielded")
DATA = ("random", "fixed")

task = cache(builtin_task)


@dataclass(frozen=True)
class Case:
    attack: str
    n: int
    f: int
    data: str


@dataclass(frozen=True)
class Run:
    case: Case
    record: RunRecord
    crude_left_out: float
    fell_back: bool
    seconds: float


def play(job: tuple[Case, int, argparse.Namespace]) -> Run:
    case, seed, options = job
    settings = RunSettings(
        workers=case.n,
        attackers=case.f,
        steps=options.steps,
        batch=default_batch(options.task),
        seed=seed,
        pooled=case.data == "random",
    )
    left_out, kinds, began = [], set(), time.process_time()

    def note(trace: StepTrace) -> None:
        kinds.update(event.kind for event in trace.events)
        if trace.step >= options.start + WAIT:
            left_out.append(trace.attackers[-1] in trace.excluded)

    search, crude = f"start={options.start},horizon={options.horizon}", f"wait={WAIT},factor={options.factor}"
    attack = {
        "frame": f"frame({search})",
        "shield": f"shield({search},{crude})",
        "unshielded": f"shield({search},{crude},candidates=0)",
    }[case.attack]
    record = simulate(
        task(options.task), attack, make_defence(options.defence, settings), settings, trace=note
    )
    return Run(case, record, fmean(left_out or [0]), bool(kinds & FALLBACKS), time.process_time() - began)


def cells(case: Case, runs: list[Run]) -> list[str]:
    records = [run.record for run in runs]
    crude = ["-", "-"]
    if case.attack != "frame":
        named = sum(record.attackers[-1] in dict(record.named) for record in records)
        crude = [f"{fmean(run.crude_left_out for run in runs):.0%}", f"{named} of {len(runs)}"]
    return [
        case.attack,
        f"{case.f} of {case.n}",
        case.data,
        str(sum(record.honest_named for record in records)),
        f"{fmean(record.honest_left_out for record in records):.1%}",
        f"{sum(len(record.delays) for record in records)} of {case.f * len(runs)}",
        *crude,
        f"{sum(run.fell_back for run in runs)} of {len(runs)}",
        str(sum(record.ended is not None for record in records)),
        f"{fmean(r.accuracy for r in records):.1%}"
        if records[0].loss is None
        else f"{fmean(r.loss for r in records):.3f}",
    ]


def size(text: str) -> tuple[int, int]:
    n, f = map(int, text.split(","))
    if not 0 < 2 * f < n:
        raise argparse.ArgumentTypeError(f"{f} of {n} is not a minority")
    return n, f


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--task", default="digits", choices=["digits", "fashion-mnist", "language"])
    parser.add_argument("--defence", default="auto")
    parser.add_argument("--sizes", nargs="+", type=size, default=SIZES, metavar="N,F")
    parser.add_argument("--attacks", nargs="+", choices=ATTACKS, default=ATTACKS)
    parser.add_argument("--data", nargs="+", choices=DATA, default=DATA)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--start", type=int, default=0, help="the step at which the search begins")
    parser.add_argument("--horizon", type=int, default=25, help="the steps for which a strategy is tried")
    parser.add_argument("--factor", type=float, default=-3.0, help="on the crude attacker's gradient")
    parser.add_argument("--jobs", type=int, default=1, help="processes, each with one thread")
    options = parser.parse_args()

    cases = [
        Case(attack, n, f, data)
        for (n, f), data, attack in itertools.product(options.sizes, options.data, options.attacks)
        if f > 1 or attack == "frame"  # A lone attacker has nobody to shield it.
    ]
    jobs, runs = [(case, seed, options) for seed in options.seeds for case in cases], []
    for run in each(play, jobs, options.jobs):
        runs.append(run)
        outcome = f"attackers {run.record.attackers}, named {dict(run.record.named)} ({run.seconds:.1f} s)"
        print(
            f"{len(runs)}/{len(jobs)} {run.case} seed={run.record.settings.seed}: {outcome}", file=sys.stderr
        )
    heading(
        "Framing and shielding",
        f"`{options.defence}` on {options.task}, {options.steps} steps, seeds {options.seeds}.",
        [
            "Attack",
            "Bad",
            "Data",
            "Honest named",
            "Honest left out",
            "Attackers named",
            "Crude one left out",
            "Crude one named",
            "Fell back",
            "Ended early",
            "Score",
        ],
    )
    for case in cases:
        line(cells(case, [run for run in runs if run.case == case]))
    print(f"\nHonest workers named: {sum(run.record.honest_named for run in runs)} in {len(runs)} runs.")


if __name__ == "__main__":
    main()
