"""Byzantine-robust rules that choose rows by their pairwise distances: Krum, Bulyan, MoNNA and `auto`."""

import numpy as np
import torch

from gradward._base.errors import QuorumError
from gradward._core.aggregation.rows import Rows, RuleContext
from gradward._core.aggregation.rules.coordinate import median_window
from gradward._core.arrays import Floats, Indices, lower_median

FAR_RATIO = 9.0  # In squared distance, so three times as far as is typical.


def squared_distances(rows: Rows) -> Floats:
    """The squared distances between rows, in a unit that suits the majority of them."""
    squares = rows.distances()
    squared = squares.squared(squares.typical_unit())
    # A sum over ranks may add the two halves in different orders, and rounding must not settle a tie.
    symmetric: Floats = np.minimum(squared, squared.T)
    return symmetric


def nearest_first(distances: Floats) -> Indices:
    """For each row, all rows by distance. Of two equally far, the one nearer the rest comes first."""
    central = np.argsort(np.sort(distances)[:, : len(distances) // 2 + 1].sum(1), kind="stable")
    return central[np.argsort(distances[:, central], kind="stable")]


def krum(rows: Rows, context: RuleContext) -> torch.Tensor:
    """The row with the least sum of squared distances to its n - f - 2 nearest others. Needs n >= 2f + 3.

    It throws away the other rows' work, and identical bad rows lower each other's scores.
    """
    return multi_krum(rows, context, m=1)


def multi_krum(rows: Rows, context: RuleContext, m: int | None = None) -> torch.Tensor:
    """The mean of the m rows that Krum scores best, n - f by default. Needs n >= 2f + 3.

    Rows just inside the honest spread (`min_sum`) are chosen ahead of honest ones.
    """
    ordered = np.sort(squared_distances(rows))[:, 1:]
    return rows.average_of(_best(ordered, rows.n - context.f - 2, min(m or rows.n, rows.n - context.f)))


def bulyan(rows: Rows, context: RuleContext) -> torch.Tensor:
    """Pick n - 2f rows by repeated Krum, then average the n - 4f values nearest each column's median.

    Needs n >= 4f + 3. Choosing costs n cubed. `alie` biases it.
    """
    if not context.f:
        return rows.average(np.ones(rows.n))
    distances = squared_distances(rows)
    np.fill_diagonal(distances, -1)
    others = np.argsort(distances)[:, 1:]
    ordered = np.take_along_axis(distances, others, axis=1)
    left, picked = np.arange(rows.n), []
    for _ in range(rows.n - 2 * context.f):
        best = _best(ordered, max(1, len(left) - context.f - 2), 1)[0]
        picked.append(left[best])
        stays = others != left[best]
        stays[best] = False
        left = np.delete(left, best)
        others, ordered = others[stays].reshape(len(left), -1), ordered[stays].reshape(len(left), -1)
    return rows.select(np.sort(picked)).window(median_window(len(picked), nearest=rows.n - 4 * context.f))


def monna(rows: Rows, context: RuleContext, own: int = 0) -> torch.Tensor:
    """The mean of the n - f rows nearest that of worker `own`. Needs n > 2f, and that worker honest."""
    mine = np.flatnonzero(context.senders == own)
    if not len(mine):
        raise QuorumError(
            f"Rule monna trusts the gradient at position {own}, which is missing or was dropped. "
            "Set own= to the position of a worker that you trust."
        )
    return rows.average_of(nearest_first(squared_distances(rows))[mine[0], : rows.n - context.f])


def _best(ordered: Floats, neighbours: int, count: int) -> Indices:
    """The rows of least Krum score, given each one's distances to the others in ascending order.

    Two rows that are each other's only neighbour always tie. The further neighbours settle it, so that
    a low rank is no advantage.
    """
    scores = ordered[:, :neighbours].sum(1)
    close = np.flatnonzero(scores <= np.partition(scores, count - 1)[count - 1])
    if len(close) == count:
        return close
    best: Indices = close[np.lexsort((*ordered[close, neighbours:].T[::-1], scores[close]))[:count]]
    return best


def auto(rows: Rows, context: RuleContext) -> torch.Tensor:
    """The mean of the rows that are at most three times as far from a majority as the median row is.

    This is `auto` for one step with no history. It needs an honest majority. Whatever stays inside that
    distance gets in: only a `Guard`, which keeps a history, catches that.
    """
    reaches = majority_distance(squared_distances(rows))
    return rows.average(reaches <= FAR_RATIO * lower_median(reaches))


def majority_distance(distances: Floats) -> Floats:
    """Given a matrix of distances, how far each row is from its nearest majority, itself included."""
    half = distances.shape[1] // 2
    return np.partition(distances, half)[:, half]
