"""What holds for every rule, whatever its formula."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import arrays
from numpy.linalg import norm

from gradward import QuorumError, aggregate
from tests.core.aggregation.samples import (
    DTYPES,
    EVERY,
    ROBUST,
    UNANCHORED,
    F,
    N,
    assert_close,
    examples,
    expected,
    normal,
    ours,
    reference_for,
    tolerance_left,
    whole_numbers,
)


@pytest.mark.parametrize("rule", [rule for rule in EVERY if "bucketing" not in rule])
@examples(8)
@given(order=st.permutations(range(N)), seed=st.integers(0, 999))
def test_row_order_does_not_matter(rule, order, seed):
    rows = normal(N, 40, seed)
    followed = f"monna(own={order.index(0)})" if rule == "monna" else rule
    assert_close(ours(followed, rows[order]), ours(rule, rows), rule)


@pytest.mark.parametrize(("rule", "n", "f"), [("krum", 3, 0), ("bulyan", 7, 1), ("mda", 7, 2)])
def test_ties_that_always_occur_do_not_go_to_the_lowest_rank(rule, n, f):
    for seed in range(20):
        rows = normal(n, 5, seed)
        assert_close(ours(rule, rows[::-1], f), ours(rule, rows, f))


@pytest.mark.parametrize("rule", ["meamed", "phocas"])
def test_of_two_equally_near_values_the_lower_is_taken(rule):
    assert aggregate(np.array([[4.0], [0], [2]]), rule, f=1).item() == 1


@pytest.mark.parametrize("rule", UNANCHORED)
@examples(8)
@given(shift=arrays(np.int64, 40, elements=st.integers(-(10**6), 10**6)))
def test_moving_all_rows_moves_the_result(rule, shift):
    rows = whole_numbers(N, 40)
    assert_close(ours(rule, rows + shift) - shift, ours(rule, rows), rule, slack=1e-9)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rule", [rule for rule in EVERY if rule != "fltrust"])
def test_rows_that_all_agree_come_back_exactly(rule, dtype):
    info = torch.finfo(dtype)
    ordinary, extreme = normal(1, 70)[0], np.array([info.max, -info.max, info.tiny * info.eps, 0, 0.1])
    for values in (ordinary, extreme, np.zeros(3)):
        row = torch.from_numpy(values).to(dtype)
        assert torch.equal(ours(rule, row.repeat(N, 1)), row)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rule", EVERY)
def test_the_input_is_neither_changed_nor_shared(rule, dtype):
    rows = torch.from_numpy(normal(N, 100)).to(dtype)
    rows[3], rows[5, 7] = torch.finfo(dtype).max / 2, torch.nan
    keywords = reference_for(rule, 100)
    before = rows.clone()
    aggregate(rows, rule, f=F, **keywords).fill_(7)
    torch.testing.assert_close(rows, before, rtol=0, atol=0, equal_nan=True)
    np.testing.assert_equal(keywords, reference_for(rule, 100))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rule", [rule for rule in ROBUST if rule != "dnc"])
@examples(20)
@given(data=st.data())
def test_f_arbitrary_rows_cannot_carry_the_result_away(rule, dtype, data):
    rows = normal(N, 6).astype(dtype)
    longest = max(norm(row) for row in [*rows, *reference_for(rule, 6).values()])
    # Row 0 stays honest, because monna trusts it.
    bad = data.draw(st.lists(st.integers(1, N - 1), min_size=F, max_size=F, unique=True))
    rows[bad] = data.draw(arrays(dtype, (F, 6), elements=st.floats(width=8 * rows.itemsize)))
    assert norm(ours(rule, rows).astype(np.float64)) <= 3 * longest


def test_dnc_lets_in_a_second_direction():
    rows = normal(N, 6)
    rows[0, 0], rows[1, 1], rows[2:, 0] = 1e9, 1e6, rows[2:, 0] * 1e4
    assert ours("dnc", rows)[1] > 1e5


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rule", EVERY)
def test_rows_that_are_not_finite_are_dropped_and_do_not_lower_f(rule, dtype):
    for row, column, value in ((1, 0, np.nan), (5, 64, np.inf), (N - 1, 130, -np.inf)):
        rows = torch.from_numpy(normal(N, 131)).to(dtype)
        rows[row, column] = value
        others = rows[torch.arange(N) != row]
        assert_close(ours(rule, rows), expected(rule, others, tolerance_left(rule, N - 1)), rule)


def test_a_row_that_is_not_finite_lowers_f_only_with_a_warning():
    rows = normal(7, 5)
    rows[0], rows[5:] = np.nan, 1e9
    assert np.abs(aggregate(rows, "trimmed_mean", f=2)).max() < 10
    with pytest.warns(RuntimeWarning, match="other 6, rule trimmed_mean withstands 2 bad ones, not f=3"):
        assert np.abs(aggregate(rows, "trimmed_mean", f=3)).max() < 10


@pytest.mark.parametrize("rule", EVERY)
def test_more_rows_not_finite_than_f_is_an_error(rule):
    rows = normal(N, 20)
    rows[[2, 4, 9], [0, 7, 19]] = np.nan, np.inf, -np.inf
    with pytest.raises(QuorumError, match=r"3 of 11 rows are not finite \(rows 2, 4, 9\).* withstands 2"):
        ours(rule, rows)


def test_without_f_any_minority_may_be_dropped():
    rows = np.array([[1.0], [np.nan], [2], [np.nan], [6]])
    assert aggregate(rows, "median").item() == 2
    rows[0] = np.nan
    with pytest.raises(QuorumError, match="withstands 2"):
        aggregate(rows, "median")


def test_monna_follows_its_own_row_past_dropped_ones():
    rows = np.array([[np.nan], [0.0], [1], [10], [11], [12]])
    assert aggregate(rows, "monna", f=2, own=2).item() == pytest.approx(11 / 3)
    assert aggregate(rows, "monna", f=2, own=3).item() == 11
    with pytest.raises(QuorumError, match="trusts the gradient at position 0"):
        aggregate(rows, "monna", f=2)
