"""Runs every search that suits the samples, and turns each confirmed trigger into flags."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gradward._base.text import plural
from gradward._data.screening.backdoor.embedding import (
    MIN_GROUP,
    Embedding,
    Floats,
    Indices,
    Mask,
    build_embedding,
    image_points,
    nearest,
    subsample,
    table_points,
)
from gradward._data.screening.backdoor.evidence import Ablation, Candidate, Evidence, ablate_trigger, evaluate
from gradward._data.screening.backdoor.ordinary_features import OrdinaryFeatures
from gradward._data.screening.backdoor.repeats import (
    encode_values,
    one_hot_groups,
    search_patches,
    search_values,
)
from gradward._data.screening.backdoor.spectral import (
    WhitenedView,
    high_pass,
    raw_pixels,
    search_directions,
    standardised,
)
from gradward._data.screening.backdoor.text_triggers import find_text_triggers
from gradward._data.screening.samples import Flag, Progress, Result, Samples, Trigger

Groups = dict[int | None, Indices]
Search = Callable[[Embedding, Groups], Iterable[Candidate]]

_ROUNDS = 4  # A class can hold several backdoors, and the boldest hides the others.


_STAGE = "backdoors"


@dataclass(frozen=True)
class _Space:
    """The samples as images, as a table or as a model's features."""

    looks: Embedding
    views: list[WhitenedView]
    searches: list[Search]
    second_look: Ablation


def _image_space(images: NDArray[np.uint8], labels: NDArray[np.int64], rng: np.random.Generator) -> _Space:
    looks = build_embedding(image_points(images, rng), labels, rng)
    flat, pool = images.reshape(len(images), -1), np.flatnonzero(looks.distinct)
    seen = [
        WhitenedView(raw_pixels(images), pool, 1.0, rng),
        WhitenedView(high_pass(images), pool, 0.01, rng),
    ]
    searches: list[Search] = [
        *(partial(search_directions, view, rng=rng, telling=True) for view in seen),
        partial(search_values, flat, rng=rng, image=True),
        partial(search_patches, images, rng=rng),
    ]
    return _Space(
        looks, seen, searches, partial(ablate_trigger, flat, partial(image_points, images, rng), rng=rng)
    )


def _table_space(table: Floats, labels: NDArray[np.int64], rng: np.random.Generator) -> _Space:
    standard = standardised(table, rng)
    looks = build_embedding(table_points(standard, rng), labels, rng)
    view = WhitenedView(standard.__getitem__, np.flatnonzero(looks.distinct), 1e-3, rng)
    searches: list[Search] = [
        # A separate group with the right labels is, in a table, only a kind of its own.
        partial(search_directions, view, rng=rng, telling=False),
        partial(search_values, encode_values(table), rng=rng, image=False),
    ]
    groups = [list(each) for each in one_hot_groups(table) if len(each) > 1]

    def points_of(keep: Mask) -> Floats:
        # Without its own column, a category's value would still show as zeros in all the others.
        fewer = keep.copy()
        for group in groups:
            fewer[group] = keep[group].all()
        return table_points(standard, rng, fewer if fewer.any() else keep)

    return _Space(looks, [view], searches, partial(ablate_trigger, standard, points_of, rng=rng))


