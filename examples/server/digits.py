"""The model and the data, for the server and its workers alike."""

import torch
from sklearn.datasets import load_digits
from torch import nn

_pixels, _labels = load_digits(return_X_y=True)
_x, _y = torch.tensor(_pixels, dtype=torch.float32) / 16, torch.tensor(_labels)
_held_out = torch.arange(len(_y)) % 4 == 0
TRAIN, VALIDATION = (_x[~_held_out], _y[~_held_out]), (_x[_held_out], _y[_held_out])


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def make() -> dict:
    """What `gradward serve` trains."""
    model, (x, y) = network(), VALIDATION
    return {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        "validation": lambda model: nn.functional.cross_entropy(model(x), y),
    }
