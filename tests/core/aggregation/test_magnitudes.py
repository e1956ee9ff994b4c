"""Any finite magnitude works, however large, tiny or close together the rows are."""

import math

import numpy as np
import pytest
import torch
from numpy.linalg import norm

from gradward import aggregate
from tests.core.aggregation.samples import (
    DTYPES,
    EVERY,
    ROBUST,
    UNANCHORED,
    F,
    N,
    as_float64,
    assert_close,
    expected,
    normal,
    ours,
    whole_numbers,
)

# Nothing here opens a resource, so such a warning is about what another test left.
pytestmark = pytest.mark.filterwarnings("error", "default::ResourceWarning")

# From denormal values to the top of the range. In between are the sizes where squares leave float64.
EXPONENTS = {
    torch.float16: [-24, -14, 9],
    torch.bfloat16: [-133, -70, 70, 121],
    torch.float32: [-149, -130, -70, 70, 121],
    torch.float64: [-1066, -1030, -1000, -600, -540, -458, -400, -200, 200, 400, 492, 506, 600, 1000, 1017],
}
# The dtype, the size of the honest rows and that of the bad ones.
GULFS = [
    (np.float32, 1, 1e30),
    (np.float32, 1e-30, 1e30),
    (np.float32, 1e-30, 3e38),
    (np.float64, 1, 1e150),
    (np.float64, 1, 1e308),
    (np.float64, 1e-300, 1),
    (np.float64, 1e-300, 1e308),
    (np.float64, 1e250, 1.7e308),
]


def least_step(dtype):
    return torch.finfo(dtype).tiny * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rule", EVERY)
def test_scaling_by_a_power_of_two_scales_the_result(rule, dtype):
    base = whole_numbers(N, 40)
    wanted = expected(rule, base)
    for exponent in EXPONENTS[dtype]:
        result = ours(rule, torch.from_numpy(np.ldexp(base, exponent)).to(dtype), scale=2.0**exponent)
        assert_close(result, np.ldexp(wanted, exponent), rule, slack=2 * least_step(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rule", UNANCHORED)
def test_rows_that_differ_only_in_their_last_bits(rule, dtype):
    info = torch.finfo(dtype)
    base, bound = np.round(whole_numbers(N, 200) / 4), 0.51
    if dtype == torch.float64:
        # With no wider type to sum in, each mean along the chain is off by up to three last places.
        # That includes the centre of phocas, which so needs a coarser grid to tell the nearest values.
        base, bound = base * (64 if rule == "phocas" else 1), 3 * len(rule.split("+"))
    for top in (1, 2.0 ** math.floor(math.log2(info.max) - 0.5), info.tiny):
        step = top * info.eps
        rows = torch.from_numpy(1.5 * top + base * step).to(dtype)
        steps = (as_float64(ours(rule, rows)) - 1.5 * top) / step
        np.testing.assert_allclose(steps, expected(rule, base), atol=bound)


@pytest.mark.parametrize("rule", UNANCHORED)
def test_a_huge_column_that_all_rows_share_hides_nothing(rule):
    base = whole_numbers(N, 40)
    rows = np.ldexp(base, -1000)
    base[:, 0], rows[:, 0] = 0, 1e308
    result = ours(rule, rows)
    assert result[0] == 1e308
    assert_close(np.ldexp(result[1:], 1000), expected(rule, base)[1:], rule)


@pytest.mark.parametrize(("dtype", "small", "large"), GULFS)
@pytest.mark.parametrize("rule", ROBUST)
def test_a_far_attacker_is_treated_like_a_nearer_one(rule, dtype, small, large):
    base = normal(N, 40)
    rows, signs = (base * small).astype(dtype), np.sign(normal(1, 40, seed=1))
    base = rows.astype(np.float64) / small
    base[[3, 8]], rows[[3, 8]] = signs * 1e12, signs * large
    result = ours(rule, rows, scale=small).astype(np.float64) / small
    np.testing.assert_allclose(result, expected(rule, base), atol=1e-5)


@pytest.mark.parametrize(("dtype", "small", "large"), GULFS)
@pytest.mark.parametrize("rule", [rule for rule in ROBUST if rule not in ("dnc", "fltrust")])
def test_far_attackers_of_different_sizes_hide_nothing_from_each_other(rule, dtype, small, large):
    base = normal(N, 40)
    for second in (-large, large / 2, math.sqrt(large) * math.sqrt(small), small * 1e4):
        rows = (base * small).astype(dtype)
        rows[3], rows[8, ::2] = large, second
        assert norm(ours(rule, rows).astype(np.float64) / small) <= 2 * norm(base, axis=1).max()


@pytest.mark.parametrize("rule", ROBUST)
def test_tiny_attackers_among_huge_rows(rule):
    base = normal(N, 40)
    rows, signs = base * 1e300, np.sign(normal(F, 40, seed=1))
    base[[3, 8]], rows[[3, 8]] = signs * 1e-100, signs * 1e-300
    np.testing.assert_allclose(ours(rule, rows, scale=1e300) / 1e300, expected(rule, base), atol=1e-8)


@pytest.mark.parametrize("rule", ["clip(radius={})+mean", "centered_clipping(radius={})"])
@pytest.mark.parametrize("size", [1e-300, 1, 1e307])
@pytest.mark.parametrize("radius", [1e-310, 1e-300, 1e-3, 1e300, 1.7e308])
def test_any_radius_with_rows_of_any_size(rule, size, radius):
    rows = np.array([[0, 0], [0, 0], [0, 0], [3 * size, -4 * size]], dtype=np.float64)
    wanted = np.array([0.6, -0.8]) * min(5 * size, radius) / 4
    np.testing.assert_allclose(aggregate(rows, rule.format(radius)), wanted, rtol=1e-11)
