"""How far gradients are apart, as a share of their length. Infinite where one is not finite."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from gradward._core.aggregation.kernels.block import Floats
from gradward._core.aggregation.rows import Rows


def relative(log2_distances: Floats, log2_lengths: Floats) -> Floats:
    with np.errstate(invalid="ignore", over="ignore"):
        ratios = np.exp2(log2_distances - log2_lengths)
    return np.where(log2_distances == -np.inf, 0.0, np.where(np.isnan(ratios), np.inf, ratios))


def between(rows: Rows) -> Floats:
    """For each pair of rows, against the shorter."""
    distances, lengths = rows.distances().log2(), rows.norms().log2()
    return relative(distances, np.minimum.outer(lengths, lengths))


def length(parts: Iterable[torch.Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(part, dtype=torch.float64)) for part in parts))


def apart(gradient: Sequence[torch.Tensor], other: Sequence[torch.Tensor]) -> float:
    """For two gradients that come parameter by parameter, against the first."""
    distance = length(one.double() - two for one, two in zip(gradient, other, strict=True))
    gap = distance and distance / (length(gradient) or math.ulp(0))
    return math.inf if math.isnan(gap) else gap


def percent(gap: float) -> str:
    return f"{100 * gap:.3g}%" if gap < 10 else "over 1,000%"
