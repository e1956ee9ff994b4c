"""Three ways to score how far a row lies from the others. Each is fitted to rows that it does not score."""

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.svm import OneClassSVM

from gradward._data.screening.quality.spaces import Axes, Floats, blockwise, some_of, squared_distances


def by_residual(fitted: Floats, rows: Floats, rng: np.random.Generator) -> Floats:
    """The logarithm of the squared distance under probabilistic PCA: off the main axes, and along them."""
    most = max(1, min(32, len(fitted) // 10, fitted.shape[1]))
    axes = Axes.of(fitted, most, rng)
    total = float(fitted.var(axis=0).sum())
    rest = max(total - float(axes.variances.sum()), 0) / max(fitted.shape[1] - most, 1)
    floor = 0.01 * total / fitted.shape[1] + 1e-9

    def distance(block: Floats) -> Floats:
        along = axes.place(block)
        off = ((block - axes.centre - along @ axes.directions.T) ** 2).sum(axis=1)
        return np.asarray(off / (rest + floor) + (along**2 / (axes.variances + floor)).sum(axis=1))

    return np.log(blockwise(distance, rows) + 1)


def by_forest(fitted: Floats, rows: Floats, rng: np.random.Generator) -> Floats:
    forest = IsolationForest(n_estimators=32, random_state=int(rng.integers(2**31)))
    return np.asarray(-forest.fit(fitted).score_samples(rows))


def by_support(fitted: Floats, rows: Floats, rng: np.random.Generator) -> Floats:
    """A one-class SVM of at most 1,500 rows. Its sum of kernels is turned back into a log distance."""
    fitted = fitted[some_of(len(fitted), 1500, rng)]
    width = float(fitted.var(axis=0).sum()) + 1e-9
    machine = OneClassSVM(nu=0.2, gamma=1 / width).fit(fitted)
    support, weights = machine.support_vectors_.astype(np.float32), machine.dual_coef_[0]
    weights = (weights / weights.sum()).astype(np.float32)

    def distance(block: Floats) -> Floats:
        squares = squared_distances(block, support) / width
        least = squares.min(axis=1)  # Taken out first, or far rows would all underflow to the same zero.
        return np.asarray(least - np.log(np.exp(np.maximum(least[:, None] - squares, -60)) @ weights))

    return np.log(np.maximum(blockwise(distance, rows), 0) + 0.3)
