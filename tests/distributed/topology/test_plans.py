"""Plans, and what they are said to withstand, against brute force with the rules themselves."""

from itertools import combinations

import pytest
import torch

from gradward import ConfigError, Rule, aggregate
from gradward._core.guard.settings import check_settings
from gradward._distributed.topology import tolerance
from gradward._distributed.topology.plans import Graph, circulant, parse_topology


def reported(spec, hosts, rule="median", f=None):
    topology = parse_topology(spec)
    plan = topology.plan(list(hosts))
    settings = tolerance.fit_settings(
        check_settings(len(hosts), rule, f, "exclude", True, 0, 0, {}), topology, plan
    )
    return plan, tolerance.tolerance_report(topology, plan, settings)


def overrun(rule, bad, rows):
    return bad > 0 and (
        rule.needs(bad) > rows or 2 * bad >= rows or bad > (rows if rule.f is None else rule.f)
    )


def defeated(plan, rule, bad):
    if isinstance(plan, Graph):
        honest = set(range(len(plan.neighbours))) - bad
        if any(overrun(rule, len(bad & {*plan.around(w)}), len(plan.around(w))) for w in honest):
            return True
        reached = {min(honest)}
        for _ in honest:
            reached |= {other for worker in reached for other in plan.neighbours[worker]} - bad
        return reached != honest
    if not plan.children:
        return plan.members[0] in bad
    return overrun(rule, sum(defeated(child, rule, bad) for child in plan.children), len(plan.children))


@pytest.mark.parametrize(
    ("spec", "hosts", "rule", "f", "expected"),
    [
        ("hierarchical", "aaabbbccc", "auto", None, 3),
        ("hierarchical", "abcabcabc", "trimmed_mean", 1, 3),
        ("hierarchical", "aaaaaaa", "auto", None, 3),
        ("hierarchical", "abcde", "auto", None, 2),
        ("hierarchical", "aaaaabbbbb", "auto", None, 2),
        ("hierarchical", "aaaaaaabc", "auto", None, 1),
        ("hierarchical", "aaaaab", "auto", None, 0),
        ("hierarchical", "aabbcc", "median", None, 1),
        ("hierarchical", "aaabbbcccddee", "krum", 1, 1),
        ("hierarchical(size=4)", "a" * 11, "bucketing+median", None, 0),
        ("tree", "a" * 12, "auto", None, 3),
        ("tree", "a" * 8, "auto", None, 3),
        ("tree(groups=[[[0, 1, 2], [3, 4, 5], 6], [7, 8, 9], 10])", "a" * 11, "auto", None, 2),
        ("gossip", "a" * 9, "auto", None, 2),
        ("gossip", "a" * 9, "krum", 1, 1),
        ("gossip", "aaaa", "auto", None, 1),
        ("gossip", "aa", "auto", None, 0),
        ("gossip(neighbours=2)", "a" * 9, "auto", None, 1),
        ("gossip(neighbours=6)", "a" * 12, "median", None, 3),
    ],
)
def test_the_tolerance_is_what_brute_force_finds(spec, hosts, rule, f, expected):
    plan, report = reported(spec, hosts, rule, f)
    rule, workers = Rule(rule, f), range(len(hosts))
    assert report["tolerance"] == expected
    for count in range(expected + 1):
        assert not any(defeated(plan, rule, set(bad)) for bad in combinations(workers, count))
    assert len(report["worst_placement"]) == expected + 1
    assert defeated(plan, rule, set(report["worst_placement"]))
    assert report["trusted"] == [worker for worker in workers if defeated(plan, rule, {worker})]


def test_real_medians_hold_and_break_where_the_report_says():
    plan, report = reported("hierarchical", "aaabbbccc")

    def value(group, bad):
        if not group.children:
            return torch.tensor([1e6 if group.members[0] in bad else 1.0])
        return aggregate([value(child, bad) for child in group.children], "median")

    assert all(value(plan, bad) == 1 for bad in combinations(range(9), report["tolerance"]))
    assert value(plan, report["worst_placement"]) == 1e6


def test_a_tree_goes_as_deep_as_keeps_a_majority_everywhere():
    for n in range(3, 100):
        plan = parse_topology("tree").plan(["a"] * n)
        assert plan.members == tuple(range(n))
        assert min(len(group.children) for group in plan.walk()) >= 3
        assert plan.level == 1 + (n >= 9) + (n >= 27) + (n >= 81)
    assert reported("tree", "a" * 27)[1]["tolerance"] == 7


def test_neighbours_are_mutual_and_as_many_as_asked():
    for n in range(1, 30):
        for degree in 2, 4, 6, 10:
            graph = circulant(n, degree).neighbours
            assert all(len({*mine} - {worker}) == min(degree, n - 1) for worker, mine in enumerate(graph))
            assert all(worker in graph[other] for worker, mine in enumerate(graph) for other in mine)


def test_a_rule_that_bounds_nothing_trusts_everyone():
    report = reported("tree", "a" * 9, "mean")[1]
    assert (report["tolerance"], report["trusted"]) == (0, list(range(9)))


@pytest.mark.parametrize(
    ("spec", "rule", "f", "message"),
    [
        ("hierachical", "auto", None, "Did you mean 'hierarchical'"),
        (3, "auto", None, "A topology is a name"),
        ("tree(fan_out=3)", "auto", None, "Did you mean 'fanout'"),
        ("tree(fanout=2)", "auto", None, "no majority"),
        ("tree(groups=[[0, 1, 2], [2, 3]])", "auto", None, "each rank from 0 to 8 once"),
        ("tree(groups=[[0], []])", "auto", None, "does not fit"),
        ("tree(groups=[0], fanout=3)", "auto", None, "would be ignored"),
        ("hierarchical(size=True)", "auto", None, "whole number"),
        ("gossip(neighbours=3)", "auto", None, "pairs"),
        ("gossip(deadline=0)", "auto", None, "seconds"),
        ("tree", "krum", 1, "withstands 0 bad workers in the worst placement, not f=1"),
        ("gossip", "trimmed_mean", 3, "more neighbours"),
        ("tree", "fltrust", None, "trusted gradient"),
    ],
)
def test_what_cannot_work_is_refused(spec, rule, f, message):
    with pytest.raises(ConfigError, match=message):
        reported(spec, "a" * 9, rule, f)
