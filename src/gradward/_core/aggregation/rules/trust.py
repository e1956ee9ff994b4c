"""Byzantine-robust rules that score each row by itself: by its signs, or its angle to a trusted gradient."""

import numpy as np
import torch

from gradward._base.errors import ConfigError
from gradward._core.aggregation.kernels.block import Block
from gradward._core.aggregation.rows import Rows, RuleContext
from gradward._core.aggregation.rules.centre import Polar
from gradward._core.aggregation.rules.stages import clipped
from gradward._core.arrays import Flags, Floats


def signguard(rows: Rows, context: RuleContext) -> torch.Tensor:
    """Average, clipped to the median length, the rows of ordinary length whose signs look like most.

    Ordinary is 0.1 to 3 times the median. The shares of positive, zero and negative values are clustered
    by mean shift, and the largest cluster stays. Needs n > 2f. Rows that keep the honest shares get in.
    """

    def count_signs(_: slice, block: Block) -> torch.Tensor:
        values = block.picked()
        return torch.stack([(values > 0).sum(1), (values == 0).sum(1), (values < 0).sum(1)], dim=1)

    radius, unit = rows.norms().median_length()
    lengths = rows.norms().lengths(unit)
    ordinary = (lengths >= 0.1 * radius) & (lengths <= 3 * radius)
    kept = ordinary & _largest_cluster(rows.summed(count_signs, (rows.n, 3)))
    return clipped(rows, radius, unit).average(kept if kept.any() else ordinary)


def fltrust(rows: Rows, context: RuleContext) -> torch.Tensor:
    """Rescale each row to the trusted gradient's length, and weight it by its positive cosine to that.

    Needs no majority, only clean data for the reference. With no row on its side the update is zero.
    A row may still carry anything at right angles to the reference.
    """
    if context.reference is None:
        raise ConfigError("Rule fltrust needs a gradient computed on trusted data: pass it as reference=.")
    zero, reference = rows.empty_vector().zero_(), rows.layout.take(context.reference).double()
    trusted = Rows.of([reference[None]], rows.layout, rows.total)
    length, unit = trusted.norms().median_length()
    if not length:
        return zero
    polar = Polar(rows, zero)
    trust = np.maximum(polar.cosines_to(reference * 2.0**-unit / length), 0)
    return polar.move(trust / trust.sum() * length, unit) if trust.any() else zero


def _largest_cluster(points: Floats) -> Flags:
    """Mean shift with a flat kernel as wide as it takes a typical point to reach half of the others."""

    def gaps(modes: Floats, others: Floats) -> Floats:
        lengths: Floats = torch.cdist(
            torch.from_numpy(modes), torch.from_numpy(others), compute_mode="donot_use_mm_for_euclid_dist"
        ).numpy()
        return lengths

    width = np.median(np.sort(gaps(points, points))[:, len(points) // 2]) * (1 + 1e-9)
    modes = points
    for _ in range(100):
        near = gaps(modes, points) <= width
        modes, before = near @ points / near.sum(1, keepdims=True), modes
        if np.array_equal(modes, before):
            break
    together = gaps(modes, modes) <= width
    cluster: Flags = together[np.lexsort((*modes.T, -together.sum(1)))[0]]
    return cluster
