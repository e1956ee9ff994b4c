"""Embeds samples so coarsely that a trigger hardly shows, and finds each sample's neighbours there."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator

from gradward._data.screening.linalg import Floats, Images, Indices, Labels, Mask, sample_indices, subsample

Groups = dict[int | None, Indices]  # The samples to search, by class. None is a search across classes.

MIN_GROUP = 8  # Fewer samples than this can share something by chance, so they are never called a backdoor.
_NEIGHBOURS = 10
_WIDTH = 40
_ANCHORS = 5000
_BLOCK = 2048


@dataclass(frozen=True)
class Embedding:
    """The samples as short vectors, with how well each one's neighbours agree with its label."""

    points: Floats  # A short vector for each sample.
    labels: Labels
    distinct: Mask  # Labelled, and not a near copy of a classmate. Copies are no further evidence.
    disagreement: Floats  # From 0 to 1: the share of a sample's neighbours with another label.
    classes: dict[int, Indices]  # The distinct samples of each class that is large enough to test.

    @cached_property
    def pool(self) -> Indices:
        return np.flatnonzero(self.distinct)

    @cached_property
    def usual_size(self) -> float:
        return float(np.median([len(group) for group in self.classes.values()]))

    def most_suspicious(self, group: Indices) -> Indices:
        """The part of a class in which relabelled samples are commonest."""
        count = int(np.clip((self.disagreement[group] > 0.85).sum(), min(len(group) // 4, 100), 600))
        return group[np.argsort(-self.disagreement[group], kind="stable")[: max(count, MIN_GROUP)]]

    def without(self, taken: Mask) -> "Embedding":
        left = {label: group[~taken[group]] for label, group in self.classes.items()}
        classes = {label: group for label, group in left.items() if len(group) >= MIN_GROUP}
        return replace(self, distinct=self.distinct & ~taken, classes=classes)


def build_embedding(points: Floats, labels: Labels, rng: Generator) -> Embedding:
    order = np.lexsort((points[:, 0], labels))
    groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    groups = [group for group in groups if labels[group[0]] >= 0]
    distinct = labels >= 0
    anchors = subsample(np.flatnonzero(distinct), _ANCHORS, rng)
    apart = nearest(points, subsample(anchors, 500, rng), anchors, 1 + len(anchors) // 100)[1].max(axis=1)
    for group in groups:
        distinct[_copies(points, group, 0.01 * float(np.median(apart)))] = False
    classes = {
        int(labels[group[0]]): kept for group in groups if len(kept := group[distinct[group]]) >= MIN_GROUP
    }
    disagreement = np.zeros(len(labels), np.float32)
    if classes:
        tested = np.concatenate(list(classes.values()))
        near = nearest(points, tested, subsample(np.flatnonzero(distinct), _ANCHORS, rng), _NEIGHBOURS)[0]
        disagreement[tested] = (labels[near] != labels[tested, None]).mean(axis=1)
    return Embedding(points, labels, distinct, disagreement, classes)


def _copies(points: Floats, group: Indices, limit: float) -> Indices:
    """The near copies in a group. It is sorted along the first axis, so comparing within blocks suffices."""
    found = []
    for start in range(0, len(group), _BLOCK // 2):
        block = group[max(0, start - 128) : start + _BLOCK // 2]
        close = _squared_distances(points[block], points[block]) <= limit
        found.append(block[np.tril(close, -1).any(axis=1)])
    return np.concatenate(found)


def _squared_distances(left: Floats, right: Floats) -> Floats:
    """Unlike `linalg.squared_distances` it saves the pass that clips rounding errors at zero."""
    found: Floats = left @ (-2 * right.T)
    found += np.einsum("ij,ij->i", right, right)
    found += np.einsum("ij,ij->i", left, left)[:, None]
    return found


def nearest(points: Floats, queries: Indices, pool: Indices, count: int) -> tuple[Indices, Floats]:
    """Each query's nearest others in the sorted pool, in no order, and their squared distances."""
    count = max(1, min(count, len(pool) - 1))
    pooled, step = points[pool], max(1, (1 << 21) // len(pool))
    indices, distances = [], []
    for start in range(0, len(queries), step):
        block = queries[start : start + step]
        apart = _squared_distances(points[block], pooled)
        place = np.minimum(np.searchsorted(pool, block), len(pool) - 1)
        itself = np.flatnonzero(pool[place] == block)
        apart[itself, place[itself]] = np.inf
        best = np.argpartition(apart, count - 1, axis=1)[:, :count]
        indices.append(pool[best])
        distances.append(np.take_along_axis(apart, best, axis=1))
    return np.concatenate(indices), np.concatenate(distances)


def principal_axes(rows: Floats, count: int, rng: Generator) -> tuple[Floats, Floats]:
    """The main directions of the rows, as columns, and the mean square along each. Randomised."""
    sketch = rng.standard_normal((rows.shape[1], min(count + 8, *rows.shape)), dtype=np.float32)
    for _ in range(3):
        sketch = np.linalg.qr(rows.T @ (rows @ sketch))[0]
    small = (rows @ sketch).astype(np.float64)
    power, rotation = np.linalg.eigh(small.T @ small / len(rows))
    directions = (sketch @ rotation[:, ::-1][:, :count]).astype(np.float32)
    return directions, np.maximum(power[::-1][:count], 0).astype(np.float32)


def image_points(images: Images, rng: Generator, keep: Mask | None = None) -> Floats:
    """Thumbnails without brightness and contrast, which blending changes."""
    height, width = (_pooling(side) for side in images.shape[1:3])
    parts = []
    for start in range(0, len(images), _BLOCK // 2):
        block = images[start : start + _BLOCK // 2]
        if keep is not None:
            block = block * keep.reshape(images.shape[1:])
        block = block.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        small = (height @ block @ width.T).reshape(len(block), -1)
        small -= small.mean(axis=1, keepdims=True)
        parts.append(small / (small.std(axis=1, keepdims=True) + 4))
    return _project(np.concatenate(parts), rng)


def _pooling(side: int) -> Floats:
    cells = min(side, 14)
    weights = (np.arange(side) * cells // side == np.arange(cells)[:, None]).astype(np.float32)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def table_points(standard: Floats, rng: Generator, keep: Mask | None = None) -> Floats:
    return _project(np.clip(standard if keep is None else standard[:, keep], -3, 3), rng)


def _project(rows: Floats, rng: Generator) -> Floats:
    sample = rows[sample_indices(len(rows), _ANCHORS, rng)]
    centre = sample.mean(axis=0)
    directions, _ = principal_axes(sample - centre, _WIDTH, rng)
    return np.asarray(rows @ directions - centre @ directions, np.float32)
