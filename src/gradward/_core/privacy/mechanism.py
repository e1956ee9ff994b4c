"""Swaps a backward pass's gradient for the clipped and noised one, before it reaches `.grad` or DDP.

A sample's length is known only once all layers have had their turn, and DDP sends each bucket as soon as it
is ready. So every forward pass begins with a barrier: a node of the graph that lies between all layers'
outputs and all parameters. Autograd runs it after the layers and before the parameters' hooks, which then
hand on what it made in place of what they were given. Every parameter gets a gradient, used or not, and
always in the same order.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from gradward._base.errors import ConfigError
from gradward._core.privacy import per_sample, preflight, randomness
from gradward._core.privacy.account import PrivacyAccount
from gradward._core.privacy.per_sample import Layer, LayerCall

_ROUNDING = 0.05  # Of a sample's mean length: wide enough for bfloat16.
_PROBES = 3  # The batches on which the model is tried for mixing samples.


class _ReleaseGradients(torch.autograd.Function):
    """The barrier: its backward pass makes the private gradients, once all layers have run theirs."""

    @staticmethod
    def forward(ctx: Any, release: Callable[[], None], *parameters: Tensor) -> Tensor:
        ctx.release, ctx.parameters = release, parameters
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        with torch.no_grad():
            ctx.release()
        return None, *(each.new_zeros(()).expand(each.shape) for each in ctx.parameters)


class _CaptureBackprop(torch.autograd.Function):
    """Keeps the gradient of a layer's output, and makes the barrier wait for it."""

    @staticmethod
    def forward(ctx: Any, call: LayerCall, barrier: Tensor, output: Tensor) -> Tensor:
        ctx.call, ctx.zero = call, torch.zeros_like(barrier)
        return output.clone()  # The next layer may work in place.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        ctx.call.backprop = gradients[0].detach()
        return None, ctx.zero, gradients[0]


@dataclass(frozen=True)
class _Released:
    """One parameter's private gradient, waiting for that parameter's hook."""

    gradient: Tensor
    plain: Tensor | None = None  # What autograd should arrive at, if that is to be checked.
    slack: float = 0.0


class GaussianMechanism:
    """Hooks a model so that each backward pass clips every sample's gradient and adds Gaussian noise."""

    def __init__(self, module: nn.Module, account: PrivacyAccount, averaged: bool) -> None:
        self.account, self._averaged = account, averaged
        self.parameters = {name: each for name, each in module.named_parameters() if each.requires_grad}
        self.batch: list[int] = []  # The size of the loader's latest, until a backward pass takes it.
        self._released: dict[str, _Released] = {}
        self._forward: tuple[Tensor, list[LayerCall]] | None = None
        self._buffers: dict[str, Tensor] = {}
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._checked, self._probes = False, _PROBES
        self._padding = per_sample.padding_of(module)
        layers = {layer.module: layer for layer in per_sample.layers_of(module)}
        per_sample.prepare(layers.values())
        eager: Callable[[Any], Any] = torch.compiler.disable
        for layer in layers.values():
            layer.module.register_forward_hook(
                _Hook(functools.partial(self._capture, layer)), prepend=True, with_kwargs=True
            )
        module.register_forward_pre_hook(_Hook(self._begin), prepend=True)
        module.register_forward_hook(_Hook(self._end), always_call=True)
        for name, parameter in self.parameters.items():
            # Not a method: the collector cannot see a tensor's hooks, and would never free the model.
            parameter.register_hook(eager(functools.partial(_swap, self._released, name)))

    def _begin(self, module: nn.Module, _: object) -> None:
        self._buffers = {name: buffer.detach().clone() for name, buffer in module.named_buffers()}
        if not torch.is_grad_enabled():
            return
        preflight.require_same_parameters(module, self.parameters)
        if trained := [each for each in self.parameters.values() if each.requires_grad]:
            self._generators += randomness.seed_secretly(each.device for each in trained)
            calls: list[LayerCall] = []
            release = functools.partial(self._release, calls, self.batch)
            self._forward = _ReleaseGradients.apply(release, *trained), calls  # type: ignore[no-untyped-call]

    def _end(self, module: nn.Module, _: object, output: object) -> None:
        forward, self._forward, before, self._buffers = self._forward, None, self._buffers, {}
        while self._generators:
            generator, state = self._generators.pop()
            generator.set_state(state)
        preflight.require_same_buffers(module, before)
        if forward is not None and self._probes and (size := sum(self.batch)) > 1:
            preflight.require_separate_samples(output, *forward, size)
            self._probes -= 1

    def _capture(
        self, layer: Layer, _: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any], output: Any
    ) -> Any:
        if self._forward is None or not torch.is_grad_enabled():
            return None
        dropped = layer.is_rerun and any(
            isinstance(each, Tensor) for each in (*inputs[1:], *keywords.values())
        )
        if dropped or not (inputs and isinstance(inputs[0], Tensor) and isinstance(output, Tensor)):
            raise ConfigError(
                f"{layer.shown} has parameters of its own, and is not called as a function of one tensor. "
                f"{per_sample.ADVICE_TO_MOVE}."
            )
        barrier, calls = self._forward
        calls.append(
            LayerCall(layer, [each.detach() if isinstance(each, Tensor) else each for each in inputs])
        )
        return _CaptureBackprop.apply(calls[-1], barrier, output)  # type: ignore[no-untyped-call]

    def _release(self, calls: list[LayerCall], batch: list[int]) -> None:
        """`batch` is the one that was the latest when the forward pass began."""
        self._released.clear()
        if not batch:
            raise ConfigError(
                "A private model allows one forward and one backward pass for each batch of the loader that "
                "make_private() returned, and this one has no new batch. No gradient was released. Train on "
                "that loader, and keep none of its batches for later, as itertools.cycle does."
            )
        size, settings = batch.pop(), self.account.settings
        factor = size if self._averaged else 1
        found = per_sample.gradients_of(calls, size, factor) if size else {}
        calls.clear()
        lengths = per_sample.lengths_of(found) if found else torch.zeros(0)
        sound = lengths.isfinite()
        shares = torch.where(sound, (settings.clip / lengths).clamp(max=1), 0)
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
            randomness.add_noise(total, settings.noise_multiplier * settings.clip)
            gradient = torch.empty_like(parameter).copy_(total.div_(settings.batch).view(parameter.shape))
            if parameter in self._padding:
                gradient[self._padding[parameter]] = 0
            # One that no layer has used has no rounding to excuse it, and would never train.
            slack = _ROUNDING * float(lengths.sum()) / factor if check and rows is not None else 0.0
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
    """A module hook that refuses to be copied.

    A copy of the model would lose its parameters' hooks, and look private without being so.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __reduce__(self) -> NoReturn:
        raise ConfigError(
            "A private model cannot be copied or pickled. Save its state_dict(), or copy it before "
            "make_private()."
        )
