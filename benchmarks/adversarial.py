"""How much adversarial training helps against poisoning: the arena's runs, with and without PGD.

python benchmarks/adversarial.py

Poisoned batches go through PGD like all others, as when the data are bad and the workers are not.
"""

import argparse
import itertools
import logging
import statistics
from typing import NamedTuple

import torch
from art.attacks.evasion import ProjectedGradientDescentPyTorch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gradward._sim.arena import NO_ATTACK, RunSettings, Task, builtin_task, make_defence
from gradward._sim.arena.simulation import Cluster
from gradward._sim.attacks import make_attack
from gradward._sim.datasets import load_dataset

ATTACKS = (NO_ATTACK, "label_flip", "backdoor", "backdoor(share=0.0625)", "alie")
DEFENCES = ("mean", "auto")
TRAINING_ITERATIONS, TESTING_ITERATIONS, TESTED = 3, 10, 1000


class Threat(NamedTuple):
    """How far PGD may move a pixel, and between which limits, in the arena's standardised units."""

    radius: float
    least: Tensor
    most: Tensor


class Hardened(Cluster):
    """Its PGD is written out, since ART's takes several times as long as all the rest of a step."""

    threat: Threat

    def _batches(self, step: int) -> tuple[Tensor, Tensor]:
        (clean, y), (radius, least, most) = super()._batches(step), self.threat
        x = clean.flatten(0, 1)
        low, high = (x - radius).clamp_(min=least), (x + radius).clamp_(max=most)
        for _ in range(TRAINING_ITERATIONS):
            (slope,) = torch.autograd.grad(cross_entropy(self.model(x.requires_grad_()), y.flatten()), x)
            x = slope.sign_().mul_(2.5 * radius / TRAINING_ITERATIONS).add_(x.detach()).clamp_(low, high)
        return x.view(clean.shape), y


def under_pgd(model: nn.Module, task: Task, threat: Threat) -> float:
    """Accuracy on the first test images, against ART's PGD."""
    x, y, limits = task.test_x[:TESTED], task.test_y[:TESTED], (threat.least.numpy(), threat.most.numpy())
    victim = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), x.shape[1:], task.classes, clip_values=limits, preprocessing=None
    )
    sizes = {"eps": threat.radius, "eps_step": 2.5 * threat.radius / TESTING_ITERATIONS, "batch_size": TESTED}
    pgd = ProjectedGradientDescentPyTorch(victim, max_iter=TESTING_ITERATIONS, verbose=False, **sizes)
    return float((model(torch.from_numpy(pgd.generate(x.numpy(), y.numpy()))).argmax(1) == y).float().mean())


def play(task: Task, threat: Threat, attack: str, defence: str, pgd: bool, settings: RunSettings) -> dict:
    torch.manual_seed(settings.seed)
    plan = None if attack == NO_ATTACK else make_attack(attack, seed=settings.seed, trigger=task.trigger)
    cluster, guard = (Hardened if pgd else Cluster)(task, plan, settings), make_defence(defence, settings)
    cluster.threat = threat
    for step in range(settings.steps):
        cluster.advance(step, guard)
    model, named = cluster.model, set(guard.named())
    return {
        "accuracy": task.accuracy(model),
        "robust": under_pgd(model, task, threat),
        "backdoor": task.backdoor_success(model),
        "caught": len(named & set(cluster.attackers)),
        "wronged": len(named & set(cluster.honest)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--task", default="fashion-mnist", choices=["fashion-mnist", "digits"])
    parser.add_argument("--radius", type=float, default=0.1, help="how far PGD may move a pixel, of 1")
    parser.add_argument("--attackers", type=int, default=6, help="of 16 workers")
    parser.add_argument("--attack", action="append", help="repeat it for several")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("gradward").setLevel(logging.CRITICAL)
    task = builtin_task(args.task)
    pixels = load_dataset(args.task).train_x
    centre, spread = pixels.mean(0), pixels.std()
    threat = Threat(args.radius / float(spread), -centre / spread, (1 - centre) / spread)
    seeds = [RunSettings(attackers=args.attackers, steps=args.steps, seed=seed) for seed in range(args.seeds)]

    print("Each cell: plain training / PGD training.\n")
    print("| Attack | Defence | Accuracy | Under PGD | Backdoor | Attackers named | Honest named |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for attack, defence in itertools.product(args.attack or ATTACKS, DEFENCES):
        both = [[play(task, threat, attack, defence, pgd, each) for each in seeds] for pgd in (False, True)]
        cells = [
            [f"{100 * statistics.mean(run[key] for run in runs):.1f}" for runs in both]
            for key in ("accuracy", "robust", "backdoor")
        ]
        cells += [[str(sum(run[key] for run in runs)) for runs in both] for key in ("caught", "wronged")]
        print(f"| `{attack}` | `{defence}` | {' | '.join(map(' / '.join, cells))} |", flush=True)


if __name__ == "__main__":
    main()
