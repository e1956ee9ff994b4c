"""Real training curves for alarms.py: healthy runs under six schedules, and runs with a fault."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import clean_language as language
import numpy as np
import torch
from clean_jobs import RECIPES
from torch import Tensor, nn
from torch.optim import lr_scheduler

RANKS, FAULT_STEP, VALIDATE_EVERY, HELD_OUT, FEW = 4, 400, 20, 256, 40
# For each job: SGD's rate, AdamW's rate, a small and a large batch, and the steps of a healthy run.
JOBS = {
    "digits": (0.05, 5e-3, 4, 256, 1800),
    "fashion": (0.02, 1e-3, 8, 128, 1200),
    "cnn": (0.03, 5e-3, 8, 64, 1200),
    "transformer": (0.1, 3e-3, 4, 16, 900),
}
SCHEDULES = {
    "constant": lambda o, lr, steps: lr_scheduler.ConstantLR(o, 1.0),
    "step": lambda o, lr, steps: lr_scheduler.StepLR(o, steps // 3),
    "cosine": lambda o, lr, steps: lr_scheduler.CosineAnnealingLR(o, steps),
    "restarts": lambda o, lr, steps: lr_scheduler.CosineAnnealingWarmRestarts(o, steps // 4),
    "cyclic": lambda o, lr, steps: lr_scheduler.CyclicLR(
        o, lr / 20, 2 * lr, steps // 6, cycle_momentum=False
    ),
    "one-cycle": lambda o, lr, steps: lr_scheduler.OneCycleLR(o, 3 * lr, steps + 1),
}
FAULTS = ("scaling attack", "corrupted weights", "shuffled labels", "dead units", "rate too high")


@dataclass(frozen=True)
class Run:
    job: str
    optimizer: str
    large: bool
    schedule: str
    fault: str | None
    seed: int

    @property
    def onset(self) -> int:
        return 0 if self.fault == "rate too high" else FAULT_STEP

    @property
    def classes(self) -> int:
        return language.SYMBOLS if self.job == "transformer" else 10


def runs(seed: int) -> Iterator[Run]:
    """Digits meets every setting. The dearer jobs take the optimizers and batches in turn."""
    settings = list(itertools.product(("sgd", "adamw"), (False, True)))
    for j, job in enumerate(JOBS):
        for k, schedule in enumerate(SCHEDULES):
            for setting in settings if job == "digits" else [settings[(j + k + seed) % 4]]:
                yield Run(job, *setting, schedule, None, seed)
        for k, fault in enumerate(FAULTS):
            yield Run(job, *settings[(j + k + seed) % 4], "constant", fault, seed)


def curves(run: Run, cache: Path | None) -> dict[str, list[float]]:
    if cache is None:
        return _train(run)
    path = cache / ("-".join(map(str, asdict(run).values())) + ".json")
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(_train(run)))
    return json.loads(path.read_text())


def _train(run: Run) -> dict[str, list[float]]:
    """`mean` and `median` (over RANKS parts of the batch) and `lr` are per step; the rest per validation."""
    torch.manual_seed(run.seed)
    sgd_lr, adamw_lr, small, large, steps = JOBS[run.job]
    x, y = RECIPES[run.job].data()
    model, order = RECIPES[run.job].model(), torch.randperm(len(y))
    held, kept = order[:HELD_OUT], order[HELD_OUT:]
    lr = (sgd_lr if run.optimizer == "sgd" else adamw_lr) * (300 if run.fault == "rate too high" else 1)
    if run.job in ("digits", "fashion") and run.optimizer == "sgd" and not run.large:
        lr /= 5  # at the full rate these runs really do diverge
    make = partial(torch.optim.SGD, momentum=0.9) if run.optimizer == "sgd" else torch.optim.AdamW
    optimizer = make(model.parameters(), lr=lr, fused=True)
    schedule = SCHEDULES[run.schedule](optimizer, lr, steps)
    found: dict[str, list[float]] = {}
    batches = _batches(kept, large if run.large else small)
    for step, batch in zip(range(run.onset + 400 if run.fault else steps), batches, strict=False):
        fault = run.fault if step >= run.onset else None
        if step == run.onset:
            _damage(model, fault)
        labels = y[torch.randint(len(y), batch.shape)] if fault == "shuffled labels" else y[batch]
        losses = _scores(model, x[batch], labels)[0].view(RANKS, -1).mean(1)
        optimizer.zero_grad()
        # The plain mean of the ranks' gradients, of which the first is an attacker's.
        (losses * torch.tensor([-20.0 if fault == "scaling attack" else 1.0, 1, 1, 1])).mean().backward()
        optimizer.step()
        ranks = losses.tolist()
        new = {"mean": sum(ranks) / RANKS, "median": float(np.median(ranks))}
        new["lr"] = schedule.get_last_lr()[0]
        if (step + 1) % VALIDATE_EVERY == 0:
            new |= _validate(model, x[held], y[held])
        for name, value in new.items():
            found.setdefault(name, []).append(value)
        schedule.step()
    return found


def _batches(samples: Tensor, size: int) -> Iterator[Tensor]:
    while True:
        yield from samples[torch.randperm(len(samples))][: len(samples) // size * size].view(-1, size)


def _scores(model: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's loss and accuracy. A sentence's are the means over its real tokens."""
    logits = model(x)
    losses = -logits.log_softmax(-1).gather(-1, y[..., None])[..., 0]
    right = (logits.argmax(-1) == y).float()
    if y.dim() == 1:
        return losses, right
    weights = (y > 0) / (y > 0).sum(1, keepdim=True)
    return (losses * weights).sum(1), (right * weights).sum(1)


@torch.no_grad()
def _validate(model: nn.Module, x: Tensor, y: Tensor) -> dict[str, float]:
    count = HELD_OUT if y.dim() == 1 else 2 * FEW
    losses, right = _scores(model, x[:count], y[:count])
    return {"accuracy": right.mean().item(), "few": right[:FEW].mean().item(), "loss": losses.mean().item()}


@torch.no_grad()
def _damage(model: nn.Module, fault: str | None) -> None:
    if fault == "corrupted weights":
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 3 * weight.square().mean().sqrt())
    if fault == "dead units":
        for layers in (m for m in model.modules() if isinstance(m, nn.Sequential)):
            for layer, after in itertools.pairwise(layers):
                if isinstance(after, nn.ReLU):
                    layer.bias.fill_(-1e3)
