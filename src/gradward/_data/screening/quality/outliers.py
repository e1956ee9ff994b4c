"""Finds outliers by robust z-scores, PCA, an Isolation Forest and a one-class SVM."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from sklearn.ensemble import IsolationForest
from sklearn.svm import OneClassSVM

from gradward._base.text import plural
from gradward._data.screening.linalg import (
    PCA,
    Floats,
    Indices,
    Mask,
    blockwise,
    robust_scale,
    sample_indices,
    squared_distances,
)
from gradward._data.screening.quality.descriptors import (
    IMAGE_STATISTICS,
    TEXT_STATISTICS,
    image_statistics,
    text_statistics,
    thumbnail,
)
from gradward._data.screening.samples import Flag, Progress, Result, Samples

_MIN_SAMPLES = 20
# In units of a test's fence: how far out one test must put a sample alone, or when another agrees.
_ALONE, _TOGETHER, _AGREES = 1.6, 1.25, 0.6
_GROSS = 0.8  # Real sets have a stray sample or two with a lower score.
_TESTS = ("robust z-score", "PCA", "Isolation Forest", "one-class SVM")
_STAGE = "Looking for outliers"

_TAIL = 30
_MAX_OUTSIDE = 0.08  # More samples than this, however far off, are a part of the data.
_FALSE_ALARMS = 0.03  # Beyond the fence of an exponential tail. Most tails are shorter.


@dataclass(frozen=True)
class _View:
    """One numeric description of the samples, in which outliers are sought."""

    measures: Floats  # Columns in common units, each tested alone.
    name: Callable[[int], str]  # Of such a column.
    rows: Floats  # Tested as a whole.
    source: str = ""
    covariates: Floats | None = None  # Columns that predict the PCA residual: a busy image has a large one.


def find_outliers(samples: Samples, rng: Generator, progress: Progress) -> Result:
    """Flags samples that one test puts far out, or that two agree on."""
    if len(samples) < _MIN_SAMPLES:
        return Result(
            untested={"outlier": f"Outliers were not sought: that takes at least {_MIN_SAMPLES} samples."}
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


def _views(samples: Samples, rng: Generator) -> Iterator[_View]:
    if samples.images is not None:
        measures = blockwise(image_statistics, samples.images)
        covariates = np.column_stack([measures[:, [0, 1, 3]], np.log(measures[:, 2] + 0.003)])
        rows = blockwise(thumbnail, samples.images)
        # Pixels that seldom vary count more.
        rows /= rows[sample_indices(len(rows), 5000, rng)].std(axis=0) + 0.06
        measures = robust_scale(measures, rng, least=list(IMAGE_STATISTICS.values()))
        yield _View(measures, list(IMAGE_STATISTICS).__getitem__, rows, covariates=covariates)
    elif samples.table is not None:
        table = robust_scale(_log_scale_skewed(samples.table), rng)
        yield _View(table, lambda column: f"numeric column {column + 1}", table)
    else:
        measures = text_statistics(samples.texts or ())
        measures = robust_scale(measures, rng, least=list(TEXT_STATISTICS.values()))
        yield _View(measures, list(TEXT_STATISTICS).__getitem__, measures)
    if samples.features is not None and samples.features is not samples.table:
        rows = robust_scale(samples.features, rng, one_unit=True)
        lengths = blockwise(lambda block: np.log(np.linalg.norm(block, axis=1, keepdims=True) + 1e-3), rows)
        yield _View(
            robust_scale(lengths, rng), lambda _: "distance from the centre", rows, " in the model's features"
        )


def _log_scale_skewed(table: Floats) -> Floats:
    """Columns such as prices and counts on a log scale, where their long tail is ordinary."""
    table = table.copy()
    for column in table.T:
        positive = column[column > 0].astype(np.float64)
        if len(positive) < _MIN_SAMPLES or np.mean(column < 0) > 0.05:
            continue
        low, middle, high = np.quantile(positive, [0.1, 0.5, 0.9])
        if high - middle > 1.3 * (middle - low) and high > 1.5 * low:
            knee = low / 100 if len(positive) > 0.99 * len(column) else middle
            column[:] = np.arcsinh(column.astype(np.float64) / knee)
    return table


def _column_scores(measures: Floats) -> tuple[Floats, Indices]:
    """How far towards a fence each sample's most extreme column is, and which that is."""
    farthest, which = np.zeros(len(measures), np.float32), np.zeros(len(measures), np.intp)
    for place in range(measures.shape[1]):
        column = measures[:, place].copy()
        for side in (column, -column):
            # A value that is rare but near, such as a seldom used category, is no outlier.
            scores = np.minimum(tail_score(side, 2 * measures.shape[1]), side / 5)
            which[scores > farthest] = place
            farthest = np.maximum(farthest, scores)
    return farthest, which


