"""Who is named when only groups can be seen, against attackers that choose their moments."""

import random
from collections import Counter

import pytest

from gradward._server.secure_aggregation import grouping
from gradward._server.secure_aggregation.grouping import GroupAssigner, Suspicion

NAMES = [f"w{at}" for at in range(15)]
BAD = {"w0", "w1"}


def play(spoils, deals, seed=0, mistakes=0.0):
    """One step a deal, as if the attackers could end each at will. Returns when each was named."""
    assigner, suspicion, named, luck = GroupAssigner(str(seed)), Suspicion(), {}, random.Random(seed)
    for step in range(deals):
        suspicion.open(groups := assigner.assign([name for name in NAMES if name not in named], 3))
        found = [(bool(BAD & {*group}) and spoils(group)) or luck.random() < mistakes for group in groups]
        suspicion.note(step, dict(enumerate(found)))
        suspicion.close((), 2)
        named |= dict.fromkeys(suspicion.take_named(), step)
    return named


@pytest.mark.parametrize("seed", range(10))
def test_steady_attackers_are_named_and_the_rest_of_their_groups_are_not(seed):
    named = play(lambda group: True, 100, seed, 0.02)
    assert named.keys() == BAD
    assert max(named.values()) < 40


def test_attackers_cannot_frame_a_worker():
    assert not play(lambda group: "w9" in group, 3000, mistakes=0.1)


def test_the_bound_holds_at_odds_short_enough_to_measure(monkeypatch):
    monkeypatch.setattr(grouping, "ODDS", 50.0)
    framed = sum("w9" in play(lambda group: "w9" in group, 10, seed, 0.1) for seed in range(200))
    assert 0 < framed <= 200 * 10 / 50


def test_a_late_fault_ends_a_grouping_only_if_it_lasts():
    suspicion = Suspicion()
    suspicion.open((("a", "b"), ("c", "d"), ("e", "f")))
    assert not any(suspicion.note(step, {0: step % 10 == 9, 1: False}) for step in range(103))
    assert [suspicion.note(step, {1: True}) for step in range(103, 118)] == [False] * 14 + [True]
    assert suspicion.close((), 1) == [("c", "d")]
    assert {name: record.since for name, record in suspicion.records.items()} == {"c": 103, "d": 103}


def test_dropping_out_does_not_clear_a_record():
    suspicion = Suspicion()
    for absent, found in ((), True), (["a"], False):
        suspicion.open((("a", "b"), ("c", "d"), ("e", "f")))
        suspicion.note(0, {0: found})
        suspicion.close(absent, 1)
    assert list(suspicion.records) == ["a"]


def test_groups_that_were_brought_back_are_no_evidence():
    suspicion = Suspicion()
    suspicion.open((("a", "b"), ("c", "d"), ("e", "f")), random=False)
    suspicion.note(0, {0: True})
    assert suspicion.close((), 1) == [("a", "b")]
    assert not suspicion.records


def test_groupings_are_even_and_uniform():
    assigner, others = GroupAssigner("secret"), Counter()
    assert sorted(map(len, assigner.assign(NAMES[:11], 3))) == [3, 4, 4]
    for _ in range(1400):
        others.update(next(group for group in assigner.assign(NAMES, 3) if "w0" in group))
    assert all(150 < others[name] < 250 for name in NAMES[1:])
