"""Copies among images and among a table's rows."""

import hashlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._base.text import plural
from gradward._data.screening.quality import pictures
from gradward._data.screening.quality.neighbours import nearest
from gradward._data.screening.quality.spaces import Floats, Indices, Mask, blocks, in_common_units, reduced

_NEIGHBOURS = 8
_SAME_IMAGE = 0.14  # As a share of the distance to the last of those neighbours.
_ALIKE = 0.35  # Up to here, the pixels decide.
_CHANCE = 0.02  # How many coincidences a clean table may be expected to have among what is flagged.


@dataclass(frozen=True)
class Copies:
    first: Indices  # For each sample, the first that is exactly the same, which may be itself.
    near: Indices  # (2, pairs) of samples that are nearly the same.
    difference: str  # What may tell such a pair apart.
    notes: tuple[str, ...] = ()


def first_of(keys: Iterable[Hashable]) -> Indices:
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(key, index) for index, key in enumerate(keys)], np.intp)


def originals(first: Indices) -> Indices:
    return np.flatnonzero(first == np.arange(len(first)))


def _first_equal(rows: NDArray[Any]) -> Indices:
    # Adding zero makes -0.0 and 0.0 the same bytes.
    return first_of(hashlib.blake2b((row + 0).tobytes(), digest_size=16).digest() for row in rows)


def _no_pairs() -> Indices:
    return np.empty((2, 0), np.intp)


def _room(distances: Floats) -> Floats:
    """How far each point's neighbours would be, were they not copies. A swarm gets the set's usual room."""
    room = distances[:, -1]
    usual = np.quantile(room, 0.9)
    return np.where(room < 0.1 * usual, usual, room)


def _pairs(found: Indices, close: Mask) -> Indices:
    rows, places = np.nonzero(close)
    return np.unique(np.sort(np.stack([rows, found[rows, places]]), axis=0), axis=1)


def among_images(images: pictures.Images, rng: np.random.Generator) -> Copies:
    first = _first_equal(images)
    distinct, near = originals(first), _no_pairs()
    # With its brightness taken out, nothing is left of a picture of one colour.
    distinct = distinct[[bool((images[at] != images[at, 0, 0]).any()) for at in distinct]]
    if len(distinct) > 1:
        found, distances = nearest(reduced(images, 48, rng, pictures.outline)[distinct], _NEIGHBOURS, rng)
        shares = distances / (_room(distances)[:, None] + 1e-12)
        maybe = distinct[_pairs(found[:, :2], (shares[:, :2] >= _SAME_IMAGE) & (shares[:, :2] < _ALIKE))]
        maybe = maybe[:, np.array([_retouched(*images[pair]) for pair in maybe.T], bool)]
        near = np.concatenate([distinct[_pairs(found, shares < _SAME_IMAGE)], maybe], axis=1)
    return Copies(first, near, "noise, compression or brightness")


def _retouched(one: pictures.Images, other: pictures.Images) -> bool:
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
    smoothness = max((rest[1:] * rest[:-1]).sum(), (rest[:, 1:] * rest[:, :-1]).sum()) / (
        variance * len(left)
    )
    kurtosis = (rest**4).sum() / len(left) / variance**2
    slack = len(left) ** -0.5
    return bool(variance < 12**2 and smoothness < 2 * slack and kurtosis < 3 + 10 * slack)


def among_rows(table: Floats, rng: np.random.Generator, gaps: Mask | None = None) -> Copies:
    """The estimates that fill `gaps` are no evidence that two rows are the same."""
    first = _first_equal(table)
    distinct, near = originals(first), _no_pairs()
    notes: tuple[str, ...] = ()
    if len(distinct) > 1:
        points = reduced(in_common_units(table, rng)[distinct], 48, rng)
        found, distances = nearest(points, _NEIGHBOURS, rng)
        chance = _may_coincide(
            table, distinct, found, np.broadcast_to(False, table.shape) if gaps is None else gaps
        )
        near = distinct[_pairs(found, distances < _too_close(distances) * _room(distances)[:, None])]
        excused = np.isin(first, distinct[chance])
        if repeats := int(excused.sum() - chance.sum()):
            notes = (
                f"Not called duplicates: {plural(repeats, 'repeated row')}, "
                "since the columns have so few values that rows coincide by chance.",
            )
        first = np.where(excused, np.arange(len(first)), first)
        if gaps is not None:
            excused |= gaps.any(axis=1)
        near = near[:, ~excused[near].any(axis=0)]
    return Copies(first, near, "small changes of value", notes)


def _too_close(distances: Floats) -> float:
    """The share of a point's room within which chance puts no other. It is tiny in few dimensions."""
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
