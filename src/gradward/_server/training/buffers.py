"""Makes the server's buffers from those that the workers sent."""

from collections import defaultdict

import numpy as np
import torch
from torch.nn.modules.batchnorm import _NormBase

from gradward._core.arrays import median_row, transport_dtype
from gradward._server.protocol.blueprint import ModelSchema


def combine_buffers(schema: ModelSchema, raw: torch.Tensor) -> None:
    """`raw` has a row of bytes for each sender.

    A norm layer's statistics stand each by itself, and become the median. Elsewhere that could be a buffer
    that nobody had, such as a permutation with repeats, so a module takes one sender's buffers whole.
    """
    names = [part.name for part in schema.parts if part.kind == "buffer"]
    modules: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
    start = 0
    for name, buffer in zip(names, schema.tensors("buffer"), strict=True):
        if not buffer.numel():
            continue
        sent = raw[:, start : start + buffer.nbytes].clone(memory_format=torch.contiguous_format)
        start += buffer.nbytes
        values = torch.view_as_real(buffer.data) if buffer.is_complex() else buffer.data
        rows = (
            sent if values.dtype == torch.bool else sent.view(values.dtype).to(transport_dtype(values.dtype))
        )
        owner = name.rpartition(".")[0]
        if isinstance(schema.model.get_submodule(owner), _NormBase) or bool((rows == rows[0]).all()):
            values.copy_(median_row(rows, np.arange(len(rows))).view(values.shape))
        else:
            modules[owner].append((values, rows))
    for members in modules.values():
        oddness = torch.stack([_oddness(rows) for _, rows in members])
        # A queue and its pointer must come from the same sender, unless none is sound in both.
        if (worst := oddness.amax(0)).min() < torch.inf:
            oddness = worst.expand_as(oddness)
        for (values, rows), sender in zip(members, oddness.argmin(1).tolist(), strict=True):
            values.copy_(rows[sender].view(values.shape))


def _oddness(rows: torch.Tensor) -> torch.Tensor:
    """How far each row is from the median in its worst value, as a multiple of what is typical."""
    middle = median_row(rows, np.arange(len(rows)))
    same = (rows == middle) | (rows.isnan() & middle.isnan())
    gaps = (rows.double() - middle.double()).abs_().masked_fill_(same, 0).nan_to_num_(torch.inf, torch.inf)
    gaps = gaps.amax(1)
    return torch.where(
        gaps > 0, (gaps / gaps.sort().values[len(gaps) // 2]).nan_to_num(torch.inf, torch.inf), 0
    )
