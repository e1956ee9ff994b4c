"""Tells a trigger from a natural sub-cluster, from flipped labels and from duplicates.

All four make some samples of a class alike. Only a trigger is carried by samples that are otherwise
unrelated, and is missing from the samples that look most like them.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import rel_entr

from gradward._data.screening.backdoor.embedding import (
    MIN_GROUP,
    Embedding,
    Floats,
    Indices,
    Mask,
    nearest,
    subsample,
)

Ablation = Callable[[Embedding, Indices], Iterable[tuple[Floats, bool]]]  # See `without_trigger`.

_QUERIES = 150
_NEAR = 5
_NATS = 30  # A search tries some millions of marks, which is 15 nats.


@dataclass(frozen=True)
class Candidate:
    """Something that a search found in part of a class: a direction, exact values or a patch."""

    label: int | None  # None for a mark across all classes.
    scores: Floats  # For every sample: near 1 with the mark, and near 0 without.
    telling: bool  # Whether being separate is evidence enough, where the labels look right.
    exact: bool = False  # Whether the scores count matches, and so cannot be sharpened.
    pattern: Floats | None = None


@dataclass(frozen=True)
class Evidence:
    mark: Candidate
    members: Indices
    purity: float  # The share of all carriers that are in the class.
    blur: float  # Samples halfway between carrying the mark and not, for each member.
    clump: float = 1.0  # How far the members' neighbours are members too: 0 at chance, and at most 1.
    agreement: float = 1.0  # The share of the members' unmarked neighbours that bear the same label.
    usual: float = 1.0  # The same share for the rest of the class.
    relabelled: bool = False


def leaves_a_class(members: int, rest: int, looks: Embedding) -> bool:
    """Poison swells a class. If little is left without the carriers, they are simply what the class is."""
    return members >= MIN_GROUP and rest >= max(2, min(members, 0.3 * looks.usual_size))


def evaluate(
    mark: Candidate, looks: Embedding, second_look: Ablation, rng: np.random.Generator
) -> Evidence | None:
    """The evidence that the mark is a trigger, if it suffices."""
    carries = (mark.scores > 0.5) & looks.distinct
    own = looks.distinct if mark.label is None else looks.distinct & (looks.labels == mark.label)
    members, rest = np.flatnonzero(carries & own), np.flatnonzero(own & ~carries)
    if not leaves_a_class(len(members), len(rest), looks) or carries.sum() > 0.4 * looks.distinct.sum():
        return None
    blur = (own & (np.abs(mark.scores - 0.5) < 0.2)).sum() / len(members)
    found = Evidence(mark, members, len(members) / carries.sum(), blur)
    if blur > (0.3 if mark.label is None else 0.9) or found.purity < (0.3 if blur < 0.25 else 0.6):
        return None
    separate = blur <= 0.12 and found.purity >= 0.9
    if separate or looks.strange[members].mean() > looks.strange[rest].mean():
        found = _compare_neighbours(found, looks.points, looks, carries, rest, rng)
    if found.relabelled or (separate and mark.telling and _scattered(found)):
        return found
    if blur > 0.5 or found.purity < 0.8:
        return None
    for points, stamped in second_look(looks, members):
        found = _compare_neighbours(found, points, looks, carries, rest, rng)
        if found.relabelled or (stamped and separate and mark.telling and _scattered(found)):
            return found
    return None


def _scattered(found: Evidence) -> bool:
    enough = len(found.members) >= 2 * MIN_GROUP and found.purity >= 0.96
    return found.mark.label is not None and enough and found.clump <= 0.25


def _compare_neighbours(
    found: Evidence, points: Floats, looks: Embedding, carries: Mask, rest: Indices, rng: np.random.Generator
) -> Evidence:
    labels, count = looks.labels, len(found.members)
    asked, peers = subsample(found.members, _QUERIES, rng), subsample(rest, _QUERIES, rng)
    near = nearest(points, asked, np.flatnonzero(looks.distinct), min(_NEAR, count // 3))[0]
    chance = count / (count + len(rest)) * (labels[near] == labels[asked, None]).mean()
    both = np.concatenate([asked, peers])
    alike = nearest(points, both, np.flatnonzero(looks.distinct & ~carries), _NEAR)[0]
    ours, theirs = np.split((labels[alike] == labels[both, None]).mean(axis=1), [len(asked)])
    clump = (carries[near].mean() - chance) / (1 - chance)
    found = replace(found, clump=clump, agreement=ours.mean(), usual=theirs.mean())
    doubt = np.sqrt(max(theirs.var(), 0.02) * (1 / len(asked) + 1 / len(peers)))
    return replace(found, relabelled=_relabelled(found, doubt, len(looks.classes)))


def _relabelled(found: Evidence, doubt: float, classes: int) -> bool:
    """Whether the mark, and not their looks, explains the members' label. `doubt` is a standard error."""
    expected = np.clip(found.agreement, 1 / max(classes, 2), 0.99)
    carriers = len(found.members) / found.purity
    surprise = carriers * rel_entr([found.purity, 1 - found.purity], [expected, 1 - expected]).sum()
    # A mark that is blurred, or common elsewhere, has only the labels to speak for it.
    weak = found.mark.label is None or found.purity < 0.8 or found.blur > 0.25
    # Where thumbnails hardly tell the classes apart, a mark on wholly unrelated samples needs less of them.
    plain = found.purity >= 0.95 and found.clump <= 0.1
    return bool(
        found.clump <= (0.3 if weak else 0.5)
        and found.agreement <= (0.35 if weak else 0.6) * found.usual
        and found.usual - found.agreement >= (2 if plain else 4) * doubt
        and found.purity >= expected + 0.2
        and surprise >= (_NATS if weak else _NATS / 2)
    )


