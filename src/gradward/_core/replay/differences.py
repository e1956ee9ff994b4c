"""How far gradients are apart, as a share of their length. Infinite where one is not finite."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from gradward._core.aggregation.rows import Rows
from gradward._core.arrays import Floats


def pairwise_differences(rows: Rows) -> Floats:
    """The distance between each pair of gradients, over the length of the shorter."""
    distances, lengths = rows.distances().log2(), rows.norms().log2()
    with np.errstate(invalid="ignore", over="ignore"):
        ratios = np.exp2(distances - np.minimum.outer(lengths, lengths))
    return np.where(distances == -np.inf, 0.0, np.where(np.isnan(ratios), np.inf, ratios))


def gradient_norm(parts: Iterable[torch.Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(part, dtype=torch.float64)) for part in parts))


def gradient_difference(gradient: Sequence[torch.Tensor], other: Sequence[torch.Tensor]) -> float:
    """The distance between two gradients that come by parameter, over the length of the first."""
    distance = gradient_norm(one.double() - two for one, two in zip(gradient, other, strict=True))
    gap = distance and distance / (gradient_norm(gradient) or math.ulp(0))
    return math.inf if math.isnan(gap) else gap


def format_difference(gap: float) -> str:
    return f"{100 * gap:.3g}%" if gap < 10 else "over 1,000%"
