"""What `auto` does when it has one step and no history."""

import numpy as np
import torch

from gradward._core.aggregation.kernels.block import Floats
from gradward._core.aggregation.rows import Rows
from gradward._core.aggregation.rules.neighbours import squared_distances
from gradward._core.aggregation.turn import Turn

FAR = 9.0  # In squared distance, so three times as far as is typical.


def auto(rows: Rows, turn: Turn) -> torch.Tensor:
    """The mean of the rows that are at most three times as far from a majority as the median row is.

    Needs an honest majority. Whatever stays inside that distance gets in: only a `Guard`, which
    remembers, catches that.
    """
    reaches = reach(squared_distances(rows))
    return rows.average(reaches <= FAR * lower_median(reaches))


def reach(distances: Floats) -> Floats:
    """How far each row must go to take in a majority of the columns, its own included."""
    half = distances.shape[1] // 2
    return np.partition(distances, half)[:, half]


def lower_median(values: Floats) -> float:
    return float(np.sort(values)[(len(values) - 1) // 2])
