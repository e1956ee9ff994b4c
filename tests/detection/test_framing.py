"""A minority that sees every honest gradient cannot get an honest worker named, nor gain if one is."""

import pytest
import torch
from torch.nn.functional import normalize

from gradward import Guard
from tests.streams import kinds_of_event, play, stream


def with_verdicts(guard, workers):
    verdicts = [
        {"worker": at, "since": 0, "step": 0, "kind": "angle", "reason": "", "parameters": []}
        for at in workers
    ]
    guard.load_state_dict(guard.state_dict() | {"verdicts": tuple(verdicts)})
    return guard


@pytest.mark.parametrize(("n", "f"), [(3, 1), (5, 2), (7, 2), (16, 6)])
def test_agreeing_with_all_but_one_does_not_get_that_one_named(n, f):
    def tamper(step, rows):
        directions = normalize(rows)
        aim = normalize(directions[1 : n - f].sum(0), dim=0) - directions[0] + 0.3 * directions[n - f :]
        rows[n - f :] = normalize(aim) * rows[0].norm()

    play(guard := Guard(n, seed=0), stream(n, 200, signal=0.1), tamper)
    assert all(worker >= n - f for worker in guard.named)


@pytest.mark.parametrize(("n", "f"), [(5, 2), (7, 3)])
def test_shrinking_the_typical_distance_names_nobody(n, f):
    def tamper(step, rows):
        rows[n - f :] = 0.68 * rows[0] + 0.38 * rows[1] - 0.06 * rows[2] + 0.06 * rows[n - f :]

    played = play(guard := Guard(n, seed=0), stream(n, 100, signal=0.1), tamper)
    assert 2 in played[-1][1].excluded
    assert not guard.named


@pytest.mark.parametrize("offset", [0.08, 0.3, 0.55])
def test_a_minority_cannot_make_the_data_count_as_unequal(offset):
    offsets = offset * torch.randn(3, 600, generator=torch.Generator().manual_seed(3))
    played = play(
        guard := Guard(7, seed=0), stream(7, 100), lambda step, rows: rows[4:].copy_(rows[0] + offsets)
    )
    assert "unequal_data" not in kinds_of_event(played)
    assert set(guard.named) <= {4, 5, 6}


@pytest.mark.parametrize("named", [1, 2, 3])
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"iid": False},
        {"rule": "median"},
        {"rule": "median", "momentum": 0.9},
        {"rule": "geometric_median"},
        {"rule": "clip+mean"},
        {"rule": "trimmed_mean", "f": 3},
    ],
)
def test_the_update_stays_bounded_whichever_honest_workers_are_named(keywords, named):
    def tamper(step, rows):
        rows[4:] = rows[4:] + 1e6 * (step >= 3)
        if step == 10:
            rows[3, 0] = torch.nan  # An honest worker's, and the only one that is not named.

    played = play(with_verdicts(Guard(7, seed=0, **keywords), range(named)), stream(7, 25), tamper)
    assert max(step.update.norm() / rows[0].norm() for rows, step in played) < 4


def test_attackers_that_outnumber_the_unnamed_are_still_left_out():
    played = play(
        with_verdicts(Guard(7, seed=0), [0, 1, 2]), stream(7, 60), lambda step, rows: rows[5:].neg_()
    )
    rows, step = played[-1]
    torch.testing.assert_close(step.update, rows[3:5].mean(0))


def test_after_a_nan_among_three_an_attacker_is_left_out_and_named():
    def tamper(step, rows):
        rows[0, 0] = torch.nan if step in (5, 15) else rows[0, 0]
        rows[1] *= -100 if step >= 10 else 1

    played = play(guard := Guard(3, seed=0), stream(3, 40), tamper)
    assert list(guard.named) == [1]
    assert all(1 in step.excluded for _, step in played[10:])


def test_a_nan_does_not_leave_a_static_rule_open_to_f_attackers():
    rows = next(stream(7, 1))
    rows[0], rows[5:] = torch.nan, 1e9
    for rule in "trimmed_mean", "multi_krum", "nnm+median":
        assert Guard(7, rule, f=2).step(rows).update.abs().max() < 10
