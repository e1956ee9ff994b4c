"""The guard among private workers: whether noise gets an honest one named, and what attackers achieve.

python benchmarks/privacy.py

The demo's task and `make_private`, with all workers in one process. Attackers see the others' noised rows.
"""

import argparse
import copy
import logging
import statistics

import torch
from torch.nn.functional import cross_entropy

import gradward
from gradward._sim.arena.workers import set_gradient
from gradward._sim.attacks import View, make_attack
from gradward._sim.datasets import load_dataset
from gradward._sim.demo.plan import DemoPlan
from gradward._sim.demo.task import BatchSource, DemoTask, optimizer_for

ATTACKS = ("scaling", "ipm", "alie", "sign_flip", "label_flip")


def play(plan: DemoPlan, task: DemoTask, iid: bool | None) -> tuple[float, int, int, float]:
    """Accuracy, attackers named, honest workers named, and the share of honest rows left out."""
    model, guard = task.model(), gradward.Guard(plan.workers, plan.rule, iid=iid, seed=plan.seed)
    optimizer, schedule = optimizer_for(model, plan.steps)
    copies = [copy.deepcopy(model) for _ in range(plan.workers)]
    feeds = [
        BatchSource(plan, task, at, one, torch.optim.SGD(one.parameters())) for at, one in enumerate(copies)
    ]
    attack, good, left_out = make_attack(plan.attack, seed=plan.seed), len(plan.honest_ranks), 0

    def row(rank: int, step: int) -> torch.Tensor:
        (x, y), mine = feeds[rank].batch(step), copies[rank]
        x, y = attack.poison(x, y, task.data.classes, step) if rank >= good else (x, y)
        mine.load_state_dict(model.state_dict())
        parts = torch.autograd.grad(cross_entropy(mine(x), y), list(mine.parameters()))
        return torch.cat([part.flatten() for part in parts])

    for step in range(plan.steps):
        rows = torch.stack([row(rank, step) for rank in range(plan.workers)])
        if plan.attackers:
            rows[good:] = attack.forge(View(step, rows[good:], rows[:good], lambda bad: bad.mean(0)))
        result = guard.step(rows)
        left_out += sum(worker < good for worker in result.excluded)
        set_gradient(model, result.update)
        optimizer.step()
        schedule.step()
    wronged = sum(worker < good for worker in guard.named)
    return task.accuracy(model), len(guard.named) - wronged, wronged, left_out / (good * plan.steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--clean-runs", type=int, default=5, help="at each epsilon")
    parser.add_argument("--attacked-runs", type=int, default=1, help="of each attack")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("gradward").setLevel(logging.CRITICAL)
    data = load_dataset("digits")
    usual = {
        "topology": "ddp",
        "workers": 7,
        "rule": "auto",
        "f": None,
        "dataset": "digits",
        "data_dir": None,
    }
    cases = [(epsilon, ATTACKS[0], 0, args.clean_runs, True) for epsilon in (8, 2)]
    cases += [(8, attack, 2, args.attacked_runs, iid) for attack in ATTACKS for iid in (True, None)]

    print(
        "| Epsilon | Attack | iid | Runs | Accuracy | Attackers named | Honest named | Honest rows left out |"
    )
    print("|--:|---|---|--:|--:|--:|--:|--:|")
    for epsilon, attack, bad, runs, iid in cases:
        terms = usual | {"epsilon": epsilon, "attack": attack, "attackers": bad, "steps": args.steps}
        results = [play(DemoPlan(seed=seed, **terms), DemoTask(data, seed), iid) for seed in range(runs)]
        accuracy, caught, wronged, left_out = zip(*results, strict=True)
        print(
            f"| {epsilon} | {f'`{attack}`' if bad else 'none'} | {iid} | {runs} | "
            f"{statistics.mean(accuracy):.1%} | "
            f"{sum(caught)} of {bad * runs} | {sum(wronged)} | {statistics.mean(left_out):.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
