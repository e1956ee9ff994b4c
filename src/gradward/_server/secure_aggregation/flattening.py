"""Flattens a model's tensors for masking. A buffer is sent as its change since the server sent it out."""

from collections.abc import Sequence

import torch

from gradward._core.arrays import median_row
from gradward._server.protocol.schema import ModelSchema
from gradward._server.protocol.tensors import chunks
from gradward._server.secure_aggregation.fixed_point import Values

_LEAST_WHOLE_RANGE = 2.0**20


def sizes_of(schema: ModelSchema) -> list[int]:
    buffers = schema.tensors("buffer")
    return [*schema.sizes.values(), *(each.numel() * (1 + each.is_complex()) for each in buffers)]


def flattened(tensor: torch.Tensor) -> Values:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().to("cpu", wide).reshape(-1).numpy()


def widened(buffer: torch.Tensor) -> torch.Tensor:
    """A flat copy, of a type in which changes can be worked out."""
    values = torch.view_as_real(buffer.detach()) if buffer.is_complex() else buffer.detach()
    return values.to("cpu", torch.float64 if values.is_floating_point() else torch.int64, copy=True).flatten()


def buffer_change(buffer: torch.Tensor, before: torch.Tensor) -> Values:
    """Constants have none, even those that are not finite. A value that becomes finite counts from zero."""
    now = widened(buffer)
    same = (now == before) | (now.isnan() & before.isnan())
    return (now - before.nan_to_num(0, 0, 0)).double().masked_fill_(same, 0).numpy()


def least_ranges(buffers: Sequence[torch.Tensor]) -> list[float]:
    """Enough for each to change by its own size in one step."""
    ranges = []
    for values in map(widened, buffers):
        size = float(values.double().nan_to_num_(0, 0, 0).abs_().max()) if len(values) else 0.0
        ranges.append(size if values.is_floating_point() else _LEAST_WHOLE_RANGE)
    return ranges


def changed_buffers(buffers: Sequence[torch.Tensor], changes: torch.Tensor) -> torch.Tensor:
    """One row with the bytes of all buffers, after the lower median of the groups' `changes`."""
    middle, start, results = median_row(changes, torch.arange(len(changes)).numpy()), 0, []
    for buffer in buffers:
        values = widened(buffer)
        moved, start = middle[start : start + len(values)], start + len(values)
        moved = moved if values.is_floating_point() else moved.round().long()
        values = torch.where(moved == 0, values, values.nan_to_num(0, 0, 0) + moved)
        results.append(values.to(torch.view_as_real(buffer).dtype if buffer.is_complex() else buffer.dtype))
    raw = bytearray().join(chunks(results))
    return torch.frombuffer(raw, dtype=torch.uint8)[None] if raw else torch.empty((1, 0), dtype=torch.uint8)
