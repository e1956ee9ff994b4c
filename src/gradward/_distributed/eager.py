"""Keeps torch.compile out of hooks, which talk to other ranks and decide in NumPy."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    return cast(Function, torch.compiler.disable(function))
