"""A few numbers by which a worker knows a gradient again, though its last bits differ."""

import functools
import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gradward._server.masking.fixed_point import BLOCK, Values

Sketch = NDArray[np.float64]

CELLS = 32
_NEAR = 1e-3  # As a share of the length. Another order of the samples changes about 1e-6 of it.
_STRIDE = 12_345  # Odd, so that the signs of blocks repeat only after `BLOCK` of them.


def sketch_of(parts: Sequence[Values]) -> Sketch:
    """A count sketch, which keeps distances to within about a third."""
    cells, shift = np.zeros(CELLS), 0
    for part in parts:
        for start in range(0, len(part), BLOCK):
            block, shift = part[start : start + BLOCK], (shift + _STRIDE) % BLOCK
            signed = block * _signs()[shift : shift + len(block)]
            whole = len(signed) - len(signed) % CELLS
            cells += signed[:whole].reshape(-1, CELLS).sum(0, dtype=np.float64)
            cells[: len(signed) - whole] += signed[whole:]
    return cells


def near(sketches: Sketch, sketch: Sketch) -> NDArray[np.intp]:
    """The lines of `sketches` that are all but the same as `sketch`."""
    return np.flatnonzero(np.abs(sketches - sketch).max(1) <= _NEAR * np.abs(sketch).max())


@functools.cache
def _signs() -> NDArray[np.float32]:
    stream = hashlib.shake_256(b"gradward mask sketch 1").digest(2 * BLOCK // 8)
    return 2 * np.unpackbits(np.frombuffer(stream, np.uint8)).astype(np.float32) - 1
