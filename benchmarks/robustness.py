"""Fashion-MNIST and the language task under attack: the plain mean, `auto`, and ByzFL's pipelines.

    python benchmarks/robustness.py --jobs 2
    python benchmarks/robustness.py --defences auto --seeds 0 --only 'alie.* bad=6' --fresh
    python benchmarks/robustness.py --groups late language --seeds 0

Each finished run is kept, in one file for each defence, and is not run again. The report covers every stored
run of the chosen seeds, whatever the filters.
"""

import argparse
import re
import sys
import time
from functools import cache
from pathlib import Path

from peers import PEERS, Peer
from pool import each
from robustness_cases import CASES, GROUPS, LANGUAGE, Case
from robustness_report import report

from gradward._sim.arena import ResultStore, RunRecord, Task, builtin_task, make_defence, run_key, simulate
from gradward._sim.attacks import make_attack

DEFENCES = ("mean", "auto", *PEERS)
Job = tuple[str, Case, int]


@cache
def task(name: str) -> Task:
    return builtin_task(name)


def key(defence: str, case: Case, seed: int) -> str:
    return run_key(task(case.task).fingerprint, case.attack, defence, case.settings(seed))


def play(job: Job) -> tuple[Job, RunRecord, float]:
    name, case, seed = job
    settings, began = case.settings(seed), time.process_time()
    # Worker momentum on top of AdamW's own makes the peers' loss far worse.
    beta = 0.0 if case.task == LANGUAGE else 0.9
    defence = Peer(case.bad, name, beta) if name in PEERS else make_defence(name, settings)
    return job, simulate(task(case.task), case.attack, defence, settings), time.process_time() - began


def is_slow(case: Case) -> bool:
    return case.bad > 0 and make_attack(case.attack, seed=0, in_arena=True).needs_probe


def summary(record: RunRecord) -> str:
    backdoor = "" if record.backdoor is None else f", backdoor {record.backdoor:.1%}"
    score = f"{record.accuracy:.2%}" if record.loss is None else f"loss {record.loss:.4f}"
    return (
        f"{score}{backdoor}, named {len(record.delays)}/{len(record.attackers)} "
        f"by {max(record.delays, default='-')} and {record.honest_named} honest, "
        f"left out {record.attackers_left_out:.0%} and {record.honest_left_out:.1%} of honest"
    )


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--defences", nargs="+", default=DEFENCES, help="mean, peer, peer_arc or any rule")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--only", type=re.compile, default="", help="a pattern for cases like 'alie bad=3 equal'"
    )
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--skip", type=re.compile, help="a pattern for cases to leave out")
    parser.add_argument(
        "--fresh", action="store_true", help="run stored cases again, as after a change of code"
    )
    parser.add_argument("--jobs", type=int, default=1, help="processes, each with one thread")
    parser.add_argument("--report", action="store_true", help="run nothing, and report what is stored")
    parser.add_argument("--quiet", action="store_true", help="print each run, but no report")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent.parent / "runs" / "robustness")
    return parser.parse_args()


def main() -> None:
    options = parse()
    stores = {
        name: ResultStore(options.out / (re.sub(r"[^\w+=.-]", "_", name) + ".jsonl"))
        for name in dict.fromkeys([*DEFENCES, *options.defences])
    }
    chosen = [
        case
        for case in sorted(CASES, key=is_slow)
        if not options.report
        and case.group in options.groups
        and options.only.search(str(case))
        and not (options.skip and options.skip.search(str(case)))
    ]
    jobs = [
        (name, case, seed)
        for seed in options.seeds
        for case in chosen
        for name in options.defences
        if options.fresh or key(name, case, seed) not in stores[name].records
    ]
    for done, ((name, case, seed), record, seconds) in enumerate(each(play, jobs, options.jobs), 1):
        stores[name].add(key(name, case, seed), record)
        print(
            f"{done}/{len(jobs)} {name} {case} seed={seed}: {summary(record)} ({seconds:.1f} s)",
            file=sys.stderr,
        )
    if not options.quiet:
        results = {
            (name, case): [run for seed in options.seeds if (run := store.records.get(key(name, case, seed)))]
            for name, store in stores.items()
            for case in CASES
        }
        print(report(results, list(stores), len(options.seeds)))


if __name__ == "__main__":
    main()
