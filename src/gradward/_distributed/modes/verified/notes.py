"""The numbers that ride on a step's first sum. In a plain sum, one rank could write into another's place."""

from collections import Counter

import numpy as np

from gradward._core.arrays import Floats
from gradward._core.guard import readings
from gradward._core.guard.monitor import MOMENTS
from gradward._core.guard.step import MARKS
from gradward._distributed.modes.verified.lies import Lie
from gradward._distributed.modes.verified.session import Session

_STATE = "the guard's state, unless pardon() or load_state_dict() was not called alike on every rank"
_MOST = 1e100


def pooled(parts: Floats, session: Session) -> Floats:
    """The sum of `parts`, as among honest ranks. They are laid out by `take_look` and `Monitor.errand`."""
    n, ranks = session.n, np.arange(session.n)
    edges = parts.shape[1] - np.cumsum([MOMENTS, n * readings.COLUMNS, n, MARKS])[::-1]
    products, marks, scales, lines, moments = np.split(parts, edges, axis=1)

    held = [each.tobytes() for each in marks]
    ((usual, votes),) = Counter(held).most_common(1)
    if votes < n:
        if 2 * votes <= n:  # No liar can bring that about. The guard refuses such marks by itself.
            marks = np.stack([ranks, ranks**2, 0 * ranks], axis=1).astype(np.float64)
        else:
            session.refuse(Lie(_STATE, tuple(rank for rank in range(n) if held[rank] != usual)))

    own_lines = lines.reshape(n, n, readings.COLUMNS)[ranks, ranks]
    own_lines[:, readings.METADATA] = _bounded(own_lines[:, readings.METADATA])
    return np.concatenate(
        [
            np.sort(products, axis=0)[(n - 1) // 2],  # Every rank has them whole. NaN sorts last.
            marks.sum(0),
            _bounded(np.diagonal(scales)),  # So that nobody can claim to have run out of data.
            own_lines.flatten(),
            np.clip(np.nan_to_num(moments), -_MOST, _MOST).sum(0),
        ]
    )


def _bounded(values: Floats) -> Floats:
    bounded: Floats = np.clip(np.nan_to_num(values), 0, _MOST)
    return bounded
