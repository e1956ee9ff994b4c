"""A second look at a separate cluster, without its trigger. A bold trigger shows even from afar."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gradward._screening.backdoor.looks import Floats, Indices, Looks, Mask, some


def without_trigger(
    rows: NDArray[np.uint8] | Floats,
    points_of: Callable[[Mask], Floats],
    looks: Looks,
    members: Indices,
    rng: np.random.Generator,
) -> Floats | None:
    """None where the members differ from the rest as a kind of its own would: all over, and all alike."""
    others = np.setdiff1d(np.flatnonzero(looks.distinct), members, assume_unique=True)
    ours, theirs = (rows[some(each, 1000, rng)].astype(np.float32) for each in (members, others))
    low, high = np.quantile(theirs, [0.02, 0.98], axis=0)
    middle = np.median(ours, axis=0)
    beyond = (middle < low) | (middle > high)
    pinned = ours.std(axis=0) < 0.2 * theirs.std(axis=0)
    pinned &= (np.abs(theirs - middle) <= 0.2 * theirs.std(axis=0)).mean(axis=0) < 0.35
    if 0 < (overwritten := pinned | beyond).mean() <= 0.34:
        return points_of(~overwritten)
    shift = looks.points[members].mean(axis=0) - looks.points[others].mean(axis=0)
    shift /= np.linalg.norm(shift) + 1e-12
    points: Floats = looks.points - np.outer(looks.points @ shift, shift)
    return points if _from_many_classes(points, looks, members, others) else None


def _from_many_classes(points: Floats, looks: Looks, members: Indices, others: Indices) -> bool:
    """Whether the members vary the way classes differ, and not only the way one class varies."""
    labels = np.unique(looks.labels[others], return_inverse=True)[1]
    centred = (points[others] - points[others].mean(axis=0)).astype(np.float64)
    means = np.stack([np.bincount(labels, column) for column in centred.T], axis=1)
    means /= np.bincount(labels)[:, None]
    within = centred - means[labels]
    power, turn = np.linalg.eigh(within.T @ within / len(within))
    whiten = turn / np.sqrt(np.maximum(power, 0) + 1e-3 * power[-1] + 1e-12)
    total, turn = np.linalg.eigh(np.atleast_2d(np.cov(centred @ whiten, rowvar=False)))
    telling = total > 2
    if not telling.any():
        return False
    spread = (points[members] @ whiten @ turn).var(axis=0)
    # A wide cluster is wide along the other axes too.
    width = max(1.0, float(np.median(spread[~telling]))) if (~telling).sum() > 2 else 1.0
    return bool((spread[telling] / width - 1).sum() >= 0.3 * (total[telling] - 1).sum())