def _model_scores(view: _View, suspicion: Floats, rng: Generator, tick: Callable[[], None]) -> list[Floats]:
    """Tail scores by PCA, the forest and the SVM.

    Each half of the rows is scored by models of the other half, less its most suspect rows, which would mask
    outliers like them.
    """
    rows = view.rows
    centre = np.median(rows[sample_indices(len(rows), 1000, rng)], axis=0)
    distance = blockwise(lambda block: np.linalg.norm(block - centre, axis=1), rows)
    usual = np.maximum(suspicion, tail_score(distance)) < _AGREES
    usual |= usual.mean() < 0.75
    scores = np.zeros((3, len(rows)))
    halves = np.array_split(rng.permutation(len(rows)), 2)
    for scored, others in (halves, halves[::-1]):
        fitted = rows[others[usual[others]][: max(500, min(5000, 2**23 // rows.shape[1]))]]
        axes = PCA.of(fitted, 32, rng)
        few, placed = axes.transform(fitted), blockwise(axes.transform, rows)[scored]
        found = (
            _pca_distance(fitted, rows, rng)[scored],
            _forest_score(few, placed, rng),
            _svm_distance(few, placed, rng),
        )
        scores[:, scored] = [each - np.median(each) for each in found]
        tick()
    if view.covariates is not None and len(rows) >= 200:
        known = np.column_stack([view.covariates, np.ones(len(rows))])
        scores[0] -= known @ np.linalg.lstsq(known[usual], scores[0, usual], rcond=1e-6)[0]
    # The forest and the SVM have the more ragged tails on clean data, so their fences stand farther out.
    return [tail_score(scores[0]), tail_score(scores[1]) / 1.3, tail_score(scores[2]) / 1.7]


def _flags(view: _View, rng: Generator, tick: Callable[[], None]) -> Iterator[Flag]:
    column_scores, which = _column_scores(view.measures)
    tick()
    scores = np.stack([column_scores, *_model_scores(view, column_scores, rng, tick)], axis=1)
    second, first = np.sort(scores, axis=1)[:, -2:].T
    for index in np.flatnonzero((first > _ALONE) | ((first > _TOGETHER) & (second > _AGREES))).tolist():
        z = view.measures[index, which[index]]
        names = (f"{_TESTS[0]} ({z:+,.1f} for {view.name(int(which[index]))})", *_TESTS[1:])
        agreeing = [name for name, each in zip(names, scores[index], strict=True) if each > _AGREES]
        reason = (
            f"Far from the other samples{view.source}, by {len(agreeing)} of 4 tests: {', '.join(agreeing)}."
        )
        strength = float(np.maximum(scores[index], 0).sum())
        score = strength / (1 + strength)
        yield Flag(index, "outlier", score, reason, mild=score < _GROSS)


def _in_distant_classes(flagged: Indices, labels: Indices | None) -> Mask:
    """Which flagged samples belong to a class of five or more that is mostly flagged: a distant class."""
    if labels is None:
        return np.zeros(len(flagged), bool)
    names, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    distant = (names >= 0) & (sizes >= 5) & (np.bincount(classes[flagged], minlength=len(names)) > sizes / 2)
    return np.asarray(distant[classes[flagged]])


def tail_score(scores: Floats, tries: int = 1) -> Floats:
    """Rescales scores so that their tail starts at 0 and the outlier threshold, or fence, is at 1.

    An exponential tail is fitted to the highest scores that are taken as ordinary, and those that this tail
    makes likely are taken in, until there are no more. So a long tail moves the fence out, and a group beyond
    a gap does not. `tries` is how many such tests the caller makes, each a chance of a false alarm.
    """
    middle = np.median(scores)
    upper = np.sort(scores[scores > middle]).astype(np.float64)
    if len(upper) < 8:
        return np.zeros(len(scores), np.float32)
    tail = min(_TAIL, len(upper) // 2)
    inside = len(upper) - max(2, int(2 * _MAX_OUTSIDE * len(upper)))
    # Without a floor, scores that tie or have a bound would get a fence right at their end.
    least = 0.25 * (upper[len(upper) // 2] - middle)
    while True:
        start = upper[inside - tail - 1]
        scale = max(upper[inside - tail : inside].mean() - start, least)
        before, inside = inside, int(np.searchsorted(upper, start + scale * np.log(2 * tail), "right"))
        if inside <= before:
            break
    # This tends to log(tail / false alarms), and allows for the error of a scale fitted to few scores.
    scales = tail * ((tail * tries / _FALSE_ALARMS) ** (1 / tail) - 1)
    return np.asarray(np.clip((scores - start) / (scales * scale), -1e6, 1e6), np.float32)


def _pca_distance(fitted: Floats, rows: Floats, rng: Generator) -> Floats:
    """The logarithm of the squared distance under probabilistic PCA: off the main axes, and along them."""
    most = max(1, min(32, len(fitted) // 10, fitted.shape[1]))
    axes = PCA.of(fitted, most, rng)
    total = float(fitted.var(axis=0).sum())
    rest = max(total - float(axes.variances.sum()), 0) / max(fitted.shape[1] - most, 1)
    floor = 0.01 * total / fitted.shape[1] + 1e-9

    def distance(block: Floats) -> Floats:
        along = axes.transform(block)
        off = ((block - axes.centre - along @ axes.directions.T) ** 2).sum(axis=1)
        return np.asarray(off / (rest + floor) + (along**2 / (axes.variances + floor)).sum(axis=1))

    return np.log(blockwise(distance, rows) + 1)


def _forest_score(fitted: Floats, rows: Floats, rng: Generator) -> Floats:
    forest = IsolationForest(n_estimators=32, random_state=int(rng.integers(2**31)))
    return np.asarray(-forest.fit(fitted).score_samples(rows))


def _svm_distance(fitted: Floats, rows: Floats, rng: Generator) -> Floats:
    """A one-class SVM of at most 1,500 rows. Its sum of kernels is turned back into a log distance."""
    fitted = fitted[sample_indices(len(fitted), 1500, rng)]
    width = float(fitted.var(axis=0).sum()) + 1e-9
    svm = OneClassSVM(nu=0.2, gamma=1 / width).fit(fitted)
    support, weights = svm.support_vectors_.astype(np.float32), svm.dual_coef_[0]
    weights = (weights / weights.sum()).astype(np.float32)

    def distance(block: Floats) -> Floats:
        squares = squared_distances(block, support) / width
        least = squares.min(axis=1)  # Taken out first, or far rows would all underflow to the same zero.
        return np.asarray(least - np.log(np.exp(np.maximum(least[:, None] - squares, -60)) @ weights))

    return np.log(np.maximum(blockwise(distance, rows), 0) + 0.3)
