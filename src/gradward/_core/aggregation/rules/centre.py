"""Byzantine-robust rules that move a centre towards the rows: geometric median and centered clipping."""

import math

import numpy as np
import torch

from gradward._core.aggregation.kernels.block import Block, Mixing
from gradward._core.aggregation.rows import Rows, RuleContext
from gradward._core.aggregation.rules.coordinate import median
from gradward._core.aggregation.squares import Squares, unit_near
from gradward._core.arrays import Floats, to_device

_SAME = 1e-9  # Points nearer than this, in units of the typical length, are one point.
_PLAIN_STEPS, _MOST_STEPS = 25, 200


class Polar:
    """Rows as lengths and directions from a centre, which stays exact however far away some rows are."""

    def __init__(self, rows: Rows, centre: torch.Tensor, angles: bool = False) -> None:
        """`angles` says that `cosines` will be called, so that one pass may serve for the lengths too."""
        self._centre = centre
        self._rows = rows.around(centre)
        self._products = self._rows.measure("products") if angles and rows.dtype != torch.float64 else None
        if self._products is None:
            self.squares = self._rows.norms()
        else:
            self.squares = Squares(np.diagonal(self._products), np.zeros(rows.n, dtype=np.int64))
        self._roots = np.sqrt(self.squares.value)
        self._rescaled = bool(self.squares.shift[self._roots > 0].any())

    def cosines(self) -> Floats:
        """Between the directions of each pair of rows; zero for a row that is at the centre."""
        if (products := self._products) is None:
            products = self._rows.summed(
                lambda _, block: self._rows.kernels.measure(self._in_range(block), "products"),
                (self._rows.n, self._rows.n),
                copied=self._rescaled,
            )
        inverse = self._per_length(np.ones(self._rows.n))
        return products * inverse * inverse[:, None]

    def cosines_to(self, direction: torch.Tensor) -> Floats:
        """Between each row's direction and a vector of length one."""

        def product(columns: slice, block: Block) -> torch.Tensor:
            return self._deviations(block) @ direction[columns]

        return self._per_length(self._rows.summed(product, (self._rows.n,)))

    def move(self, steps: Floats, unit: int) -> torch.Tensor:
        """The centre, moved `steps[i] * 2 ** unit` in the direction of each row i."""
        weights = self._per_length(steps)
        largest = torch.finfo(self._rows.dtype).max
        if not self._rescaled and abs(unit) < 400:
            return self._rows.weighted_sum(np.ldexp(weights, unit)).clamp_(-largest, largest)
        out, mix = self._rows.empty_vector(), self._rows.kernels.mixer(Mixing(weights[None], np.ones(1)))
        for columns, block in self._rows.pieces(copied=True):
            way, centre = out.new_empty((1, block.width), dtype=torch.float64), self._centre[columns]
            mix(Block.whole(self._deviations(block)), way)
            moved = centre + way[0] * 2.0**unit
            # The way from one end of float64 to the other is longer than float64 can hold.
            in_halves = (centre / 2 + way[0] * 2.0 ** (unit - 1)) * 2
            out[columns] = torch.where(moved.isfinite(), moved, in_halves).clamp_(-largest, largest)
        return out

    def _per_length(self, values: Floats) -> Floats:
        ratios: Floats = np.divide(values, self._roots, out=np.zeros(len(values)), where=self._roots > 0)
        return ratios

    def _in_range(self, block: Block) -> Block:
        return Block.whole(self._deviations(block)) if self._rescaled else block

    def _deviations(self, block: Block) -> torch.Tensor:
        """Each row less the centre, scaled as it was when its length was measured."""
        rows = block.picked().double()
        centre = rows.new_zeros(()) if block.origin is None else block.origin
        if not self._rescaled:
            return rows - centre
        factors = to_device(np.ldexp(1.0, -self.squares.shift), rows.device)[:, None]
        down, up = factors.clamp(max=1), factors.clamp(min=1)
        return (rows * down).sub_(centre * down).mul_(up)


