"""Gradient hooks that do not keep their guard alive."""

import weakref
from collections.abc import Callable

import torch

from gradward._distributed.eager import eager


def weakly(method: Callable[[int, torch.Tensor], None], position: int) -> Callable[[torch.Tensor], None]:
    """The collector cannot see a tensor's hooks, so a cycle through one would hold the model for ever."""
    reference = weakref.WeakMethod(method)

    @eager
    def hook(parameter: torch.Tensor) -> None:
        if (alive := reference()) is not None:
            alive(position, parameter)

    return hook
