import pytest
import torch

from gradward import Guard, aggregate
from tests.streams import kinds_of_event, play, scaling, stream

LEAN = torch.randn(600, generator=torch.Generator().manual_seed(99))


def flip(step, rows, bad):
    rows[bad] *= -1


def lean(step, rows, bad):
    rows[bad] += 0.7 * LEAN


def creep(step, rows, bad):
    rows[bad] += step / 100 * LEAN


def idle(step, rows, bad):
    rows[bad] = 0


def shout(step, rows, bad):
    rows[bad] *= -100


def fuzz(step, rows, bad):
    rows[bad] *= 3.9


def burst(step, rows, bad):
    rows[bad] *= -100 if step % 15 == 5 else 1


@pytest.mark.parametrize(("n", "bad"), [(3, [1]), (4, [0]), (16, [2, 7, 8]), (16, [0, 1, 2, 3, 4, 5])])
@pytest.mark.parametrize(
    ("attack", "kinds", "within"),
    [
        (shout, {"distance"}, 27),
        (idle, {"free_riding"}, 25),
        (flip, {"angle", "drift"}, 100),
        (fuzz, {"scatter", "distance"}, 55),
        (lean, {"drift"}, 100),
        (creep, {"drift"}, 140),
        (burst, {"bursts"}, 100),
    ],
)
def test_each_kind_of_attacker_is_named_for_what_it_does(n, bad, attack, kinds, within):
    guard = Guard(n, iid=True, seed=0)
    played = play(guard, stream(n, within), lambda step, rows: attack(step, rows, bad))
    assert sorted(guard.named) == bad
    assert {verdict.kind for verdict in guard.named.values()} <= kinds
    assert {worker for _, step in played for worker in step.excluded} == set(bad)


@pytest.mark.parametrize("n", [3, 4, 8, 64])
def test_with_no_attack_every_update_is_the_mean_and_nothing_is_said(n):
    played = play(Guard(n, iid=True, seed=0), stream(n, 300))
    assert all(torch.equal(step.update, aggregate(rows, "mean")) for rows, step in played)
    assert not kinds_of_event(played)


@pytest.mark.parametrize(("n", "d"), [(3, 1), (3, 5), (8, 1), (8, 2)])
def test_few_columns_and_heavy_tails_name_nobody(n, d):
    generator = torch.Generator().manual_seed(n + d)

    def heavy(step, rows):
        rows *= torch.randn(n, 1, generator=generator).mul(1.5).exp()

    play(guard := Guard(n, iid=True, seed=0), stream(n, 600, d=d), heavy)
    assert not guard.named


def test_one_bad_step_is_left_out_reported_and_forgiven_at_once():
    played = play(
        Guard(5, iid=True, seed=0), stream(5, 60), lambda step, rows: step == 30 and rows[2].mul_(1e6)
    )
    assert [(at, step.excluded) for at, (_, step) in enumerate(played) if step.excluded] == [(30, (2,))]
    assert kinds_of_event(played) == ["outlier"]


def test_a_verdict_says_who_since_when_why_and_where():
    guard = Guard(8, iid=True, seed=0, parameters={"embedding": 400, "head.weight": 180, "head.bias": 20})
    play(guard, stream(8, 80), lambda step, rows: step >= 40 and rows[6, 400:580].add_(100))
    verdict = guard.named[6]
    assert (verdict.worker, verdict.since, verdict.parameters[0]) == (6, 40, "head.weight")
    assert verdict.step == 42
    # 100 * sqrt(180), against sqrt(600) from an honest gradient to the centre.
    assert float(verdict.reason.split()[3]) == pytest.approx(54.8, rel=0.15)


def test_colluders_are_left_out_where_one_alone_would_pass():
    def share_out(bad):
        played = play(
            Guard(16, iid=True, seed=0), stream(16, 300), lambda step, rows: rows[:bad].add_(0.115 * LEAN)
        )
        return sum(0 in step.excluded for _, step in played[150:]) / 150

    assert share_out(1) < 0.2
    assert share_out(5) > 0.8


def test_colluders_verdicts_name_each_other():
    play(guard := Guard(9, iid=True, seed=0), stream(9, 60), lambda step, rows: rows[:3].add_(LEAN))
    assert "in step with 1, 2" in guard.named[0].reason


@pytest.mark.parametrize(("n", "copiers"), [(3, 1), (4, 1), (5, 2), (16, 6)])
@pytest.mark.parametrize("blur", [0.0, 0.05, 0.5])
def test_a_worker_that_others_copy_is_never_named(n, copiers, blur):
    generator = torch.Generator().manual_seed(1)

    def copy(step, rows):
        rows[:copiers] = rows[-1] + blur * torch.randn(copiers, 600, generator=generator)

    play(guard := Guard(n, iid=True, seed=0), stream(n, 400), copy)
    assert set(guard.named) <= set(range(copiers))


def test_copies_share_one_vote_and_are_reported():
    played = play(
        Guard(9, iid=True, seed=0), stream(9, 40), lambda step, rows: rows[:3].copy_(rows[8].clone())
    )
    rows, step = played[-1]
    torch.testing.assert_close(step.update, rows[3:].mean(0))
    assert [(event.kind, event.workers) for _, step in played for event in step.events] == [
        ("copying", (0, 1, 2, 8))
    ]


