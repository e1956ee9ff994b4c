"""The point of least summed distance to a few points, given their lengths and angles from a start."""

import numpy as np

from gradward._core.arrays import Floats

_SAME = 1e-9  # Points nearer than this, in units of the typical length, are one point.
_PLAIN_STEPS, _MOST_STEPS = 25, 200


def weber_weights(lengths: Floats, cosines: Floats) -> Floats:
    """Weights whose mix of the points is their geometric median. More than half the lengths are above 0.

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
