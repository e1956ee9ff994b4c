"""Array helpers for screening: blocks, subsamples, robust scaling, PCA and nearest neighbours."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.special import rel_entr

Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.signedinteger[Any]]
Mask = NDArray[np.bool_]
Images = NDArray[np.uint8]
Labels = NDArray[np.int64]

_MAX_SCALED = 1e4  # In spreads. Farther values are cut to this, so that float32 squares stay finite.

_LEAF = 600
_TREES = 6


def blocks(n: int, size: int = 2048) -> Iterator[slice]:
    return (slice(start, min(start + size, n)) for start in range(0, n, size))


def blockwise(function: Callable[[Any], Floats], rows: NDArray[Any]) -> Floats:
    """`function(rows)` as float32, without its temporaries ever being as large as the whole."""
    size = int(np.clip(2**20 // max(rows[0].size, 1), 1, 2048))
    result = np.empty((len(rows), *function(rows[:1]).shape[1:]), np.float32)
    for block in blocks(len(rows), size):
        result[block] = function(rows[block])
    return result


def subsample(indices: Indices, most: int, rng: Generator) -> Indices:
    """All of the indices, or `most` of them at random, sorted."""
    return indices if len(indices) <= most else np.sort(rng.choice(indices, most, replace=False))


def sample_indices(n: int, most: int, rng: Generator) -> Indices:
    return subsample(np.arange(n), most, rng)


def bernoulli_kl(share: float, expected: float) -> float:
    """The evidence, in nats for each sample, that an observed share is not the expected one."""
    divergence: float = rel_entr([share, 1 - share], [expected, 1 - expected]).sum()
    return divergence


def squared_distances(left: Floats, right: Floats) -> Floats:
    squares: Floats = left @ (-2 * right.T)
    squares += np.einsum("ij,ij->i", left, left)[:, None]
    squares += np.einsum("ij,ij->i", right, right)
    return np.maximum(squares, 0, out=squares)


def robust_scale(
    table: Floats, rng: Generator, *, one_unit: bool = False, least: Sequence[float] = ()
) -> Floats:
    """Each column less its median, over a spread that a few extreme values cannot inflate.

    With `one_unit` the columns keep their relative sizes, as a model's features should. `least` holds each
    column's smallest spread, where it is known what difference is too small to matter.
    """
    most = max(500, min(10_000, 2**22 // table.shape[1]))
    some = table[sample_indices(len(table), most, rng)].astype(np.float64)
    centre = np.median(some, axis=0)
    spread = np.quantile(np.abs(some - centre), 0.9, axis=0, method="lower") / 1.645
    if least:
        spread = np.maximum(spread, least)
    # A column that is nearly always the same, such as a rare category, is measured by its whole range.
    spread = np.where(spread > 0, spread, table.max(axis=0).astype(np.float64) - table.min(axis=0))
    if one_unit:
        spread = np.sqrt(np.mean(spread**2))
    spread = np.where(spread > 0, spread, 1)
    return blockwise(lambda rows: np.clip((rows - centre) / spread, -_MAX_SCALED, _MAX_SCALED), table)


@dataclass(frozen=True)
class PCA:
    """The principal axes of some rows, by a randomised method where the rows are wide."""

    centre: Floats
    directions: Floats  # (d, k) and orthonormal, widest first.
    variances: Floats

    @classmethod
    def of(cls, rows: Floats, most: int, rng: Generator) -> "PCA":
        centre = rows.mean(axis=0)
        centred = rows - centre
        basis = np.eye(rows.shape[1], dtype=np.float32) if rows.shape[1] <= 2 * most else None
        if basis is None:
            basis = rng.standard_normal((rows.shape[1], most + 10), np.float32)
            for _ in range(3):
                basis = np.linalg.qr(centred.T @ (centred @ basis))[0]
        reduced = (centred @ basis).astype(np.float64)
        variances, rotation = np.linalg.eigh(reduced.T @ reduced / len(rows))
        directions = (basis @ rotation[:, ::-1][:, :most]).astype(np.float32)
        return cls(centre, directions, np.maximum(variances[::-1][:most], 0))

    def transform(self, rows: Floats) -> Floats:
        return (rows - self.centre) @ self.directions


def pca_reduce(
    rows: NDArray[Any], most: int, rng: Generator, describe: Callable[[Any], Floats] = np.asarray
) -> Floats:
    """`describe(rows)` along its `most` principal axes."""
    width = describe(rows[:1]).shape[1]
    if width <= most:
        return blockwise(describe, rows)
    some = sample_indices(len(rows), max(500, min(5000, 2**24 // width)), rng)
    axes = PCA.of(blockwise(describe, rows[some]), most, rng)
    return blockwise(lambda block: axes.transform(describe(block)), rows)


def nearest_neighbours(points: Floats, count: int, rng: Generator) -> tuple[Indices, Floats]:
    """For each point, up to `count` others and their distances, nearest first.

    Exact for a few thousand points. Beyond that, the best found in the leaves of several random trees,
    which seldom part two points that are much closer than the rest.
    """
    n = len(points)
    count = min(count, n - 1)
    indices = np.arange(n)
    if n <= _LEAF * _TREES:
        found, squares = _exact_neighbours(points, count)
    else:
        found, squares = np.empty((n, _TREES, count), np.intp), np.empty((n, _TREES, count), np.float32)
        for tree in range(_TREES):
            for leaf in _leaves(points, indices, rng):
                within, squares[leaf, tree] = _exact_neighbours(points[leaf], count)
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


def _exact_neighbours(points: Floats, count: int) -> tuple[Indices, Floats]:
    centred = points - np.median(points[:: len(points) // 16 + 1], axis=0)
    squares = squared_distances(centred, centred)
    np.fill_diagonal(squares, np.inf)
    found = np.argpartition(squares, count - 1, axis=1)[:, :count].copy()
    return found, np.take_along_axis(squares, found, 1)


def _leaves(points: Floats, members: Indices, rng: Generator) -> Iterator[NDArray[np.intp]]:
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
