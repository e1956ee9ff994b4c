"""Lends the model to the user's function, and takes it back as it was."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from gradward._core.replay.seeder import Generators

Slot = tuple[int, str]  # A module's id, and the name of a buffer in it.


def buffers_now(module: nn.Module) -> dict[Slot, torch.Tensor]:
    """Copies of the buffers that a gradient may depend on. BatchNorm in training only writes its own."""
    return {
        (id(part), name): buffer.detach().clone()
        for part in module.modules()
        if part._buffers and not (isinstance(part, nn.modules.batchnorm._BatchNorm) and part.training)
        for name, buffer in part._buffers.items()
        if buffer is not None
    }


@contextlib.contextmanager
def lent(
    module: nn.Module,
    device: torch.device,
    buffers: Mapping[Slot, torch.Tensor],
    change: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> Iterator[dict[int, torch.Tensor]]:
    """Yields the stand-in of each parameter, by the parameter's id.

    A stand-in shares its parameter's memory, unless `change` makes it anew. It has a gradient of its own and
    no hooks, so neither DDP nor the optimizer notices a backward pass.
    """
    stand_ins: dict[int, torch.Tensor] = {}
    for weight in module.parameters():
        values = change(weight.detach()) if change and weight.requires_grad else weight.detach()
        stand_in = nn.Parameter(values, weight.requires_grad) if weight.requires_grad else weight
        vars(stand_in).update(vars(weight))
        stand_ins[id(weight)] = stand_in
    with contextlib.ExitStack() as undo:
        undo.callback(Generators(device).restore)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        copies: dict[int, torch.Tensor] = {}  # A buffer that two modules share stays shared.
        for part in module.modules():
            undo.callback(_put_back, vars(part), dict(vars(part)))
            undo.callback(_put_back, part._parameters, dict(part._parameters))
            undo.callback(_put_back, part._buffers, dict(part._buffers))
            for name, held in part._parameters.items():
                if held is not None:
                    part._parameters[name] = stand_ins[id(held)]  # type: ignore[assignment]
            for name, buffer in part._buffers.items():
                if buffer is not None:
                    earlier = buffers.get((id(part), name), buffer)
                    part._buffers[name] = copies.setdefault(id(buffer), earlier.detach().clone())
        yield stand_ins


def _put_back(table: dict[str, Any], before: dict[str, Any]) -> None:
    for key in table.keys() - before.keys():
        del table[key]
    table.update(before)
