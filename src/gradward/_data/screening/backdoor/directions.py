"""The spectral and clustering search: directions along which part of a class stands off from all else."""

from collections.abc import Iterator

import numpy as np

from gradward._data.screening.backdoor.looks import FEWEST, Floats, Indices, Looks, Mask, axes, some
from gradward._data.screening.backdoor.verdict import Mark, leaves_a_class
from gradward._data.screening.backdoor.views import FLOATS_AT_ONCE, Whitened

_ROUNDS = 8
_SEEDS = 4
_KEPT = 3


def marks_along_directions(
    view: Whitened,
    looks: Looks,
    groups: dict[int | None, Indices],
    rng: np.random.Generator,
    *,
    telling: bool,
) -> Iterator[Mark]:
    most = min(8000, FLOATS_AT_ONCE // view.width)
    pool = np.flatnonzero(looks.distinct)
    reference = some(pool, 1000, rng)
    ordinary = view(reference)
    found = []
    for label, group in groups.items():
        chosen = _favouring_strange(group, looks, most, rng)
        rows = view(chosen)
        members, scores = _settle(rows, _seeds(rows, looks.strange[chosen], rng))
        for column in _best(members, scores):
            inside = members[:, column]
            direction, held_out = rows[inside].mean(axis=0), scores[inside, column]
            # Scoring every sample for each of thousands of classes would take quadratic time.
            along = ordinary @ direction
            seen = (along > (np.median(held_out) + np.median(along)) / 2).sum()
            few_elsewhere = (seen - 3) * len(pool) / len(reference) <= 6 * inside.sum()
            if few_elsewhere and leaves_a_class(inside.sum(), len(group) - inside.sum(), looks):
                found.append((label, chosen[inside], held_out, direction))
    everyone = np.arange(len(looks.labels))
    for start in range(0, len(found), 64):
        batch = found[start : start + 64]
        along = view.along(np.stack([direction for *_, direction in batch], axis=1), everyone)
        for (label, indices, held_out, _), everywhere in zip(batch, along.T, strict=True):
            everywhere[indices] = held_out
            centre = np.median(everywhere[:: 1 + len(everywhere) // 4000])
            if (level := np.median(held_out) - centre) > 0:
                yield Mark(label, (everywhere - centre) / level, telling)


def _favouring_strange(group: Indices, looks: Looks, most: int, rng: np.random.Generator) -> Indices:
    if len(group) <= most:
        return group
    ranked = group[np.argsort(-looks.strange[group], kind="stable")]
    return np.concatenate([ranked[: most // 2], some(ranked[most // 2 :], most // 2, rng)])


def _seeds(rows: Floats, strange: Floats, rng: np.random.Generator) -> Floats:
    """First guesses at the members, as weights with a column for each guess."""
    # At unit length one wild sample cannot make a direction of its own.
    length = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None] + 1e-6
    suspects = np.argsort(-strange, kind="stable")[: max(FEWEST, min(len(rows) // 3, 600))]
    guesses = [strange[:, None] ** 4 / length]
    for part in (np.arange(len(rows))[:: 1 + len(rows) // 3000], suspects):
        unit = rows[part] / length[part]
        along = unit @ axes(unit, _SEEDS, rng)[0]
        along *= np.sign((along**3).sum(axis=0))
        guess = np.zeros((len(rows), along.shape[1]), np.float32)
        guess[part] = np.maximum(along, 0) ** 2 / length[part]
        guesses.append(guess)
    return np.concatenate(guesses, axis=1)


def _settle(rows: Floats, weights: Floats) -> tuple[Mask, Floats]:
    """Two-means along a line: score by likeness to the members, and keep what is nearer to them than to 0.

    A sample's own part in the members' mean is left out of its score. With more columns than members, any
    set at all would otherwise look like a cluster.
    """
    own = np.einsum("ij,ij->i", rows, rows)[:, None]
    for _ in range(_ROUNDS):
        scores = rows @ (rows.T @ weights) - own * weights
        scores /= np.maximum(weights.sum(axis=0) - weights, 1e-12)
        ceiling = np.partition(scores, -FEWEST // 2, axis=0)[-FEWEST // 2]
        positive = np.clip(scores, 0, np.maximum(ceiling, 0))
        level = (weights * positive**2).sum(axis=0) / np.maximum((weights * positive).sum(axis=0), 1e-12)
        members = scores > level / 2
        if np.array_equal(members, weights):
            break
        weights = members.astype(np.float32)
    members = weights > 0
    scores = (rows @ (rows.T @ weights) - own * weights) / np.maximum(weights.sum(axis=0) - weights, 1)
    return members, scores


def _best(members: Mask, scores: Floats) -> list[int]:
    """The guesses that ended as different sets, the most clearly separate first."""
    merit = {}
    for column in np.flatnonzero(members.sum(axis=0) >= FEWEST).tolist():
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
