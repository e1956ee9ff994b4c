"""Finds exact and near duplicates among images, rows and texts, and chooses which of them to flag."""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from gradward._base.text import plural
from gradward._data.screening.linalg import (
    Floats,
    Images,
    Indices,
    Mask,
    blocks,
    nearest_neighbours,
    pca_reduce,
    robust_scale,
)
from gradward._data.screening.quality.descriptors import (
    bigrams,
    document_counts,
    hash_terms,
    normalise_text,
    normalised_thumbnail,
    split_words,
)
from gradward._data.screening.samples import Flag, Progress, Result, Samples

_NEIGHBOURS = 8
_SAME_IMAGE = 0.14  # As a share of the distance to the last of those neighbours.
_ALIKE = 0.35  # Up to here, the pixels decide.
_CHANCE = 0.02  # How many coincidences a clean table may be expected to have among what is flagged.

_BANDS = 20
_MIN_WORDS = 6  # In a shorter text one word is too much of the meaning.

_MAX_RELATED = 5
_STAGE = "Looking for duplicates"


@dataclass(frozen=True)
class _Copies:
    """The exact and the near duplicates in a data set."""

    first: Indices  # For each sample, the first that is exactly the same, which may be itself.
    near: Indices  # (2, pairs) of samples that are nearly the same.
    difference: str  # What may tell such a pair apart.
    notes: tuple[str, ...] = ()


def _first_occurrences(keys: Iterable[Hashable]) -> Indices:
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(key, index) for index, key in enumerate(keys)], np.intp)


def _originals(first: Indices) -> Indices:
    return np.flatnonzero(first == np.arange(len(first)))


def _first_equal(rows: NDArray[Any]) -> Indices:
    # Adding zero makes -0.0 and 0.0 the same bytes.
    return _first_occurrences(hashlib.blake2b((row + 0).tobytes(), digest_size=16).digest() for row in rows)


def _components(pairs: Indices, n: int) -> Indices:
    """For each of `n` samples, the number of the group that these (2, pairs) links put it in."""
    links = sparse.coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (n, n))
    return np.asarray(connected_components(links)[1])


def _no_pairs() -> Indices:
    return np.empty((2, 0), np.intp)


def _local_radius(distances: Floats) -> Floats:
    """The distance to each point's last neighbour. Inside a cluster of copies, the data set's usual one."""
    radius = distances[:, -1]
    usual = np.quantile(radius, 0.9)
    return np.where(radius < 0.1 * usual, usual, radius)


def _pairs(found: Indices, close: Mask) -> Indices:
    rows, places = np.nonzero(close)
    return np.unique(np.sort(np.stack([rows, found[rows, places]]), axis=0), axis=1)


def _image_copies(images: Images, rng: Generator) -> _Copies:
    first = _first_equal(images)
    distinct, near = _originals(first), _no_pairs()
    # With its brightness taken out, nothing is left of a picture of one colour.
    distinct = distinct[[bool((images[at] != images[at, 0, 0]).any()) for at in distinct]]
    if len(distinct) > 1:
        points = pca_reduce(images, 48, rng, normalised_thumbnail)[distinct]
        found, distances = nearest_neighbours(points, _NEIGHBOURS, rng)
        shares = distances / (_local_radius(distances)[:, None] + 1e-12)
        maybe = distinct[_pairs(found[:, :2], (shares[:, :2] >= _SAME_IMAGE) & (shares[:, :2] < _ALIKE))]
        maybe = maybe[:, np.array([_retouched(*images[pair]) for pair in maybe.T], bool)]
        near = np.concatenate([distinct[_pairs(found, shares < _SAME_IMAGE)], maybe], axis=1)
    return _Copies(first, near, "noise, compression or brightness")


def _retouched(one: Images, other: Images) -> bool:
    """Whether only brightness and even noise tell two images apart. Look-alikes differ along edges."""
    unclipped = (np.minimum(one, other) > 0) & (np.maximum(one, other) < 255)
    if unclipped.sum() < 20:
        return False
    left, right = (each[unclipped] - each[unclipped].mean() for each in (one, other))
    rest = np.zeros(one.shape)
    rest[unclipped] = right - left * (left @ right) / (left @ left + 1e-9)
    variance = float((rest**2).sum() / len(left))
    if variance < 1:
        return bool(left.var() > 25)
    neighbouring = max((rest[1:] * rest[:-1]).sum(), (rest[:, 1:] * rest[:, :-1]).sum())
    smoothness = neighbouring / (variance * len(left))
    kurtosis = (rest**4).sum() / len(left) / variance**2
    slack = len(left) ** -0.5
    return bool(variance < 12**2 and smoothness < 2 * slack and kurtosis < 3 + 10 * slack)


