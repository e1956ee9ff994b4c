"""Finds the parameters that a bad gradient affects most. It runs only when there is a suspect."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from gradward._core.aggregation.kernels.block import Block
from gradward._core.aggregation.rows import Rows
from gradward._core.arrays import Floats
from gradward._core.detection.summaries import Summaries

_SHOWN = 3
_STANDS_OUT = 0.1


def non_finite_parameters(
    rows: Rows, worker: int, parameters: Mapping[str, int]
) -> tuple[int, tuple[str, ...]]:
    """How many values of the worker's gradient are not finite, and the parameters with the most."""
    row = _row(rows, worker)
    counts = _by_parameter(row, parameters, lambda block, _: (~block.picked().isfinite()).sum(1))[:, 0]
    return int(counts.sum()), _worst(parameters, counts)


def most_changed_parameters(
    rows: Rows, worker: int, parameters: Mapping[str, int], centre: torch.Tensor
) -> tuple[str, ...]:
    """The parameters where the worker's gradient is furthest from `centre`, for their number of values."""

    def gap(block: Block, columns: slice) -> torch.Tensor:
        return (block.picked().double() * 2.0**-64 - centre[columns].double() * 2.0**-64).abs().sum(1)

    sums = _by_parameter(_row(rows, worker), parameters, gap)[:, 0]
    return _worst(parameters, sums / np.maximum(list(parameters.values()), 1))


def non_finite_tensors(summaries: Summaries, worker: int, parameters: Mapping[str, int]) -> tuple[str, ...]:
    """For where only summaries are at hand: the largest parameters with values that are not finite."""
    return _worst(
        parameters, np.isposinf(summaries.tensors[worker, len(parameters) :]) * [*parameters.values()]
    )


def most_changed_tensors(ratios: Floats, parameters: Mapping[str, int]) -> tuple[str, ...]:
    """The same: those whose lengths stand out. `ratios` are logarithms of length over typical length."""
    return _worst(parameters, np.abs(ratios) * (np.abs(ratios) >= _STANDS_OUT))


def tensor_ratios(summaries: Summaries | None, worker: int) -> Floats | None:
    """Each tensor's largest value over the median worker's: infinite if not finite, and NaN for zeros."""
    if summaries is None:
        return None
    largest = np.hsplit(summaries.tensors, 2)[1]
    own, typical = largest[worker], np.sort(largest, 0)[(len(largest) - 1) // 2]
    with np.errstate(invalid="ignore", over="ignore"):
        known = np.isposinf(own) | (np.isfinite(own) & np.isfinite(typical))
        return np.where(known, np.exp(own - typical), np.nan)


def _by_parameter(
    rows: Rows, parameters: Mapping[str, int], part: Callable[[Block, slice], torch.Tensor]
) -> Floats:
    """Sum `part` over each parameter's columns on all shards, into one line of n numbers each."""
    ends = np.cumsum(list(parameters.values()))
    sums = torch.zeros((len(ends), rows.n), dtype=torch.float64, device=rows.device)
    starts = np.cumsum([0, *(length for _, length in rows.layout.runs)])
    for columns, block in rows.pieces(copied=True):
        here = columns.start
        while here < columns.stop:
            run = int(np.searchsorted(starts, here, side="right")) - 1
            column = rows.layout.runs[run][0] + here - starts[run]
            parameter = int(np.searchsorted(ends, column, side="right"))
            stop = int(min(columns.stop, starts[run + 1], here + ends[parameter] - column))
            values = block.data[:, here - columns.start : stop - columns.start]
            sums[parameter] += part(Block(values, block.index), slice(here, stop))
            here = stop
    return rows.total(sums).cpu().numpy()


def _row(rows: Rows, worker: int) -> Rows:
    return rows.select(np.array([worker]))


def _worst(parameters: Mapping[str, int], amounts: Floats) -> tuple[str, ...]:
    names = list(parameters)
    return tuple(names[i] for i in np.argsort(-amounts, kind="stable")[:_SHOWN] if amounts[i] > 0)
