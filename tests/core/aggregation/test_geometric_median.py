"""Inputs on which Weiszfeld's iteration stalls or divides by zero, with answers known in closed form."""

import math

import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import arrays
from numpy.linalg import norm

from gradward import aggregate
from tests.core.aggregation.definitions import geometric_median, pull
from tests.core.aggregation.samples import examples, normal

# Nothing here opens a resource, so such a warning is about what another test left.
pytestmark = pytest.mark.filterwarnings("error", "default::ResourceWarning")


def solve(points):
    """Solved in a turned and shifted space, where the coordinate median is no help, and brought back."""
    points = np.array(points, dtype=np.float64)
    axes, shift = np.linalg.qr(normal(9, points.shape[1]))[0].T, normal(1, 9, seed=1)[0]
    return (aggregate(points @ axes + shift, "geometric_median") - shift) @ axes.T


def test_an_odd_count_in_line_gives_the_middle_row():
    np.testing.assert_allclose(solve([[0], [1], [1.001], [50], [1000]]), [1.001], atol=1e-12)


def test_an_even_count_in_line_gives_the_midpoint_of_the_middle_two():
    np.testing.assert_allclose(solve([[0], [1], [3], [1000]]), [2], atol=1e-9)


@pytest.mark.parametrize("height", [1, 1e-1, 1e-2, 1e-3])
def test_four_points_nearly_in_line_give_the_crossing_of_the_diagonals(height):
    points = [[-1, -height], [3, 3 * height], [-2, height], [5, -2.5 * height]]
    np.testing.assert_allclose(solve(points), [0, 0], atol=1e-6)


@pytest.mark.parametrize("gap", [1e-1, 1e-3, 1e-5, 1e-7, 1e-10, 0, -1e-10, -1e-5, -1e-1])
def test_an_answer_at_or_near_a_row(gap):
    # The answer sees the base at 120 degrees, unless the apex lies below that point.
    fermat = 1 / math.sqrt(3)
    result = solve([[-1, 0], [1, 0], [0, fermat + gap]])
    np.testing.assert_allclose(result, [0, fermat + min(gap, 0)], atol=1e-8)


def test_duplicates_hold_the_answer_without_a_majority():
    rows = np.array([[0.1, 0.2]] * 3 + [[5, 1], [4, 3], [-1, 7], [1, -6]])
    assert pull(rows, rows[0]) < 0
    assert np.array_equal(aggregate(rows, "geometric_median"), rows[0])


def test_a_start_on_a_row_that_is_not_the_answer():
    rows = np.array([[0.0, 0], [10, -0.1], [11, -0.1], [-0.1, 10], [-0.1, 12]])
    assert np.array_equal(np.median(rows, 0), rows[0])
    assert pull(rows, aggregate(rows, "geometric_median")) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("spread", [1e-2, 1e-5, 1e-8, 1e-11])
def test_a_tight_cluster_that_holds_the_answer(spread):
    rows = normal(9, 5)
    rows[:4] = rows[4:].mean(0) + spread * normal(4, 5, seed=1)
    np.testing.assert_allclose(solve(rows), geometric_median(rows, 0), atol=1e-8)


@examples(150)
@given(arrays(np.int64, st.tuples(st.integers(1, 8), st.integers(1, 3)), elements=st.integers(-3, 3)))
def test_small_grids_full_of_duplicates_and_lines(points):
    rows = points.astype(np.float64)
    result = aggregate(rows, "geometric_median")
    nearest = rows[norm(rows - result, axis=1).argmin()]
    assert pull(rows, nearest if norm(nearest - result) < 1e-8 else result) < 1e-7
