"""The spectral search: directions along which part of a class stands apart from all other samples.

It works on whitened views, in which natural variation is small, so that what was added stands out.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from gradward._data.screening.backdoor.embedding import MIN_GROUP, Embedding, Groups, principal_axes
from gradward._data.screening.backdoor.evidence import Candidate, leaves_a_class
from gradward._data.screening.linalg import Floats, Images, Indices, Mask, blocks, sample_indices, subsample

# Gives rows on demand, since all of a large set as floats would not fit in memory.
RowReader = Callable[[Indices], Floats]

_FLOATS_AT_ONCE = 40_000_000
_OPPONENT_COLOURS = np.array([[0.3, 0.59, 0.11], [0.7, -0.7, 0], [-0.35, -0.35, 0.7]], np.float32)

_ROUNDS = 8
_SEEDS = 4
_KEPT = 3


class WhitenedView:
    """The samples as rows with about unit variance in every direction, over all classes together.

    A trigger adds variance only along itself, which leaves the best direction for finding it as it would be
    after whitening by the clean classes alone. So one whitening serves every class. Wide rows are whitened a
    block of columns at a time, and then along the main directions that remain.
    """

    def __init__(self, read: RowReader, pool: Indices, floor: float, rng: Generator) -> None:
        self._read = read
        self.width = read(pool[:1]).shape[1]
        rows = self._rows(subsample(pool, min(20_000, _FLOATS_AT_ONCE // self.width), rng))
        self._centre = rows.mean(axis=0)
        rows -= self._centre
        size = int(np.clip(len(rows) // 6, 16, 1024 if self.width <= 1024 else 192))
        edges = np.linspace(0, self.width, -(-self.width // size) + 1).astype(int)
        self._blocks = [
            (block, _inverse_root(rows[:, block], floor)) for block in map(slice, edges, edges[1:])
        ]
        self._main = self._shrink = np.zeros((self.width, 0), np.float32)
        if len(self._blocks) > 1:
            self._by_blocks(rows)
            self._main, power = principal_axes(rows, min(128, max(1, len(rows) // 8)), rng)
            # Only down to the directions that are left: any lower, and a trigger would drown in their noise.
            level = max(float(power[-1]), 1.0)
            self._shrink = self._main * (1 - np.sqrt(level / np.maximum(power, level)))

    def __call__(self, indices: Indices) -> Floats:
        rows = self._rows(indices)
        rows -= self._centre
        self._by_blocks(rows)
        for start in range(0, len(rows) if self._main.size else 0, 512):
            rows[start : start + 512] -= rows[start : start + 512] @ self._main @ self._shrink.T
        return rows

    def along(self, directions: Floats, indices: Indices) -> Floats:
        """`self(indices) @ directions`, without whitening the rows."""
        weights = directions - self._main @ (self._shrink.T @ directions)
        for block, root in self._blocks:
            weights[block] = root @ weights[block]
        return np.concatenate([(self._read(part) - self._centre) @ weights for part in self._parts(indices)])

    def _parts(self, indices: Indices) -> list[Indices]:
        return np.array_split(indices, 1 + len(indices) * self.width // 200_000)

    def _rows(self, indices: Indices) -> Floats:
        rows, start = np.empty((len(indices), self.width), np.float32), 0
        for part in self._parts(indices):
            rows[start : start + len(part)] = self._read(part)
            start += len(part)
        return rows

    def _by_blocks(self, rows: Floats) -> None:
        for block, root in self._blocks:
            rows[:, block] = rows[:, block] @ root


def _inverse_root(rows: Floats, floor: float) -> Floats:
    power, rotation = np.linalg.eigh((rows.T @ rows).astype(np.float64) / len(rows))
    return np.asarray(rotation / np.sqrt(np.maximum(power, 0) + floor + 1e-6 * power[-1]), np.float32)


def _in_tiles(planes: NDArray[np.uint8] | Floats) -> Floats:
    """(n, channels, height, width) as rows in which a run of columns is a compact piece of the picture."""
    count, _, height, width = planes.shape
    corners = np.ndindex(-(-height // 8), -(-width // 8))
    tiles = [planes[:, :, 8 * row : 8 * row + 8, 8 * column : 8 * column + 8] for row, column in corners]
    return np.concatenate([tile.reshape(count, -1) for tile in tiles], axis=1, dtype=np.float32)


def raw_pixels(images: Images) -> RowReader:
    return lambda indices: _in_tiles(images[indices].transpose(0, 3, 1, 2))


def high_pass(images: Images) -> RowReader:
    """Each pixel's difference from its surroundings, over how rough they are.

    A faint trigger drowns in edges and texture, but shows wherever the picture is smooth. Hue is smoother
    than brightness, so the two are kept apart.
    """
    down, across = (_blurring(side) for side in images.shape[1:3])

    def blurred(planes: Floats) -> Floats:
        return down @ (planes.reshape(-1, len(across)) @ across.T).reshape(planes.shape)

    def read(indices: Indices) -> Floats:
        planes = images[indices].transpose(0, 3, 1, 2).astype(np.float32, order="C")
        if planes.shape[1] == 3:
            planes = (_OPPONENT_COLOURS @ planes.reshape(len(planes), 3, -1)).reshape(planes.shape)
        planes -= blurred(planes)
        planes /= blurred(np.abs(planes)) + 0.5
        return _in_tiles(planes)

    return read


def _blurring(side: int) -> Floats:
    near = np.abs(np.subtract.outer(np.arange(side), np.arange(side))) <= 1
    return np.asarray(near / near.sum(axis=1, keepdims=True), np.float32)


def standardised(table: Floats, rng: Generator) -> Floats:
    """Columns in units of their spread, which neither a trigger nor one extreme value can inflate."""
    sample = table[sample_indices(len(table), 10_000, rng)].astype(np.float64)
    low, centre, high = np.quantile(sample, [0.1, 0.5, 0.9], axis=0)
    spread = np.maximum(
        (high - low) / 2.56, np.clip(sample, *np.quantile(sample, [0.002, 0.998], axis=0)).std(axis=0) / 2
    )
    spread = np.where(spread > 0, spread, np.maximum(np.abs(sample - centre).max(axis=0) / 10, 1e-30))
    standard = np.empty(table.shape, np.float32)
    for block in blocks(len(table), 4096):
        standard[block] = np.clip((table[block] - centre) / spread, -12, 12)
    return standard


def search_directions(
    view: WhitenedView, embedding: Embedding, groups: Groups, rng: Generator, *, conclusive: bool
) -> Iterator[Candidate]:
    """Proposes the mean direction of each cluster that is common in one group and rare elsewhere."""
    most = min(8000, _FLOATS_AT_ONCE // view.width)
    pool = embedding.pool
    reference = subsample(pool, 1000, rng)
    ordinary = view(reference)
    found = []
    for label, group in groups.items():
        chosen = _suspicious_sample(group, embedding, most, rng)
        rows = view(chosen)
        members, scores = _two_means(rows, _seeds(rows, embedding.disagreement[chosen], rng))
        for column in _best_clusters(members, scores):
            inside = members[:, column]
            direction, held_out = rows[inside].mean(axis=0), scores[inside, column]
            # Scoring every sample for each of thousands of classes would take quadratic time.
            along = ordinary @ direction
            seen = (along > (np.median(held_out) + np.median(along)) / 2).sum()
            few_elsewhere = (seen - 3) * len(pool) / len(reference) <= 6 * inside.sum()
            if few_elsewhere and leaves_a_class(inside.sum(), len(group) - inside.sum(), embedding):
                found.append((label, chosen[inside], held_out, direction))
    everyone = np.arange(len(embedding.labels))
    for start in range(0, len(found), 64):
        batch = found[start : start + 64]
        along = view.along(np.stack([direction for *_, direction in batch], axis=1), everyone)
        for (label, indices, held_out, _), everywhere in zip(batch, along.T, strict=True):
            everywhere[indices] = held_out
            centre = np.median(everywhere[:: 1 + len(everywhere) // 4000])
            if (level := np.median(held_out) - centre) > 0:
                yield Candidate(label, (everywhere - centre) / level, conclusive)


def _suspicious_sample(group: Indices, embedding: Embedding, most: int, rng: Generator) -> Indices:
    if len(group) <= most:
        return group
    ranked = group[np.argsort(-embedding.disagreement[group], kind="stable")]
    return np.concatenate([ranked[: most // 2], subsample(ranked[most // 2 :], most // 2, rng)])


def _seeds(rows: Floats, disagreement: Floats, rng: Generator) -> Floats:
    """First guesses at the members, as weights with a column for each guess."""
    # At unit length one extreme sample cannot make a direction of its own.
    length = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None] + 1e-6
    suspects = np.argsort(-disagreement, kind="stable")[: max(MIN_GROUP, min(len(rows) // 3, 600))]
    guesses = [disagreement[:, None] ** 4 / length]
    for part in (np.arange(len(rows))[:: 1 + len(rows) // 3000], suspects):
        unit = rows[part] / length[part]
        along = unit @ principal_axes(unit, _SEEDS, rng)[0]
        along *= np.sign((along**3).sum(axis=0))
        guess = np.zeros((len(rows), along.shape[1]), np.float32)
        guess[part] = np.maximum(along, 0) ** 2 / length[part]
        guesses.append(guess)
    return np.concatenate(guesses, axis=1)


def _two_means(rows: Floats, weights: Floats) -> tuple[Mask, Floats]:
    """Two-means along a line: score by likeness to the members, and keep what is nearer to them than to 0.

    A sample's own part in the members' mean is left out of its score. With more columns than members, any
    set at all would otherwise look like a cluster.
    """
    own = np.einsum("ij,ij->i", rows, rows)[:, None]
    for _ in range(_ROUNDS):
        scores = rows @ (rows.T @ weights) - own * weights
        scores /= np.maximum(weights.sum(axis=0) - weights, 1e-12)
        ceiling = np.partition(scores, -MIN_GROUP // 2, axis=0)[-MIN_GROUP // 2]
        positive = np.clip(scores, 0, np.maximum(ceiling, 0))
        level = (weights * positive**2).sum(axis=0) / np.maximum((weights * positive).sum(axis=0), 1e-12)
        members = scores > level / 2
        if np.array_equal(members, weights):
            break
        weights = members.astype(np.float32)
    members = weights > 0
    scores = (rows @ (rows.T @ weights) - own * weights) / np.maximum(weights.sum(axis=0) - weights, 1)
    return members, scores


def _best_clusters(members: Mask, scores: Floats) -> list[int]:
    """The guesses that ended as different sets, the most clearly separate first."""
    merit = {}
    for column in np.flatnonzero(members.sum(axis=0) >= MIN_GROUP).tolist():
        inside = members[:, column]
        if (level := np.median(scores[inside, column])) > 0:
            between = np.abs(scores[:, column] / level - 0.5) < 0.2
            merit[column] = (between.sum() + 1) / inside.sum()
    kept: list[int] = []
    for column in sorted(merit, key=merit.__getitem__):
        ours, theirs = members[:, [column]], members[:, kept]
        if ((ours & theirs).sum(axis=0) < 0.7 * (ours | theirs).sum(axis=0)).all():
            kept.append(column)
    return kept[:_KEPT]
