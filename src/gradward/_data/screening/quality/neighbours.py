"""Nearest neighbours in n log n time, however many of the rows are the same."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gradward._data.screening.quality.spaces import Floats, Indices, squared_distances

_LEAF = 600
_TREES = 6


def nearest(points: Floats, count: int, rng: np.random.Generator) -> tuple[Indices, Floats]:
    """For each point, up to `count` others and their distances, nearest first.

    Exact for a few thousand points. Beyond that, the best found in the leaves of several random trees,
    which seldom part two points that are much closer than the rest.
    """
    n = len(points)
    count = min(count, n - 1)
    everyone = np.arange(n)
    if n <= _LEAF * _TREES:
        found, squares = _among(points, count)
    else:
        found, squares = np.empty((n, _TREES, count), np.intp), np.empty((n, _TREES, count), np.float32)
        for tree in range(_TREES):
            for leaf in _leaves(points, everyone, rng):
                within, squares[leaf, tree] = _among(points[leaf], count)
                found[leaf, tree] = leaf[within]
        found, squares = _ordered(found.reshape(n, -1), squares.reshape(n, -1), by_index=True)
        squares[:, 1:][found[:, 1:] == found[:, :-1]] = np.inf
        found = _ordered(found, squares)[0][:, :count]
    # Products cancel for close points, so the distances that are returned come from differences.
    distances = np.stack([np.linalg.norm(points - points[column], axis=1) for column in found.T], axis=1)
    return _ordered(found, distances)


def _ordered(found: Indices, distances: Floats, *, by_index: bool = False) -> tuple[Indices, Floats]:
    order = np.argsort(found if by_index else distances, axis=1)
    return np.take_along_axis(found, order, 1), np.take_along_axis(distances, order, 1)


def _among(points: Floats, count: int) -> tuple[Indices, Floats]:
    centred = points - np.median(points[:: len(points) // 16 + 1], axis=0)
    squares = squared_distances(centred, centred)
    np.fill_diagonal(squares, np.inf)
    found = np.argpartition(squares, count - 1, axis=1)[:, :count].copy()
    return found, np.take_along_axis(squares, found, 1)


def _leaves(points: Floats, members: Indices, rng: np.random.Generator) -> Iterator[NDArray[np.intp]]:
    """Halve at the median, so that leaves are small even when the points coincide."""
    if len(members) <= _LEAF:
        yield members
        return
    some = points[rng.choice(members, 32)]
    some = some - some.mean(axis=0)
    direction = some.T @ (some @ (some[0] - some[1]))  # Leans towards where the points spread most.
    order = members[np.argsort(points[members] @ direction)]
    yield from _leaves(points, order[: len(order) // 2], rng)
    yield from _leaves(points, order[len(order) // 2 :], rng)
