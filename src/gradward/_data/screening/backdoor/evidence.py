"""Tells a trigger from a natural sub-cluster, from flipped labels and from duplicates.

All four make some samples of a class alike. Only a trigger is carried by samples that are otherwise
unrelated, and is missing from the samples that look most like them.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from gradward._data.screening.backdoor.embedding import MIN_GROUP, Embedding, nearest
from gradward._data.screening.linalg import Floats, Indices, Labels, Mask, bernoulli_kl, subsample

Ablation = Callable[[Embedding, Indices], Iterable[tuple[Floats, bool]]]  # See `ablate_trigger`.

_QUERIES = 150
_NEAR = 5
_NATS = 30  # A search tries some millions of candidates, which is 15 nats.


@dataclass(frozen=True)
class Candidate:
    """A possible trigger that a search found in part of a class: a direction, exact values or a patch."""

    label: int | None  # None for a trigger across all classes.
    scores: Floats  # For every sample: near 1 with the trigger, and near 0 without.
    conclusive: bool  # Whether being separate is evidence enough, where the labels look right.
    exact: bool = False  # Whether the scores count matches, and so cannot be refined.
    pattern: Floats | None = None
    final: bool = False  # Whether it is no direction in any view, which could therefore not refine it.

    @property
    def carried(self) -> Mask:
        return self.scores > 0.5

    def in_class(self, labels: Labels) -> Mask:
        in_class: Mask = labels >= 0 if self.label is None else labels == self.label
        return in_class


@dataclass(frozen=True)
class Evidence:
    """The measurements that decide whether a candidate is a trigger."""

    candidate: Candidate
    members: Indices
    purity: float  # The share of all carriers that are in the class.
    ambiguity: float  # Samples halfway between carrying the trigger and not, for each member.
    cohesion: float = 1.0  # How far the members' neighbours are members too: 0 at chance, and at most 1.
    agreement: float = 1.0  # The share of the members' nearest non-carriers that have the same label.
    usual: float = 1.0  # The same share for the rest of the class.
    relabelled: bool = False


def leaves_a_class(members: int, rest: int, embedding: Embedding) -> bool:
    """Whether enough of the class is left without the carriers. If not, they are simply what the class is."""
    return members >= MIN_GROUP and rest >= max(2, min(members, 0.3 * embedding.usual_size))


def evaluate(
    candidate: Candidate, embedding: Embedding, ablation: Ablation, rng: Generator
) -> Evidence | None:
    """The evidence that the candidate is a trigger, or None if it does not suffice."""
    distinct = embedding.distinct
    carries, own = candidate.carried & distinct, candidate.in_class(embedding.labels) & distinct
    members, rest = np.flatnonzero(carries & own), np.flatnonzero(own & ~carries)
    if not leaves_a_class(len(members), len(rest), embedding) or carries.sum() > 0.4 * distinct.sum():
        return None
    ambiguity = (own & (np.abs(candidate.scores - 0.5) < 0.2)).sum() / len(members)
    found = Evidence(candidate, members, len(members) / carries.sum(), ambiguity)
    min_purity = 0.3 if ambiguity < 0.25 else 0.6
    if ambiguity > (0.3 if candidate.label is None else 0.9) or found.purity < min_purity:
        return None
    separate = ambiguity <= 0.12 and found.purity >= 0.9
    if separate or embedding.disagreement[members].mean() > embedding.disagreement[rest].mean():
        found = _compare_neighbours(found, embedding.points, embedding, carries, rest, rng)
    if found.relabelled or (separate and candidate.conclusive and _scattered(found)):
        return found
    if ambiguity > 0.5 or found.purity < 0.8:
        return None
    for points, stamped in ablation(embedding, members):
        found = _compare_neighbours(found, points, embedding, carries, rest, rng)
        if found.relabelled or (stamped and separate and candidate.conclusive and _scattered(found)):
            return found
    return None


def _scattered(found: Evidence) -> bool:
    enough = len(found.members) >= 2 * MIN_GROUP and found.purity >= 0.96
    return found.candidate.label is not None and enough and found.cohesion <= 0.25


def _compare_neighbours(
    found: Evidence, points: Floats, embedding: Embedding, carries: Mask, rest: Indices, rng: Generator
) -> Evidence:
    labels, count = embedding.labels, len(found.members)
    queries, peers = subsample(found.members, _QUERIES, rng), subsample(rest, _QUERIES, rng)
    near = nearest(points, queries, embedding.pool, min(_NEAR, count // 3))[0]
    chance = count / (count + len(rest)) * (labels[near] == labels[queries, None]).mean()
    both = np.concatenate([queries, peers])
    alike = nearest(points, both, np.flatnonzero(embedding.distinct & ~carries), _NEAR)[0]
    ours, theirs = np.split((labels[alike] == labels[both, None]).mean(axis=1), [len(queries)])
    cohesion = (carries[near].mean() - chance) / (1 - chance)
    found = replace(found, cohesion=cohesion, agreement=ours.mean(), usual=theirs.mean())
    error = np.sqrt(max(theirs.var(), 0.02) * (1 / len(queries) + 1 / len(peers)))
    return replace(found, relabelled=_relabelled(found, error, len(embedding.classes)))


def _relabelled(found: Evidence, error: float, classes: int) -> bool:
    """Whether the candidate explains the members' label, where their appearance does not."""
    expected = np.clip(found.agreement, 1 / max(classes, 2), 0.99)
    carriers = len(found.members) / found.purity
    surprise = carriers * bernoulli_kl(found.purity, expected)
    # For a candidate that is ambiguous, or common in other classes, the labels are the only evidence.
    weak = found.candidate.label is None or found.purity < 0.8 or found.ambiguity > 0.25
    # Where thumbnails hardly tell the classes apart, a pattern on unrelated samples needs less evidence.
    plain = found.purity >= 0.95 and found.cohesion <= 0.1
    return bool(
        found.cohesion <= (0.3 if weak else 0.5)
        and found.agreement <= (0.35 if weak else 0.6) * found.usual
        and found.usual - found.agreement >= (2 if plain else 4) * error
        and found.purity >= expected + 0.2
        and surprise >= (_NATS if weak else _NATS / 2)
    )


