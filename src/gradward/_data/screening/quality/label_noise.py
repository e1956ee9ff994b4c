"""Estimates whether labels disagree with the classifiers more than class overlap explains, and which do.

The model: a sample's true class follows a softmax of the classifiers' weighted scores, and its label is
then changed from one class to another at some rate, whatever the sample looks like. Overlap makes
disagreements that thin out away from the boundary between two classes. Flips do not thin out.

In every array a row holds one sample's candidate classes, with its own label first. A `transition` is the
probability of that label given each candidate.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from scipy import optimize, special

from gradward._data.screening.linalg import Floats, Indices, Mask, sample_indices

_NATURAL = 0.015  # A clean set may seem to have flips at this share of the rate at which its classes overlap.
_NATURAL_PAIR = 0.5  # The same between two given classes, where it varies much more.
_EVIDENCE = 3.0  # The log-likelihood ratio that shows noise.
_MAX_RATE = 0.45
_MAX_FITTED = 30_000
_SMALL_SET = 100  # Samples.
_MAX_PAIRED = 200  # Classes. Beyond, all pairs share one rate.


@dataclass(frozen=True)
class LabelNoise:
    """The estimated label noise of a data set, overall and for each sample."""

    rate: float  # The estimated share of changed labels.
    flipped: Floats  # For each sample, the probability that its label is not its class.
    likely: Indices  # The likeliest class other than its label.
    disputed: Mask  # Whether the classifiers like that class as well as its label, or better.
    significant: Mask  # Whether changes from that class to its label are beyond what a clean set has.


@dataclass(frozen=True)
class _NoiseModel:
    """The likelihood of the labels, given the classifiers' scores, their weights and the rates of flips."""

    classes: Indices  # (n, candidates)
    scores: Floats  # (classifiers, n, candidates)
    count: int  # Of classes.
    min_margin: float = 0.0

    def logits(self, weights: Floats) -> Floats:
        return np.asarray(np.tensordot(weights.astype(np.float32), self.scores, 1), np.float64)

    def probabilities(self, weights: Floats) -> Floats:
        return np.asarray(special.softmax(self.logits(weights), axis=1))

    def uniform(self, rate: float) -> Floats:
        """The chance of the sample's label given each candidate, when all changes are equally common."""
        return np.array([[1 - rate, *[rate / (self.count - 1)] * (self.classes.shape[1] - 1)]])

    def paired(self, rates: Floats) -> Floats:
        return rates[self.classes, self.classes[:, :1]]

    def fit(self, start: Floats, transition: Floats) -> Floats:
        """The weights under which the labels are likeliest."""

        def loss(weights: Floats) -> tuple[float, Floats]:
            probabilities = self.probabilities(weights)
            joint = probabilities * transition
            total = joint.sum(axis=1, keepdims=True) + 1e-300
            slope = np.tensordot(self.scores, (probabilities - joint / total).astype(np.float32), 2)
            # The small penalty keeps the weights finite when the classes are separable.
            value = 0.002 * weights @ weights - np.log(total).sum()
            return value / len(total), (slope + 0.004 * weights) / len(total)

        bounds = [(0, None)] * (len(start) - 1) + [(-1, 2)]
        options = {"maxiter": 25, "ftol": 1e-6}
        weights = optimize.minimize(loss, start, jac=True, bounds=bounds, options=options).x
        margin = float(np.median(_margins(self.logits(weights))))
        return np.asarray(weights * max(1, self.min_margin / max(margin, 1e-6)))

    def likelihood(self, weights: Floats, transition: Floats) -> float:
        return float(np.log((self.probabilities(weights) * transition).sum(axis=1) + 1e-300).sum())

    def gain(self, weights: Floats, transition: Floats, natural: Floats) -> float:
        """The log-likelihood ratio of `transition` to the best that can be done with the `natural` one."""
        return self.likelihood(weights, transition) - self.likelihood(self.fit(weights, natural), natural)

    def fit_uniform(self, weights: Floats) -> tuple[Floats, float]:
        rate = 0.03
        for _ in range(12):
            weights = self.fit(weights, self.uniform(rate))
            own = self.probabilities(weights)[:, 0]
            before, rate = rate, _likeliest_rate(own, (1 - own) / (self.count - 1))
            if abs(rate - before) < 0.02 * before:
                break
        return weights, rate

    def by_pair(self, values: Floats) -> Floats:
        """Sums of `values` for each (candidate, label)."""
        cells = self.classes * self.count + self.classes[:, :1]
        sums = np.bincount(cells.ravel(), values.ravel(), self.count**2)
        return np.asarray(sums, np.float64).reshape(self.count, -1)


