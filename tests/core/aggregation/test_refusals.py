"""What cannot work is refused at the start, with what would."""

import dataclasses
import pickle
import re

import numpy as np
import pytest
import torch

from gradward import ConfigError, QuorumError, Rule, aggregate
from tests.core.aggregation.samples import RULES, normal

ROWS = normal(7, 3)
FEWEST_FOR_F_3 = {
    **dict.fromkeys(RULES, 7),
    **{"mean": 4, "fltrust": 4, "krum": 9, "multi_krum": 9, "multi_krum(m=8)": 11, "bulyan": 15},
    **{"nnm+mean": 7, "arc+mean": 7, "clip+mean": 7, "nnm+krum": 9, "clip(radius=1)+mean": 4},
    **{"bucketing+median": 13, "bucketing(s=3)+krum": 25, "bucketing+bucketing+median": 25},
}
WITHOUT_F = ["mean", "median", "geometric_median", "centered_clipping", "signguard", "fltrust"]


def refused(message):
    return pytest.raises(ConfigError, match=re.escape(message))


@pytest.mark.parametrize(("rule", "fewest"), FEWEST_FOR_F_3.items())
def test_too_few_workers(rule, fewest):
    assert Rule(rule, f=3).check(fewest) == 3
    with refused(f"f=3 needs at least {fewest} workers, and there are {fewest - 1}. With {fewest - 1} "):
        Rule(rule, f=3).check(fewest - 1)


@pytest.mark.parametrize("rule", [*RULES, "nnm+median", "arc+median"])
def test_a_rule_that_needs_f_has_no_default(rule):
    if rule in WITHOUT_F:
        assert Rule(rule).check(7) == 3
    else:
        with refused("needs f, the most workers that may be bad. With 7 workers, f can be at most"):
            Rule(rule).check(7)


