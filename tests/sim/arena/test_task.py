"""The contract for a user's own model and data."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from gradward import ConfigError
from gradward._sim.arena import RunSettings, make_defence, simulate
from gradward._sim.arena.task import task_from

X = np.random.default_rng(0).normal(size=(200, 6))
Y = (X[:, -1] > 0).astype(np.int32)
SHARED = nn.Linear(6, 2)


def task(**changes):
    return task_from("mine", {"model": lambda: nn.Linear(6, 2), "train": (X, Y), "test": (X, Y)} | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model": SHARED},
        {
            "model": lambda: nn.Sequential(
                nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 2)
            )
        },
        {"train": TensorDataset(torch.tensor(X), torch.tensor(Y))},
        {"loss": nn.MultiMarginLoss(), "optimizer": lambda parameters: torch.optim.AdamW(parameters, lr=0.1)},
    ],
)
def test_ordinary_tasks_learn_and_repeat(changes):
    mine, settings = task(**changes), RunSettings(workers=3, attackers=1, steps=40)
    first, second = (simulate(mine, "none", make_defence("mean", settings), settings) for _ in range(2))
    assert first.accuracy > 0.9
    assert first == second


def test_the_fingerprint_follows_every_part():
    variants = [
        {},
        {"model": lambda: nn.Linear(6, 3)},
        {"train": (X + 1, Y)},
        {"test": (X, 1 - Y)},
        {"loss": nn.MultiMarginLoss()},
        {"optimizer": lambda parameters: torch.optim.SGD(parameters, lr=0.5)},
        {"trigger": lambda x: -x},
        {"target": 0},
    ]
    assert len({task(**changes).fingerprint for changes in variants}) == len(variants)
    assert task().fingerprint == task().fingerprint


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimiser": None}, "Did you mean 'optimizer'"),
        ({"model": "resnet"}, "must be an nn.Module"),
        ({"model": nn.ReLU()}, "trainable parameters"),
        ({"model": lambda: SHARED}, "same parameters twice"),
        ({"model": nn.Linear(5, 2)}, r"failed on a batch of shape \(2, 6\)"),
        ({"model": nn.Linear(6, 1)}, r"Return \(batch, classes\)"),
        ({"train": X}, "must be a pair"),
        ({"train": (X, Y[:5])}, "N whole class numbers"),
        ({"test": (X, Y * 0.5)}, "N whole class numbers"),
        ({"test": (X, Y + 1)}, "from 0 to 1"),
        ({"train": (X * np.nan, Y)}, "NaN"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"loss": lambda scores, labels: 1 / 0}, r"ZeroDivisionError.*test_task.py:\d+"),
        ({"optimizer": list}, "returned list"),
        ({"trigger": lambda x: x[:, :2]}, "same shape"),
        ({"target": 2}, "class from 0 to 1"),
    ],
)
def test_a_broken_part_is_named(changes, message):
    with pytest.raises(ConfigError, match=message):
        task(**changes)
