"""Keyed random projections of gradients, so that history costs the same memory for any model."""

import hashlib

import numpy as np
import torch

from gradward._core.aggregation.kernels.block import CELL_STEP, SEGMENT, SketchMap
from gradward._core.aggregation.rows import Rows
from gradward._core.arrays import to_device

_SIGNS = 2048  # Few enough to stay in the first-level cache.


class Sketcher:
    """Projects each gradient to `cells` numbers, as a count sketch does.

    Without the key, an attacker cannot aim at the directions that the projection loses.
    """

    def __init__(self, key: bytes, cells: int) -> None:
        self.key, self.cells = key, cells
        self._sketch_map: SketchMap | None = None

    def __call__(self, rows: Rows) -> torch.Tensor:
        sketch_map = self._drawn(sum(-(-block.shape[1] // SEGMENT) for block in rows.blocks), rows.device)
        out = torch.zeros((rows.n, self.cells + SEGMENT), dtype=torch.float64, device=rows.device)
        done = 0  # Pieces end on whole segments, except where a block ends.
        for _, piece in rows.pieces():
            first, done = done, done - (-piece.width // SEGMENT)
            rows.kernels.sketch(piece, SketchMap(sketch_map.signs, sketch_map.places[first:done]), out)
        # Segments that start near the end wrap around.
        for start in range(self.cells, self.cells + SEGMENT, self.cells):
            beyond = out[:, start : start + self.cells]
            out[:, : beyond.shape[1]] += beyond
        return out[:, : self.cells]

    def _drawn(self, segments: int, device: torch.device) -> SketchMap:
        known = self._sketch_map
        if known is None or len(known.places) < segments or known.places.device != device:
            count = _SIGNS + SEGMENT
            drawn = np.frombuffer(hashlib.shake_256(self.key).digest(2 * count + 4 * segments), dtype="<u2")
            places = (
                drawn[count:].reshape(segments, 2)
                % np.array([_SIGNS, self.cells // CELL_STEP])
                * [1, CELL_STEP]
            )
            signs = np.where(drawn[:count] & 1, 1.0, -1.0)
            known = self._sketch_map = SketchMap(to_device(signs, device), to_device(places, device))
        return known