def geometric_median(rows: Rows, context: RuleContext) -> torch.Tensor:
    """The point of least summed distance to the rows, run to convergence. Needs n > 2f.

    Three passes: the coordinate median as a start, lengths and angles from there, and the final mix. The
    search itself runs on n points in at most n dimensions. A bad row pulls as hard as an honest one.
    """
    start = median(rows, context)
    polar = Polar(rows, start, angles=True)
    if 2 * np.count_nonzero(polar.squares.value) <= rows.n:
        return start
    unit = polar.squares.typical_unit()
    lengths = polar.squares.lengths(unit)
    weights = _geometric_median_weights(lengths, polar.cosines())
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
        limit, unit = polar.squares.median_length()
    else:
        unit = unit_near(min(math.log2(radius), polar.squares.log2().max()))
        limit = radius * 2.0**-unit
    return polar.move(np.minimum(polar.squares.lengths(unit), limit) / rows.n, unit)


def _geometric_median_weights(lengths: Floats, cosines: Floats) -> Floats:
    """The weights whose mean of the points is their geometric median. Over half the lengths are above 0.

    Weiszfeld's iteration is enough when the points are spread out. It crawls when the answer is close
    to one of them or they are nearly in line, so Newton's step joins in after a while.
    """
    typical = np.sort(lengths)[len(lengths) // 2]
    points = _directions(cosines) * (lengths / typical)[:, None]
    here = np.zeros(points.shape[1])
    for count in range(_MOST_STEPS):
        offsets = points - here
        distances = _lengths(offsets)
        nearest = int(distances.argmin())
        escape, excess = _weiszfeld(points - points[nearest])
        if excess < -_SAME:
            return _only(nearest, len(points))
        step, excess = _weiszfeld(offsets)
        if excess <= 1e-13 * len(points):
            break
        if count >= _PLAIN_STEPS:
            newton = _newton(offsets, np.maximum(distances, _SAME))
            steps = [step, offsets[nearest] + escape, *(newton / 4**k for k in range(12))]
            gains = [_gain(offsets, distances, candidate) for candidate in steps]
            if max(gains) <= 0:
                break
            step = steps[int(np.argmax(gains))]
        here = here + step
    distances = _lengths(points - here)
    if distances.min() <= _SAME:
        return _only(int(distances.argmin()), len(points))
    weights: Floats = 1 / distances / (1 / distances).sum()
    return weights


def _directions(cosines: Floats) -> Floats:
    """Vectors at these angles to each other, in as few dimensions as it takes: Cholesky with pivoting.

    LAPACK's factors would change in their last bits with the number of threads.
    """
    axes: Floats = np.zeros(cosines.shape)
    unexplained = cosines.diagonal().copy()
    for rank in range(len(axes)):
        pivot = int(unexplained.argmax())
        if unexplained[pivot] <= 1e-14 * len(axes):
            axes = axes[:rank]
            break
        axes[rank] = cosines[pivot] - np.einsum("k,ki->i", axes[:rank, pivot], axes[:rank])
        axes[rank] /= np.sqrt(unexplained[pivot])
        unexplained -= axes[rank] ** 2
    return axes.T


def _lengths(vectors: Floats) -> Floats:
    lengths: Floats = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return lengths


def _only(position: int, n: int) -> Floats:
    return np.asarray(np.arange(n) == position, dtype=np.float64)


def _weiszfeld(offsets: Floats) -> tuple[Floats, float]:
    """The step from here, and how far the pull of the points elsewhere exceeds the hold of those here."""
    distances = _lengths(offsets)
    away = distances > _SAME
    inverse = away / np.maximum(distances, _SAME)
    pull = inverse @ offsets
    strength = float(np.linalg.norm(pull))
    excess = strength - np.count_nonzero(~away)
    return (pull * (excess / strength / inverse.sum()) if excess > 0 else pull * 0), excess


def _newton(offsets: Floats, distances: Floats) -> Floats:
    directions = offsets / distances[:, None]
    # The small excess on the diagonal keeps the system solvable when the points are in line.
    curvature = np.eye(offsets.shape[1]) * (1 / distances).sum() * (1 + 1e-12)
    curvature -= (directions.T / distances) @ directions
    step: Floats = np.linalg.solve(curvature, directions.sum(0))
    return step


def _gain(offsets: Floats, distances: Floats, step: Floats) -> float:
    """The fall in summed distance, in a form that a very distant point does not drown."""
    sums = np.maximum(distances + _lengths(offsets - step), _SAME)
    return float(((2 * offsets @ step - step @ step) / sums).sum())
