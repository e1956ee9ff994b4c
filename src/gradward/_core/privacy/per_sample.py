"""Each sample's gradient, from Opacus's formulas, given what went into a layer and what came back."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from opacus.grad_sample import GradSampleModule
from opacus.grad_sample.functorch import ft_compute_per_sample_gradient, prepare_layer
from opacus.layers.dp_rnn import DPRNNBase
from torch import Tensor, nn

from gradward._base.errors import ConfigError

Formula = Callable[[nn.Module, list[Tensor], Tensor], dict[Tensor, Tensor]]
ADVICE_TO_MOVE = (
    "Move those parameters into a small module of their own, which takes one tensor by position, returns "
    "one, and has no buffer or dropout"
)
_COLUMNS = 1 << 14  # A longer sum in float32 falls short, and the sample would exceed the clip.


@dataclass(frozen=True)
class Layer:
    """A module that owns trained parameters, with the formula for its per-sample gradients."""

    name: str
    module: nn.Module
    formula: Formula

    @property
    def shown(self) -> str:
        return f"Layer {self.name!r}" if self.name else "The outermost module"

    @property
    def is_rerun(self) -> bool:
        return self.formula is ft_compute_per_sample_gradient


@dataclass
class LayerCall:
    """One use of a layer in a forward pass."""

    layer: Layer
    inputs: list[Tensor]
    backprop: Tensor | None = None


def layers_of(module: nn.Module, name: str = "") -> Iterator[Layer]:
    """The layers that own trained parameters. One without a formula is rerun by torch.func, children too."""
    owns = any(each.requires_grad for each in module.parameters(recurse=False))
    if owns and not isinstance(module, DPRNNBase):  # Whose parameters are other names for its children's.
        yield (layer := Layer(name, module, _formula_for(module)))
        if layer.is_rerun:
            return
    for child_name, child in module.named_children():
        yield from layers_of(child, f"{name}.{child_name}".lstrip("."))


def prepare(layers: Iterable[Layer]) -> None:
    """Before any hook is set, since a layer that is rerun gets copied."""
    for layer in layers:
        if layer.is_rerun:
            prepare_layer(layer.module)


def padding_of(module: nn.Module) -> dict[Tensor, int]:
    """The rows of embeddings that never train. Noise would move them, and padding would begin to count."""
    owners = Counter[Tensor](each for layer in module.modules() for each in layer.parameters(recurse=False))
    tables = (each for each in module.modules() if type(each) is nn.Embedding)
    return {t.weight: t.padding_idx for t in tables if t.padding_idx is not None and owners[t.weight] == 1}


def _formula_for(module: nn.Module) -> Formula:
    # Opacus's formulas take every padding for zeros, and every LayerNorm to have a bias.
    odd = getattr(module, "padding_mode", "zeros") != "zeros"
    odd |= isinstance(module, nn.LayerNorm) and module.bias is None
    stock = None if odd else GradSampleModule.GRAD_SAMPLERS.get(type(module))
    return _of_embedding if type(module) is nn.Embedding else stock or ft_compute_per_sample_gradient


def _of_embedding(table: nn.Module, inputs: list[Tensor], backprop: Tensor) -> dict[Tensor, Tensor]:
    indices = inputs[0].long()
    if isinstance(table.padding_idx, int):  # Which Opacus overlooks.
        backprop = backprop.masked_fill((indices == table.padding_idx)[..., None], 0)
    return dict(GradSampleModule.GRAD_SAMPLERS[nn.Embedding](table, [indices], backprop))


def gradients_of(calls: list[LayerCall], size: int, factor: int) -> dict[Tensor, Tensor]:
    """For each parameter that was used, `size` rows. `factor` undoes the loss's mean over the batch."""
    found: dict[Tensor, Tensor] = {}
    for call in calls:
        if call.backprop is None:
            continue
        layer, dtype = call.layer, next(call.layer.module.parameters()).dtype  # Autocast gives others.
        # Opacus's convolutions misread any other layout, such as channels_last.
        inputs = [each.to(dtype).contiguous() if _is_real(each) else each for each in call.inputs]
        if call.backprop.shape[:1] != (size,):
            raise ConfigError(
                f"{layer.shown} gave shape {tuple(call.backprop.shape)} for a batch of {size}, so its "
                "rows are not the samples, and cannot be clipped as such. Pass the private loader's latest "
                "batch whole, and keep the batch as the first dimension in every trained layer: set "
                "batch_first=True, expand position indices to the batch, and pad sequences without packing."
            )
        for parameter, rows in _applied(layer, inputs, call.backprop.to(dtype) * factor).items():
            if parameter.requires_grad:
                rows = rows.detach().reshape(size, -1).to(torch.promote_types(dtype, torch.float32))
                found[parameter] = found[parameter] + rows if parameter in found else rows
    return found


def _applied(layer: Layer, inputs: list[Tensor], backprop: Tensor) -> dict[Tensor, Tensor]:
    try:
        return layer.formula(layer.module, inputs, backprop)
    except (RuntimeError, ValueError, TypeError, AttributeError) as error:
        if not layer.is_rerun:
            raise
        raise ConfigError(
            f"{layer.shown} has parameters of its own, and cannot be rerun for each sample. "
            f"{ADVICE_TO_MOVE}. torch.func says: {str(error)[:200]}"
        ) from error


def lengths_of(gradients: dict[Tensor, Tensor]) -> Tensor:
    blocks = (block for rows in gradients.values() for block in rows.split(_COLUMNS, 1))
    lengths: Tensor = torch.stack([block.norm(dim=1).double() for block in blocks]).norm(dim=0)
    return lengths


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
