"""Accuracy under each topology: nine workers, one of which attacks, simulated in the arena.

python benchmarks/topologies.py [--seeds 3] [--attacks scaling,alie] [--rule auto]
"""

import argparse
from dataclasses import replace
from statistics import fmean

import torch

from gradward._sim.arena import NO_ATTACK, RunSettings, builtin_task, make_defence, simulate

ATTACKS = "scaling,ipm,min_max,alie,sign_flip,nan"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--attacks", default=ATTACKS)
    parser.add_argument("--topologies", default="hierarchical,gossip", help="With 9, tree is hierarchical.")
    parser.add_argument("--rule", default="auto")
    parser.add_argument("--workers", type=int, default=9)
    parser.add_argument("--attackers", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    task, base = (
        builtin_task("digits"),
        RunSettings(workers=options.workers, attackers=options.attackers, steps=300),
    )
    defences = ["mean", *(f"{options.rule}@{topology}" for topology in options.topologies.split(","))]
    print("| Attack | " + " | ".join(f"`{name}`" for name in defences) + " |\n|---|" + "--:|" * len(defences))
    wronged = 0
    for attack in NO_ATTACK, *options.attacks.split(","):
        cells = []
        for name in defences:
            seeded = [replace(base, seed=seed) for seed in range(options.seeds)]
            runs = [simulate(task, attack, make_defence(name, settings), settings) for settings in seeded]
            named, attackers = sum(len(r.delays) for r in runs), sum(len(r.attackers) for r in runs)
            wronged += sum(r.honest_named for r in runs)
            cells.append(
                f"{100 * fmean(r.accuracy for r in runs):.1f}" + f" ({named} of {attackers})" * bool(named)
            )
        print(f"| `{attack}` | {' | '.join(cells)} |", flush=True)
    print(f"\nIn brackets: attackers named. Honest workers named: {wronged}.")


if __name__ == "__main__":
    main()
