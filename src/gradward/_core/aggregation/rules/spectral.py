"""Byzantine-robust rules that look for the tightest subset of rows, or the axis that bad rows stretch."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch

from gradward._core.aggregation.rows import Rows, RuleContext
from gradward._core.aggregation.rules.distance import squared_distances
from gradward._core.arrays import Floats

# The most pairs of rows, over all subsets, that an exhaustive rule will look at in one step.
MOST_PAIRS = 20_000_000


def searchable(n: int, f: int) -> bool:
    """Whether trying every subset of n - f rows is cheap enough for one step."""
    return math.comb(n, f) * (n - f) ** 2 <= MOST_PAIRS


def mda(rows: Rows, context: RuleContext) -> torch.Tensor:
    """The mean of the n - f rows of least diameter. Needs n > 2f, and tries every subset.

    Rows within the honest diameter (`min_max`) get in.
    """
    return _tightest(rows, context.f, lambda subsets: subsets.max((1, 2)))


def smea(rows: Rows, context: RuleContext) -> torch.Tensor:
    """The mean of the n - f rows whose covariance has the least top eigenvalue.

    Needs n > 2f, and tries every subset. Shifts smaller than the honest rows' main axis get in.
    """

    def top_eigenvalues(subsets: Floats) -> Floats:
        size = subsets.shape[1]
        values = np.linalg.eigvalsh(_centred(subsets, np.full(size, 1 / size)))
        return np.asarray(values[:, -1], dtype=np.float64)

    return _tightest(rows, context.f, top_eigenvalues)


def caf(rows: Rows, context: RuleContext) -> torch.Tensor:
    """Lower each row's weight by its squared projection on the top eigenvector, until 2f weight is gone.

    The result is the weighted mean at the round of least eigenvalue. Needs n > 2f, and up to 2f
    eigenvectors of an n x n matrix. Shifts smaller than the honest rows' main axis get in.
    """
    distances = squared_distances(rows)
    weights = best = np.ones(rows.n)
    least = np.inf
    while weights.sum() > rows.n - 2 * context.f:
        active = np.flatnonzero(weights)
        spread, projections = _main_axis(distances[np.ix_(active, active)], weights[active] / weights.sum())
        if spread < least:
            least, best = spread, weights
        if not projections.any():
            break
        weights = weights.copy()
        # Identical rows must reach zero together, whatever the rounding of their projections.
        kept = 1 - (projections / np.abs(projections).max()) ** 2
        weights[active] *= np.where(kept < 1e-9, 0, kept)
    return rows.average(best)


def dnc(rows: Rows, context: RuleContext, columns: int = 10_000, seed: int = 0) -> torch.Tensor:
    """Drop the f rows that project furthest on the top singular vector of sampled, centred columns.

    Needs n > 2f. It has no worst-case bound: bad rows that lie in different directions, or outside the
    sample, stay in.
    """
    sample = rows
    if columns < rows.layout.whole_width:
        drawn = context.generator(seed).choice(rows.layout.whole_width, columns, replace=False)
        sample = rows.columns(np.sort(drawn))
    _, projections = _main_axis(squared_distances(sample), np.full(rows.n, 1 / rows.n))
    return rows.average_of(np.argsort(np.abs(projections), kind="stable")[: rows.n - context.f])


def _tightest(rows: Rows, f: int, size: Callable[[Floats], Floats]) -> torch.Tensor:
    """The mean of the subset of least `size`. Equal ones, usual for a diameter, go by summed distance."""
    distances = squared_distances(rows)
    subsets = itertools.combinations(range(rows.n), rows.n - f)
    winners = []
    while batch := list(itertools.islice(subsets, max(1, 100_000 // rows.n**2))):
        members = np.array(batch)
        within = distances[members[:, :, None], members[:, None, :]]
        sizes, sums = size(within), within.sum((1, 2))
        best = np.lexsort((sums, sizes))[0]
        winners.append((sizes[best], sums[best], batch[best]))
    return rows.average_of(list(min(winners)[2]))


def _centred(distances: Floats, shares: Floats) -> Floats:
    """The products of the rows' deviations from their weighted mean, from their squared distances."""
    means = distances @ shares
    products: Floats = (
        means[..., None] + means[..., None, :] - (means @ shares)[..., None, None] - distances
    ) / 2
    return products


def _main_axis(distances: Floats, shares: Floats) -> tuple[float, Floats]:
    """The top eigenvalue of the weighted covariance, and the rows' projections up to a common factor."""
    scale = distances.max() or 1.0
    products, roots = _centred(distances / scale, shares), np.sqrt(shares)
    values, vectors = torch.linalg.eigh(torch.from_numpy(products * roots * roots[:, None]))
    return float(values[-1]) * scale, products @ (roots * vectors[:, -1].numpy())
