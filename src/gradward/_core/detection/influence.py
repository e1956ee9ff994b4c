"""Weights for workers whose data differ, where being unlike the others is no evidence.

Leaving such a worker out would be a trap: the model would fit its data ever worse, and it would look
ever more different. So each keeps a say, and the size of that say is bounded.
"""

import numpy as np

from gradward._core.aggregation.rules.distance import FAR_RATIO, majority_distance
from gradward._core.arrays import Floats
from gradward._core.detection.geometry import StepGeometry
from gradward._core.detection.history import SLOW, History, apart

# All are squared distances over the median worker's. Up to these a worker has its full weight.
_STEP_RADIUS, _LASTING_RADIUS = 2.0, 1.3
# A lasting difference below this share of one step's is too small to matter, however unusual it is.
_LEAST_LASTING = 0.7
_STEEPNESS, _MOST_DISCOUNT = 3, 8.0


def bounded_weights(geometry: StepGeometry, past: History, grams: Floats) -> Floats:
    """Clip this step's deviation, and discount a worker that stays further out than most."""
    lasting = majority_distance(apart(grams[1])[:, geometry.voters])
    usual = max(geometry.typical(lasting), _LEAST_LASTING * geometry.typical(past.filled(SLOW)) ** 2)
    discount = np.clip((lasting / usual / _LASTING_RADIUS) ** _STEEPNESS, 1, _MOST_DISCOUNT)
    weights: Floats = 1 / np.sqrt(np.maximum(geometry.distance_ratio / _STEP_RADIUS, 1)) / discount
    return weights


def clipped_weights(geometry: StepGeometry) -> Floats:
    """Weights with which no row pulls harder than one that is just close enough to stay in."""
    weights: Floats = 1 / np.sqrt(np.maximum(geometry.distance_ratio / FAR_RATIO, 1))
    return weights


def modest_weights(geometry: StepGeometry, past: History) -> Floats:
    """Weights that cut each row to three times the longest typical row of the run.

    This step's typical row is no yardstick for a part of the model that the majority does not train.
    """
    peak = np.where(past.steps_seen > 0, np.maximum(past.peak, geometry.log_length), geometry.log_length)
    weights: Floats = np.exp(np.minimum(peak + np.log(FAR_RATIO) - geometry.log_lengths, 0) / 2)
    return weights
