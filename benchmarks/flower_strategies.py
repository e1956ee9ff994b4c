"""Accuracy on Fashion-MNIST in real Flower runs: Flower's own strategies, and FedAvg behind the guard.

python benchmarks/flower_strategies.py [--seeds 3] [--rounds 60]
"""

import argparse
import logging
import os
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
sys.path.insert(0, str(Path(__file__).parents[1]))  # The app is the one that the tests run.

import torch
from flwr.serverapp.strategy import FedAvg, FedMedian, Krum

from gradward.flower import Guarded
from tests.server.flower.federation import Federation

SAMPLED = 11
CASES = {
    "No attack": Federation(11),
    "1 NaN, 1 ALIE": Federation(11, nan=1, alie=1),
    "4 ALIE": Federation(11, alie=4),
    "1 NaN, 3 ALIE, 11 of 22 sampled": Federation(22, nan=1, alie=3),
    "Unequal data, no attack": Federation(11, skew=0.5),
    "Unequal data, 1 NaN, 1 ALIE": Federation(11, nan=1, alie=1, skew=0.5),
    "Digits, an epoch a round, 1 NaN, 1 ALIE": Federation(11, nan=1, alie=1, images="digits", rate=0.3),
}
STRATEGIES = {
    "`FedAvg`": lambda bad, seed, **sampling: FedAvg(**sampling),
    "`Krum`": lambda bad, seed, **sampling: Krum(num_malicious_nodes=bad, **sampling),
    "`FedMedian`": lambda bad, seed, **sampling: FedMedian(**sampling),
    "`Guarded(FedAvg)`": lambda bad, seed, **sampling: Guarded(FedAvg(**sampling), seed=seed),
    "with `iid=False`": lambda bad, seed, **sampling: Guarded(FedAvg(**sampling), iid=False, seed=seed),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=60)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in "flwr", "gradward":
        logging.getLogger(name).setLevel(logging.ERROR)
    print(f"| | {' | '.join(STRATEGIES)} |\n|---|" + "--:|" * len(STRATEGIES))
    wronged = 0
    for case, federation in CASES.items():
        bad, cells = federation.nan + federation.alie, []
        sampling = {"fraction_train": 0.01, "min_train_nodes": SAMPLED, "fraction_evaluate": 0.0}
        for make in STRATEGIES.values():
            runs = [
                replace(federation, seed=seed).run(
                    make(bad, seed, min_available_nodes=federation.nodes, **sampling), options.rounds
                )
                for seed in range(options.seeds)
            ]
            named = [partition < bad for run in runs for partition in run.named]
            wronged += named.count(False)
            caught = f" ({sum(named)} of {bad * len(runs)})" * any(named)
            cells.append(f"{100 * fmean(run.accuracy for run in runs):.1f}{caught}")
        print(f"| {case} | {' | '.join(cells)} |", flush=True)
    print(f"\nIn brackets: attackers named. Honest nodes named: {wronged}.")


if __name__ == "__main__":
    main()
