"""What the arena trains: a built-in classifier, or the user's own, given as `module:function`."""

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradward._base.errors import ConfigError, unknown
from gradward._base.user_code import blaming, load_function
from gradward._sim.arena.workers import Loss, trainable, worker_gradients
from gradward._sim.attacks import Trigger, stamp_corner
from gradward._sim.datasets import load_dataset

HIDDEN = 32
LEARNING_RATE = 0.1
# The keys of the dict that a user's function returns.
REQUIRED = ("model", "train", "test")
OPTIONAL = ("loss", "optimizer", "trigger", "target")
SHAPE = '{"model": make_model, "train": (x, y), "test": (x, y)}'

MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


@dataclass(frozen=True, eq=False)
class Task:
    """A classifier with its data, loss, optimizer and backdoor trigger.

    `model()` builds a fresh classifier. `recipe` stands for whatever else decides how it trains.
    `groups` is what unequal shards divide the training samples by, if not by their labels.
    """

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
    groups: Tensor | None = None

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

    def held_out_loss(self, model: nn.Module) -> float | None:
        """The score of a task that is not scored by accuracy."""
        return None

    def backdoor_success(self, model: nn.Module, trigger: Trigger | None = None) -> float:
        """The share of test samples outside the target class that the trigger turns into the target."""
        trigger = trigger or self.trigger
        stamped = trigger.stamp(self.test_x[self.test_y != trigger.target])
        return float((_predict(model, stamped) == trigger.target).double().mean())


def classifier_task(name: str, folder: Path | None = None) -> Task:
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


def user_task(name: str) -> Task:
    """The user's task, given as `module:function`. The module is imported, so it runs."""
    module, function = load_function(name, Path.cwd())
    with blaming(f"Calling {name} with no arguments failed"), torch.random.fork_rng(devices=[]):
        # Seeded, so that a task which draws its data with torch is the same task when it is resumed.
        torch.manual_seed(0)
        parts = function()
    source = Path(getattr(module, "__file__", None) or "")
    recipe = hashlib.sha256(source.read_bytes()).hexdigest() if source.is_file() else ""
    return task_from(name, parts, recipe)


def task_from(name: str, parts: object, recipe: str = "") -> Task:
    """The task that `parts` describes, after trying each part once."""
    if not isinstance(parts, Mapping):
        raise ConfigError(f"{name} returned {type(parts).__name__}. Return a dict like {SHAPE}.")
    for key in parts:
        if key not in REQUIRED + OPTIONAL:
            raise unknown("key of a task", key, REQUIRED + OPTIONAL)
    if missing := [key for key in REQUIRED if key not in parts]:
        raise ConfigError(f"{name} gave no {' or '.join(map(repr, missing))}. Return a dict like {SHAPE}.")
    build = (
        partial(copy.deepcopy, parts["model"]) if isinstance(parts["model"], nn.Module) else parts["model"]
    )
    with torch.random.fork_rng(devices=[]):
        with blaming("The task's 'model' must be an nn.Module, or build one when called with no arguments"):
            model = build()
        if not isinstance(model, nn.Module) or not trainable(model):
            raise ConfigError("The task's 'model' must give an nn.Module with trainable parameters.")
        if set(map(id, trainable(model))) & set(map(id, build().parameters())):
            raise ConfigError(
                "The task's 'model' hands out the same parameters twice, so one run would train the next. "
                "Build a new model on each call, or give the nn.Module itself."
            )
        dtype = trainable(model)[0].dtype
        train, test = _samples("train", parts["train"], dtype), _samples("test", parts["test"], dtype)
        classes = _classes(model, train, test)
        trigger = Trigger(parts.get("trigger", stamp_corner), parts.get("target", Trigger.target))
        task = Task(name, build, *train, *test, classes=classes, trigger=trigger)
        task = dataclasses.replace(task, **{key: parts[key] for key in ("loss", "optimizer") if key in parts})
        first_gradient = _try_training(task)
        _try_trigger(task)
    # The gradient notices a change to code that lives outside the task's own module.
    return dataclasses.replace(task, recipe=f"{recipe} {first_gradient:.4g}")


def _samples(key: str, data: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    with blaming(f"The task's {key!r} must be a pair (x, y) of tensors or arrays, or a Dataset of pairs"):
        if isinstance(data, torch.utils.data.Dataset):
            data = next(iter(torch.utils.data.DataLoader(data, batch_size=len(data))))  # type: ignore[arg-type]
        x, y = (torch.as_tensor(part).detach().cpu().contiguous() for part in data)
    if y.ndim != 1 or y.is_floating_point() or x.ndim < 2 or len(x) != len(y) or len(y) < 2:
        raise ConfigError(
            f"The task's {key!r} has x of shape {tuple(x.shape)} and {y.dtype} y of shape {tuple(y.shape)}. "
            "Give x as (N, ...) and y as N whole class numbers, with N at least 2."
        )
    if not x.isfinite().all():
        raise ConfigError(f"The task's {key!r} has NaN or infinite values in x. Remove or fill them.")
    return x.to(dtype) if x.is_floating_point() else x, y.long()


def _classes(model: nn.Module, *sets: tuple[Tensor, Tensor]) -> int:
    for x, y in sets:
        with blaming(f"The model failed on a batch of shape {tuple(x[:2].shape)}"), torch.no_grad():
            logits = model.eval()(x[:2].to(device_of(model)))
        if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != 2 or logits.shape[1] < 2:
            got = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
            raise ConfigError(f"For 2 samples the model returned {got}. Return (batch, classes) scores.")
        if not 0 <= y.min() <= y.max() < logits.shape[1]:
            raise ConfigError(
                f"Labels run from {int(y.min())} to {int(y.max())}, but the model scores {logits.shape[1]} "
                f"classes. Number them from 0 to {logits.shape[1] - 1}."
            )
    return int(logits.shape[1])


def _try_training(task: Task) -> float:
    """The size of the first gradient under a fixed seed."""
    torch.manual_seed(0)
    model = task.new_model()
    x, y = (data[None, :2].to(device_of(model)) for data in (task.train_x, task.train_y))
    with blaming("The task's 'loss' must turn (scores, labels) into one number with a gradient"):
        rows = worker_gradients(model, task.loss, x, y)
    with blaming("The task's 'optimizer' must be a function from parameters to a torch optimizer"):
        optimizer = task.optimizer(model.parameters())
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"it returned {type(optimizer).__name__}")
    return float(rows.double().abs().sum())


def _try_trigger(task: Task) -> None:
    target, batch = task.trigger.target, task.train_x[:2]
    if type(target) is not int or not 0 <= target < task.classes or (task.test_y == target).all():
        raise ConfigError(
            f"The backdoor's 'target' is {target!r}. Choose a class from 0 to {task.classes - 1} "
            "that is not the only one in the test set."
        )
    with blaming("The task's 'trigger' must turn a batch into a marked batch of the same shape and dtype"):
        stamped = task.trigger.stamp(batch.clone())
        if (stamped.shape, stamped.dtype) != (batch.shape, batch.dtype):
            raise TypeError(
                f"{batch.dtype} {tuple(batch.shape)} became {stamped.dtype} {tuple(stamped.shape)}"
            )
