"""Swaps a backward pass's gradient for the clipped and noised one, before it reaches `.grad` or DDP.

A sample's length is known only once all layers have had their turn, and DDP sends each bucket as soon as it
is ready. So every forward pass begins with a gate: a node of the graph that lies between all layers' outputs
and all parameters. Autograd runs it after the layers and before the parameters' hooks, which then hand on
what it made in place of what they were given. Every parameter gets a gradient, used or not, and always in
the same order.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from gradward._errors import ConfigError
from gradward._privacy import chance, per_sample, preflight
from gradward._privacy.account import Account
from gradward._privacy.per_sample import Call, Layer

_ROUNDING = 0.05  # Of a sample's mean length: wide enough for bfloat16.


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, release: Callable[[], None], *parameters: Tensor) -> Tensor:
        ctx.release, ctx.parameters = release, parameters
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        with torch.no_grad():
            ctx.release()
        return None, *(each.new_zeros(()).expand(each.shape) for each in ctx.parameters)


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, gate: Tensor, output: Tensor) -> Tensor:
        ctx.call, ctx.zero = call, torch.zeros_like(gate)
        return output.clone()  # The next layer may work in place.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        ctx.call.backprop = gradients[0].detach()
        return None, ctx.zero, gradients[0]


@dataclass(frozen=True)
class _Released:
    gradient: Tensor
    plain: Tensor | None = None  # What autograd should arrive at, if that is to be checked.
    slack: float = 0.0


class Mechanism:
    def __init__(self, module: nn.Module, account: Account, averaged: bool) -> None:
        self.account, self._averaged = account, averaged
        self.parameters = {name: each for name, each in module.named_parameters() if each.requires_grad}
        self.batch: int | None = None  # The size of the loader's latest, until it has been used.
        self._released: dict[str, _Released] = {}
        self._forward: tuple[Tensor, list[Call]] | None = None
        self._buffers: dict[str, Tensor] = {}
        self._checked = False
        layers = {layer.module: layer for layer in per_sample.layers_of(module)}
        eager: Callable[[Any], Any] = torch.compiler.disable
        for layer in layers.values():
            layer.module.register_forward_hook(
                _Hook(eager(functools.partial(self._tap, layer))), prepend=True
            )
        module.register_forward_pre_hook(_Hook(eager(self._begin)), prepend=True)
        module.register_forward_hook(_Hook(eager(self._end)), always_call=True)
        for name, parameter in self.parameters.items():
            # Not a method: the collector cannot see a tensor's hooks, and would never free the model.
            parameter.register_hook(eager(functools.partial(_swap, self._released, name)))

    def _begin(self, module: nn.Module, _: object) -> None:
        self._buffers = {name: buffer.detach().clone() for name, buffer in module.named_buffers()}
        if not torch.is_grad_enabled():
            return
        preflight.need_same_parameters(module, self.parameters)
        calls: list[Call] = []
        trained = [each for each in self.parameters.values() if each.requires_grad]
        gate = _Gate.apply(functools.partial(self._release, calls), *trained)  # type: ignore[no-untyped-call]
        self._forward = gate, calls

    def _end(self, module: nn.Module, *_: object) -> None:
        self._forward, before, self._buffers = None, self._buffers, {}
        preflight.need_same_buffers(module, before)

    def _tap(self, layer: Layer, _: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        if self._forward is None or not torch.is_grad_enabled():
            return None
        if not inputs or not isinstance(output, Tensor):
            raise ConfigError(
                f"Layer {layer.name!r} has parameters of its own, so it must take its input by position and "
                "return one tensor. Move those parameters into a small module that does."
            )
        gate, calls = self._forward
        calls.append(Call(layer, [each.detach() if isinstance(each, Tensor) else each for each in inputs]))
        return _Tap.apply(calls[-1], gate, output)  # type: ignore[no-untyped-call]

    def _release(self, calls: list[Call]) -> None:
        size, self.batch, terms = self.batch, None, self.account.terms
        self._released.clear()
        if size is None:
            raise ConfigError(
                "A private model allows one forward and one backward pass for each batch of the loader that "
                "make_private() returned, and this one has no new batch. No gradient was released."
            )
        factor = size if self._averaged else 1
        found = per_sample.gradients_of(calls, size, factor) if size else {}
        calls.clear()
        lengths = per_sample.lengths_of(found) if found else torch.zeros(0)
        sound = lengths.isfinite()
        shares = torch.where(sound, (terms.clip / lengths).clamp(max=1), 0)
        if not (whole := bool(sound.all())):  # One such sample would show through any noise.
            self.account.warn("finite", "Some samples' gradients are not finite. They count as zero.")
        check = bool(found) and whole and not self._checked
        self._checked |= check
        self.account.spend()
        for name, parameter in self.parameters.items():
            total = torch.zeros(parameter.numel(), dtype=torch.float64, device=parameter.device)
            plain = torch.zeros_like(total) if check else None
            if (rows := found.pop(parameter, None)) is not None:
                total += shares.to(rows) @ (rows if whole else rows.nan_to_num(0, 0, 0))
                if plain is not None:
                    plain += rows.sum(0) / factor
            chance.add_noise(total, terms.noise_multiplier * terms.clip)
            gradient = torch.empty_like(parameter).copy_(total.div_(terms.batch).view(parameter.shape))
            slack = _ROUNDING * float(lengths.sum()) / factor if check else math.inf
            self._released[name] = _Released(gradient, plain, slack)


def _swap(released: dict[str, _Released], name: str, raw: Tensor) -> Tensor:
    if (mine := released.pop(name, None)) is None:
        raise ConfigError(
            f"{name!r} would get a gradient without clipping or noise, so the backward pass was stopped. "
            "Call the whole model and not a part or its forward(), and checkpoint with use_reentrant=False."
        )
    if mine.plain is not None and (raw.flatten() - mine.plain).norm() > mine.slack:
        released.clear()
        raise ConfigError(
            f"The samples' gradients of {name!r} do not add up to its whole gradient, so training would go "
            "wrong. Use that parameter only by calling its own layer, and put a penalty on the weights in "
            "the optimizer's weight_decay."
        )
    return mine.gradient


class _Hook:
    """A copy of the model would lose its parameters' hooks, and look private without being so."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __reduce__(self) -> NoReturn:
        raise ConfigError(
            "A private model cannot be copied or pickled. Save its state_dict(), or copy it before "
            "make_private()."
        )
