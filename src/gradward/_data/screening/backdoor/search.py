"""Runs every search that suits the samples, and settles on one account of each backdoor."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gradward._data.screening.backdoor.directions import marks_along_directions
from gradward._data.screening.backdoor.looks import (
    FEWEST,
    Floats,
    Indices,
    Looks,
    Mask,
    image_points,
    survey,
    table_points,
)
from gradward._data.screening.backdoor.members import members_of, sharpened
from gradward._data.screening.backdoor.patches import marks_of_patches
from gradward._data.screening.backdoor.removal import without_trigger
from gradward._data.screening.backdoor.values import categories, coded, marks_of_values
from gradward._data.screening.backdoor.verdict import Evidence, Mark, SecondLook, weigh
from gradward._data.screening.backdoor.views import Whitened, grain, pixels, standardised

Groups = dict[int | None, Indices]
Search = Callable[[Looks, Groups], Iterable[Mark]]

_ROUNDS = 4  # A class can hold several backdoors, and the boldest hides the others.


@dataclass(frozen=True)
class Space:
    """The samples as images, as a table or as a model's features."""

    looks: Looks
    views: list[Whitened]
    searches: list[Search]
    second_look: SecondLook


def image_space(images: NDArray[np.uint8], labels: NDArray[np.int64], rng: np.random.Generator) -> Space:
    looks = survey(image_points(images, rng), labels, rng)
    flat, pool = images.reshape(len(images), -1), np.flatnonzero(looks.distinct)
    seen = [Whitened(pixels(images), pool, 1.0, rng), Whitened(grain(images), pool, 0.01, rng)]
    searches: list[Search] = [
        *(partial(marks_along_directions, view, rng=rng, telling=True) for view in seen),
        partial(marks_of_values, flat, rng=rng, image=True),
        partial(marks_of_patches, images, rng=rng),
    ]
    return Space(
        looks, seen, searches, partial(without_trigger, flat, partial(image_points, images, rng), rng=rng)
    )


def table_space(table: Floats, labels: NDArray[np.int64], rng: np.random.Generator) -> Space:
    standard = standardised(table, rng)
    looks = survey(table_points(standard, rng), labels, rng)
    view = Whitened(standard.__getitem__, np.flatnonzero(looks.distinct), 1e-3, rng)
    searches: list[Search] = [
        # A separate group with the right labels is, in a table, only a kind of its own.
        partial(marks_along_directions, view, rng=rng, telling=False),
        partial(marks_of_values, coded(table), rng=rng, image=False),
    ]
    groups = [list(each) for each in categories(table) if len(each) > 1]

    def points_of(keep: Mask) -> Floats:
        # Without its own column, a category's value would still show as zeros in all the others.
        fewer = keep.copy()
        for group in groups:
            fewer[group] = keep[group].all()
        return table_points(standard, rng, fewer if fewer.any() else keep)

    return Space(looks, [view], searches, partial(without_trigger, standard, points_of, rng=rng))


def backdoors(
    spaces: list[Space],
    rng: np.random.Generator,
    step: Callable[[], None],
    innocent: Callable[[Evidence], bool],
) -> list[Evidence]:
    """The first space is the samples' own. A mark in a model's features may also be judged by that one.

    A group that is `innocent` is set aside like any other, since it may hide a fainter one.
    """
    found: list[Evidence] = []
    flagged = np.zeros(len(spaces[0].looks.labels), bool)
    taken = np.zeros(len(spaces[0].looks.labels), bool)
    wanted: set[int | None] = {None, *spaces[0].looks.classes}
    for _ in range(_ROUNDS):
        left = [replace(space, looks=space.looks.without(taken)) for space in spaces]
        passed = []
        for space in left:
            groups = _groups(space.looks, wanted)
            for search in space.searches:
                for mark in search(space.looks, groups):
                    if evidence := _judged(mark, [space] if space is left[0] else [left[0], space], rng):
                        passed.append(evidence)
                step()
        wanted = set()
        for evidence in _one_each(passed, left[0].looks):
            evidence = sharpened(
                evidence, [view for space in spaces for view in space.views], spaces[0].looks, rng
            )
            members = members_of(evidence, spaces[0].looks)
            if (~taken[members]).sum() >= FEWEST:
                taken[members] = True
                if not innocent(evidence):
                    found.append(replace(evidence, members=members[~flagged[members]]))
                    flagged[members] = True
                wanted.add(evidence.mark.label)
        if not wanted:
            break
    return found


def _groups(looks: Looks, wanted: set[int | None]) -> Groups:
    groups: Groups = {label: group for label, group in looks.classes.items() if label in wanted}
    # When each class is sent to another, the trigger belongs to no class, but to the mislabelled of all.
    if (
        None in wanted
        and len(strange := np.flatnonzero(looks.distinct & (looks.strange > 0.75))) >= 2 * FEWEST
    ):
        groups[None] = strange
    return groups


def _judged(mark: Mark, judges: list[Space], rng: np.random.Generator) -> Evidence | None:
    for space in judges:
        if evidence := weigh(mark, space.looks, space.second_look, rng):
            return evidence
    return None


def _one_each(passed: list[Evidence], looks: Looks) -> list[Evidence]:
    """Several searches often find the same backdoor. The account that explains most, and errs least, wins."""

    def merit(found: Evidence) -> float:
        explained = len(found.members) * max(found.usual - found.agreement, 0.1)
        return (
            explained * math.sqrt(found.purity) / (1 + found.blur) * (0.5 if found.mark.label is None else 1)
        )

    kept: list[Evidence] = []
    covered = np.zeros(len(looks.labels), bool)
    for found in sorted(passed, key=merit, reverse=True):
        if covered[found.members].mean() < 0.25:
            kept.append(found)
            covered[found.members] = True
    return kept
