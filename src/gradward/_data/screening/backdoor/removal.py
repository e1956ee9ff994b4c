"""A second look at a separate cluster, without its trigger. A bold trigger shows even from afar."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from gradward._data.screening.backdoor.looks import Floats, Indices, Looks, Mask, some


def without_trigger(
    rows: NDArray[np.uint8] | Floats,
    points_of: Callable[[Mask], Floats],
    looks: Looks,
    members: Indices,
    rng: np.random.Generator,
) -> Iterator[tuple[Floats, bool]]:
    """The points without the trigger, for each sort of trigger that fits. A natural cluster fits none.

    With each comes whether all that was taken out is a small stamp, the same in every member.
    """
    others = np.setdiff1d(np.flatnonzero(looks.distinct), members, assume_unique=True)
    ours, theirs = (rows[some(each, 1000, rng)].astype(np.float32) for each in (members, others))
    low, high = np.quantile(theirs, [0.02, 0.98], axis=0)
    middle = np.median(ours, axis=0)
    pinned = ours.std(axis=0) < 0.2 * theirs.std(axis=0)
    pinned &= (np.abs(theirs - middle) <= 0.2 * theirs.std(axis=0)).mean(axis=0) < 0.35
    # Among few columns, any cluster lands on some class once those that set it apart are gone.
    wide = rows.shape[1] >= 16
    overwritten = pinned | (wide & ((middle < low) | (middle > high)))
    centre = looks.points[members].mean(axis=0)
    points = _flattened(looks.points, centre - looks.points[others].mean(axis=0))
    if _from_many_classes(points, looks, members, some(others, 10_000, rng)):
        yield points, False
    if 0 < overwritten.mean() <= 0.34:
        yield (
            points_of(~overwritten),
            bool(overwritten.mean() <= 0.1 and pinned.sum() >= overwritten.sum() / 2),
        )
    if wide and rows.dtype != np.uint8 and (source := _one_source(centre, looks, members)) is not None:
        yield _flattened(looks.points, centre - source), False


def _flattened(points: Floats, shift: Floats) -> Floats:
    unit = shift / (np.linalg.norm(shift) + 1e-12)
    return np.asarray(points - np.outer(points @ unit, unit), np.float32)


def _one_source(centre: Floats, looks: Looks, members: Indices) -> Floats | None:
    """The middle of another class, if the members are far nearer to it than to any other."""
    label = looks.labels[members[0]]
    own = np.setdiff1d(looks.classes.get(label, members), members, assume_unique=True)
    groups = [own, *(group for other, group in looks.classes.items() if other != label)]
    if len(groups) < 2 or len(members) > len(own) / 2 or (looks.labels[members] != label).any():
        return None
    middles = np.stack([looks.points[group].mean(axis=0) for group in groups])
    apart = np.linalg.norm(middles - centre, axis=1)
    ranked = np.argsort(apart)
    return middles[ranked[0]] if ranked[0] != 0 and apart[ranked[0]] < 0.6 * apart[ranked[1]] else None


def _from_many_classes(points: Floats, looks: Looks, members: Indices, others: Indices) -> bool:
    """Whether the members vary the way classes differ, and not only the way one class varies."""
    labels = np.unique(looks.labels[others], return_inverse=True)[1]
    centred = (points[others] - points[others].mean(axis=0)).astype(np.float64)
    sums = np.stack([np.bincount(labels, column) for column in centred.T], axis=1)
    within = centred - (sums / np.bincount(labels)[:, None])[labels]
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
