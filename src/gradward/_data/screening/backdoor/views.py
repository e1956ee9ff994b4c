"""Ways to see the samples in which what varies naturally is small, so that what was added stands out."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gradward._data.screening.backdoor.looks import Floats, Indices, axes, some

Reader = Callable[[Indices], Floats]  # Rows on demand: all of a large set as floats would not fit in memory.

FLOATS_AT_ONCE = 40_000_000
_OPPONENTS = np.array([[0.3, 0.59, 0.11], [0.7, -0.7, 0], [-0.35, -0.35, 0.7]], np.float32)


class Whitened:
    """Rows with about unit variance in every direction, over all classes together.

    A trigger adds variance only along itself, which leaves the best direction for finding it as it would be
    after whitening by the clean classes alone. So one whitening serves every class. Wide rows are whitened a
    block of columns at a time, and then along the main directions that remain.
    """

    def __init__(self, read: Reader, pool: Indices, floor: float, rng: np.random.Generator) -> None:
        self._read = read
        self.width = read(pool[:1]).shape[1]
        rows = self._rows(some(pool, min(20_000, FLOATS_AT_ONCE // self.width), rng))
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
            self._main, power = axes(rows, min(128, max(1, len(rows) // 8)), rng)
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
    power, turn = np.linalg.eigh((rows.T @ rows).astype(np.float64) / len(rows))
    return np.asarray(turn / np.sqrt(np.maximum(power, 0) + floor + 1e-6 * power[-1]), np.float32)


def _in_tiles(planes: NDArray[np.uint8] | Floats) -> Floats:
    """(n, channels, height, width) as rows in which a run of columns is a compact piece of the picture."""
    count, _, height, width = planes.shape
    corners = np.ndindex(-(-height // 8), -(-width // 8))
    tiles = [planes[:, :, 8 * row : 8 * row + 8, 8 * column : 8 * column + 8] for row, column in corners]
    return np.concatenate([tile.reshape(count, -1) for tile in tiles], axis=1, dtype=np.float32)


def pixels(images: NDArray[np.uint8]) -> Reader:
    return lambda indices: _in_tiles(images[indices].transpose(0, 3, 1, 2))


def grain(images: NDArray[np.uint8]) -> Reader:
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
            planes = (_OPPONENTS @ planes.reshape(len(planes), 3, -1)).reshape(planes.shape)
        planes -= blurred(planes)
        planes /= blurred(np.abs(planes)) + 0.5
        return _in_tiles(planes)

    return read


def _blurring(side: int) -> Floats:
    near = np.abs(np.subtract.outer(np.arange(side), np.arange(side))) <= 1
    return np.asarray(near / near.sum(axis=1, keepdims=True), np.float32)


def standardised(table: Floats, rng: np.random.Generator) -> Floats:
    """Columns in units of their spread, which neither a trigger nor one wild value can inflate."""
    sample = table[some(np.arange(len(table)), 10_000, rng)].astype(np.float64)
    low, centre, high = np.quantile(sample, [0.1, 0.5, 0.9], axis=0)
    spread = np.maximum(
        (high - low) / 2.56, np.clip(sample, *np.quantile(sample, [0.002, 0.998], axis=0)).std(axis=0) / 2
    )
    spread = np.where(spread > 0, spread, np.maximum(np.abs(sample - centre).max(axis=0) / 10, 1e-30))
    standard = np.empty(table.shape, np.float32)
    for start in range(0, len(table), 4096):
        standard[start : start + 4096] = np.clip((table[start : start + 4096] - centre) / spread, -12, 12)
    return standard