def _row_copies(table: Floats, rng: Generator, gaps: Mask | None = None) -> _Copies:
    """The estimates that fill `gaps` are no evidence that two rows are the same."""
    first = _first_equal(table)
    distinct, near = _originals(first), _no_pairs()
    notes: tuple[str, ...] = ()
    if len(distinct) > 1:
        points = pca_reduce(robust_scale(table, rng)[distinct], 48, rng)
        found, distances = nearest_neighbours(points, _NEIGHBOURS, rng)
        missing = np.broadcast_to(False, table.shape) if gaps is None else gaps
        chance = _may_coincide(table, distinct, found, missing)
        close = distances < _near_threshold(distances) * _local_radius(distances)[:, None]
        near = distinct[_pairs(found, close)]
        coincidental = np.isin(first, distinct[chance])
        if repeats := int(coincidental.sum() - chance.sum()):
            notes = (
                f"Not called duplicates: {plural(repeats, 'repeated row')}, "
                "since the columns have so few values that rows coincide by chance.",
            )
        first = np.where(coincidental, np.arange(len(first)), first)
        if gaps is not None:
            coincidental |= gaps.any(axis=1)
        near = near[:, ~coincidental[near].any(axis=0)]
    return _Copies(first, near, "small changes of value", notes)


def _near_threshold(distances: Floats) -> float:
    """The share of the local radius within which chance puts no other point. It is tiny in few dimensions."""
    if distances.shape[1] < _NEIGHBOURS:
        return 1e-3
    # In d dimensions four times the neighbours take 4^(1/d) times the distance. The nearest is left out,
    # as it may be a copy, and the quantile finds the parts of the table where d is low.
    growth = np.quantile(distances[:, -1] / (distances[:, 1] + 1e-12), 0.75)
    dimension = np.log(_NEIGHBOURS / 2) / np.log(max(growth, 1.001))
    return float(min(0.15, (_CHANCE / distances.size) ** (1 / dimension)))


