"""The data sets by name, all in one shape."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gradward._base.errors import ConfigError, unknown
from gradward._sim.datasets.fashion_mnist import read_fashion_mnist

_DIGITS_HELD_OUT = 4  # one image in this many, of each class


@dataclass(frozen=True, eq=False)
class Dataset:
    """Images as float32 (N, 1, H, W) in [0, 1], and int64 labels below `classes`."""

    name: str
    train_x: Tensor
    train_y: Tensor
    test_x: Tensor
    test_y: Tensor
    classes: int


def _digits(folder: Path | None) -> Dataset:
    if folder is not None:
        raise ConfigError(
            "The digits come with scikit-learn and are not read from a folder. "
            "Leave the folder out, or choose 'fashion-mnist'."
        )
    from sklearn.datasets import load_digits  # costs a second, which other data sets need not pay

    pixels, labels = load_digits(return_X_y=True)
    x = torch.tensor(pixels, dtype=torch.float32).reshape(-1, 1, 8, 8) / 16
    y = torch.tensor(labels, dtype=torch.int64)
    # No random generator, so that the split is the same under every version of every library.
    held_out = torch.zeros(len(y), dtype=torch.bool)
    for label in range(10):
        held_out[(y == label).nonzero().flatten()[::_DIGITS_HELD_OUT]] = True
    return Dataset("digits", x[~held_out], y[~held_out], x[held_out], y[held_out], classes=10)


def _fashion_mnist(folder: Path | None) -> Dataset:
    train_x, train_y, test_x, test_y = read_fashion_mnist(folder)

    def images(pixels: np.ndarray) -> Tensor:
        return torch.from_numpy(pixels.astype(np.float32)).div_(255).unsqueeze(1)

    def labels(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.astype(np.int64))

    return Dataset(
        "fashion-mnist", images(train_x), labels(train_y), images(test_x), labels(test_y), classes=10
    )


_LOADERS: dict[str, Callable[[Path | None], Dataset]] = {"digits": _digits, "fashion-mnist": _fashion_mnist}
DATASETS = tuple(_LOADERS)


def load_dataset(name: str, folder: Path | None = None) -> Dataset:
    """Load "digits" (1,797 images, no download) or "fashion-mnist" (70,000 images).

    Fashion-MNIST is read from `folder` if one is given. Otherwise it comes from Debian's package, the
    user's cache or a checksummed download, in that order.
    """
    if name not in _LOADERS:
        raise unknown("data set", name, DATASETS)
    return _LOADERS[name](folder)
