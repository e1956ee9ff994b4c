"""How far gradients are apart, as a share of their length. Infinite where one is not finite."""

import numpy as np

from gradward._aggregation.kernels.block import Floats
from gradward._aggregation.rows import Rows


def relative(log2_distances: Floats, log2_lengths: Floats) -> Floats:
    with np.errstate(invalid="ignore", over="ignore"):
        ratios = np.exp2(log2_distances - log2_lengths)
    return np.where(log2_distances == -np.inf, 0.0, np.where(np.isnan(ratios), np.inf, ratios))


def between(rows: Rows) -> Floats:
    """For each pair of rows, against the shorter."""
    distances, lengths = rows.distances().log2(), rows.norms().log2()
    return relative(distances, np.minimum.outer(lengths, lengths))


def percent(gap: float) -> str:
    return f"{100 * gap:.3g}%" if gap < 10 else "over 1,000%"