def _margins(logits: Floats) -> Floats:
    top = np.partition(logits, -2, axis=1)
    return np.asarray(top[:, -1] - top[:, -2])


def _likeliest_rate(kept: Floats, changed: Floats) -> float:
    def loss(rate: float) -> float:
        return -float(np.log((1 - rate) * kept + rate * changed + 1e-300).sum())

    return float(optimize.minimize_scalar(loss, bounds=(1e-7, _MAX_RATE), options={"xatol": 1e-6}).x)


def _least_margin(logits: Floats, labels: Indices) -> float:
    """How sure the softmax must be of a typical sample, given how few lie between the classes.

    Where classes lie far apart, a few flips and a hesitant softmax explain the labels equally well. For
    Gaussian classes the share of samples within half the typical margin gives the true log-odds. Real
    classes have longer tails, so only a part of that is asked for.
    """
    own = logits[:, 0] - logits[:, 1:].max(axis=1)
    groups = np.split(np.argsort(labels), np.cumsum(np.bincount(labels))[:-1])
    margins = _margins(logits)
    near = [
        np.mean(margins[group] < typical / 2) if (typical := np.median(own[group])) > 0 else 1.0
        for group in groups
        if len(group)
    ]
    share = min(float(np.mean(near)) + 2 / len(labels), 0.5)
    return float(0.7 * (2 * special.ndtri(share)) ** 2 - 3)


def _sharpened(model: _NoiseModel, categorical: bool) -> tuple[_NoiseModel, Floats, float]:
    """The weights and the common rate, with the least margin imposed unless the labels then fit worse.

    A categorical column leaves a gap between classes even when it only shifts the odds, and so may a small
    data set. There the margin may account for a few flips only.
    """
    classifiers = len(model.scores) - 1
    weights, rate = model.fit_uniform(np.array([4 / classifiers] * classifiers + [0]))
    logits = model.logits(weights)
    sharp = replace(model, min_margin=_least_margin(logits, model.classes[:, 0]))
    margin = np.median(_margins(logits))
    if margin < 0.5:  # There is nothing to sharpen.
        return model, weights, rate
    if margin >= sharp.min_margin:
        return sharp, weights, rate
    sharp_weights, sharp_rate = sharp.fit_uniform(weights)
    sharp_likelihood = sharp.likelihood(sharp_weights, sharp.uniform(sharp_rate))
    cost = model.likelihood(weights, model.uniform(rate)) - sharp_likelihood
    highest = 0.07 if categorical or len(logits) < _SMALL_SET else 0.33
    if sharp_rate < highest and cost < 2 * _EVIDENCE + 0.002 * len(logits):
        return sharp, sharp_weights, sharp_rate
    return model, weights, rate


def _posterior(probabilities: Floats, transition: Floats) -> Floats:
    joint = probabilities * transition
    return np.asarray(joint / (joint.sum(axis=1, keepdims=True) + 1e-300))


def _with_diagonal(rates: Floats) -> Floats:
    rates = rates * (1 - np.eye(len(rates)))
    rates *= _MAX_RATE / np.maximum(rates.sum(axis=1, keepdims=True), _MAX_RATE)
    return np.asarray(rates + np.diag(1 - rates.sum(axis=1)))


