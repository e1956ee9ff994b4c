"""Runs the user's replay function on an isolated model, for the gradient that a worker should have sent."""

import contextlib
import functools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from gradward._base.errors import ConfigError, GradwardError
from gradward._base.events import Worker
from gradward._base.torch_compat import buffer_table, is_batch_norm, parameter_table
from gradward._base.user_code import blaming
from gradward._core.replay.differences import gradient_difference
from gradward._core.replay.seeder import ForwardSeeder, GeneratorStates
from gradward._core.replay.settings import ReplayFunction

# Ten times or so what another order of additions does to a float32 activation.
_PERTURBATION, _PERTURBATIONS = 2.0**-19, 16
_MARGIN = 2

BufferKey = tuple[int, str]  # A module's id, and the name of a buffer in it.


@dataclass(frozen=True)
class ReplayRequest:
    """Everything that decides one worker's gradient at one step, apart from the weights."""

    worker: Worker
    step: int
    seed: int
    scale: float = 1.0
    buffers: Mapping[BufferKey, torch.Tensor] = field(default_factory=dict)  # Those that have changed since.


class Replayer:
    """Computes a worker's gradient again, without changing the model, its gradients or any generator.

    With `modes`, each module is put back in the mode, training or not, that it has now. Otherwise it runs as
    it is.
    """

    def __init__(
        self,
        function: ReplayFunction,
        module: nn.Module,
        parameters: Sequence[torch.Tensor],
        modes: bool = False,
    ) -> None:
        self._function, self._module, self.parameters = function, module, list(parameters)
        self._modes = [(part, part.training) for part in module.modules()] if modes else []
        self.running = False
        self.last_error: str | None = None  # The latest error from the user's function.

    def gradient(
        self, request: ReplayRequest, change: Callable[[torch.Tensor], torch.Tensor] | None = None
    ) -> list[torch.Tensor] | None:
        """One tensor for each parameter. None if the function fails, since other ranks may be waiting."""
        self.running = True
        try:
            with blaming(f"For worker {request.worker!r} at step {request.step}, replay raised"):
                return self._gradient(request, change)
        except GradwardError as error:
            self.last_error = str(error)
            return None
        finally:
            self.running = False

    def rounding_error(self, request: ReplayRequest) -> float:
        """How far rounding alone may move this gradient, as a share of its length.

        No fixed tolerance is safe: when a ReLU's input is nearly zero, or two experts nearly tie, the last
        bit decides and the gradient jumps. So perturb the weights, each way in turn, and see what happens.
        """
        if (plain := self.gradient(request)) is None:
            return math.inf
        others = (self.perturbed(request, trial) for trial in range(_PERTURBATIONS))
        return _MARGIN * max(
            math.inf if other is None else gradient_difference(plain, other) for other in others
        )

    def perturbed(self, request: ReplayRequest, trial: int, size: float = 0.0) -> list[torch.Tensor] | None:
        """The gradient with each weight off by about `size` of itself, or else by its last bits."""
        generator = torch.Generator(self.parameters[0].device).manual_seed(trial // 2)
        return self.gradient(
            request, functools.partial(_perturbed, generator, (-1) ** trial, max(size, _PERTURBATION))
        )

    def _gradient(
        self, request: ReplayRequest, change: Callable[[torch.Tensor], torch.Tensor] | None
    ) -> list[torch.Tensor]:
        module, device = self._module, self.parameters[0].device
        seeder = ForwardSeeder(device)
        seeder.start(request.seed)
        with _isolated(module, device, request.buffers, change) as aliases:
            for part, training in self._modes:
                part.training = training
            handles, weights = seeder.attach(module), [aliases[id(weight)] for weight in self.parameters]
            try:
                with torch.enable_grad(), torch.autocast(device.type, enabled=False):
                    for loss in _losses(self._function(module, request.worker, request.step)):
                        with torch.autocast(device.type, enabled=False):  # A generator may yield inside one.
                            _backward(loss if request.scale == 1 else loss * request.scale, weights)
            finally:
                for handle in handles:
                    handle.remove()
        return [
            each.grad.to_dense() if each.requires_grad and each.grad is not None else torch.zeros_like(each)
            for each in weights
        ]


def _losses(returned: object) -> Iterator[torch.Tensor]:
    several = isinstance(returned, Iterable) and not isinstance(returned, torch.Tensor)
    for loss in returned if several else [returned]:  # type: ignore[attr-defined]
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
            what = type(loss).__name__
            if isinstance(loss, torch.Tensor):
                what = f"a tensor of shape {tuple(loss.shape)}"
                what += " with no gradient" * (not loss.requires_grad)
            raise ConfigError(
                f"replay gave {what}. It must return the loss, or yield each micro-batch's, as a tensor of "
                "one value, and leave backward() to gradward."
            )
        yield loss


def _backward(loss: torch.Tensor, weights: Sequence[torch.Tensor]) -> None:
    """Leaves the gradients of all else alone, such as a critic's or a learned temperature's."""
    nodes, seen = [loss.grad_fn], {None, loss.grad_fn}
    for node in nodes:
        for earlier, _ in node.next_functions if node else ():
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    if not any("CheckpointFunction" in type(node).__name__ for node in nodes):
        return torch.autograd.backward(loss, inputs=[each for each in weights if each.requires_grad])
    # Reentrant checkpointing refuses `inputs`, so the other gradients are set aside instead.
    others = {node.variable for node in nodes if node and hasattr(node, "variable")} - set(weights)
    with contextlib.ExitStack() as undo:
        for leaf in others:
            undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        return torch.autograd.backward(loss)


def _perturbed(generator: torch.Generator, sign: int, size: float, weight: torch.Tensor) -> torch.Tensor:
    # In 16 bits a smaller perturbation would be rounded away. This one moves some weights by their last bit.
    size = sign * max(size, torch.finfo(weight.dtype).eps / 8)
    wide = torch.promote_types(weight.dtype, torch.float32)
    noise = torch.randn(weight.shape, generator=generator, dtype=wide, device=generator.device)
    return torch.empty_like(weight).copy_(weight * (1 + size * noise.to(weight.device)))


def copy_buffers(module: nn.Module) -> dict[BufferKey, torch.Tensor]:
    """Copies of the buffers that a gradient may depend on. BatchNorm in training only writes its own."""
    return {
        (id(part), name): buffer.detach().clone()
        for part in module.modules()
        if not (is_batch_norm(part) and part.training)
        for name, buffer in buffer_table(part).items()
        if buffer is not None
    }


@contextlib.contextmanager
def _isolated(
    module: nn.Module,
    device: torch.device,
    buffers: Mapping[BufferKey, torch.Tensor],
    change: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> Iterator[dict[int, torch.Tensor]]:
    """Lets code use `module` and leave no trace. Yields an alias of each parameter, by the parameter's id.

    An alias shares its parameter's memory, unless `change` makes it anew. It has a gradient of its own and no
    hooks, so neither DDP nor the optimizer notices a backward pass.
    """
    aliases: dict[int, torch.Tensor] = {}
    for weight in module.parameters():
        values = change(weight.detach()) if change and weight.requires_grad else weight.detach()
        alias = nn.Parameter(values, weight.requires_grad) if weight.requires_grad else weight
        vars(alias).update(vars(weight))
        aliases[id(weight)] = alias
    with contextlib.ExitStack() as undo:
        undo.callback(GeneratorStates(device).restore)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        copies: dict[int, torch.Tensor] = {}  # A buffer that two modules share stays shared.
        for part in module.modules():
            own_parameters, own_buffers = parameter_table(part), buffer_table(part)
            for table in vars(part), own_parameters, own_buffers:
                undo.callback(_put_back, table, dict(table))
            for name, held in own_parameters.items():
                if held is not None:
                    own_parameters[name] = aliases[id(held)]
            for name, buffer in own_buffers.items():
                if buffer is not None:
                    earlier = buffers.get((id(part), name), buffer)
                    own_buffers[name] = copies.setdefault(id(buffer), earlier.detach().clone())
        yield aliases


def _put_back(table: dict[str, Any], before: dict[str, Any]) -> None:
    for key in table.keys() - before.keys():
        del table[key]
    table.update(before)