def ablate_trigger(
    rows: NDArray[np.uint8] | Floats,
    points_of: Callable[[Mask], Floats],
    embedding: Embedding,
    members: Indices,
    rng: Generator,
) -> Iterator[tuple[Floats, bool]]:
    """Embeddings with the trigger removed, for each sort of trigger that fits. A natural cluster fits none.

    A strong trigger shows even in the coarse embedding, and hides the class its samples came from. With each
    embedding comes whether all that was removed is a small stamp, the same in every member.
    """
    others = np.setdiff1d(embedding.pool, members, assume_unique=True)
    ours, theirs = (rows[subsample(each, 1000, rng)].astype(np.float32) for each in (members, others))
    low, high = np.quantile(theirs, [0.02, 0.98], axis=0)
    middle = np.median(ours, axis=0)
    pinned = ours.std(axis=0) < 0.2 * theirs.std(axis=0)
    pinned &= (np.abs(theirs - middle) <= 0.2 * theirs.std(axis=0)).mean(axis=0) < 0.35
    # Among few columns, any cluster lands on some class once those that set it apart are gone.
    wide = rows.shape[1] >= 16
    overwritten = pinned | (wide & ((middle < low) | (middle > high)))
    centre = embedding.points[members].mean(axis=0)
    points = _project_out(embedding.points, centre - embedding.points[others].mean(axis=0))
    if _from_many_classes(points, embedding, members, subsample(others, 10_000, rng)):
        yield points, False
    if 0 < overwritten.mean() <= 0.34:
        is_stamp = bool(overwritten.mean() <= 0.1 and pinned.sum() >= overwritten.sum() / 2)
        yield points_of(~overwritten), is_stamp
    if wide and rows.dtype != np.uint8 and (source := _one_source(centre, embedding, members)) is not None:
        yield _project_out(embedding.points, centre - source), False


def _project_out(points: Floats, shift: Floats) -> Floats:
    unit = shift / (np.linalg.norm(shift) + 1e-12)
    return np.asarray(points - np.outer(points @ unit, unit), np.float32)


def _one_source(centre: Floats, embedding: Embedding, members: Indices) -> Floats | None:
    """The middle of another class, if the members are far nearer to it than to any other."""
    label = embedding.labels[members[0]]
    own = np.setdiff1d(embedding.classes.get(label, members), members, assume_unique=True)
    groups = [own, *(group for other, group in embedding.classes.items() if other != label)]
    if len(groups) < 2 or len(members) > len(own) / 2 or (embedding.labels[members] != label).any():
        return None
    middles = np.stack([embedding.points[group].mean(axis=0) for group in groups])
    apart = np.linalg.norm(middles - centre, axis=1)
    ranked = np.argsort(apart)
    return middles[ranked[0]] if ranked[0] != 0 and apart[ranked[0]] < 0.6 * apart[ranked[1]] else None


def _from_many_classes(points: Floats, embedding: Embedding, members: Indices, others: Indices) -> bool:
    """Whether the members vary the way classes differ, and not only the way one class varies."""
    labels = np.unique(embedding.labels[others], return_inverse=True)[1]
    centred = (points[others] - points[others].mean(axis=0)).astype(np.float64)
    sums = np.stack([np.bincount(labels, column) for column in centred.T], axis=1)
    within = centred - (sums / np.bincount(labels)[:, None])[labels]
    power, rotation = np.linalg.eigh(within.T @ within / len(within))
    whiten = rotation / np.sqrt(np.maximum(power, 0) + 1e-3 * power[-1] + 1e-12)
    total, rotation = np.linalg.eigh(np.atleast_2d(np.cov(centred @ whiten, rowvar=False)))
    between = total > 2
    if not between.any():
        return False
    spread = (points[members] @ whiten @ rotation).var(axis=0)
    # A wide cluster is wide along the other axes too.
    width = max(1.0, float(np.median(spread[~between]))) if (~between).sum() > 2 else 1.0
    return bool((spread[between] / width - 1).sum() >= 0.3 * (total[between] - 1).sum())
