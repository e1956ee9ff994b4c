"""The kernels in plain torch operations, for every device that the compiled ones do not serve."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from gradward._core.aggregation.kernels.block import (
    DEVICE_PIECE,
    SEGMENT,
    Block,
    Measure,
    Mixing,
    SketchMap,
    Window,
)
from gradward._core.arrays import to_device


def measure(block: Block, kind: Measure) -> torch.Tensor:
    rows = _deviations(block)
    if kind == "products":
        return rows @ rows.T
    norms = rows.square().sum(1)
    if kind == "norms":
        return norms
    # Differences, not the Gram identity, which cancels when rows are close together.
    lower = rows.new_zeros(len(rows), len(rows))
    step = 1 if rows.device.type == "cpu" else max(1, DEVICE_PIECE // max(1, rows.numel()))
    for first in range(1, len(rows), step):
        stop = min(first + step, len(rows))
        lower[first:stop, : stop - 1] = (rows[: stop - 1] - rows[first:stop, None]).square_().sum(2)
    lower.tril_(-1)
    return lower + lower.T + norms.diag()


def mixer(mixing: Mixing) -> Callable[[Block, torch.Tensor], None]:
    used = np.flatnonzero(mixing.weights.any(0)) if mixing.weights.any() else np.arange(1)

    @functools.cache
    def tables(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        return to_device(mixing.weights[:, used], device), to_device(mixing.divisors[:, None], device)

    def mix(block: Block, out: torch.Tensor) -> None:
        rows = _deviations(Block(block.data, block.index[used], block.origin))
        weights, divisors = tables(rows.device)
        result = weights @ rows / divisors
        if mixing.overflow_safe:
            result = _within(result, (weights / divisors) @ rows, rows)
        out.copy_(result if block.origin is None else result + block.origin)

    return mix


def window(block: Block, span: Window, out: torch.Tensor) -> None:
    ordered = block.picked().sort(0).values.double()
    result = _mean(ordered[span.low : span.high])
    if span.nearest is not None:
        spare = len(ordered) - span.nearest
        first = (result - ordered[:spare] > ordered[span.nearest :] - result).sum(0)
        result = _mean(ordered.gather(0, first + torch.arange(span.nearest, device=out.device)[:, None]))
    # Sorting leaves NaN and the infinities at the ends.
    out.copy_(result + (ordered[0] * 0 + ordered[-1] * 0))


def mixed_window(mixing: Mixing, span: Window) -> Callable[[Block, torch.Tensor], None] | None:
    return None


def sketch(block: Block, sketch_map: SketchMap, out: torch.Tensor) -> None:
    spread = sketch_map.places[:, :, None] + torch.arange(SEGMENT, device=out.device)
    signs, cells = (spread[:, side].flatten()[: block.width] for side in range(2))
    out.index_add_(1, cells, block.picked() * sketch_map.signs[signs])


def reads_in_place(data: torch.Tensor) -> bool:
    return False


def _deviations(block: Block) -> torch.Tensor:
    rows = block.picked().double()
    return rows if block.origin is None else rows - block.origin


def _mean(values: torch.Tensor) -> torch.Tensor:
    return _within(values.sum(0) / len(values), (values / len(values)).sum(0), values)


def _within(summed_first: torch.Tensor, divided_first: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    mean = torch.where(summed_first.isfinite(), summed_first, divided_first)
    return mean.clamp(values.amin(0), values.amax(0)) + (values * 0).sum(0)
