"""False alarms, detections and delays of the loss and metric alarms, on real training curves.

python benchmarks/alarms.py --cache build/curves
"""

import argparse
import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from alarm_curves import FAULTS, SCHEDULES, VALIDATE_EVERY, Run, curves, runs
from measuring import heading, line

from gradward._core.detection.curves import Alarm, LossWatch, MetricWatch

Curves = dict[str, list[float]]
Alarms = list[tuple[int, Alarm]]


def loss_alarms(run: Run, found: Curves, name: str, every: int, lr: bool, chance: bool) -> Alarms:
    watch, guess = LossWatch(), math.log(run.classes) if chance else None
    return [
        (step, alarm)
        for step in range(0, len(found[name]), every)
        if (alarm := watch.observe(step, found[name][step], found["lr"][step] if lr else None, guess))
    ]


def metric_alarms(run: Run, found: Curves, name: str, every: int, lr: bool, chance: bool) -> Alarms:
    watch, lower = MetricWatch(), name == "loss"
    guess = (math.log(run.classes) if lower else 1 / run.classes) if chance else None
    return [
        (step, alarm)
        for step in range(every - 1, len(found["lr"]), every)
        if (
            alarm := watch.observe(
                step, found[name][step // VALIDATE_EVERY], lower, guess, found["lr"][step] if lr else None
            )
        )
    ]


def readings(run: Run, found: Curves) -> Iterator[tuple[str, bool, str, Alarms]]:
    """Each way in which a user might report this run: the watch, whether lr is given, a label, the alarms."""
    ways = [
        ("loss", loss_alarms, ("mean", "median"), (1, 10, 50)),
        ("metric", metric_alarms, ("accuracy", "few", "loss"), (VALIDATE_EVERY, 5 * VALIDATE_EVERY)),
    ]
    for watch, alarms, names, spacings in ways:
        for name, every, lr, chance in itertools.product(names, spacings, (True, False), (True, False)):
            label = f"{name}, every {every}, lr {lr}, chance {chance}"
            yield watch, lr, label, alarms(run, found, name, every, lr, chance)


def healthy(everything: dict[Run, Curves], verbose: bool) -> None:
    columns = list(itertools.product(("loss", "metric"), (True, False)))
    names = [f"{watch}, {'with' if lr else 'no'} lr" for watch, lr in columns]
    heading("Healthy runs", "Readings with any alarm, of all readings.", ["Schedule", "Runs", *names])
    for schedule in SCHEDULES:
        chosen = [run for run in everything if run.fault is None and run.schedule == schedule]
        total, wrong = Counter(), Counter()
        for run in chosen:
            for watch, lr, label, alarms in readings(run, everything[run]):
                total[watch, lr] += 1
                wrong[watch, lr] += bool(alarms)
                if verbose and alarms:
                    print(run, label, alarms[0][1].message)
        line([schedule, str(len(chosen)), *(f"{wrong[c]} of {total[c]}" for c in columns)])


def faulty(everything: dict[Run, Curves], verbose: bool) -> None:
    note = "Runs caught, and the median delay in steps. The lr is given, and chance only where it says so."
    ways = {
        "Loss, every step": (loss_alarms, "median", 1, True, False),
        "Loss, every 10th": (loss_alarms, "median", 10, True, False),
        "Accuracy": (metric_alarms, "accuracy", VALIDATE_EVERY, True, False),
        "Accuracy, with chance": (metric_alarms, "accuracy", VALIDATE_EVERY, True, True),
    }
    heading("Faults", note, ["Fault", "Runs", *ways])
    for fault in FAULTS:
        chosen, delays = [run for run in everything if run.fault == fault], defaultdict(list)
        for run, (way, (alarms, *options)) in itertools.product(chosen, ways.items()):
            after = [(s, a.kind) for s, a in alarms(run, everything[run], *options) if s >= run.onset]
            if after:
                delays[way].append(after[0][0] - run.onset)
            if verbose and (not after or len(after) > len({kind for _, kind in after})):
                print(run, way, after)
        cells = [f"{len(d)} ({statistics.median(d):.0f})" if (d := delays[way]) else "0" for way in ways]
        line([fault, str(len(chosen)), *cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[2], help="the alarms were tuned on 0 and 1")
    parser.add_argument("--cache", type=Path, help="keep the curves in this folder")
    parser.add_argument("--verbose", action="store_true", help="list false, missing and repeated alarms")
    options = parser.parse_args()
    torch.set_num_threads(1)
    everything = {run: curves(run, options.cache) for seed in options.seeds for run in runs(seed)}
    healthy(everything, options.verbose)
    faulty(everything, options.verbose)


if __name__ == "__main__":
    main()
