"""Classifiers that score each sample's classes without having seen its label."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator
from scipy import linalg, sparse

from gradward._data.screening.linalg import (
    Floats,
    Indices,
    Mask,
    blocks,
    nearest_neighbours,
    sample_indices,
    squared_distances,
)

_LANDMARKS = 1500
_FOLDS = 8


def _one_hot(labels: Indices) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(labels), np.float32), (np.arange(len(labels)), labels)))


def top_classes(scores: Floats, labels: Indices, most: int) -> Indices:
    """Each sample's own class, then the others that score highest."""
    most = min(most, scores.shape[1])
    order = -scores
    order[np.arange(len(labels)), labels] = np.inf
    return np.column_stack([labels, np.argpartition(order, most - 2, axis=1)[:, : most - 1]])


def lda_scores(points: Floats, labels: Indices, trusted: Mask) -> Iterator[Floats]:
    """Linear discriminants, a block of samples at a time, each sample taken out of its own class's mean.

    A few flips from far away would blur every class, so only the `trusted` are fitted, where they suffice.
    """
    trusted = trusted | (np.bincount(labels, trusted) < np.maximum(3, np.bincount(labels) / 2))[labels]
    sizes = np.bincount(labels[trusted]).astype(np.float32)
    within = points[trusted]
    means = _one_hot(labels[trusted]).T @ within / sizes[:, None]
    within -= means[labels[trusted]]
    variances, axes = np.linalg.eigh((within.T @ within).astype(np.float64) / len(within))
    floor = (variances.mean() + 1e-6) * (1e-3 + 2 * points.shape[1] / len(within))
    whiten = (axes / np.sqrt(np.maximum(variances, 0) + floor)).astype(np.float32)
    means = means @ whiten
    for block in blocks(len(points), 256):
        white = points[block] @ whiten
        squares = squared_distances(white, means)
        rows = np.flatnonzero(trusted[block])
        own = labels[block][rows]
        others = sizes[own] / (sizes[own] - 1)
        if len(within) < 100 * points.shape[1]:
            # One of so few bends the spread too. Sherman and Morrison's formula takes it out.
            offsets, share = white[rows] - means[own], others / len(within)
            along = (offsets * white[rows]).sum(axis=1, keepdims=True) - offsets @ means.T
            squares[rows] += along**2 * (share / np.maximum(1 - share * squares[rows, own], 0.01))[:, None]
        left_out = squares[rows, own] * others
        squares *= sizes / (sizes + 1)  # The mean of a small class is itself some way off.
        squares[rows, own] = left_out
        yield np.negative(squares, out=squares)


def knn_scores(points: Floats, labels: Indices, classes: Indices, rng: Generator) -> Floats:
    """The logarithm of each class's share of the nearest samples, the nearer counting more."""
    found, _ = nearest_neighbours(points, 16, rng)
    votes = np.full(classes.shape, 0.05, np.float32)
    for place, column in enumerate(found.T):
        votes += (labels[column][:, None] == classes) / np.float32(place + 2)
    return np.log(votes)


def kernel_ridge_scores(points: Floats, labels: Indices, rng: Generator) -> Floats:
    """Ridge regression on a Gaussian kernel at some landmarks, with each sample left out in closed form."""
    landmarks = points[sample_indices(len(points), _LANDMARKS, rng)]
    between = squared_distances(landmarks, landmarks)
    width = max(float(np.median(between)), float(between.mean()) / 10, 1e-6) / 1.5
    between = np.exp(-between.astype(np.float64) / width) + 1e-3 * np.eye(len(landmarks))
    # In this basis the products below are well enough conditioned for float32.
    basis = _inverse_root(between)
    targets = _one_hot(labels).toarray()
    targets -= targets.mean(axis=0)
    rows = np.empty((len(points), len(landmarks)), np.float32)
    for block in blocks(len(points)):
        rows[block] = _times(basis, np.exp(squared_distances(points[block], landmarks) / -width))
    root = _inverse_root((rows.T @ rows).astype(np.float64) + 0.3 * np.eye(len(landmarks)))
    weights = root @ (rows.T @ targets)
    for block in blocks(len(points)):
        white = _times(root, rows[block])
        leverage = np.minimum(np.einsum("ij,ij->i", white, white), 0.99)[:, None]
        targets[block] = (white @ weights - leverage * targets[block]) / (1 - leverage)
    return np.asarray(targets)


def _inverse_root(matrix: Floats) -> Floats:
    lower = linalg.cholesky(matrix, lower=True)
    return np.asfortranarray(linalg.lapack.dtrtri(lower, lower=True)[0], np.float32)


def _times(lower: Floats, rows: Floats) -> Floats:
    """`rows @ lower.T`, at half the cost."""
    return np.asarray(linalg.blas.strmm(1.0, lower, rows.T, lower=True).T)


def naive_bayes_scores(terms: sparse.csr_array, labels: Indices, classes: Indices) -> Floats:
    """Naive Bayes, with each text's own terms taken out of its class's counts."""
    smoothing = 0.03
    counts = sparse.csr_array(_one_hot(labels).T @ terms)
    counts.sort_indices()
    totals = counts.sum(axis=1) + smoothing * terms.shape[1]
    scores = np.zeros(classes.shape, np.float32)
    for block in blocks(len(labels)):
        part = terms[block].tocoo()
        mass = np.bincount(part.row, part.data, part.shape[0])
        for place, column in enumerate(classes[block].T if part.nnz else ()):
            own = column == labels[block]
            seen = np.maximum(counts[column[part.row], part.col] - own[part.row] * part.data, 0)
            fit = np.bincount(part.row, part.data * np.log(seen + smoothing), len(column))
            scores[block, place] = fit - mass * np.log(totals[column] - own * mass)
    return scores


def term_ridge_scores(terms: sparse.csr_array, labels: Indices, rng: Generator) -> Floats:
    """Ridge regression on the terms, fitted to the other folds."""
    targets = _one_hot(labels).toarray()
    shares = targets.mean(axis=0)
    targets -= shares
    folds = rng.permutation(len(labels)) % _FOLDS
    scores = np.zeros_like(targets)
    for fold in range(_FOLDS):
        held = folds == fold
        rows = terms[~held]
        # Terms that lean to some class are penalised less, as in Wang and Manning's NBSVM.
        seen = rows.T @ (targets[~held] + shares) / shares + 1 / shares.mean() / 8
        leaning = np.sqrt(np.log(seen).std(axis=1) + 1e-3)
        leaning /= np.sqrt(np.mean(leaning[rows.indices] ** 2)) if rows.nnz else 1
        rows.data *= leaning[rows.indices]
        scores[held] = terms[held] @ (leaning[:, None] * _ridge(rows, targets[~held]))
    return np.asarray(scores)


def _ridge(rows: sparse.csr_array, targets: Floats, penalty: float = 2.0) -> Floats:
    """Conjugate gradients for all classes at once, which reads the rows once a step and not once a class."""
    duals, rest, direction = np.zeros_like(targets), targets.copy(), targets.copy()
    size = (rest**2).sum(axis=0)
    for _ in range(12):
        image = rows @ (rows.T @ direction) + penalty * direction
        step = size / ((direction * image).sum(axis=0) + 1e-20)
        duals += step * direction
        rest -= step * image
        size, before = (rest**2).sum(axis=0), size
        direction = rest + size / (before + 1e-20) * direction
    return np.asarray(rows.T @ duals)
