"""Simulated workers in one process: their shards of the data, their batches and their gradients."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from gradward._base.errors import ConfigError
from gradward._base.torch_compat import has_hooks
from gradward._core import Indices

# Steps drawn at a time, so that the cost of Python is not paid per worker per step.
CHUNK = 64

Loss = Callable[[Tensor, Tensor], Tensor]


def split_samples(
    labels: Tensor, workers: int, dirichlet: float | None, rng: np.random.Generator
) -> list[Indices]:
    """Disjoint shards that cover the data, none empty.

    They are equal and random, or each class is divided in Dirichlet proportions: the smaller `dirichlet`,
    the fewer classes a worker sees and the more the shards differ in size.
    """
    if len(labels) < workers:
        raise ConfigError(f"{len(labels)} training samples cannot feed {workers} workers. Use fewer workers.")
    order = rng.permutation(len(labels))
    if dirichlet is None:
        return np.array_split(order, workers)
    shuffled = labels.numpy()[order]
    owners = np.empty(len(order), dtype=np.int64)
    for label in np.unique(shuffled):
        members = shuffled == label
        owners[members] = rng.choice(workers, int(members.sum()), p=rng.dirichlet([dirichlet] * workers))
    for worker in np.setdiff1d(np.arange(workers), owners):
        owners[np.flatnonzero(owners == np.bincount(owners).argmax())[0]] = worker
    return [order[owners == worker] for worker in range(workers)]


def draw_batches(shards: Sequence[Indices], size: int, rng: np.random.Generator) -> Iterator[Tensor]:
    """Endless (workers, size) sample numbers. Each worker reshuffles its own shard at every epoch."""
    waiting = [shard[:0] for shard in shards]
    wanted = CHUNK * size
    while True:
        for worker, shard in enumerate(shards):
            epochs = -((len(waiting[worker]) - wanted) // len(shard))
            waiting[worker] = np.concatenate(
                [waiting[worker], *(rng.permutation(shard) for _ in range(epochs))]
            )
        yield from torch.from_numpy(np.stack([queue[:wanted].reshape(CHUNK, size) for queue in waiting], 1))
        waiting = [queue[wanted:] for queue in waiting]


def trainable(model: nn.Module) -> list[nn.Parameter]:
    """The parameters that make up a flat gradient, in order."""
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def parameter_sizes(model: nn.Module) -> dict[str, int]:
    """The name and the number of values of each of them."""
    return {
        name: parameter.numel() for name, parameter in model.named_parameters() if parameter.requires_grad
    }


def worker_gradients(
    model: nn.Module, loss: Loss, x: Tensor, y: Tensor, *, buffers_from: int | None = 0
) -> Tensor:
    """One flat gradient for each batch in `x` (n, batch, ...) and `y` (n, batch).

    Buffers, such as BatchNorm's statistics, end as worker `buffers_from` left them, as DDP keeps one
    rank's. With None they do not change.
    """
    layers = _mlp_layers(model) if loss is nn.functional.cross_entropy else None
    return _mlp_gradients(layers, x, y) if layers else _autograd_gradients(model, loss, x, y, buffers_from)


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
    if any(map(has_hooks, model.modules())):
        return None
    layers = [module for module in model if isinstance(module, nn.Linear)]
    # Fewer than two a layer means that a parameter is frozen, shared or missing.
    return layers if len(trainable(model)) == 2 * len(layers) else None


@torch.no_grad()
def _mlp_gradients(layers: list[nn.Linear], x: Tensor, y: Tensor) -> Tensor:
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


def _autograd_gradients(
    model: nn.Module, loss: Loss, x: Tensor, y: Tensor, buffers_from: int | None
) -> Tensor:
    parameters = trainable(model)
    before = kept = _buffers(model)
    rows = []
    for worker in range(len(x)):
        gradients = torch.autograd.grad(loss(model(x[worker]), y[worker]), parameters, materialize_grads=True)
        rows.append(torch.cat([gradient.to_dense().reshape(-1) for gradient in gradients]))
        if worker == buffers_from:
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
