"""Runs the user's function, and gives the gradient that a worker should have sent."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from gradward._base.errors import ConfigError, GradwardError
from gradward._base.events import Worker
from gradward._base.user_code import blaming
from gradward._core.replay import gaps
from gradward._core.replay.sandbox import Slot, lent
from gradward._core.replay.seeder import ForwardSeeder
from gradward._core.replay.terms import Rebuild

# Ten times or so what another order of additions does to a float32 activation.
_NUDGE, _NUDGES = 2.0**-19, 16
_MARGIN = 2


@dataclass(frozen=True)
class Job:
    """One worker's step."""

    worker: Worker
    step: int
    seed: int
    scale: float = 1.0
    buffers: Mapping[Slot, torch.Tensor] = field(default_factory=dict)  # Those that have changed since.


class Replayer:
    """With `modes`, each module is put back in the mode that it has now. Otherwise it runs as it is."""

    def __init__(
        self, rebuild: Rebuild, module: nn.Module, parameters: Sequence[torch.Tensor], modes: bool = False
    ) -> None:
        self._rebuild, self._module, self.parameters = rebuild, module, list(parameters)
        self._modes = [(part, part.training) for part in module.modules()] if modes else []
        self.running = False
        self.trouble: str | None = None  # The latest error from the user's function.

    def gradient(
        self, job: Job, change: Callable[[torch.Tensor], torch.Tensor] | None = None
    ) -> list[torch.Tensor] | None:
        """One tensor for each parameter. None if the function fails, since other ranks may be waiting."""
        self.running = True
        try:
            with blaming(f"For worker {job.worker!r} at step {job.step}, replay raised"):
                return self._gradient(job, change)
        except GradwardError as error:
            self.trouble = str(error)
            return None
        finally:
            self.running = False

    def leeway(self, job: Job) -> float:
        """How far rounding alone may move this gradient, as a share of its length.

        No fixed tolerance is safe: when a ReLU's input is nearly zero, or two experts nearly tie, the last
        bit decides and the gradient jumps. So nudge the weights, each way in turn, and see what happens.
        """
        if (plain := self.gradient(job)) is None:
            return math.inf
        others = (self.nudged(job, turn) for turn in range(_NUDGES))
        return _MARGIN * max(math.inf if other is None else gaps.apart(plain, other) for other in others)

    def nudged(self, job: Job, turn: int, size: float = 0.0) -> list[torch.Tensor] | None:
        """The gradient with each weight off by about `size` of itself, or else by its last bits."""
        generator = torch.Generator(self.parameters[0].device).manual_seed(turn // 2)
        return self.gradient(job, functools.partial(_nudged, generator, (-1) ** turn, max(size, _NUDGE)))

    def _gradient(
        self, job: Job, change: Callable[[torch.Tensor], torch.Tensor] | None
    ) -> list[torch.Tensor]:
        module, device = self._module, self.parameters[0].device
        dice = ForwardSeeder(device)
        dice.start(job.seed)
        with lent(module, device, job.buffers, change) as stand_ins:
            for part, training in self._modes:
                part.training = training
            handles, weights = dice.attach(module), [stand_ins[id(weight)] for weight in self.parameters]
            try:
                with torch.enable_grad(), torch.autocast(device.type, enabled=False):
                    for loss in _losses(self._rebuild(module, job.worker, job.step)):
                        with torch.autocast(device.type, enabled=False):  # A generator may yield inside one.
                            _backward(loss if job.scale == 1 else loss * job.scale, weights)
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
                what = f"a tensor of shape {tuple(loss.shape)}" + " with no gradient" * (
                    not loss.requires_grad
                )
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


def _nudged(generator: torch.Generator, sign: int, size: float, weight: torch.Tensor) -> torch.Tensor:
    # In 16 bits a smaller nudge would be rounded away. This one moves some weights by their last bit.
    size = sign * max(size, torch.finfo(weight.dtype).eps / 8)
    wide = torch.promote_types(weight.dtype, torch.float32)
    noise = torch.randn(weight.shape, generator=generator, dtype=wide, device=generator.device)
    return torch.empty_like(weight).copy_(weight * (1 + size * noise.to(weight.device)))
