"""Short, keyed stand-ins for rows, so that history costs the same for any model."""

import hashlib

import numpy as np
import torch

from gradward._aggregation.kernels.block import SEGMENT, Folding
from gradward._aggregation.rows import Rows

_SIGNS = 2048  # Few enough to stay in the first-level cache.
_ALIGN = 8  # Segments start on whole vectors of cells.


class Sketcher:
    """Folds rows into `cells` numbers each. Without the key, nobody can aim at what the fold loses."""

    def __init__(self, key: bytes, cells: int) -> None:
        self.key, self.cells = key, cells
        self._folding: Folding | None = None

    def __call__(self, rows: Rows) -> torch.Tensor:
        firsts = np.cumsum([0, *(-(-block.shape[1] // SEGMENT) for block in rows.blocks)])
        ends = np.cumsum([block.shape[1] for block in rows.blocks])
        folding = self._drawn(int(firsts[-1]), rows.device)
        laps = -(-(self.cells + SEGMENT) // self.cells)
        out = torch.zeros((rows.n, laps * self.cells), dtype=torch.float64, device=rows.device)
        for columns, piece in rows.pieces():
            block = int(np.searchsorted(ends, columns.start, side="right"))
            first = firsts[block] + (columns.start - ends[block] + rows.blocks[block].shape[1]) // SEGMENT
            places = folding.places[first : first - (-piece.width // SEGMENT)]
            rows.kernels.sketch(piece, Folding(folding.signs, places), out)
        return out.view(rows.n, laps, self.cells).sum(1)

    def _drawn(self, segments: int, device: torch.device) -> Folding:
        known = self._folding
        if known is None or len(known.places) < segments or known.places.device != device:
            count = _SIGNS + SEGMENT
            drawn = np.frombuffer(hashlib.shake_256(self.key).digest(2 * count + 4 * segments), dtype="<u2")
            places = (
                drawn[count:].reshape(segments, 2) % np.array([_SIGNS, self.cells // _ALIGN]) * [1, _ALIGN]
            )
            signs = np.where(drawn[:count] & 1, 1.0, -1.0)
            known = self._folding = Folding(
                torch.tensor(signs, device=device), torch.tensor(places, device=device)
            )
        return known
