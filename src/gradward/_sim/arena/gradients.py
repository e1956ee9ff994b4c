"""Every worker's gradient of one shared model, as an (n, d) matrix of rows."""

import torch
from torch import Tensor, nn

from gradward._sim.arena.task import Loss


def trainable(model: nn.Module) -> list[nn.Parameter]:
    """The parameters that make up a row, in order."""
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def worker_rows(model: nn.Module, loss: Loss, x: Tensor, y: Tensor, *, keeper: int | None = 0) -> Tensor:
    """One row for each batch in `x` (n, batch, ...) and `y` (n, batch).

    Buffers, such as BatchNorm's statistics, end as worker `keeper` left them, as DDP keeps one rank's.
    With no keeper they do not change.
    """
    layers = _mlp_layers(model) if loss is nn.functional.cross_entropy else None
    return _mlp_rows(layers, x, y) if layers else _autograd_rows(model, loss, x, y, keeper)


def set_gradient(model: nn.Module, update: Tensor) -> None:
    """Hand a (d,) update to the parameters, for the optimizer's next step."""
    parameters = trainable(model)
    # A copy, since an optimizer may write to gradients and a defence may remember its update.
    pieces = update.clone().split([parameter.numel() for parameter in parameters])
    for parameter, piece in zip(parameters, pieces, strict=True):
        parameter.grad = piece.view(parameter.shape).to(parameter.dtype)


def _mlp_layers(model: nn.Module) -> list[nn.Linear] | None:
    """The linear layers, if `model` is exactly Flatten, Linear, ReLU, ..., Linear, all unaltered."""
    if type(model) is not nn.Sequential or len(model) < 2:
        return None
    expected = [nn.Flatten, *[nn.Linear, nn.ReLU] * (len(model) // 2)][:-1]
    if [type(module) for module in model] != expected or repr(model[0]) != repr(nn.Flatten()):
        return None
    if any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in model.modules()):
        return None
    layers = [module for module in model if isinstance(module, nn.Linear)]
    # Fewer than two a layer means that a parameter is frozen, shared or missing.
    return layers if len(trainable(model)) == 2 * len(layers) else None


@torch.no_grad()
def _mlp_rows(layers: list[nn.Linear], x: Tensor, y: Tensor) -> Tensor:
    """Backpropagation written out, so that all the workers share each matrix product."""
    workers, batch = y.shape
    inputs = [x.reshape(workers, batch, -1)]
    for layer in layers[:-1]:
        inputs.append(layer(inputs[-1]).relu_())
    error = layers[-1](inputs[-1]).softmax(2)
    error.scatter_add_(2, y[..., None], error.new_full((workers, batch, 1), -1)).div_(batch)
    pieces: list[Tensor] = []
    for layer, below in zip(reversed(layers), reversed(inputs), strict=True):
        pieces = [error.mT.bmm(below).flatten(1), error.sum(1), *pieces]
        if layer is not layers[0]:
            error = (error @ layer.weight).mul_(below.sign())
    return torch.cat(pieces, 1)


def _autograd_rows(model: nn.Module, loss: Loss, x: Tensor, y: Tensor, keeper: int | None) -> Tensor:
    parameters = trainable(model)
    before = kept = _buffers(model)
    rows = []
    for worker in range(len(x)):
        gradients = torch.autograd.grad(loss(model(x[worker]), y[worker]), parameters, materialize_grads=True)
        rows.append(torch.cat([gradient.to_dense().reshape(-1) for gradient in gradients]))
        if worker == keeper:
            kept = _buffers(model)
        _restore(model, before)
    _restore(model, kept)
    return torch.stack(rows)


def _buffers(model: nn.Module) -> list[Tensor]:
    return [buffer.clone() for buffer in model.buffers()]


@torch.no_grad()
def _restore(model: nn.Module, values: list[Tensor]) -> None:
    for buffer, value in zip(model.buffers(), values, strict=True):
        buffer.copy_(value)
