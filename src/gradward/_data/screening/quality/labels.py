"""Finds labels that were likely flipped, from the held-out scores of several classifiers."""

from collections.abc import Callable
from itertools import count

import numpy as np
from numpy.random import Generator
from scipy import sparse

from gradward._base.text import plural
from gradward._data.screening.linalg import Floats, Indices, Mask, pca_reduce, robust_scale
from gradward._data.screening.quality.classifiers import (
    kernel_ridge_scores,
    knn_scores,
    lda_scores,
    naive_bayes_scores,
    term_ridge_scores,
    top_classes,
)
from gradward._data.screening.quality.descriptors import edge_features, latent_topics, tfidf_terms
from gradward._data.screening.quality.label_noise import LabelNoise, estimate_noise
from gradward._data.screening.samples import Flag, Kind, Progress, Result, Samples

_MIN_CLASS_SIZE = 4
_MIN_SAMPLES = 20
_AXES = 128
_CANDIDATES = 12
_MAX_REGRESSED = 128  # Classes. The regressions cost time and memory for each one.
_COVERED = 0.93  # Labels are flagged until they are expected to hold this share of the flips,
_NEVER, _ALWAYS = 0.04, 0.3  # within these bounds on the probability of a flip.
_STAGE, _STEPS = "Testing labels", 5


def find_flips(samples: Samples, rng: Generator, progress: Progress) -> Result:
    """Flags labels only if the set has more disagreement than the overlap of its classes explains."""
    if samples.labels is None or not (samples.labels >= 0).any():
        return Result(untested={"label": "Labels were not tested: the samples have none."})
    labelled = np.flatnonzero(samples.labels >= 0)
    _, labels, sizes = np.unique(samples.labels[labelled], return_inverse=True, return_counts=True)
    tested = labelled[sizes[labels] >= _MIN_CLASS_SIZE]
    names, labels = np.unique(samples.labels[tested], return_inverse=True)
    if len(names) < 2 or len(tested) < _MIN_SAMPLES:
        need = f"two classes of {_MIN_CLASS_SIZE} or more samples, and {_MIN_SAMPLES} such samples in all"
        return Result(untested={"label": f"Labels were not tested: that takes {need}."})
    notes = []
    if small := len(labelled) - len(tested):
        notes.append(f"Not tested: {plural(small, 'label')} in classes of under {_MIN_CLASS_SIZE} samples.")

    steps = count()

    def tick() -> None:
        progress(_STAGE, next(steps), _STEPS)

    classes, scores = _held_out_scores(samples, tested, labels, rng, tick)
    noise = estimate_noise(classes, scores, rng, categorical=_has_categories(samples))
    tick()
    flagged = _worth_flagging(noise)
    suspects = zip(tested[flagged], noise.flipped[flagged], names[noise.likely[flagged]], strict=True)
    flags = tuple(
        Flag(int(index), "label", float(chance), _reason(chance, noise.rate), likely_label=int(likely))
        for index, chance, likely in suspects
    )
    untested: dict[Kind, str] = {"label": notes[0]} if small > len(tested) else {}
    return Result(flags, notes=(*notes, *_summary(noise, flagged, labels)), untested=untested)