def test_a_majority_that_is_identical_keeps_its_votes():
    def tamper(step, rows):
        rows[2:] = rows[2].clone()
        rows[:2] *= 10

    rows, step = play(guard := Guard(5, iid=True, seed=0), stream(5, 30), tamper)[-1]
    assert sorted(guard.named) == [0, 1]
    assert torch.equal(step.update, rows[2])


@pytest.mark.parametrize("stay", [1, 5, 20])
@pytest.mark.parametrize("n", [3, 5])
def test_a_large_share_of_the_tokens_that_moves_between_workers_names_nobody(n, stay):
    generator = torch.Generator().manual_seed(0)
    guard, truth = Guard(n, iid=True, seed=0), torch.randn(600, generator=generator)
    for step in range(400):
        tokens = torch.full((n, 1), 10.0)
        tokens[step // stay % n] = 1000
        guard.step(tokens * 0.2 * truth + tokens.sqrt() * torch.randn(n, 600, generator=generator))
    assert not guard.named


def unequal(n, steps):
    biases = torch.randn(n, 600, generator=torch.Generator().manual_seed(5))
    biases[0] *= 8
    return (rows + biases for rows in stream(n, steps))


@pytest.mark.parametrize("n", [3, 8])
def test_plainly_unequal_data_are_reported_instead_of_accused(n):
    played = play(guard := Guard(n, iid=True, seed=0), unequal(n, 200))
    assert not guard.named
    assert kinds_of_event(played) == ["unequal_data"]


def test_with_iid_false_a_different_worker_keeps_a_bounded_say():
    played = play(guard := Guard(8, iid=False, seed=0), unequal(8, 200))
    assert not guard.named
    assert not kinds_of_event(played)
    rows, step = played[-1]
    others = rows[1:].mean(0)
    say = (step.update - others) @ (rows[0] - others) / (rows[0] - others).square().sum()
    assert 0.001 < say < 0.08  # In the mean it is 0.125.


@pytest.mark.parametrize("start", [0, 60])
def test_with_iid_false_a_sudden_change_is_still_named(start):
    play(guard := Guard(8, iid=False, seed=0), unequal(8, start + 25), scaling(3, start=start))
    assert {worker: (verdict.kind, verdict.since) for worker, verdict in guard.named.items()} == {
        3: ("sudden_change", start)
    }


def test_it_never_names_half_of_the_workers():
    def tamper(step, rows):
        rows[: 1 + step // 30] *= -100

    played = play(guard := Guard(7, iid=True, seed=0), stream(7, 120), tamper)
    assert sorted(guard.named) == [0, 1, 2]
    assert "too_many_suspects" in kinds_of_event(played)


def test_a_suspect_that_is_never_named_is_reported_in_the_end():
    played = play(
        guard := Guard(3, iid=True, seed=0), stream(3, 450), lambda step, rows: rows[0].add_(0.4 * LEAN)
    )
    assert not guard.named
    assert kinds_of_event(played) == ["left_out", "long_suspect"]


def test_without_history_it_drops_only_far_rows():
    rows = next(stream(9, 1))
    assert torch.equal(aggregate(rows), aggregate(rows, "mean"))
    rows[:4] *= torch.tensor([[10.0], [1e30], [-50], [torch.nan]])
    assert torch.equal(aggregate(rows), aggregate(rows[4:], "mean"))


@pytest.mark.parametrize("iid", [True, False])
def test_when_most_rows_are_zero_the_rest_still_count_and_are_still_bounded(iid):
    def tamper(step, rows):
        rows[torch.arange(8) != step % 8] = 0
        if step == 99:
            rows *= 1000

    played = play(guard := Guard(8, iid=iid, seed=0), stream(8, 100), tamper)
    assert all(torch.equal(step.update, aggregate(rows, "mean")) for rows, step in played[8:99])
    assert played[99][1].excluded == (3,)
    assert not guard.named


def test_the_last_worker_with_data_is_not_named():
    played = play(
        guard := Guard(4, iid=True, seed=0), stream(4, 150), lambda step, rows: step > 30 and rows[1:].zero_()
    )
    assert not guard.named
    assert not any(step.excluded for _, step in played)


def test_workers_that_all_send_the_same_are_reported():
    played = play(Guard(4), stream(4, 5), lambda step, rows: rows.copy_(rows[0].clone()))
    assert kinds_of_event(played) == ["identical"]


def test_a_fixed_shard_that_balances_the_others_near_the_optimum_is_not_opposed_to_them():
    generator = torch.Generator().manual_seed(0)
    common, biases = 0.13 * torch.randn(2000, generator=generator), torch.randn(16, 2000, generator=generator)
    biases = 0.45 * biases + common
    biases[8] -= 3.5 * common
    guard = Guard(16, iid=True, seed=0)
    steps = [guard.step(biases + torch.randn(16, 2000, generator=generator)) for _ in range(150)]
    assert not any(step.excluded or step.events for step in steps)
