"""Small inputs on which other libraries have gone wrong."""

import itertools

import numpy as np
import pytest
import torch

from gradward import ConfigError, Rule, aggregate
from tests.core.aggregation.samples import ROBUST

FIVE_WORKERS = [rule for rule in ["auto", *ROBUST] if Rule(rule).needs(1) <= 5]


def column(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)[:, None]


@pytest.mark.parametrize("rule", [*FIVE_WORKERS, "bulyan"])
def test_one_wild_value_in_any_position(rule):
    honest = [1, 2, 3, 5] if rule in FIVE_WORKERS else [1, 2, 3, 5, 2, 4]
    wilds = (np.nan, np.inf, -np.inf, 3e38, -3e38)
    for wild, position in itertools.product(wilds, range(len(honest) + 1)):
        options = {"monna": {"own": int(position == 0)}, "fltrust": {"reference": torch.tensor([2.0])}}
        rows = column(*honest[:position], wild, *honest[position:])
        assert 1 <= aggregate(rows, rule, f=1, **options.get(rule, {})).item() <= 5, (wild, position)


def test_the_median_of_an_even_count_is_symmetric():
    assert aggregate(column(1, 2, 3, 4), "median").item() == 2.5
    assert aggregate(-column(1, 2, 3, 4), "median").item() == -2.5


@pytest.mark.parametrize("first", [512040, 1e30])
def test_krum_tells_close_rows_apart(first):
    assert aggregate(column(first, 512001, 512002, 512003, 512005), "krum", f=1).item() == 512002


def test_krum_squares_its_distances():
    assert aggregate(column(0, 1, 3, 10, 14, 17, 19), "krum", f=2).item() == 14


@pytest.mark.parametrize("rule", ["mean", *(rule for rule in FIVE_WORKERS if rule != "fltrust")])
def test_float16_sums_do_not_overflow(rule):
    result = aggregate(column(*[60000] * 5, dtype=torch.float16), rule, f=1)
    assert (result.item(), result.dtype) == (60000, torch.float16)


def test_bfloat16_sums_lose_no_small_values():
    result = aggregate(column(256, 1, 1, 1, 1, dtype=torch.bfloat16), "mean")
    assert (result.item(), result.dtype) == (52, torch.bfloat16)


def test_krum_refuses_four_workers():
    with pytest.raises(ConfigError, match="krum with f=1 needs at least 5 workers, and there are 4"):
        aggregate(column(1, 2, 3, 4), "krum", f=1)
