"""Each rule equals its naive definition, at every size and with every option."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from gradward import Rule, aggregate
from gradward._core.aggregation import catalogue
from gradward._core.aggregation.rows import Rows, RuleContext
from gradward._core.aggregation.rule import run_rule
from tests.core.aggregation.definitions import defined
from tests.core.aggregation.samples import (
    COLUMNWISE,
    DTYPES,
    EVERY,
    RULES,
    STAGED,
    F,
    N,
    assert_close,
    examples,
    expected,
    normal,
    ours,
)


def test_the_table_covers_the_catalogue():
    assert {*RULES, "auto"} == set(catalogue.RULES)
    assert {chain.split("+")[0] for chain in STAGED} == set(catalogue.STAGES)


@pytest.mark.parametrize("rule", EVERY)
@examples(15)
@given(f=st.integers(0, 2), spare=st.integers(0, 3), d=st.integers(5, 90), seed=st.integers(0, 999))
def test_from_the_fewest_workers_allowed(rule, f, spare, d, seed):
    rows = normal(Rule(rule).needs(f) + spare, d, seed)
    assert_close(ours(rule, rows, f), expected(rule, rows, f), rule)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rule", EVERY)
def test_in_each_dtype(rule, dtype):
    rows = torch.from_numpy(normal(N, 333)).to(dtype)
    result = ours(rule, rows)
    assert result.dtype == dtype
    assert_close(result, expected(rule, rows), rule)


@pytest.mark.parametrize("rule", EVERY)
def test_widths_around_vectors_tiles_and_pieces(rule):
    for d in (1, 2, 7, 8, 9, 15, 16, 17, 63, 64, 65, 127, 129, 511, 512, 513, 1025, 1490, 6151):
        rows = normal(N, d, seed=d).astype(np.float32)
        assert_close(ours(rule, rows), expected(rule, rows), rule)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rule", EVERY)
def test_no_columns_give_an_empty_result(rule, dtype):
    result = ours(rule, np.empty((N, 0), dtype))
    assert (result.shape, result.dtype) == ((0,), dtype)


@pytest.mark.parametrize("n", [1, 2, 3, 16, 17, 63, 64, 65, 200, 1023, 1024])
def test_columnwise_rules_up_to_the_most_workers(n):
    rows = normal(n, 70).astype(np.float32)
    for rule in COLUMNWISE:
        assert_close(ours(rule, rows, n // 5), expected(rule, rows, n // 5))


@pytest.mark.parametrize("n", [64, 65, 1024])
@pytest.mark.parametrize("rule", [rule for rule in EVERY if rule not in (*COLUMNWISE, "mda", "smea")])
def test_other_rules_up_to_the_most_workers(rule, n):
    # The naive forms of these two take minutes at the largest size.
    rows = normal(min(n, 150) if rule in ("bulyan", "caf") else n, 20).astype(np.float32)
    assert_close(ours(rule, rows, len(rows) // 5), expected(rule, rows, len(rows) // 5), rule)


@pytest.mark.parametrize("rule", ["mda", "smea"])
def test_exhaustive_rules_over_several_batches_of_subsets(rule):
    rows = normal(16, 12)
    assert_close(ours(rule, rows, 4), expected(rule, rows, 4))


@pytest.mark.parametrize(
    "rule",
    [
        "multi_krum(m=1)",
        "multi_krum(m=4)",
        "monna(own=7)",
        "centered_clipping(radius=0.25)",
        "centered_clipping(radius=11)",
        "centered_clipping(radius=1e300)",
        "dnc(columns=5)",
        "dnc(columns=5, seed=3)",
        "clip(radius=0.25)+mean",
        "clip(radius=15)+mean",
        "clip(radius=1e300)+mean",
        "bucketing(s=1)+median",
        "bucketing(s=3, seed=5)+median",
        "bucketing(s=99)+mean",
        "clip(radius=15)+clip(radius=12)+nnm+nnm+bucketing+trimmed_mean",
    ],
)
def test_options(rule):
    rows, f = normal(N, 100), 0 if "99" in rule else 1
    assert_close(ours(rule, rows, f), expected(rule, rows, f))


@pytest.mark.parametrize(
    "chain", sorted({f"{stage}+{rule}" for stage in catalogue.STAGES for rule in RULES} - {"bucketing+monna"})
)
def test_every_stage_ahead_of_every_rule(chain):
    rows = normal(13, 2000).astype(np.float32)
    assert_close(ours(chain, rows, 1), expected(chain, rows, 1), chain)


def test_centered_clipping_starts_from_the_last_aggregate():
    rows, previous = normal(N, 100), normal(1, 100, seed=1)[0]
    context = RuleContext(F, np.arange(N), previous=torch.from_numpy(previous))
    result = run_rule(Rule("centered_clipping"), Rows.of([torch.from_numpy(rows)]), context)
    assert_close(result, defined("centered_clipping", rows, F, previous=previous))


def test_random_choices_are_new_at_each_step():
    rows = normal(N, 100)
    for step in (1, 2):
        context = RuleContext(F, np.arange(N), step=step)
        result = run_rule(Rule("bucketing+median"), Rows.of([torch.from_numpy(rows)]), context)
        assert_close(result, defined(f"bucketing(step={step})+median", rows, F))


@pytest.mark.parametrize("reference", [[-1.0, -1.0], [0.0, 0.0]])
def test_fltrust_gives_zero_when_it_trusts_no_row(reference):
    rows = np.array([[1.0, 2], [3, 1], [0, 0]])
    assert aggregate(rows, "fltrust", reference=np.array(reference)).tolist() == [0, 0]


def test_signguard_drops_rows_of_odd_signs_or_odd_length():
    rows = np.ones((9, 40))
    rows[0], rows[1], rows[2] = -1, np.arange(40), np.arange(1, 41) / 1000
    assert aggregate(rows, "signguard").tolist() == [1] * 40
