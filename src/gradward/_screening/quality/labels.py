"""Labels that were likely flipped."""

import numpy as np
from scipy import sparse

from gradward._screening.quality import noise, opinions, pictures, words
from gradward._screening.quality.spaces import Floats, Indices, in_common_units, reduced
from gradward._screening.samples import Flag, Progress, Result, Samples

_SMALLEST_CLASS = 4
_FEWEST = 20
_CANDIDATES = 12
_MOST_REGRESSED = 128  # Classes. The regressions cost time and memory for each one.
_FLAGGED = 0.2
_AXES = 128


def find_flips(samples: Samples, rng: np.random.Generator, progress: Progress) -> Result:
    if samples.labels is None or not (samples.labels >= 0).any():
        return Result(notes=("Labels were not tested: the samples have none.",))
    tested = np.flatnonzero(samples.labels >= 0)
    names, labels, sizes = np.unique(samples.labels[tested], return_inverse=True, return_counts=True)
    tested = tested[sizes[labels] >= _SMALLEST_CLASS]
    names, labels = np.unique(samples.labels[tested], return_inverse=True)
    if len(names) < 2 or len(tested) < _FEWEST:
        return Result(notes=("Labels were not tested: too few.",))
    classes, scores = _opinions(samples, tested, labels, rng, progress)
    found = noise.estimate(classes, scores, rng)
    flags = [
        Flag(
            int(tested[i]),
            "label",
            float(found.flipped[i]),
            "Likely flipped.",
            likely_label=int(names[found.likely[i]]),
        )
        for i in np.flatnonzero(found.shown & (found.flipped > _FLAGGED))
    ]
    return Result(tuple(flags))


def _opinions(
    samples: Samples, tested: Indices, labels: Indices, rng: np.random.Generator, progress: Progress
) -> tuple[Indices, list[Floats]]:
    terms = None
    if samples.texts is not None:
        terms = _terms([samples.texts[i] for i in tested])
    if samples.features is not None:
        points = reduced(in_common_units(samples.features, rng, one_unit=True), _AXES, rng)[tested]
    elif samples.images is not None:
        points = reduced(samples.images, _AXES, rng, pictures.appearance)[tested]
    elif samples.table is not None:
        points = reduced(2 * np.arcsinh(in_common_units(samples.table, rng) / 2), _AXES, rng)[tested]
    else:
        points = _topics(terms, rng)
    classes, linear = opinions.by_class_means(points, labels, _CANDIDATES)
    scores = [linear, opinions.by_neighbours(points, labels, classes, rng)]
    few = labels.max() < _MOST_REGRESSED
    if few:
        scores.append(np.take_along_axis(opinions.by_kernel(points, labels, rng), classes, 1))
    if terms is not None:
        scores.append(opinions.by_term_counts(terms, labels, classes))
        if few:
            scores.append(np.take_along_axis(opinions.by_term_weights(terms, labels, rng), classes, 1))
    return classes, scores


def _terms(texts: list[str]) -> sparse.csr_array:
    texts = [words.folded(text[: words.LONGEST]) for text in texts]
    whole = words.presence([*each, *words.pairs_of(each)] for each in map(words.words_of, texts))
    parts = words.run_presence([text[:600] for text in texts], 4)
    return sparse.hstack([words.weighted(whole), words.weighted(parts)], format="csr") * np.float32(0.5**0.5)


def _topics(terms: sparse.csr_array, rng: np.random.Generator) -> Floats:
    """The texts along the main axes of their terms, at unit length."""
    points = rng.standard_normal((terms.shape[0], 64), np.float32)
    for _ in range(3):
        points = np.linalg.qr(terms @ (terms.T @ points))[0]
    return np.asarray(points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-9))
