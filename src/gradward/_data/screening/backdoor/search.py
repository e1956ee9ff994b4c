"""Runs every search that suits the samples, and turns each confirmed trigger into flags."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.random import Generator

from gradward._base.text import plural
from gradward._data.screening.backdoor.colours import (
    colour_profiles,
    in_grey,
    regression_basis,
    search_colours,
)
from gradward._data.screening.backdoor.embedding import (
    MIN_GROUP,
    Embedding,
    Groups,
    build_embedding,
    image_points,
    nearest,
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
from gradward._data.screening.linalg import Floats, Images, Indices, Labels, Mask, subsample
from gradward._data.screening.samples import Flag, Progress, Result, Samples, Trigger

Search = Callable[[Embedding, Groups], Iterable[Candidate]]

_ROUNDS = 4  # A class can hold several backdoors, and the strongest hides the others.
_STAGE = "backdoors"


@dataclass(frozen=True)
class _Space:
    """One form of the samples (images, a table or a model's features), with the searches that suit it."""

    embedding: Embedding
    views: list[WhitenedView]
    searches: list[Search]
    ablation: Ablation


def _image_space(images: Images, labels: Labels, rng: Generator) -> _Space:
    embedding = build_embedding(image_points(images, rng), labels, rng)
    flat, pool = images.reshape(len(images), -1), embedding.pool
    views = [WhitenedView(raw_pixels(images), pool, 1.0, rng)]
    views.append(WhitenedView(high_pass(images), pool, 0.01, rng))
    searches: list[Search] = [
        *(partial(search_directions, view, rng=rng, conclusive=True) for view in views),
        partial(search_values, flat, rng=rng, image=True),
        partial(search_patches, images, rng=rng),
    ]
    ablation = partial(ablate_trigger, flat, partial(image_points, images, rng), rng=rng)
    return _Space(embedding, views, searches, ablation)


def _colour_space(images: Images, labels: Labels, rng: Generator) -> _Space:
    """A filter changes every pixel, each by another amount, but gives unrelated images the same tones."""
    embedding = build_embedding(image_points(in_grey(images), rng), labels, rng)
    basis = regression_basis(standardised(colour_profiles(images), rng), rng)
    return _Space(embedding, [], [partial(search_colours, basis)], lambda *_: ())


def _table_space(table: Floats, labels: Labels, rng: Generator) -> _Space:
    standard = standardised(table, rng)
    embedding = build_embedding(table_points(standard, rng), labels, rng)
    view = WhitenedView(standard.__getitem__, embedding.pool, 1e-3, rng)
    searches: list[Search] = [
        # In a table, a separate group with the right labels is only a natural sub-cluster.
        partial(search_directions, view, rng=rng, conclusive=False),
        partial(search_values, encode_values(table), rng=rng, image=False),
    ]
    groups = [list(each) for each in one_hot_groups(table) if len(each) > 1]

    def points_of(keep: Mask) -> Floats:
        # Without its own column, a category's value would still show as zeros in all the others.
        fewer = keep.copy()
        for group in groups:
            fewer[group] = keep[group].all()
        return table_points(standard, rng, fewer if fewer.any() else keep)

    return _Space(embedding, [view], searches, partial(ablate_trigger, standard, points_of, rng=rng))


def _search(
    spaces: list[_Space], rng: Generator, step: Callable[[], None], benign: Callable[[Evidence], bool]
) -> list[Evidence]:
    """Searches round by round, and sets aside what each round finds.

    The first space is the samples' own, and a candidate in a model's features may also be evaluated there. A
    group that is `benign` is set aside like any other, since it may hide a fainter one.
    """
    found: list[Evidence] = []
    embedding, views = spaces[0].embedding, [view for space in spaces for view in space.views]
    flagged, taken = np.zeros((2, len(embedding.labels)), bool)
    wanted: set[int | None] = {None, *embedding.classes}
    for _ in range(_ROUNDS):
        left = [replace(space, embedding=space.embedding.without(taken)) for space in spaces]
        passed = []
        for space in left:
            groups = _groups(space.embedding, wanted)
            evaluated_in = [space] if space is left[0] else [left[0], space]
            for search in space.searches:
                for candidate in search(space.embedding, groups):
                    tried = (evaluate(candidate, each.embedding, each.ablation, rng) for each in evaluated_in)
                    if evidence := next(filter(None, tried), None):
                        passed.append(evidence)
                step()
        wanted = set()
        for evidence in _deduplicate(passed, left[0].embedding):
            evidence = _refine_scores(evidence, views, embedding, rng)
            members = _members_of(evidence, embedding)
            if (~taken[members]).sum() >= MIN_GROUP:
                taken[members] = True
                if not benign(evidence):
                    found.append(replace(evidence, members=members[~flagged[members]]))
                    flagged[members] = True
                wanted.add(evidence.candidate.label)
        if not wanted:
            break
    return found


def _groups(embedding: Embedding, wanted: set[int | None]) -> Groups:
    groups: Groups = {label: group for label, group in embedding.classes.items() if label in wanted}
    # In an all-to-all attack the trigger belongs to no one class, but to the mislabelled samples of all.
    suspects = np.flatnonzero(embedding.distinct & (embedding.disagreement > 0.75))
    if None in wanted and len(suspects) >= 2 * MIN_GROUP:
        groups[None] = suspects
    return groups


def _deduplicate(passed: list[Evidence], embedding: Embedding) -> list[Evidence]:
    """One result for each backdoor, which several searches often find: the one that explains most."""

    def merit(found: Evidence) -> float:
        explained = len(found.members) * max(found.usual - found.agreement, 0.1)
        weight = 0.5 if found.candidate.label is None else 1
        return explained * math.sqrt(found.purity) / (1 + found.ambiguity) * weight

    kept: list[Evidence] = []
    covered = np.zeros(len(embedding.labels), bool)
    for found in sorted(passed, key=merit, reverse=True):
        if covered[found.members].mean() < 0.25:
            kept.append(found)
            covered[found.members] = True
    return kept


def _refine_scores(
    found: Evidence, views: list[WhitenedView], embedding: Embedding, rng: Generator
) -> Evidence:
    """Scores a faint trigger in all views together, since each misses it in different samples."""
    if not found.relabelled or found.candidate.exact or found.candidate.final or found.ambiguity <= 0.02:
        return found
    own = found.candidate.in_class(embedding.labels)
    scored = np.union1d(np.flatnonzero(own), subsample(np.flatnonzero(embedding.distinct & ~own), 3000, rng))
    for _ in range(2):
        members = _members_of(found, embedding)
        if len(members := subsample(members[embedding.distinct[members]], 1000, rng)) < MIN_GROUP:
            break
        columns = np.stack([_held_out_scores(view, members, scored) for view in views], axis=1, dtype=float)
        unmarked = columns[found.candidate.scores[scored] <= 0.5]
        marked = columns[np.searchsorted(scored, members)]
        centre = np.median(unmarked, axis=0)
        shift = np.median(marked, axis=0) - centre
        spread = np.atleast_2d(np.cov(unmarked, rowvar=False) + np.cov(marked, rowvar=False) / 4)
        weights = np.linalg.lstsq(spread, shift, rcond=None)[0]
        if not shift @ weights > 0:
            break
        scores = np.full(len(own), np.nan, np.float32)
        scores[scored] = (columns - centre) @ weights / (shift @ weights)
        found = replace(found, candidate=replace(found.candidate, scores=scores))
    return found


def _held_out_scores(view: WhitenedView, members: Indices, scored: Indices) -> Floats:
    rows = view(members)
    total = rows.sum(axis=0)
    scores = view.along(total[:, None], scored)[:, 0] / len(members)
    own = np.einsum("ij,ij->i", rows, rows)
    scores[np.searchsorted(scored, members)] = (rows @ total - own) / (len(members) - 1)
    return np.asarray(scores, np.float32)


def _members_of(found: Evidence, embedding: Embedding) -> Indices:
    """The samples in a confirmed backdoor, copies included.

    Near the threshold, and where the trigger also occurs naturally, the neighbours' labels decide.
    """
    scores, label = found.candidate.scores, found.candidate.label
    own = found.candidate.in_class(embedding.labels)
    border = np.full(len(scores), 0.5)
    if found.relabelled and found.agreement < 0.35 * found.usual:
        lowest = 0.35 if label is None or found.candidate.exact else _clear_of_other_classes(found, embedding)
        border = 0.62 - (0.62 - lowest) * embedding.disagreement.astype(np.float64) ** 2
        if found.purity < 0.8:
            border = np.where(embedding.disagreement < 0.5, np.inf, np.maximum(border, 0.5))
        border[~embedding.distinct] = 0.5
    return np.flatnonzero(own & (scores > border))


def _clear_of_other_classes(found: Evidence, embedding: Embedding) -> float:
    """The score that the class's odd but clean samples would pass only once for every 50 members."""
    own = embedding.labels == found.candidate.label
    others = found.candidate.scores[embedding.distinct & ~own]
    benign = max(float((embedding.disagreement[own & (found.candidate.scores <= 0.5)] ** 4).sum()), 1)
    allowed = min(len(found.members) / 50 / benign, 0.01)
    return float(np.clip(np.nanquantile(others, 1 - allowed), 0.2, 0.45))


def find_backdoors(samples: Samples, *, seed: int, progress: Progress) -> Result:
    """Finds samples that share a planted trigger, without being told the class, the rate or the trigger."""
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
    if samples.images is not None and samples.images.shape[3] == 3:
        spaces.append(_colour_space(samples.images, labels, rng))
    spaces += [_table_space(table, labels, rng) for table in tables]
    if spaces and not any(space.embedding.classes for space in spaces):
        progress(_STAGE, total, total)
        return _untested(f"a class with at least {MIN_GROUP} samples that differ from each other")
    step()
    benign = (lambda _: False) if samples.table is None else OrdinaryFeatures(samples.table, labels).explains
    for found in _search(spaces, rng, step, benign) if spaces else ():
        if sum(int(index) in flags for index in found.members) > len(found.members) / 2:
            continue
        pattern, reason = _pattern(found, samples, spaces[0].embedding, rng), _reason(found)
        for label in np.unique(labels[found.members]).tolist():
            members = found.members[labels[found.members] == label]
            triggers.append(Trigger(label, tuple(members.tolist()), pattern))
        sure = (0.5 if found.relabelled else 0.35) / (1 + found.ambiguity)
        for index in found.members.tolist():
            score = 0.5 + sure * float(np.clip(found.candidate.scores[index], 0, 1))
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


def _pattern(found: Evidence, samples: Samples, embedding: Embedding, rng: Generator) -> Floats | None:
    """How the members differ from the samples most like them, wherever that is more than noise."""
    rows = samples.images if samples.images is not None else samples.table
    if rows is None or found.candidate.pattern is not None:
        return found.candidate.pattern
    queries = subsample(found.members, 400, rng)
    pool: Indices = np.flatnonzero(embedding.distinct & ~found.candidate.carried)
    twins = nearest(embedding.points, queries, pool, 1)[0][:, 0]
    differences = rows[queries].astype(np.float64) - rows[twins]
    mean = differences.mean(axis=0)
    clear = np.abs(mean) > 3 * differences.std(axis=0) / np.sqrt(len(queries))
    limit = np.finfo(np.float32).max
    return np.asarray(np.clip(mean * clear if clear.any() else mean, -limit, limit), np.float32)
