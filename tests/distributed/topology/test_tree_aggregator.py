"""The decisions of a tree, with no job around it."""

import pytest
import torch

from gradward import QuorumError, Verdict
from tests.distributed.topology.rows import carry_on, climb, honest


@pytest.mark.parametrize("hosts", ["aaabbbccc", "a" * 16 + "b" * 16 + "c", "aaaaaabc", "aaab", "aabbcc"])
def test_with_no_attack_it_is_the_plain_mean_and_nobody_is_named(hosts):
    steps = honest(24, len(hosts))
    updates, engine = climb(steps, "hierarchical", hosts)
    torch.testing.assert_close(updates, steps.mean(1))
    assert not engine.excluded.any()


def test_a_bad_host_counts_once_though_it_has_most_of_the_ranks():
    steps = honest(18, 11)
    steps[:, :7] *= -30
    updates, engine = climb(steps, "hierarchical", "aaaaaaabbcc")
    torch.testing.assert_close(updates, steps[:, 7:].mean(1))
    assert [verdict.worker for verdict in engine.groups_named.values()] == ["host a"]
    assert not engine.roster.verdicts


def test_a_bad_majority_cannot_have_its_honest_neighbour_named():
    steps = honest(30, 9)
    steps[:, 7:] = 0.01 * steps[:, 7:] - 0.1 * steps[:, :6].mean(1, keepdim=True)
    steps[:, 6] *= 3  # Loud beside the two, if not beside everyone.
    _, engine = climb(steps, "tree")
    assert not engine.roster.verdicts
    assert list(engine.groups_named) == [(6, 7, 8)]
    assert len({str(line) for line in engine.scores[6:]}) == 1  # Nor does the record single it out.


@pytest.mark.parametrize("rule", ["auto", "median", "mean", "centered_clipping"])
@pytest.mark.parametrize(("hosts", "bad"), [("aabb", [1]), ("aaab", [3]), ("aaaabbbbcccc", [4, 5, 6, 7])])
def test_values_that_are_not_finite_do_not_spread(rule, hosts, bad):
    steps = honest(2, len(hosts))
    steps[0, bad, 5] = torch.nan
    updates, engine = climb(steps, "hierarchical", hosts, rule)
    assert updates.isfinite().all()
    assert engine.tally.not_finite.nonzero()[0].tolist() == bad
    assert not engine.excluded.any()


def test_a_rank_that_keeps_sending_them_is_named():
    steps = honest(3, 9)
    steps[:, 4, 5] = torch.nan
    assert {at: v.kind for at, v in climb(steps, "tree")[1].roster.verdicts.items()} == {4: "not_finite"}


@pytest.mark.parametrize(
    ("hosts", "padding"),
    [("aaabbbccc", [0, 1]), ("aaabbbccc", [0, 1, 2]), ("aabbcc", [0]), ("aaaaaabc", [7])],
)
def test_ranks_that_pad_with_zeros_count_as_in_the_plain_mean(hosts, padding):
    steps = honest(28, len(hosts), 200) + 10  # With so little noise, a shortened row would stand out.
    steps[8:, padding] = 0
    updates, engine = climb(steps, "hierarchical", hosts)
    torch.testing.assert_close(updates, steps.mean(1))
    assert not engine.excluded.any()


@pytest.mark.parametrize("rule", ["auto", "median"])
@pytest.mark.parametrize(
    ("hosts", "bad", "named"),
    [
        ("aaabbbccc", [0, 1, 3], [(6, 7, 8)]),
        ("aaabbbccc", [0, 1, 3], [(4,), (6,), (7,), (8,)]),
        ("aaabbbccc", [0, 3, 6], [(1,), (2,), (4,), (7,)]),
        ("aaaaabbbbb", [0, 1], [(2,), (3,), (5, 6, 7, 8, 9)]),
    ],
)
def test_the_update_stays_honest_whichever_honest_ranks_and_groups_are_named(rule, hosts, bad, named):
    steps = honest(10, len(hosts), 200)
    means = steps.mean(1)
    steps[4:, bad] *= -100
    _, engine = climb(steps[:4], "hierarchical", hosts, rule)
    assert engine.settings.tolerance == len(bad)
    for members in named:
        verdict = Verdict(str(members), 4, 4, "angle", "wrongly", ())
        if len(members) == 1:
            engine.roster.verdicts[members[0]] = verdict
        else:
            engine.groups_named[members] = verdict
    updates = carry_on(engine, steps[4:])
    assert updates.norm(dim=1).max() < 2 * means.norm(dim=1).max()
    assert torch.cosine_similarity(updates, means[4:]).min() > 0.3


def test_too_many_of_them_stop_the_job():
    steps = honest(1, 9)
    steps[0, :6] = torch.inf
    with pytest.raises(QuorumError, match="6 of 9"):
        climb(steps, "tree")