def _may_coincide(table: Floats, distinct: Indices, found: Indices, gaps: Mask) -> Mask:
    """Which distinct rows another sample could equal by chance."""
    surprise = np.zeros(len(distinct))
    continuous = False
    for column, missing in zip(table.T, gaps.T, strict=True):
        names, values, counts = np.unique(column[distinct], return_inverse=True, return_counts=True)
        # After Good and Turing: where values seldom repeat, one that is seen once is far rarer than 1 in n.
        repeating = (len(distinct) - len(names) + 0.5) / len(distinct)
        least = 1 / (float(names[-1]) - float(names[0]) + 1) if (names == np.round(names)).all() else 0
        chance = np.maximum((counts[values] - 1 + repeating) / len(distinct), least)
        surprise -= np.log(np.where(missing[distinct], 1, chance))
        continuous |= repeating < 0.05 and least == 0
    likely: Mask = surprise < np.log(len(table) * len(distinct) / 2 / _CHANCE)
    if continuous:
        return likely
    # Columns that depend on each other coincide more often than that. Then many rows also nearly coincide.
    differing = np.empty(len(distinct), np.intp)
    for block in blocks(len(distinct), max(1, 2**18 // table.shape[1])):
        others = table[distinct[found[block]]]
        differing[block] = (others != table[distinct[block], None]).sum(axis=2).min(axis=1)
    if np.mean(differing <= min(2, table.shape[1] // 2)) > 0.2:
        likely |= differing <= min(4, table.shape[1] // 2)
    return likely


def _text_copies(texts: Sequence[str], rng: Generator) -> _Copies:
    first = _first_occurrences(texts)
    # A text of signs alone, such as a smiley, is told from others by those signs.
    plain = [" ".join(split_words(text)) or normalise_text(text) for text in texts]
    alike = _first_occurrences(plain)
    distinct = _originals(alike)
    distinct = distinct[[plain[index].count(" ") >= _MIN_WORDS - 1 for index in distinct]]
    near, notes = np.stack([np.arange(len(texts)), alike]), []
    if len(distinct) > 1:
        single = hash_terms(plain[index].split() for index in distinct)
        double = hash_terms(bigrams(plain[index].split()) for index in distinct)
        pairs = _minhash_pairs(single, rng)
        pairs = pairs[:, _mostly_shared(single, pairs, 1)]
        pairs = pairs[:, _mostly_shared(double, pairs, 2)]
        significant = _beyond_chance(single, pairs)
        near = np.concatenate([near, distinct[pairs[:, significant]]], axis=1)
        if formulaic := len(np.setdiff1d(pairs, pairs[:, significant])):
            notes.append(
                f"Not called duplicates: {plural(formulaic, 'text')} within a few words of another, "
                "since the words that they share are common enough to coincide."
            )
    return _Copies(first, near, "case, spacing, punctuation or a few words", tuple(notes))


def _minhash_pairs(terms: sparse.csr_array, rng: Generator) -> Indices:
    """MinHash. A text is paired with two of its bucket, not all, so a huge bucket costs no more."""
    n = terms.shape[0]
    codes = []
    for _ in range(_BANDS):
        keys = np.zeros(n, np.uint64)
        for _ in range(3):
            ranks = rng.integers(2**32, size=terms.shape[1], dtype=np.uint32)
            least = np.minimum.reduceat(ranks[terms.indices], terms.indptr[:-1])
            keys = keys * np.uint64(0x9E3779B97F4A7C15) + least
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        later = np.flatnonzero(keys[1:] == keys[:-1]) + 1
        codes += [
            order[earlier] * n + order[later] for earlier in (later - 1, np.searchsorted(keys, keys[later]))
        ]
    return np.stack(np.divmod(np.unique(np.concatenate(codes)), n))


def _shared_weight(terms: sparse.csr_array, pairs: Indices, worth: Floats) -> Floats:
    sums = np.zeros(pairs.shape[1])
    for block in blocks(len(sums), 8192):
        sums[block] = terms[pairs[0, block]].multiply(terms[pairs[1, block]]) @ worth
    return sums


def _mostly_shared(terms: sparse.csr_array, pairs: Indices, per_word: int) -> Mask:
    """One changed word is always allowed, and in a long text one in ten. Each alters `per_word` terms."""
    longer = np.diff(terms.indptr)[pairs].max(axis=0)
    changed = longer - _shared_weight(terms, pairs, np.ones(terms.shape[1], np.float32))
    return np.asarray(changed <= per_word * np.maximum(1, longer / 10))


def _beyond_chance(terms: sparse.csr_array, pairs: Indices) -> Mask:
    """Whether the shared words are too rare to meet by chance, as they do in texts from a template."""
    groups = _components(pairs, terms.shape[0])
    # Each group counts once, or a text copied a thousand times would make its own words common.
    ones = np.unique(groups, return_index=True)[1]
    rarity = np.log(len(ones) / np.maximum(document_counts(terms[ones]), 1))
    return np.asarray(_shared_weight(terms, pairs, rarity) > 2 * np.log(len(ones)) + 2)


def find_duplicates(samples: Samples, rng: Generator, progress: Progress) -> Result:
    """Compares the samples themselves, since a model's features are trained to merge look-alikes."""
    progress(_STAGE, 0, 1)
    if samples.images is not None:
        copies = _image_copies(samples.images, rng)
    elif samples.table is not None:
        copies = _row_copies(samples.table, rng, samples.gaps)
    else:
        copies = _text_copies(samples.texts or (), rng)
    n = len(samples)
    labels = np.full(n, -1) if samples.labels is None else samples.labels
    ends = np.concatenate([np.stack([np.arange(n), copies.first]), copies.near], axis=1)
    groups = _components(ends, n)
    grouped = np.flatnonzero(np.bincount(groups)[groups] > 1)
    grouped = grouped[np.argsort(groups[grouped], kind="stable")]
    flags: list[Flag] = []
    for members in np.split(grouped, np.flatnonzero(np.diff(groups[grouped])) + 1) if len(grouped) else ():
        conflict = len(set(labels[members].tolist()) - {-1}) > 1
        flags += (_flag_label_conflict if conflict else _flag_same_label)(members, labels, copies)
    progress(_STAGE, 1, 1)
    return Result(tuple(flags), notes=copies.notes)


def _flag_same_label(members: Indices, labels: Indices, copies: _Copies) -> list[Flag]:
    kept = int(members[np.argmax(labels[members] >= 0)])  # Excluding the rest must not lose the label.
    flags = []
    for index in members[members != kept].tolist():
        exact = copies.first[index] == copies.first[kept]
        reason = f"{_likeness(exact, copies)} an earlier sample, in a group of {len(members):,}."
        flags.append(Flag(index, "duplicate", 0.6 if exact else 0.4, reason, (kept,), mild=not exact))
    return flags


def _flag_label_conflict(members: Indices, labels: Indices, copies: _Copies) -> list[Flag]:
    """Flags the whole group, since a poisoner may have made the majority. The minority scores highest."""
    names, firsts, sizes = np.unique(labels[members], return_index=True, return_counts=True)
    firsts, sizes, names = members[firsts[names >= 0]], sizes[names >= 0], names[names >= 0]
    leader = int(names[sizes.argmax()]) if (sizes == sizes.max()).sum() == 1 else None
    examples = firsts[np.argsort(-sizes, kind="stable")][: _MAX_RELATED + 1].tolist()
    flags = []
    for index in members.tolist():
        related = tuple(other for other in examples if labels[other] != labels[index])[:_MAX_RELATED]
        exact = copies.first[index] == copies.first[related[0]]
        leads = labels[index] == leader
        reason = (
            f"{_likeness(exact, copies)} a sample with another label: "
            f"the group of {len(members):,} has {plural(len(names), 'label')}."
        )
        score = (0.8 if leads else 0.95) + 0.05 * bool(exact)
        flags.append(Flag(index, "duplicate", score, reason, related, None if leads else leader))
    return flags


def _likeness(exact: bool, copies: _Copies) -> str:
    return "The same as" if exact else f"The same, but for {copies.difference}, as"
