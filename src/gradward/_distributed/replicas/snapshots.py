"""Copies of a rank's model and optimizers, in its own host memory."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradward._base.torch_compat import is_saved_buffer, local_tensor
from gradward._distributed.hooks import parameters_of


@dataclass(frozen=True)
class _HostCopy:
    """A tensor's copy in host memory."""

    values: torch.Tensor


class Snapshot:
    """The model and the optimizers' state before `step`. Learning rates are left out, so schedules go on."""

    def __init__(self, step: int, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.step = step
        # Frozen parameters too if an optimizer holds them, since they may thaw before the rollback.
        held = (parameter for optimizer in optimizers for parameter in parameters_of(optimizer))
        self._weights = {id(each): (each, _to_host(each)) for each in held}
        self._buffers = {name: _to_host(buffer) for name, buffer in _saved_buffers(module).items()}
        self._states = {
            id(parameter): _to_host(state)
            for optimizer in optimizers
            for parameter, state in _state_holder(optimizer).state.items()
        }

    @torch.no_grad()
    def restore(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        for parameter, kept in self._weights.values():
            local_tensor(parameter).copy_(kept.values)
        for name, buffer in _saved_buffers(module).items():
            if name in self._buffers:
                _restored(self._buffers[name], buffer)
        for optimizer in optimizers:
            states = _state_holder(optimizer).state
            for parameter in list(states):
                if id(parameter) in self._states:
                    states[parameter] = _restored(
                        self._states[id(parameter)], states[parameter], parameter.device
                    )
                else:
                    del states[parameter]


def _saved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{prefix}.{name}": buffer
        for prefix, part in module.named_modules()
        for name, buffer in part.named_buffers(recurse=False)
        if is_saved_buffer(part, name)
    }


def _state_holder(optimizer: Optimizer) -> Any:
    """ZeroRedundancyOptimizer keeps its state in an inner one."""
    return inner if isinstance(inner := getattr(optimizer, "optim", None), Optimizer) else optimizer


def _to_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _HostCopy(local_tensor(value).detach().to("cpu", copy=True))
    if isinstance(value, dict):
        return {key: _to_host(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_to_host, value))
    return copy.deepcopy(value)


def _restored(kept: Any, now: Any, device: torch.device | None = None) -> Any:
    """The kept value, in the tensors of `now` where they fit: those may be sharded, or in a CUDA graph."""
    if isinstance(kept, _HostCopy):
        if not isinstance(now, torch.Tensor) or local_tensor(now).shape != kept.values.shape:
            return kept.values.to(device, copy=True)
        local_tensor(now).copy_(kept.values)
        return now
    if isinstance(kept, dict):
        known = now if isinstance(now, dict) else {}
        return {key: _restored(each, known.get(key), device) for key, each in kept.items()}
    if type(kept) in (list, tuple):
        alike = now if type(now) is type(kept) and len(now) == len(kept) else [None] * len(kept)
        return type(kept)(_restored(each, other, device) for each, other in zip(kept, alike, strict=True))
    return copy.deepcopy(kept)
