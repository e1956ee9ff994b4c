"""Pre-aggregation stages, which turn rows into other rows ahead of a Byzantine-robust rule."""

import math

import numpy as np

from gradward._core.aggregation.rows import Rows, RuleContext
from gradward._core.aggregation.rules.distance import nearest_first, squared_distances
from gradward._core.aggregation.squares import unit_near
from gradward._core.arrays import Floats


def clip(rows: Rows, context: RuleContext, radius: float | None = None) -> Rows:
    """Shorten each row to at most `radius`, by default the median length. Directions are untouched."""
    if radius is not None:
        return clipped(rows, *math.frexp(radius))
    if context.weights is not None:
        return clipped(rows, *_weighted_median_length(rows, context.weights))
    return clipped(rows, *rows.norms().median_length())


def arc(rows: Rows, context: RuleContext) -> Rows:
    """Shorten the k longest rows to the length of the next, where k = floor(2f(n - f) / n)."""
    position = rows.n - 1 - 2 * context.f * (rows.n - context.f) // rows.n
    unit = unit_near(np.sort(rows.norms().log2())[position])
    return clipped(rows, float(np.sort(rows.norms().lengths(unit))[position]), unit)


def nnm(rows: Rows, context: RuleContext) -> Rows:
    """Replace each row by the mean of its n - f nearest, itself included. Needs n > 2f; costs n squared."""
    weights = np.zeros((rows.n, rows.n))
    np.put_along_axis(weights, nearest_first(squared_distances(rows))[:, : rows.n - context.f], 1, axis=1)
    return rows.averages(weights)


def bucketing(rows: Rows, context: RuleContext, s: int = 2, seed: int = 0) -> Rows:
    """Shuffle, and average groups of s; the last may be smaller. The rule must withstand f bad groups."""
    groups = context.generator(seed).permutation(rows.n) // s
    return rows.averages((groups == np.arange(groups.max() + 1)[:, None]).astype(np.float64))


def _weighted_median_length(rows: Rows, weights: Floats) -> tuple[float, int]:
    logs = rows.norms().log2()
    order = np.argsort(logs, kind="stable")
    middle = order[np.searchsorted(weights[order].cumsum(), weights.sum() / 2)]
    unit = unit_near(logs[middle])
    return float(rows.norms().lengths(unit)[middle]), unit


def clipped(rows: Rows, radius: float, unit: int) -> Rows:
    """The rows, none longer than `radius * 2 ** unit`."""
    norms = rows.norms()
    long = norms.lengths(unit) > radius
    fractions, exponents = np.frexp(np.divide(radius, np.sqrt(norms.value), out=np.ones(rows.n), where=long))
    exponents = exponents + long * (unit - norms.shift)
    # The factor from 1e300 down to 1e-300 is itself too small for float64, so it may be applied in parts.
    while long.any():
        now = np.maximum(exponents, -1000)
        rows = rows.scaled(np.ldexp(fractions, now))
        fractions, exponents, long = np.ones(rows.n), exponents - now, exponents < now
    return rows