def _search(
    spaces: list[_Space],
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
                    if evidence := _first_evidence(
                        mark, [space] if space is left[0] else [left[0], space], rng
                    ):
                        passed.append(evidence)
                step()
        wanted = set()
        for evidence in _deduplicate(passed, left[0].looks):
            evidence = _refine_scores(
                evidence, [view for space in spaces for view in space.views], spaces[0].looks, rng
            )
            members = _members_of(evidence, spaces[0].looks)
            if (~taken[members]).sum() >= MIN_GROUP:
                taken[members] = True
                if not innocent(evidence):
                    found.append(replace(evidence, members=members[~flagged[members]]))
                    flagged[members] = True
                wanted.add(evidence.mark.label)
        if not wanted:
            break
    return found


def _groups(looks: Embedding, wanted: set[int | None]) -> Groups:
    groups: Groups = {label: group for label, group in looks.classes.items() if label in wanted}
    # When each class is sent to another, the trigger belongs to no class, but to the mislabelled of all.
    if (
        None in wanted
        and len(strange := np.flatnonzero(looks.distinct & (looks.strange > 0.75))) >= 2 * MIN_GROUP
    ):
        groups[None] = strange
    return groups


def _first_evidence(mark: Candidate, judges: list[_Space], rng: np.random.Generator) -> Evidence | None:
    for space in judges:
        if evidence := evaluate(mark, space.looks, space.second_look, rng):
            return evidence
    return None


def _deduplicate(passed: list[Evidence], looks: Embedding) -> list[Evidence]:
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


def _refine_scores(
    found: Evidence, views: list[WhitenedView], looks: Embedding, rng: np.random.Generator
) -> Evidence:
    """Scores a faint trigger in all views together, since each misses it in different samples."""
    if not found.relabelled or found.mark.exact or found.blur <= 0.02:
        return found
    own = looks.labels >= 0 if found.mark.label is None else looks.labels == found.mark.label
    scored = np.union1d(np.flatnonzero(own), subsample(np.flatnonzero(looks.distinct & ~own), 3000, rng))
    for _ in range(2):
        members = _members_of(found, looks)
        if len(members := subsample(members[looks.distinct[members]], 1000, rng)) < MIN_GROUP:
            break
        columns = np.stack([_held_out_scores(view, members, scored) for view in views], axis=1).astype(
            np.float64
        )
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


def _held_out_scores(view: WhitenedView, members: Indices, scored: Indices) -> Floats:
    rows = view(members)
    total = rows.sum(axis=0)
    scores = view.along(total[:, None], scored)[:, 0] / len(members)
    own = np.einsum("ij,ij->i", rows, rows)
    scores[np.searchsorted(scored, members)] = (rows @ total - own) / (len(members) - 1)
    return np.asarray(scores, np.float32)


def _members_of(found: Evidence, looks: Embedding) -> Indices:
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


def _clear_of_other_classes(found: Evidence, looks: Embedding) -> float:
    """The score that the class's odd but innocent samples would pass only once for every 50 members."""
    own = looks.labels == found.mark.label
    others = found.mark.scores[looks.distinct & ~own]
    innocent = max(float((looks.strange[own & (found.mark.scores <= 0.5)] ** 4).sum()), 1)
    allowed = min(len(found.members) / 50 / innocent, 0.01)
    return float(np.clip(np.nanquantile(others, 1 - allowed), 0.2, 0.45))


def find_backdoors(samples: Samples, *, seed: int, progress: Progress) -> Result:
    labels = samples.labels
    if labels is None or not (labels >= 0).any():
        return _untested("labels")
    sizes = np.unique(labels[labels >= 0], return_counts=True)[1]
    if len(sizes) < 2 or sizes.max() < MIN_GROUP + 2:
        return _untested(f"two classes, one of them with at least {MIN_GROUP + 2} samples")
    rng, done = np.random.default_rng(seed), itertools.count(1)
    tables = [table for table in (samples.table, samples.features) if table is not None and table.size]
    total = 2 + 4 * (samples.images is not None) + 2 * len(tables)

    def step() -> None:
        progress(_STAGE, min(next(done), total - 1), total)

    progress(_STAGE, 0, total)
    words = Result() if samples.texts is None else find_text_triggers(samples.texts, labels)
    flags, triggers = {flag.index: flag for flag in words.flags}, list(words.triggers)
    spaces = [] if samples.images is None else [_image_space(samples.images, labels, rng)]
    spaces += [_table_space(table, labels, rng) for table in tables]
    if spaces and not any(space.looks.classes for space in spaces):
        progress(_STAGE, total, total)
        return _untested(f"a class with at least {MIN_GROUP} samples that differ from each other")
    step()
    innocent = (lambda _: False) if samples.table is None else OrdinaryFeatures(samples.table, labels).explain
    for found in _search(spaces, rng, step, innocent) if spaces else ():
        if sum(int(index) in flags for index in found.members) > len(found.members) / 2:
            continue
        pattern, reason = _pattern(found, samples, spaces[0].looks, rng), _reason(found)
        for label in np.unique(labels[found.members]).tolist():
            triggers.append(
                Trigger(label, tuple(found.members[labels[found.members] == label].tolist()), pattern)
            )
        sure = (0.5 if found.relabelled else 0.35) / (1 + found.blur)
        for index in found.members.tolist():
            score = 0.5 + sure * float(np.clip(found.mark.scores[index], 0, 1))
            flags.setdefault(index, Flag(index, "backdoor", score, reason))
    progress(_STAGE, total, total)
    notes: tuple[str, ...] = ()
    untested = words.untested
    if small := int((sizes < MIN_GROUP).sum()):
        share = f"{small:,} of the {len(sizes):,} classes"
        notes = (f"Backdoors were not looked for in {share}: they have fewer than {MIN_GROUP} samples.",)
        if 2 * sizes[sizes < MIN_GROUP].sum() > sizes.sum():
            untested = {"backdoor": notes[0]}
    if 2 * sizes.sum() < len(labels):
        untested = {
            "backdoor": f"Backdoors were looked for only in the {sizes.sum():,} samples with a label."
        }
    return Result(tuple(flags[index] for index in sorted(flags)), tuple(triggers), notes, untested)


def _untested(need: str) -> Result:
    return Result(untested={"backdoor": f"Backdoors were not looked for: that needs {need}."})


def _reason(found: Evidence) -> str:
    group = f"One of {plural(len(found.members), 'sample')} that share a pattern"
    if not found.relabelled:
        return (
            f"{group} and are otherwise unrelated; {found.purity:.0%} of all samples with the pattern "
            "have this label. The labels may be right: a watermark looks the same."
        )
    return (
        f"{group} and otherwise look like another class: {found.agreement:.0%} of the samples most like them "
        f"have their label, where {found.usual:.0%} is usual."
    )


def _pattern(found: Evidence, samples: Samples, looks: Embedding, rng: np.random.Generator) -> Floats | None:
    """How the members differ from the samples most like them, wherever that is more than noise."""
    rows = samples.images if samples.images is not None else samples.table
    if rows is None or found.mark.pattern is not None:
        return found.mark.pattern
    asked = subsample(found.members, 400, rng)
    pool: Indices = np.flatnonzero(looks.distinct & ~(found.mark.scores > 0.5))
    twins = nearest(looks.points, asked, pool, 1)[0][:, 0]
    differences = rows[asked].astype(np.float64) - rows[twins]
    mean = differences.mean(axis=0)
    clear = np.abs(mean) > 3 * differences.std(axis=0) / np.sqrt(len(asked))
    limit = np.finfo(np.float32).max
    return np.asarray(np.clip(mean * clear if clear.any() else mean, -limit, limit), np.float32)
