"""Samples far from all the rest, by robust z-scores, PCA, an Isolation Forest and a one-class SVM."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from gradward._base.text import plural
from gradward._data.screening.quality import isolation, pictures, words
from gradward._data.screening.quality.fences import reach
from gradward._data.screening.quality.spaces import (
    Axes,
    Floats,
    Indices,
    Mask,
    blockwise,
    in_common_units,
    some_of,
)
from gradward._data.screening.samples import Flag, Progress, Result, Samples

_FEWEST = 20
# In units of a test's fence: how far out one test must put a sample alone, or when another agrees.
_ALONE, _TOGETHER, _AGREES = 1.6, 1.25, 0.6
_GROSS = 0.8  # Real sets have a stray sample or two with a lower score.
_TESTS = ("robust z-score", "PCA", "Isolation Forest", "one-class SVM")
_STAGE = "Looking for outliers"


@dataclass(frozen=True)
class _View:
    """One description of the samples."""

    measures: Floats  # Columns in common units, each tested alone.
    name: Callable[[int], str]  # Of such a column.
    rows: Floats  # Tested as a whole.
    source: str = ""
    excuses: Floats | None = None  # Columns that predict the PCA residual: a busy image has a large one.


def find_outliers(samples: Samples, rng: np.random.Generator, progress: Progress) -> Result:
    if len(samples) < _FEWEST:
        return Result(
            untested={"outlier": f"Outliers were not sought: that takes at least {_FEWEST} samples."}
        )
    flags: dict[int, Flag] = {}
    steps = 3 * (1 + (samples.features is not None))
    ticks = iter(range(1, steps + 1))
    progress(_STAGE, 0, steps)
    for view in _views(samples, rng):
        for flag in _flags(view, rng, lambda: progress(_STAGE, next(ticks), steps)):
            flags[flag.index] = max(flag, flags.get(flag.index, flag), key=lambda each: each.score)
    apart = _in_distant_classes(np.array(list(flags), np.intp), samples.labels)
    kept = tuple(flag for flag, excused in zip(flags.values(), apart, strict=True) if not excused)
    note = (
        f"Not called outliers: {plural(int(apart.sum()), 'sample')} whose whole class lies far from the rest."
    )
    return Result(kept, notes=(note,) if apart.any() else ())


def _views(samples: Samples, rng: np.random.Generator) -> Iterator[_View]:
    if samples.images is not None:
        measures = blockwise(pictures.measures, samples.images)
        excuses = np.column_stack([measures[:, [0, 1, 3]], np.log(measures[:, 2] + 0.003)])
        rows = blockwise(pictures.thumbnail, samples.images)
        rows /= rows[some_of(len(rows), 5000, rng)].std(axis=0) + 0.06  # Pixels that seldom vary count more.
        measures = in_common_units(measures, rng, least=list(pictures.MEASURES.values()))
        yield _View(measures, list(pictures.MEASURES).__getitem__, rows, excuses=excuses)
    elif samples.table is not None:
        table = in_common_units(_unskewed(samples.table), rng)
        yield _View(table, lambda column: f"numeric column {column + 1}", table)
    else:
        measures = in_common_units(
            words.measures(samples.texts or ()), rng, least=list(words.MEASURES.values())
        )
        yield _View(measures, list(words.MEASURES).__getitem__, measures)
    if samples.features is not None and samples.features is not samples.table:
        rows = in_common_units(samples.features, rng, one_unit=True)
        lengths = blockwise(lambda block: np.log(np.linalg.norm(block, axis=1, keepdims=True) + 1e-3), rows)
        yield _View(
            in_common_units(lengths, rng),
            lambda _: "distance from the centre",
            rows,
            " in the model's features",
        )


def _unskewed(table: Floats) -> Floats:
    """Columns such as prices and counts on a log scale, where their long tail is ordinary."""
    table = table.copy()
    for column in table.T:
        positive = column[column > 0].astype(np.float64)
        if len(positive) < _FEWEST or np.mean(column < 0) > 0.05:
            continue
        low, middle, high = np.quantile(positive, [0.1, 0.5, 0.9])
        if high - middle > 1.3 * (middle - low) and high > 1.5 * low:
            knee = low / 100 if len(positive) > 0.99 * len(column) else middle
            column[:] = np.arcsinh(column.astype(np.float64) / knee)
    return table


def _by_column(measures: Floats) -> tuple[Floats, Indices]:
    """How far towards a fence each sample's most extreme column is, and which that is."""
    farthest, which = np.zeros(len(measures), np.float32), np.zeros(len(measures), np.intp)
    for place in range(measures.shape[1]):
        column = measures[:, place].copy()
        for side in (column, -column):
            # A value that is rare but near, such as a seldom used category, is no outlier.
            reached = np.minimum(reach(side, 2 * measures.shape[1]), side / 5)
            which[reached > farthest] = place
            farthest = np.maximum(farthest, reached)
    return farthest, which


