"""Copies among images and among a table's rows."""

import hashlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._screening.quality import pictures
from gradward._screening.quality.neighbours import nearest
from gradward._screening.quality.spaces import Floats, Indices, Mask, blocks, in_common_units, reduced
from gradward._text import plural

_NEIGHBOURS = 8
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
    if len(distinct) > 1:
        found, distances = nearest(reduced(images, 48, rng, pictures.outline)[distinct], _NEIGHBOURS, rng)
        near = distinct[_pairs(found[:, :3], distances[:, :3] < 0.3 * _room(distances)[:, None])]
    return Copies(first, near, "noise, compression or brightness")


def among_rows(table: Floats, rng: np.random.Generator) -> Copies:
    first = _first_equal(table)
    distinct, near = originals(first), _no_pairs()
    notes: tuple[str, ...] = ()
    if len(distinct) > 1:
        points = reduced(in_common_units(table, rng)[distinct], 48, rng)
        found, distances = nearest(points, _NEIGHBOURS, rng)
        chance = _may_coincide(table, distinct, found)
        near = distinct[_pairs(found, distances < _too_close(distances) * _room(distances)[:, None])]
        excused = np.isin(first, distinct[chance])
        if repeats := int(excused.sum() - chance.sum()):
            notes = (
                f"Not called duplicates: {plural(repeats, 'repeated row')}, "
                "since the columns have so few values that rows coincide by chance.",
            )
        first = np.where(excused, np.arange(len(first)), first)
        near = near[:, ~excused[near].any(axis=0)]
    return Copies(first, near, "small changes of value", notes)


def _too_close(distances: Floats) -> float:
    """The share of a point's room within which chance puts no other. It is tiny in few dimensions."""
    if distances.shape[1] < _NEIGHBOURS:
        return 1e-3
    logs = np.log(distances[:, 2:].astype(np.float64) + 1e-30)
    # Levina and Bickel's estimate of the dimension, where it is low, and from beyond the likely copies.
    dimension = (logs.shape[1] + 1) / (
        np.quantile((logs[:, -1:] - logs).sum(axis=1) + 2 * (logs[:, -1] - logs[:, 0]), 0.75) + 1e-9
    )
    return float(min(0.1, (_CHANCE / distances.size) ** (1 / dimension)))


def _may_coincide(table: Floats, distinct: Indices, found: Indices) -> Mask:
    """Which distinct rows another sample could equal by chance."""
    surprise = np.zeros(len(distinct))
    for column in table.T:
        _, values, counts = np.unique(column[distinct], return_inverse=True, return_counts=True)
        surprise -= np.log(counts[values] / len(distinct))
    likely: Mask = surprise < np.log(len(table) * len(distinct) / 2 / _CHANCE)
    # Columns that depend on each other coincide more often than that. Then many rows also nearly coincide.
    differing = np.empty(len(distinct), np.intp)
    for block in blocks(len(distinct), max(1, 2**18 // table.shape[1])):
        others = table[distinct[found[block]]]
        differing[block] = (others != table[distinct[block], None]).sum(axis=2).min(axis=1)
    if np.mean(differing <= min(2, table.shape[1] // 2)) > 0.2:
        likely |= differing <= min(4, table.shape[1] // 2)
    return likely
