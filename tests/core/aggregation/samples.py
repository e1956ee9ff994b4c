"""The table of rules that the shared properties are crossed with, and rows to try them on."""

import numpy as np
import torch
from hypothesis import settings

from gradward import Rule, aggregate
from tests.core.aggregation.definitions import defined

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
COLUMNWISE = ["mean", "median", "trimmed_mean", "meamed", "phocas"]
RULES = [
    *COLUMNWISE,
    *["krum", "multi_krum", "bulyan", "monna", "geometric_median", "centered_clipping"],
    *["mda", "smea", "caf", "dnc", "signguard", "fltrust"],
]
# The mean hides nothing that a stage does, so each stage is also tried ahead of it.
STAGED = ["clip+mean", "arc+mean", "nnm+mean", "bucketing+mean"]
CHAINS = ["nnm+trimmed_mean", "bucketing+median", "arc+nnm+geometric_median", "clip+multi_krum"]
EVERY = [*RULES, *STAGED, *CHAINS]
ROBUST = [rule for rule in EVERY if rule not in ("mean", "nnm+mean", "bucketing+mean")]
# These measure from zero, so moving all rows changes more than the position of the result.
ANCHORED = [rule for rule in EVERY if rule.startswith(("clip", "arc", "signguard", "fltrust"))]
UNANCHORED = [rule for rule in EVERY if rule not in ANCHORED]

# Enough workers for every rule above.
N, F = 11, 2


def examples(count):
    return settings(max_examples=count, derandomize=True, database=None, deadline=None)


def normal(n, d, seed=0):
    """Rows of unequal lengths around a common direction, as gradients are."""
    generator = np.random.default_rng(seed)
    spreads = generator.uniform(0.5, 2, (n, 1))
    return generator.normal(size=d) + spreads * generator.normal(size=(n, d))


def whole_numbers(n, d, seed=0):
    """Rows of seven bits, which every dtype holds exactly at any power of two in its range."""
    return np.clip(np.round(normal(n, d, seed) * 30), -127, 127)


def as_float64(values):
    return values.double().numpy() if isinstance(values, torch.Tensor) else np.asarray(values, np.float64)


def reference_for(rule, d, scale=1.0):
    """Keywords that give `fltrust` a trusted gradient near the rows of seed 0, and other rules nothing."""
    if not rule.endswith("fltrust"):
        return {}
    return {"reference": (np.round(np.random.default_rng(0).normal(size=d) * 4) + 0.5) * scale}


def ours(rule, rows, f=F, scale=1.0):
    return aggregate(rows, rule, f=f, **reference_for(rule, rows.shape[1], scale))


def expected(rule, rows, f=F):
    return defined(rule, as_float64(rows), f, **reference_for(rule, rows.shape[1]))


def tolerance_left(rule, kept, f=F):
    """The f with which `aggregate` runs on the finite rows: the caller's, unless they are too few for it."""
    return max(each for each in range(f + 1) if Rule(rule).needs(each) <= kept)


def assert_close(result, wanted, rule="", slack=0.0):
    """Equal to within one rounding to the result's dtype, measured against the largest value."""
    result = torch.as_tensor(result)
    # The geometric median is found by iteration, and the others pass through sums of up to n terms.
    floor = 1e-9 if "geometric_median" in rule else 1e-13
    bound = max(torch.finfo(result.dtype).eps, floor) * np.abs(wanted).max(initial=0) + slack
    assert result.shape == wanted.shape
    np.testing.assert_allclose(as_float64(result), wanted, rtol=0, atol=bound, equal_nan=False)