def _as_a_whole(
    view: _View, suspicion: Floats, rng: np.random.Generator, tick: Callable[[], None]
) -> list[Floats]:
    """Each half is scored by models of the other, less its most suspect rows, which would hide their like."""
    rows = view.rows
    centre = np.median(rows[some_of(len(rows), 1000, rng)], axis=0)
    distance = blockwise(lambda block: np.linalg.norm(block - centre, axis=1), rows)
    usual = np.maximum(suspicion, reach(distance)) < _AGREES
    usual |= usual.mean() < 0.75
    scores = np.zeros((3, len(rows)))
    halves = np.array_split(rng.permutation(len(rows)), 2)
    for scored, others in (halves, halves[::-1]):
        fitted = rows[others[usual[others]][: max(500, min(5000, 2**23 // rows.shape[1]))]]
        axes = Axes.of(fitted, 32, rng)
        few, placed = axes.place(fitted), blockwise(axes.place, rows)[scored]
        found = (
            isolation.by_residual(fitted, rows, rng)[scored],
            isolation.by_forest(few, placed, rng),
            isolation.by_support(few, placed, rng),
        )
        scores[:, scored] = [each - np.median(each) for each in found]
        tick()
    if view.excuses is not None and len(rows) >= 200:
        known = np.column_stack([view.excuses, np.ones(len(rows))])
        scores[0] -= known @ np.linalg.lstsq(known[usual], scores[0, usual], rcond=1e-6)[0]
    # The forest and the SVM have the more ragged tails on clean data, so their fences stand farther out.
    return [reach(scores[0]), reach(scores[1]) / 1.3, reach(scores[2]) / 1.7]


def _flags(view: _View, rng: np.random.Generator, tick: Callable[[], None]) -> Iterator[Flag]:
    by_column, which = _by_column(view.measures)
    tick()
    reached = np.stack([by_column, *_as_a_whole(view, by_column, rng, tick)], axis=1)
    second, first = np.sort(reached, axis=1)[:, -2:].T
    for index in np.flatnonzero((first > _ALONE) | ((first > _TOGETHER) & (second > _AGREES))).tolist():
        z = view.measures[index, which[index]]
        names = (f"{_TESTS[0]} ({z:+,.1f} for {view.name(int(which[index]))})", *_TESTS[1:])
        agreeing = [name for name, each in zip(names, reached[index], strict=True) if each > _AGREES]
        reason = (
            f"Far from the other samples{view.source}, by {len(agreeing)} of 4 tests: {', '.join(agreeing)}."
        )
        strength = float(np.maximum(reached[index], 0).sum())
        score = strength / (1 + strength)
        yield Flag(index, "outlier", score, reason, mild=score < _GROSS)


def _in_distant_classes(flagged: Indices, labels: Indices | None) -> Mask:
    """A small class may differ from all others. A class of one to four is too small to vouch for itself."""
    if labels is None:
        return np.zeros(len(flagged), bool)
    names, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    distant = (names >= 0) & (sizes >= 5) & (np.bincount(classes[flagged], minlength=len(names)) > sizes / 2)
    return np.asarray(distant[classes[flagged]])
