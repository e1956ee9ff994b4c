"""Each sample's gradient, from Opacus's formulas, given what went into a layer and what came back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from opacus.grad_sample import GradSampleModule
from opacus.grad_sample.functorch import ft_compute_per_sample_gradient, prepare_layer
from opacus.layers.dp_rnn import DPRNNBase
from torch import Tensor, nn

from gradward._errors import ConfigError

Formula = Callable[[nn.Module, list[Tensor], Tensor], dict[Tensor, Tensor]]
_COLUMNS = 1 << 14  # A longer sum in float32 falls short, and the sample would exceed the clip.


@dataclass(frozen=True)
class Layer:
    name: str
    module: nn.Module
    formula: Formula


@dataclass
class Call:
    """One use of a layer in a forward pass."""

    layer: Layer
    inputs: list[Tensor]
    backprop: Tensor | None = None


def layers_of(module: nn.Module, name: str = "") -> Iterator[Layer]:
    """Those that own trained parameters. One without a formula is rerun by torch.func, children and all."""
    owns = any(each.requires_grad for each in module.parameters(recurse=False))
    if owns and not isinstance(module, DPRNNBase):  # Whose parameters are other names for its children's.
        if (formula := GradSampleModule.GRAD_SAMPLERS.get(type(module))) is None:
            prepare_layer(module)
            yield Layer(name, module, ft_compute_per_sample_gradient)
            return
        yield Layer(name, module, formula)
    for child_name, child in module.named_children():
        yield from layers_of(child, f"{name}.{child_name}".lstrip("."))


def gradients_of(calls: list[Call], size: int, factor: int) -> dict[Tensor, Tensor]:
    """For each parameter that was used, `size` rows. `factor` undoes the loss's mean over the batch."""
    found: dict[Tensor, Tensor] = {}
    for call in calls:
        if call.backprop is None:
            continue
        layer, dtype = call.layer, next(call.layer.module.parameters()).dtype  # Autocast gives others.
        inputs = [each.to(dtype) if _is_real(each) else each for each in call.inputs]
        if call.backprop.shape[:1] != (size,):
            raise ConfigError(
                f"Layer {layer.name!r} gave shape {tuple(call.backprop.shape)} for a batch of {size}, so its "
                "rows are not the samples, and cannot be clipped as such. Pass the private loader's latest "
                "batch whole, and keep the batch as the first dimension in every trained layer."
            )
        for parameter, rows in layer.formula(layer.module, inputs, call.backprop.to(dtype) * factor).items():
            if parameter.requires_grad:
                rows = rows.detach().reshape(size, -1).to(torch.promote_types(dtype, torch.float32))
                found[parameter] = found[parameter] + rows if parameter in found else rows
    return found


def lengths_of(gradients: dict[Tensor, Tensor]) -> Tensor:
    blocks = (block for rows in gradients.values() for block in rows.split(_COLUMNS, 1))
    lengths: Tensor = torch.stack([block.norm(dim=1).double() for block in blocks]).norm(dim=0)
    return lengths


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