def ablate_trigger(
    rows: NDArray[np.uint8] | Floats,
    points_of: Callable[[Mask], Floats],
    looks: Embedding,
    members: Indices,
    rng: np.random.Generator,
) -> Iterator[tuple[Floats, bool]]:
    """The points without the trigger, for each sort of trigger that fits. A natural cluster fits none.

    With each comes whether all that was taken out is a small stamp, the same in every member.
    """
    others = np.setdiff1d(np.flatnonzero(looks.distinct), members, assume_unique=True)
    ours, theirs = (rows[subsample(each, 1000, rng)].astype(np.float32) for each in (members, others))
    low, high = np.quantile(theirs, [0.02, 0.98], axis=0)
    middle = np.median(ours, axis=0)
    pinned = ours.std(axis=0) < 0.2 * theirs.std(axis=0)
    pinned &= (np.abs(theirs - middle) <= 0.2 * theirs.std(axis=0)).mean(axis=0) < 0.35
    # Among few columns, any cluster lands on some class once those that set it apart are gone.
    wide = rows.shape[1] >= 16
    overwritten = pinned | (wide & ((middle < low) | (middle > high)))
    centre = looks.points[members].mean(axis=0)
    points = _project_out(looks.points, centre - looks.points[others].mean(axis=0))
    if _from_many_classes(points, looks, members, subsample(others, 10_000, rng)):
        yield points, False
    if 0 < overwritten.mean() <= 0.34:
        yield (
            points_of(~overwritten),
            bool(overwritten.mean() <= 0.1 and pinned.sum() >= overwritten.sum() / 2),
        )
    if wide and rows.dtype != np.uint8 and (source := _one_source(centre, looks, members)) is not None:
        yield _project_out(looks.points, centre - source), False


def _project_out(points: Floats, shift: Floats) -> Floats:
    unit = shift / (np.linalg.norm(shift) + 1e-12)
    return np.asarray(points - np.outer(points @ unit, unit), np.float32)


def _one_source(centre: Floats, looks: Embedding, members: Indices) -> Floats | None:
    """The middle of another class, if the members are far nearer to it than to any other."""
    label = looks.labels[members[0]]
    own = np.setdiff1d(looks.classes.get(label, members), members, assume_unique=True)
    groups = [own, *(group for other, group in looks.classes.items() if other != label)]
    if len(groups) < 2 or len(members) > len(own) / 2 or (looks.labels[members] != label).any():
        return None
    middles = np.stack([looks.points[group].mean(axis=0) for group in groups])
    apart = np.linalg.norm(middles - centre, axis=1)
    ranked = np.argsort(apart)
    return middles[ranked[0]] if ranked[0] != 0 and apart[ranked[0]] < 0.6 * apart[ranked[1]] else None


def _from_many_classes(points: Floats, looks: Embedding, members: Indices, others: Indices) -> bool:
    """Whether the members vary the way classes differ, and not only the way one class varies."""
    labels = np.unique(looks.labels[others], return_inverse=True)[1]
    centred = (points[others] - points[others].mean(axis=0)).astype(np.float64)
    sums = np.stack([np.bincount(labels, column) for column in centred.T], axis=1)
    within = centred - (sums / np.bincount(labels)[:, None])[labels]
    power, turn = np.linalg.eigh(within.T @ within / len(within))
    whiten = turn / np.sqrt(np.maximum(power, 0) + 1e-3 * power[-1] + 1e-12)
    total, turn = np.linalg.eigh(np.atleast_2d(np.cov(centred @ whiten, rowvar=False)))
    telling = total > 2
    if not telling.any():
        return False
    spread = (points[members] @ whiten @ turn).var(axis=0)
    # A wide cluster is wide along the other axes too.
    width = max(1.0, float(np.median(spread[~telling]))) if (~telling).sum() > 2 else 1.0
    return bool((spread[telling] / width - 1).sum() >= 0.3 * (total[telling] - 1).sum())
