"""Finds models in which a trained layer's row is not one sample's alone, so that clipping it bounds nothing.

One value of the output belongs to one sample. Followed backward, it must reach the same single row in every
layer. This sees nothing that comes before the first trained layer, nor the loss.
"""

import contextlib

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gradward._base.errors import ConfigError
from gradward._core.privacy.per_sample import Call

_ROUNDING = 1e-3


def need_samples_apart(output: object, gate: Tensor, calls: list[Call], size: int) -> None:
    """Costs a backward pass that stops at `gate`, and so reaches no parameter."""
    tensors = (each for each in tree_leaves(output) if isinstance(each, Tensor) and each.requires_grad)
    if (values := next((each for each in tensors if len(each.shape) and len(each) == size), None)) is None:
        return
    chosen = values.flatten()[values.detach().flatten().real.nan_to_num(0, 0, 0).abs().argmax()]
    with contextlib.suppress(RuntimeError):  # Some graphs allow no such pass, as a reentrant checkpoint's.
        torch.autograd.grad(chosen, gate, retain_graph=True, allow_unused=True)
    reached = []
    for call in reversed(calls):
        backprop, call.backprop = call.backprop, None
        if backprop is not None and backprop.shape[:1] == (size,):
            reached.append((call.layer.name, backprop.reshape(size, -1).float().nan_to_num(0, 0, 0)))
    own = None
    for name, rows in reached:
        lengths = rows.norm(dim=1)
        if not (longest := float(lengths.max())):
            continue
        own = int(lengths.argmax()) if own is None else own
        lengths[own] = 0
        if lengths.norm() > _ROUNDING * longest:
            raise ConfigError(
                f"After layer {name!r} the model mixes or reorders the samples of a batch, so one sample "
                "could show through the others' gradients. Use no statistic of the batch, sort it before the "
                "model if at all, and keep the batch as the first dimension."
            )