def _fit_pairs(model: _NoiseModel, weights: Floats, rate: float) -> tuple[Floats, Floats]:
    """Weights, and a rate for each pair of classes, drawn towards the common rate."""
    common = rate / (model.count - 1)
    rates = _with_diagonal(np.full((model.count,) * 2, max(common, 1e-3)))
    for _ in range(5):
        probabilities = model.probabilities(weights)
        for _ in range(6):
            moved = model.by_pair(_posterior(probabilities, model.paired(rates)))
            prior = min(0.5 / common, 100)
            rates = _with_diagonal((moved + prior * common) / (moved.sum(axis=1, keepdims=True) + prior))
        weights = model.fit(weights, model.paired(rates))
    return weights, rates


def _significant_pairs(model: _NoiseModel, weights: Floats, rates: Floats, allowed: float) -> Mask:
    """The pairs whose rate is beyond what their own overlap allows."""
    probabilities, count = model.probabilities(weights), model.count
    spread = np.zeros((len(probabilities), count), np.float32)
    np.put_along_axis(spread, model.classes, probabilities, 1)
    overlap = spread.T @ spread / (spread.sum(axis=0)[:, None] + 1e-9)
    natural = _with_diagonal(np.minimum(rates, allowed / (count - 1) + _NATURAL_PAIR * overlap))
    transition = model.paired(rates)
    gain = model.gain(weights, transition, model.paired(natural))
    # Each pair's own part of that gain, were it alone brought down to its natural rate.
    excess = (rates - natural) * (1 - np.eye(count))
    total = (probabilities * transition).sum(axis=1, keepdims=True)
    gains = -model.by_pair(np.log(np.maximum(1 - probabilities * model.paired(excess) / total, 1e-300)))
    gains -= excess * spread.sum(axis=0)[:, None]
    gains = np.minimum(gains, gain) - 2 * np.log(count)  # Each pair is a chance of a false alarm.
    # Three likely pairs show that the whole set is noisy, though none might be sure alone.
    return np.asarray((gains > _EVIDENCE + 1) | ((gains > 1).sum() >= 3))


def estimate_noise(
    classes: Indices, scores: list[Floats], rng: Generator, *, categorical: bool
) -> LabelNoise:
    """`scores` holds each classifier's scores for the candidate `classes`."""
    labels = classes[:, 0]
    sizes = np.bincount(labels)
    stack = np.stack([*map(_normalised, scores), np.log(sizes / sizes.max())[classes]], dtype=np.float32)
    full = _NoiseModel(classes, stack, len(sizes))
    some = sample_indices(len(labels), _MAX_FITTED, rng)
    model = _NoiseModel(classes[some], stack[:, some], len(sizes))
    model, weights, rate = _sharpened(model, categorical)

    allowed = min(rate, _NATURAL * float(1 - model.probabilities(weights).max(axis=1).mean()) + 1e-9)
    gain = model.gain(weights, model.uniform(rate), model.uniform(allowed))
    transition, pairs = full.uniform(rate), None
    if len(sizes) <= _MAX_PAIRED:
        weights, rates = _fit_pairs(model, weights, rate)
        transition, pairs = full.paired(rates), _significant_pairs(model, weights, rates, allowed)

    probabilities = full.probabilities(weights)
    posterior = _posterior(probabilities, transition)
    likely = classes[np.arange(len(labels)), 1 + posterior[:, 1:].argmax(axis=1)]
    significant = np.full(len(labels), gain > _EVIDENCE)
    if pairs is not None:
        significant |= pairs[likely, labels]
    flipped = np.minimum(posterior[:, 1:].sum(axis=1), 1)
    # In a small set, chance alone can make a clean split with many exceptions.
    significant &= len(labels) >= _SMALL_SET or bool(flipped.mean() < 0.2)
    disputed = probabilities[:, 0] < probabilities[:, 1:].max(axis=1) + 0.01
    return LabelNoise(float(flipped.mean()), flipped, likely, disputed, significant)


def _normalised(scores: Floats) -> Floats:
    """The best class at 0 and the typical runner-up at -1, so that one start suits every classifier."""
    scores = scores - scores.max(axis=1, keepdims=True)
    return np.asarray(scores / max(float(_margins(scores).mean()), 0.02))
