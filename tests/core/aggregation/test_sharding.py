"""A rule gives the same result when its columns are spread over ranks."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from gradward import Rule
from gradward._core.aggregation.rows import Layout, Rows, RuleContext
from gradward._core.aggregation.rule import finite_rows, run_rule
from tests.core.aggregation.samples import (
    DTYPES,
    EVERY,
    as_float64,
    assert_close,
    normal,
    ours,
    reference_for,
    tolerance_left,
)
from tests.ranks import run_ranks

RANKS, F = 7, 1
TRIED = [*EVERY, "dnc(columns=3)", "nnm+dnc(columns=3)"]


def layout_of(rank, buckets):
    """Each bucket is cut into one run for each rank. The last ranks may get nothing."""
    runs, first = [], 0
    for size in buckets:
        share = -(-size // RANKS)
        start, stop = min(size, rank * share), min(size, (rank + 1) * share)
        runs.append((first + start, stop - start))
        first += size
    return Layout(tuple(runs), first)


def sharded(matrix, buckets, rules):
    """Each rule's result, put together from what the ranks found for their own columns."""
    layouts = [layout_of(rank, buckets) for rank in range(RANKS)]

    def on_rank(group):
        def total(part):
            dist.all_reduce(part, group=group)
            return part

        layout, results = layouts[group.rank()], {}
        blocks = [matrix[:, first : first + length].clone() for first, length in layout.runs]
        for name in rules:
            rule, rows = Rule(name), Rows.of(blocks, layout, total)
            kept = np.flatnonzero(finite_rows(rule, rows))
            trusted = {key: torch.from_numpy(v) for key, v in reference_for(name, sum(buckets)).items()}
            context = RuleContext(tolerance_left(name, len(kept), F), kept, **trusted)
            results[name] = run_rule(rule, rows.select(kept), context)
        return results

    parts = run_ranks(RANKS, on_rank)
    order = torch.cat([layout.take(torch.arange(sum(buckets))) for layout in layouts]).argsort()
    return {name: torch.cat([part[name] for part in parts])[order] for name in rules}


def assert_equals_local(matrix, buckets):
    for rule, result in sharded(matrix, buckets, TRIED).items():
        assert result.dtype == matrix.dtype, rule
        assert_close(result, as_float64(ours(rule, matrix, F)), rule)


@pytest.mark.parametrize("buckets", [[4], [100], [3, 1000, 1, 45]], ids=str)
def test_columns_that_do_not_divide_or_are_fewer_than_the_ranks(buckets):
    assert_equals_local(torch.from_numpy(normal(RANKS, sum(buckets))).float(), buckets)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_nan_that_only_one_rank_sees(dtype):
    matrix = torch.from_numpy(normal(RANKS, 100)).to(dtype)
    matrix[2, 99] = torch.nan
    assert_equals_local(matrix, [100])


def test_an_overflow_that_only_one_rank_sees():
    matrix = torch.from_numpy(normal(RANKS, 100)) * 1e-300
    matrix[2, 0] = 1e308
    assert_equals_local(matrix, [100])


def test_a_sum_that_rounds_the_two_halves_differently_settles_no_tie():
    def lopsided(part):
        return part + part.triu(1) * 1e-15

    for seed in range(10):
        matrix = torch.from_numpy(normal(3, 5, seed))
        result = run_rule(Rule("krum"), Rows.of([matrix], total=lopsided), RuleContext(0, np.arange(3)))
        assert torch.equal(result, ours("krum", matrix, f=0))
