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

    play(guard := Guard(n, iid=True, seed=0), stream(n, 200, signal=0.1), tamper)
    assert all(worker >= n - f for worker in guard.named)


@pytest.mark.parametrize(("n", "f"), [(5, 2), (7, 3)])
def test_shrinking_the_typical_distance_gets_nobody_left_out(n, f):
    def tamper(step, rows):
        rows[n - f :] = 0.68 * rows[0] + 0.38 * rows[1] - 0.06 * rows[2] + 0.06 * rows[n - f :]

    played = play(guard := Guard(n, iid=True, seed=0), stream(n, 100, signal=0.1), tamper)
    assert not played[-1][1].excluded
    assert not guard.named


@pytest.mark.parametrize(("n", "offset"), [(7, 0.08), (7, 0.3), (7, 0.55), (3, 0.4)])
def test_a_minority_cannot_make_the_data_count_as_unequal(n, offset):
    offsets = offset * torch.randn(f := n // 2, 600, generator=torch.Generator().manual_seed(3))
    played = play(
        guard := Guard(n, iid=True, seed=0),
        stream(n, 100),
        lambda step, rows: rows[-f:].copy_(rows[0] + offsets),
    )
    assert "unequal_data" not in kinds_of_event(played)
    assert all(worker >= n - f for worker in guard.named)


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
        with_verdicts(Guard(7, iid=True, seed=0), [0, 1, 2]),
        stream(7, 60),
        lambda step, rows: rows[5:].neg_(),
    )
    rows, step = played[-1]
    torch.testing.assert_close(step.update, rows[3:5].mean(0))


def test_after_a_nan_among_three_an_attacker_is_left_out_and_named():
    def tamper(step, rows):
        rows[0, 0] = torch.nan if step in (5, 15) else rows[0, 0]
        rows[1] *= -100 if step >= 10 else 1

    played = play(guard := Guard(3, iid=True, seed=0), stream(3, 40), tamper)
    assert list(guard.named) == [1]
    assert all(1 in step.excluded for _, step in played[10:])


def test_a_nan_does_not_leave_a_static_rule_open_to_f_attackers():
    rows = next(stream(7, 1))
    rows[0], rows[5:] = torch.nan, 1e9
    for rule in "trimmed_mean", "multi_krum", "nnm+median":
        assert Guard(7, rule, f=2).step(rows).update.abs().max() < 10


@pytest.mark.parametrize("keywords", [{}, {"iid": False}, {"rule": "median"}])
@pytest.mark.parametrize(("value", "named", "steps"), [(torch.nan, [], 11), (0.0, [0, 1], 20)])
def test_attackers_that_are_most_of_the_rows_left_cannot_raise_the_clipping_length(
    keywords, value, named, steps
):
    def tamper(step, rows):
        if step >= 10:
            rows[:2] = value
            rows[4:] *= 1e6

    played = play(with_verdicts(Guard(7, seed=0, **keywords), named), stream(7, steps), tamper)
    assert max(step.update.norm() / rows[2].norm() for rows, step in played) < 4


@pytest.mark.parametrize(("n", "f"), [(3, 1), (5, 2), (7, 3)])
def test_crowding_each_honest_worker_in_turn_does_not_widen_the_limits(n, f):
    def tamper(step, rows):
        if step >= 60:
            rows[n - f :] *= 1e4
        elif step % 3:
            rows[n - f :] = rows[step // 3 % (n - f)] + 0.01 * rows[n - f :]

    played = play(guard := Guard(n, iid=True, seed=0), stream(n, 80), tamper)
    assert max(step.update.norm() / rows[0].norm() for rows, step in played) < 2
    assert all(worker >= n - f for worker in guard.named)


@pytest.mark.parametrize(
    ("n", "f", "size"), [(3, 1, 0.3), (5, 2, 0.3), (7, 3, 0.5), (7, 3, 0.6), (9, 4, 0.6), (7, 3, 0.8)]
)
def test_holding_the_mean_beside_one_worker_does_not_get_it_named(n, f, size):
    offset, guard, out = (
        size * torch.randn(600, generator=torch.Generator().manual_seed(3)),
        Guard(n, iid=True, seed=0),
        (),
    )
    for step, rows in enumerate(stream(n, 100)):
        mean, honest = rows[0] + offset * (-1) ** step, [at for at in range(n - f) if at not in out]
        noise = rows[n - f :] - rows[n - f :].mean(0)
        rows[n - f :] = mean + (mean - rows[honest]).sum(0) / f + 0.5 * noise
        out = guard.step(rows).excluded
    assert all(worker >= n - f for worker in guard.named)


@pytest.mark.parametrize("iid", [None, True])
@pytest.mark.parametrize(("n", "f"), [(7, 3), (16, 7)])
def test_siding_with_some_honest_workers_does_not_get_the_rest_left_out(n, f, iid):
    def tamper(step, rows):
        directions, allies = normalize(rows), n - 2 * f
        aim = normalize(directions[:allies].sum(0), dim=0) - normalize(
            directions[allies : n - f].sum(0), dim=0
        )
        rows[n - f :] = normalize(aim + 0.3 * directions[n - f :]) * rows[0].norm()

    played = play(guard := Guard(n, iid=iid, seed=0), stream(n, 150, signal=0.1), tamper)
    assert all(worker >= n - f for worker in guard.named)
    assert sum(worker < n - f for _, step in played for worker in step.excluded) < 0.05 * 150 * (n - f)