@pytest.mark.parametrize(
    ("rule", "n", "message"),
    [
        (Rule("krum", f=3), 7, "With 7 workers, f can be at most 2."),
        (Rule("bulyan", f=0), 2, "It cannot run on fewer than 3 workers; rules auto and median can."),
        (Rule("median"), 0, "handles 1 to 1024 workers, not 0"),
        (Rule("median"), 1025, "handles 1 to 1024 workers, not 1025"),
        (Rule("mda", f=10), 40, "would stall each step. With 40 workers, f can be at most 3."),
        (Rule("smea", f=1), 1024, "Rules caf and multi_krum have no such limit"),
        (Rule("monna", f=1, own=7), 7, "own=7 is no position among 7 workers. Use 0 to 6."),
    ],
    ids=str,
)
def test_impossible_sizes(rule, n, message):
    with refused(message):
        rule.check(n)


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        ("medain", {}, "Unknown rule 'medain'. Did you mean 'median'?"),
        ("Krum", {}, "Did you mean 'krum'?"),
        ("", {}, "Unknown rule ''. Choose from: auto, bulyan"),
        ("nmm+median", {}, "Unknown stage 'nmm'. Did you mean 'nnm'?"),
        ("nnm", {}, "nnm is a stage, and a rule must follow it, as in 'nnm+median'"),
        ("median+mean", {}, "median is a rule and must come last. Stages are: clip, arc"),
        ("nnm+auto", {}, "auto takes no stages"),
        ("bucketing+monna", {}, "which bucketing mixes away"),
        (np.median, {}, "A rule is a name such as 'median', or a gradward.Rule"),
        ("nnm+" * 300 + "mean", {}, "at most 1000 characters, not 1204"),
        ("clip(2)+mean", {}, "Write options as name(key=value, ...)"),
        ("clip(radius=print(1))+mean", {}, "Cannot read"),
        ("multi_krum(m=2", {}, "Cannot read"),
        ("krum(f=1)", {}, "Give f as an argument of its own"),
        ("median(m=1)", {}, "Rule median has no option 'm'. It takes none."),
        ("clip+mean", {"raduis": 1}, "Did you mean 'radius'?"),
        ("fltrust", {"refrence": ROWS[0]}, "Did you mean 'reference'?"),
        ("clip+centered_clipping", {"radius": 1}, "radius is ambiguous in clip+centered_clipping"),
        ("multi_krum(m=2)", {"m": 3}, "Give it in one place"),
        ("multi_krum", {"m": 0}, "m must be a whole number, 1 or more, not 0"),
        ("bucketing+mean", {"s": 1.5}, "s must be a whole number, 1 or more, not 1.5"),
        ("bucketing+mean", {"s": 2**70}, "s must be below 2**63"),
        ("dnc", {"seed": -1}, "seed must be a whole number, 0 or more"),
        *(("median", {"f": f}, "f must be a whole number, 0 or more") for f in (-1, 1.0, True, "1")),
        *(
            ("clip+mean", {"radius": radius}, "radius must be a finite number above 0")
            for radius in (0, -1, np.inf, np.nan, True, "1", 10**400)
        ),
        (Rule("krum", f=1), {"f": 2}, "f=2 contradicts Rule('krum', f=1)"),
        ("fltrust", {}, "needs a gradient computed on trusted data: pass it as reference="),
        ("median", {"reference": ROWS[0]}, "Rule median would ignore reference="),
        ("fltrust", {"reference": np.ones(4)}, "reference must be a tensor or array of shape (3,)"),
        ("fltrust", {"reference": [1.0, 2, 3]}, "reference must be a tensor or array"),
        ("fltrust", {"reference": np.full(3, np.nan)}, "reference has values that are not finite"),
        ("fltrust", {"reference": np.arange(3)}, "A reference of type int64 cannot be used"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_names_and_options(rule, options, message):
    with refused(message):
        aggregate(ROWS, rule, **options)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (None, "of shape (n, d), not NoneType"),
        (iter(ROWS), "Rows are a torch tensor or a NumPy array"),
        (np.ones(3), "not (3,). Use rows.reshape(len(rows), -1)"),
        (torch.ones(3, 2, 2), "not (3, 2, 2). Use rows.reshape(len(rows), -1)"),
        (torch.tensor(1.0), "Give at least one row"),
        (np.ones((0, 3)), "Give at least one row"),
        ([], "A list of rows must hold tensors, or arrays"),
        ([[1.0], [2.0]], "A list of rows must hold tensors, or arrays"),
        ([np.ones(2), np.ones(3)], "of one shape, type and device"),
        ([torch.ones(2), torch.ones(2).double()], "of one shape, type and device"),
        ([torch.ones(2), np.ones(2, np.float32)], "of one shape, type and device"),
        (np.ones((3, 2), np.int64), "int64 cannot be aggregated. Use float32, float64, bfloat16 or float16"),
        (np.ones((3, 2), object), "object cannot be aggregated"),
        (torch.ones(3, 2, dtype=torch.complex64), "torch.complex64 cannot be aggregated"),
        (torch.ones(3, 2).to_sparse(), "Use to_dense()"),
        ([torch.ones(2).to_sparse()] * 3, "Use to_dense()"),
        (torch.ones(3, 2, device="meta"), "an ordinary dense tensor"),
        (np.ma.masked_array(ROWS, ROWS > 1), "The mask of a masked array would be ignored"),
        ([ROWS[0], np.ma.masked_array(ROWS[1], True)], "of one shape, type and device"),
        (list(np.ma.masked_array(ROWS, ROWS > 1)), "The mask of a masked array would be ignored"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_rows(rows, message):
    with refused(message):
        aggregate(rows, "median")


def test_a_long_list_of_dropped_rows_is_cut_short():
    with pytest.raises(QuorumError, match="10, 11 and 18 more"):
        aggregate(np.full((30, 2), np.nan), "median")


def test_a_rule_is_a_frozen_value_that_describes_itself():
    rule = Rule(" clip + multi_krum(m=2) ", f=np.int64(1), radius=1e20)
    assert repr(rule) == "Rule('clip(radius=1e+20)+multi_krum(m=2)', f=1)"
    assert {rule, Rule(rule.name, f=1), pickle.loads(pickle.dumps(rule))} == {rule}
    assert rule != Rule(rule.name, f=2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        rule.f = 2


def test_a_rule_and_its_name_are_interchangeable():
    wanted = aggregate(ROWS, "multi_krum(m=2)", f=1)
    assert np.array_equal(aggregate(ROWS, Rule("multi_krum", f=1, m=2)), wanted)
    assert np.array_equal(aggregate(ROWS, Rule("multi_krum"), f=1, m=2), wanted)
