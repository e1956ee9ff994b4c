"""Rules that move a robust centre towards the rows."""

import math

import numpy as np
import torch

from gradward._core.aggregation.polar import Polar
from gradward._core.aggregation.rows import Rows, RuleContext
from gradward._core.aggregation.rules.coordinate import median
from gradward._core.aggregation.squares import unit_near
from gradward._core.aggregation.weber import weber_weights


def geometric_median(rows: Rows, context: RuleContext) -> torch.Tensor:
    """The point of least summed distance to the rows, run to convergence. Needs n > 2f.

    Three passes: the coordinate median as a start, lengths and angles from there, and the final mix. The
    search itself runs on n points in at most n dimensions. Each bad row keeps a pull of one vote.
    """
    start = median(rows, context)
    polar = Polar(rows, start, angles=True)
    if 2 * np.count_nonzero(polar.squares.value) <= rows.n:
        return start
    unit = polar.squares.typical_unit()
    lengths = polar.squares.lengths(unit)
    weights = weber_weights(lengths, polar.cosines())
    if np.count_nonzero(weights) == 1:
        return rows.average(weights)
    return polar.move(weights * lengths, unit)


def centered_clipping(rows: Rows, context: RuleContext, radius: float | None = None) -> torch.Tensor:
    """The last aggregate, plus the mean of the rows' deviations from it, each clipped to `radius`.

    Needs n > 2f. The radius is the median deviation by default, and the first centre is the coordinate
    median. Two passes. Each bad row moves the result by up to radius / n.
    """
    if context.previous is None:
        polar = Polar(rows, median(rows, context))
    else:
        polar = Polar(rows, rows.layout.take(context.previous))
    if radius is None:
        unit = unit_near(np.sort(polar.squares.log2())[rows.n // 2])
        lengths = polar.squares.lengths(unit)
        reach = float(np.median(lengths))
    else:
        unit = unit_near(min(math.log2(radius), polar.squares.log2().max()))
        lengths, reach = polar.squares.lengths(unit), radius * 2.0**-unit
    return polar.move(np.minimum(lengths, reach) / rows.n, unit)
