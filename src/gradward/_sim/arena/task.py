"""What is trained in the arena: a classifier, its data and its optimizer."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from gradward._sim.attacks import Trigger, stamp_corner
from gradward._sim.datasets import load_dataset

HIDDEN = 32
LEARNING_RATE = 0.1

Loss = Callable[[Tensor, Tensor], Tensor]
MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


@dataclass(frozen=True, eq=False)
class Task:
    """`model()` builds a fresh classifier. `recipe` stands for whatever else decides how it trains."""

    name: str
    model: Callable[[], nn.Module]
    train_x: Tensor
    train_y: Tensor
    test_x: Tensor
    test_y: Tensor
    classes: int
    loss: Loss = nn.functional.cross_entropy
    optimizer: MakeOptimizer = field(default=partial(torch.optim.SGD, lr=LEARNING_RATE))
    trigger: Trigger = field(default_factory=Trigger)
    recipe: str = ""

    @cached_property
    def fingerprint(self) -> str:
        """A digest that changes with the data, the model, the optimizer or the trigger."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = self.new_model()
            stamped = self.trigger.stamp(self.test_x[:2].clone())
        optimizer = self.optimizer(model.parameters())
        digest = hashlib.sha256(f"{model}{optimizer}{self.trigger.target}{self.recipe}".encode())
        for tensor in (
            self.train_x,
            self.train_y,
            self.test_x,
            self.test_y,
            stamped,
            *model.parameters(),
        ):
            digest.update(str(tuple(tensor.shape)).encode())
            digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]

    def new_model(self) -> nn.Module:
        """A model in training mode, which has seen one batch so that lazy layers have their shapes."""
        model = self.model().eval()
        with torch.no_grad():
            model(self.train_x[:2].to(device_of(model)))
        return model.train()

    def accuracy(self, model: nn.Module) -> float:
        """The share of the test set that `model` gets right."""
        return float((_predict(model, self.test_x) == self.test_y).double().mean())

    def backdoor_success(self, model: nn.Module) -> float:
        """The share of test samples outside the target class that the trigger turns into the target."""
        stamped = self.trigger.stamp(self.test_x[self.test_y != self.trigger.target])
        return float((_predict(model, stamped) == self.trigger.target).double().mean())


def builtin_task(name: str, folder: Path | None = None) -> Task:
    """A small MLP with plain SGD on standardised `digits` or `fashion-mnist`. The trigger is white."""
    data = load_dataset(name, folder)
    centre, spread = data.train_x.mean(0), data.train_x.std()
    return Task(
        name=data.name,
        model=partial(_mlp, centre.numel(), data.classes),
        train_x=(data.train_x - centre).div_(spread),
        train_y=data.train_y,
        test_x=(data.test_x - centre).div_(spread),
        test_y=data.test_y,
        classes=data.classes,
        trigger=Trigger(partial(stamp_corner, ink=(1 - centre) / spread)),
    )


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def _mlp(inputs: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, classes))


@torch.no_grad()
def _predict(model: nn.Module, x: Tensor) -> Tensor:
    """The class of each sample, or -1 where the output is not finite: a dead model answers nothing."""
    model.eval()
    logits = torch.cat([model(batch.to(device_of(model))).cpu() for batch in x.split(512)])
    return logits.argmax(1).masked_fill(~logits.isfinite().all(1), -1)