def _has_categories(samples: Samples) -> bool:
    if samples.table is None:
        return False
    return any(1 < len(np.unique(column)) <= 10 for column in samples.table[:: len(samples) // 2000 + 1].T)


def _worth_flagging(noise: LabelNoise) -> Mask:
    chances = np.sort(noise.flipped[noise.significant])[::-1]
    if not len(chances):
        return noise.significant
    covering = chances[np.searchsorted(np.cumsum(chances), _COVERED * chances.sum())]
    # A flagged label must at least be more suspect than one picked blindly.
    threshold = min(max(covering, _NEVER, 1.2 * noise.rate), _ALWAYS)
    return np.asarray(noise.significant & (noise.flipped >= threshold))


def _reason(chance: float, rate: float) -> str:
    return (
        f"Classifiers that never saw this label give it a {min(chance, 0.99):.0%} chance of being flipped, "
        f"in a set where about {_percent(rate)} of the labels are."
    )


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def _summary(noise: LabelNoise, flagged: Mask, labels: Indices) -> list[str]:
    """What the flags are worth, or what their absence is."""
    disputed = int((noise.disputed & ~flagged).sum())
    if flagged.any():
        real, rest = noise.flipped[flagged].sum(), noise.flipped[~flagged].sum()
        return [
            f"Of the {plural(int(flagged.sum()), 'flagged label')} about {real:,.0f} should be real flips, "
            f"most of them among the highest scores. About {rest:,.0f} more may have been missed."
        ]
    guessing = np.bincount(labels).max() / len(labels)
    if 1 - noise.disputed.mean() < guessing + 0.2 * (1 - guessing):
        return [
            "Flipped labels could not be told from right ones: the classifiers do little better than "
            "guessing. Features from a model that knows the task would help."
        ]
    held = (
        f"Not flagged: {plural(disputed, 'label')} that the classifiers would not have chosen, "
        "since the overlap between the classes explains that many."
    )
    return [held] if disputed else []


def _held_out_scores(
    samples: Samples, tested: Indices, labels: Indices, rng: Generator, tick: Callable[[], None]
) -> tuple[Indices, list[Floats]]:
    """Each sample's candidate classes, its own first, and every classifier's scores for them."""
    tick()
    terms = None if samples.texts is None else tfidf_terms([samples.texts[index] for index in tested])
    points = _embed(samples, tested, terms, rng)
    tick()
    regressions: list[Floats] = []
    if labels.max() < _MAX_REGRESSED:
        if terms is not None:
            regressions.append(term_ridge_scores(terms, labels, rng))
        if terms is None or samples.features is not None:
            regressions.append(kernel_ridge_scores(points, labels, rng))
    tick()
    if regressions:
        pooled = np.mean(regressions, axis=0)
        classes = top_classes(pooled, labels, _CANDIDATES)
        trusted = pooled[np.arange(len(labels)), labels] > pooled.max(axis=1) - 0.5
        # The first fit suits labels that are flipped, and the second those that are a matter of chance.
        for fitted in (trusted, np.ones_like(trusted)):
            regressions.append(np.concatenate(list(lda_scores(points, labels, fitted))))
        scores = [np.take_along_axis(each, classes, 1) for each in regressions]
    else:
        classes, linear = _scores_for_many_classes(points, labels)
        scores = [linear]
    tick()
    scores.append(knn_scores(points, labels, classes, rng))
    if terms is not None:
        scores.append(naive_bayes_scores(terms, labels, classes))
    tick()
    return classes, scores


def _scores_for_many_classes(points: Floats, labels: Indices) -> tuple[Indices, Floats]:
    """Candidates and their linear scores, without ever holding a score for every sample and class."""
    classes, scores = np.empty((len(labels), _CANDIDATES), np.intp), np.empty((len(labels), _CANDIDATES))
    done = 0
    for part in lda_scores(points, labels, np.ones(len(labels), bool)):
        block, done = slice(done, done + len(part)), done + len(part)
        classes[block] = top_classes(part, labels[block], _CANDIDATES)
        scores[block] = np.take_along_axis(part, classes[block], 1)
    return classes, scores


def _embed(samples: Samples, tested: Indices, terms: sparse.csr_array, rng: Generator) -> Floats:
    if samples.features is not None:
        return pca_reduce(robust_scale(samples.features, rng, one_unit=True), _AXES, rng)[tested]
    if samples.images is not None:
        return pca_reduce(samples.images, _AXES, rng, edge_features)[tested]
    if samples.table is not None:
        # arcsinh keeps one extreme value from deciding a row's class.
        table = robust_scale(samples.table, rng)
        return pca_reduce(table, _AXES, rng, lambda rows: 2 * np.arcsinh(rows / 2))[tested]
    return latent_topics(terms, rng)
