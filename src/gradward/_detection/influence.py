"""Weights for workers whose data differ, where being unlike the others is no evidence."""

import numpy as np

from gradward._aggregation.kernels.block import Floats
from gradward._aggregation.rules.instant import reach
from gradward._detection.history import History
from gradward._detection.picture import Picture

P = dict(step=2.0, slow=1.5, power=1.0)


def bounded_weights(picture: Picture, past: History, grams: Floats, weights: Floats) -> Floats:
    own = np.diagonal(grams[1])
    slow = reach((own + own[:, None] - 2 * grams[1])[:, picture.voters])
    ratio = np.maximum(slow / max(picture.typical(slow), P["floor"] * picture.typical(past.filled(0.98)) ** 2) / P["slow"], 1)
    return weights / np.sqrt(np.maximum(picture.farness / P["step"], 1)) / np.minimum(ratio ** P["power"], P["cap"])
