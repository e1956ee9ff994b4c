"""The kernels in plain torch operations, for every device that the compiled ones do not serve."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from gradward._core.aggregation.kernels.block import (
    CELL_STEP,
    DEVICE_PIECE,
    SEGMENT,
    Block,
    Measure,
    Mixing,
    SketchMap,
    Window,
)
from gradward._core.aggregation.kernels.bucket import (
    CELLS,
    SHIFT_BITS,
    BucketMap,
    Spans,
    sum_type,
)
from gradward._core.arrays import to_device

_CPU_PIECE, _STRETCH = 1 << 18, 1 << 14
_BY_DIFFERENCES = "donot_use_mm_for_euclid_dist"


def measure(block: Block, kind: Measure) -> torch.Tensor:
    rows = _deviations(block)
    if kind == "products":
        return rows @ rows.T
    norms = rows.square().sum(1)
    if kind == "norms":
        return norms
    # Differences, not the Gram identity, which cancels when rows are close together. `cdist` sums them as it
    # goes, and stretches of columns side by side keep a device busy when the rows are few.
    whole = rows.shape[1] // _STRETCH * _STRETCH
    stretches = (
        rows[:, :whole].reshape(len(rows), whole // _STRETCH, _STRETCH).transpose(0, 1),
        rows[None, :, whole:],
    )
    first, rest = (
        torch.cdist(each, each, compute_mode=_BY_DIFFERENCES).square_().sum(0) for each in stretches
    )
    lower = (first + rest).tril_(-1)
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


def summarise(values: torch.Tensor, spans: Spans, bucket_map: BucketMap) -> torch.Tensor:
    kind, most = sum_type(values.dtype), _CPU_PIECE if values.is_cpu else DEVICE_PIECE
    signs = bucket_map.signs.to(kind).unfold(0, CELLS, CELL_STEP).contiguous()
    by_shift = values.new_zeros((1 << SHIFT_BITS, CELLS), dtype=torch.float64)
    sizes = values.new_zeros((2, len(spans.lengths)), dtype=torch.float64)
    for span, part in enumerate(values.view(spans.rows, spans.pitch).split(spans.lengths, 1)):
        first, together = spans.first_segment(span), max(most // max(part.shape[1], CELLS), 1)
        pieces = (piece for rows in part.split(together) for piece in rows.split(most, 1) if piece.numel())
        for piece in pieces:
            short = -piece.shape[1] % CELLS
            segments = (
                (torch.nn.functional.pad(piece, (0, short)) if short else piece).to(kind).reshape(-1, CELLS)
            )
            lowest, highest = segments.aminmax()
            sizes[0, span] += torch.linalg.vector_norm(segments, dim=1).double().square_().sum()
            sizes[1, span].clamp_(min=torch.maximum(highest, -lowest).double())
            numbers = torch.arange(first, first := first + len(segments), device=values.device)
            first_signs, shifts = bucket_map.places(numbers)
            signed = signs.index_select(0, first_signs).mul_(segments)
            by_shift += torch.zeros_like(by_shift, dtype=kind).index_add_(0, shifts, signed)
    sizes[1].nan_to_num_(torch.inf, torch.inf)
    return torch.cat([by_shift.gather(1, _rotations(values.device)).sum(0), sizes.view(-1)])


def scale(values: torch.Tensor, factor: torch.Tensor) -> None:
    values.mul_(factor).masked_fill_(factor == 0, 0)


@functools.cache
def _rotations(device: torch.device) -> torch.Tensor:
    return to_device((np.arange(CELLS) - CELL_STEP * np.arange(1 << SHIFT_BITS)[:, None]) % CELLS, device)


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
