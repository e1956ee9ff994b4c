"""What is recorded of each step. It grows with the number of workers, and comes from sums already made."""

import math
from typing import Any

import numpy as np
import torch

from gradward._core.arrays import Floats
from gradward._core.guard.roster import Roster
from gradward._core.guard.step import Outcome

MOMENTS_EVERY = 10  # They cost a pass over the update.
_MOST_PERCENT = 1e9


def step_data(outcome: Outcome, roster: Roster) -> dict[str, Any]:
    measured, n = outcome.measured, len(roster.workers)
    usable = measured.finite & measured.present
    norms = measured.rows.norms()
    unit = norms[usable].typical_unit() if usable.any() else 0
    squares = norms.squared(unit)
    lengths, distances = np.full(n, np.nan), np.full(n, np.nan)
    suspect = ~measured.finite & measured.present & (not outcome.skip)
    if usable.any():
        typical = np.sort(squares[usable])[(np.count_nonzero(usable) - 1) // 2]
        with np.errstate(over="ignore"):
            lengths[usable] = squares[usable] / typical if typical else np.where(squares[usable], np.inf, 1)
    if (assessment := measured.assessment) is not None:
        assessed = assessment.workers
        distances[assessed] = assessment.distance_ratios
        suspect[assessed] = (assessment.weights == 0) & ~roster.flags(roster.verdicts)[assessed]
    data: dict[str, Any] = {
        "suspect": roster.names(suspect.nonzero()[0].tolist()),
        "absent": roster.names((~measured.present).nonzero()[0].tolist()),
        "distance": as_percentages(distances),
        "length": as_percentages(lengths),
    }
    if outcome.skip:
        data["skipped"] = True
    elif outcome.dropped:
        data["dropped"] = True
    elif outcome.weights.any():
        data["norm"], data["spread"] = _norm_and_spread(outcome, squares, unit)
    return data


def partial_moments(update: torch.Tensor, scale: float) -> torch.Tensor:
    """The count, sum and sum of squares of this shard's values, left on their device."""
    kind = torch.promote_types(update.dtype, torch.float32)
    sums = (
        torch.stack([update.sum(dtype=kind), torch.linalg.vector_norm(update, dtype=kind)]).double() / scale
    )
    return torch.cat([sums.new_full((1,), len(update)), sums[:1], sums[1:] ** 2])


def moments(count: float, total: float, squares: float) -> dict[str, float]:
    mean = total / count
    return {"mean": short(mean), "variance": short(max(squares / count - mean * mean, 0.0))}


def short(value: float) -> float:
    """Few enough digits that ranks on different hardware write the same."""
    return float(f"{value:.5g}")


def _norm_and_spread(outcome: Outcome, squares: Floats, unit: int) -> tuple[float, float]:
    """The length of the counted gradients' weighted mean, and their spread around it, from the sketches."""
    measured, counted = outcome.measured, outcome.weights.nonzero()[0]
    shares = outcome.weights[counted] / outcome.weights.sum()
    if not measured.finite[counted].all():
        return math.nan, math.nan
    whole = norm = float(shares @ squares[counted])
    if measured.summaries is not None:
        mean = (shares * np.sqrt(squares[counted])) @ measured.summaries.directions[counted]
        norm = float(mean @ mean)
    # What is left of a cancellation is rounding, which differs from one processor to another.
    norm, spread = (each * (each > 1e-9 * whole) for each in (norm, whole - norm))
    factor = 2.0**unit / (measured.scale or 1.0)
    return short(math.sqrt(norm) * factor), short(math.sqrt(spread) * factor)


def as_percentages(squared_ratios: Floats) -> list[int | None]:
    values = np.minimum(np.rint(100 * np.sqrt(squared_ratios)), _MOST_PERCENT).tolist()
    return [int(value) if value == value else None for value in values]
