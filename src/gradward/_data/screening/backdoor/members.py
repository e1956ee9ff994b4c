"""Once a backdoor is certain: which samples are in it."""

from dataclasses import replace

import numpy as np

from gradward._data.screening.backdoor.looks import FEWEST, Floats, Indices, Looks, some
from gradward._data.screening.backdoor.verdict import Evidence
from gradward._data.screening.backdoor.views import Whitened


def sharpened(found: Evidence, views: list[Whitened], looks: Looks, rng: np.random.Generator) -> Evidence:
    """Scores a faint trigger in all views together, since each misses it in different samples."""
    if not found.relabelled or found.mark.exact or found.blur <= 0.02:
        return found
    own = looks.labels >= 0 if found.mark.label is None else looks.labels == found.mark.label
    scored = np.union1d(np.flatnonzero(own), some(np.flatnonzero(looks.distinct & ~own), 3000, rng))
    for _ in range(2):
        members = members_of(found, looks)
        if len(members := some(members[looks.distinct[members]], 1000, rng)) < FEWEST:
            break
        columns = np.stack([_held_out(view, members, scored) for view in views], axis=1).astype(np.float64)
        unmarked = columns[found.mark.scores[scored] <= 0.5]
        marked = columns[np.searchsorted(scored, members)]
        centre = np.median(unmarked, axis=0)
        shift = np.median(marked, axis=0) - centre
        spread = np.atleast_2d(np.cov(unmarked, rowvar=False) + np.cov(marked, rowvar=False) / 4)
        weights = np.linalg.lstsq(spread, shift, rcond=None)[0]
        if not shift @ weights > 0:
            break
        scores = np.full(len(own), np.nan, np.float32)
        scores[scored] = (columns - centre) @ weights / (shift @ weights)
        found = replace(found, mark=replace(found.mark, scores=scores))
    return found


def _held_out(view: Whitened, members: Indices, scored: Indices) -> Floats:
    rows = view(members)
    total = rows.sum(axis=0)
    scores = view.along(total[:, None], scored)[:, 0] / len(members)
    own = np.einsum("ij,ij->i", rows, rows)
    scores[np.searchsorted(scored, members)] = (rows @ total - own) / (len(members) - 1)
    return np.asarray(scores, np.float32)


def members_of(found: Evidence, looks: Looks) -> Indices:
    """Copies count too. Near the border, and where the mark also occurs naturally, looks decide."""
    scores, label = found.mark.scores, found.mark.label
    own = looks.labels >= 0 if label is None else looks.labels == label
    border = np.full(len(scores), 0.5)
    if found.relabelled and found.agreement < 0.35 * found.usual:
        lowest = 0.35 if label is None or found.mark.exact else _clear_of_other_classes(found, looks)
        border = 0.62 - (0.62 - lowest) * looks.strange.astype(np.float64) ** 2
        if found.purity < 0.8:
            border = np.where(looks.strange < 0.5, np.inf, np.maximum(border, 0.5))
        border[~looks.distinct] = 0.5
    return np.flatnonzero(own & (scores > border))


def _clear_of_other_classes(found: Evidence, looks: Looks) -> float:
    """The score that the class's odd but innocent samples would pass only once for every 50 members."""
    own = looks.labels == found.mark.label
    others = found.mark.scores[looks.distinct & ~own]
    innocent = max(float((looks.strange[own & (found.mark.scores <= 0.5)] ** 4).sum()), 1)
    allowed = min(len(found.members) / 50 / innocent, 0.01)
    return float(np.clip(np.nanquantile(others, 1 - allowed), 0.2, 0.45))
