"""Stops a rank's part of a unit, before its reduction, if it is not finite or is a fault by its size.

It runs on the device, and the host does not wait for it. Its limits are the detector's for a fault, as far
as earlier steps show them, so that it leaves a healthy step alone. `Admission` deals with the rest.
"""

import math

import numpy as np
import torch

from gradward._core import (
    CELLS,
    MOST_TOKENS,
    Engine,
    Floats,
    OwnSummary,
    Spans,
    Value,
    tensor_sizes,
    to_device,
)
from gradward._distributed.exchange import Exchange


class Gate:
    """For one backward pass. A rank that it has stopped once stays out of all later units."""

    def __init__(
        self,
        engine: Engine,
        exchange: Exchange,
        slices: Exchange | None,
        summary: OwnSummary,
        weights: Floats,
        tokens: Value | None,
        scale: torch.Tensor | None,
    ) -> None:
        """`weights` are the ranks' for this pass. `tokens` and the loss `scale` are this rank's.

        Under tensor parallel, `slices` joins the ranks that reduce the same unit's other slices.
        """
        self._slices = slices
        self._exchange, self._summary, device = exchange, summary, exchange.device
        judges_sizes = engine.settings.rule.name == "auto" and engine.n >= 3
        limits = engine.fault_sizes() if judges_sizes else np.full((2, 2 * summary.tensors), np.inf)
        self._weights, (self._ratios, self._least) = to_device(weights, device), to_device(limits, device)
        if scale is not None:
            self._least = self._least + scale.to(device).double().log()
        self._tokens = self._weights.new_zeros(1)
        if tokens is not None:
            self._tokens += tokens.to(device) if isinstance(tokens, torch.Tensor) else tokens
        self.stopped = torch.zeros(engine.n, dtype=torch.bool, device=device)
        # Of whom it has stopped in each unit. It is the same on all ranks, unless their exchange went wrong.
        self.checksum = self._weights.new_zeros(())
        self._numbers = torch.arange(1, engine.n + 1, device=device)

    def factor(self, own: torch.Tensor, spans: Spans) -> torch.Tensor:
        """What this rank's unit is to be multiplied by, given its summary. In a healthy step that is 1."""
        columns, logs = self._summary.places(spans)[CELLS:] - CELLS, tensor_sizes(own[CELLS:]).log()
        # Less its limit, so that the others can hold it against the typical without knowing that.
        excess = (logs - self._ratios[columns]).where(logs > self._least[columns], -math.inf)
        table = self._exchange.all_gather(torch.cat([logs, self._tokens.log(), excess]).float())
        sizes, excesses = table.tensor_split([len(logs) + 1], 1)
        # A zero says nothing of what is usual. Where most are zero, nothing is typical.
        typical = sizes.nan_to_num(math.inf, math.inf, math.inf).sort(0).values[(len(table) - 1) // 2]
        more = (
            (sizes[:, -1:] - typical[-1])
            .nan_to_num_(0, 0, 0)
            .clamp_(*(math.log(MOST_TOKENS) * side for side in (-1, 1)))
        )
        self.stopped |= (excesses - torch.maximum(more, -more / 2) > typical[:-1]).any(1)
        self.stopped |= sizes[:, :-1].isposinf().any(1)
        if self._slices is not None:
            self.stopped = self._slices.all_gather(self.stopped.byte()).any(0).bool()
        self.checksum += (self.stopped * self._numbers).sum()
        weights = self._weights.masked_fill(self.stopped, 0)
        return weights[self._exchange.rank] * len(weights) / weights.sum().clamp_(min=1e-300)
