"""Silent data corruption as hardware produces it: finite, in one place, and always on the same worker."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from gradward._base.errors import ConfigError
from gradward._sim.attacks.base import LocalStep, Tactic, View
from gradward._sim.attacks.options import count, number, pattern

BFLOAT16_BITS = 16
MAX_DRAWS = 20
NORM_LAYERS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)

Corrupt = Callable[[Tensor], Tensor]


def flip_bits(tensor: Tensor, values: int, bits: int, generator: torch.Generator) -> Tensor:
    """A copy in which a run of `values` neighbours, as bfloat16, have the same `bits` random bits flipped.

    A value that this would make NaN or infinite stays as it was.
    """
    flat = tensor.detach().flatten().clone()
    first = int(torch.randint(max(1, len(flat) - values + 1), (), generator=generator))
    mask = (1 << torch.randperm(BFLOAT16_BITS, generator=generator)[:bits]).sum().to(torch.int16)
    run = flat[first : first + values]
    flipped = (run.bfloat16().view(torch.int16) ^ int(mask)).view(torch.bfloat16).to(run.dtype)
    run.copy_(torch.where(flipped.isfinite(), flipped, run))
    return flat.view(tensor.shape)


@dataclass(kw_only=True)
class ComputeFault(Tactic, ABC):
    """Flipped bits at one layer, drawn afresh for each fault among those whose name matches `layer`.

    A draw that makes the gradient NaN or infinite is replaced, as the attack `nan` covers those.
    """

    bits: int = count(3, low=1, high=BFLOAT16_BITS)
    values: int = count(16, low=1)
    layer: str = pattern()

    @abstractmethod
    def intercept(self, output: Tensor, corrupt: Corrupt) -> Tensor:
        """What the faulty layer returns in place of `output`."""

    def forge(self, view: View) -> Tensor:
        generator = self.generator(view.step)
        return torch.stack([self._faulty_gradient(local, generator) for local in view.local])

    def _faulty_gradient(self, local: LocalStep, generator: torch.Generator) -> Tensor:
        layers = {
            name: module
            for name, module in local.model.named_modules()
            if any(parameter.requires_grad for parameter in module.parameters(recurse=False))
        }
        names = _matching("layer", self.layer, list(layers))
        corrupt = partial(flip_bits, values=self.values, bits=self.bits, generator=generator)

        def hook(module: nn.Module, inputs: object, output: object) -> object:
            is_activation = isinstance(output, Tensor) and output.requires_grad
            return self.intercept(output, corrupt) if is_activation else output  # type: ignore[arg-type]

        for _ in range(MAX_DRAWS):
            with layers[_any_of(names, generator)].register_forward_hook(hook):
                gradient = local.gradient(local.x, local.y)
            if gradient.isfinite().all():
                break
        return gradient


@dataclass(kw_only=True)
class ActivationFault(ComputeFault):
    """Flipped bits in one layer's output, in the forward pass."""

    def intercept(self, output: Tensor, corrupt: Corrupt) -> Tensor:
        # The backward pass knows nothing of the fault, so it treats the wrong values as the layer's output.
        return corrupt(output) + (output - output.detach())


@dataclass(kw_only=True)
class BackwardFault(ComputeFault):
    """Flipped bits in the gradient of one layer's output, in the backward pass."""

    def intercept(self, output: Tensor, corrupt: Corrupt) -> Tensor:
        output.register_hook(corrupt)
        return output


@dataclass(kw_only=True)
class TensorScaling(Tactic):
    """One tensor's gradient times `factor`. The seed picks it among those whose name matches `tensor`."""

    factor: float = number(30.0)
    tensor: str = pattern()

    def forge(self, view: View) -> Tensor:
        name = _any_of(_matching("tensor", self.tensor, list(view.columns)), self.generator())
        rows = view.own.clone()
        rows[:, view.columns[name]] *= self.factor
        return rows


@dataclass(kw_only=True)
class NormBias(Tactic):
    """`add` on the first `count` values of one normalisation layer's weight gradient, by default on all."""

    add: float = number(0.02)
    count: int | None = count(None, low=1)
    tensor: str = pattern()

    def forge(self, view: View) -> Tensor:
        layers = view.local[0].model.named_modules()
        weights = [f"{name}.weight" for name, module in layers if isinstance(module, NORM_LAYERS)]
        if not (weights := [name for name in weights if name in view.columns]):
            raise ConfigError("norm_bias needs a model with a LayerNorm weight. Try --task language.")
        name = _any_of(_matching("tensor", self.tensor, weights), self.generator())
        rows = view.own.clone()
        rows[:, view.columns[name]][:, : self.count] += self.add
        return rows


def _matching(option: str, wanted: str, names: Sequence[str]) -> list[str]:
    if found := [name for name in names if re.search(wanted, name)]:
        return found
    raise ConfigError(f"{option}={wanted!r} matches nothing. Choose among: {', '.join(names)}.")


def _any_of(names: Sequence[str], generator: torch.Generator) -> str:
    return names[int(torch.randint(len(names), (), generator=generator))]
