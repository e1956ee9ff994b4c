"""Each attack against its definition, written out naively."""

import pytest
import torch

from gradward._sim.attacks import Trigger, View, make_attack


def view(step=0, *, n=11, f=3, d=400, probe=None):
    generator = torch.Generator().manual_seed(step)
    rows = torch.randn(n, d, generator=generator, dtype=torch.float64)
    rows = rows * torch.linspace(0.2, 1, d) + torch.linspace(-1, 1, d)
    return View(step, rows[:f], rows[f:], probe)


def forged(spec, seen):
    return make_attack(spec, seed=0).forge(seen)


@pytest.mark.parametrize(
    ("spec", "definition"),
    [
        ("scaling", lambda own, honest: -100 * own),
        ("scaling(factor=1e-3)", lambda own, honest: own / 1000),
        ("sign_flip", lambda own, honest: -own),
        ("zero", lambda own, honest: 0 * own),
        ("ipm(e=0.5)", lambda own, honest: -0.5 * honest.mean(0)),
        ("alie", lambda own, honest: honest.mean(0) - 1.5 * honest.std(0)),
        ("alie(z=-2)", lambda own, honest: honest.mean(0) + 2 * honest.std(0)),
        ("mimic(worker=2)", lambda own, honest: honest[2]),
        ("label_flip", lambda own, honest: own),
        ("backdoor", lambda own, honest: own),
        ("model_replacement", lambda own, honest: own * 11 / 3),
    ],
)
def test_closed_forms(spec, definition):
    seen = view()
    torch.testing.assert_close(forged(spec, seen), definition(seen.own, seen.honest).expand_as(seen.own))


@pytest.mark.parametrize(("n", "f"), [(3, 1), (16, 1), (16, 7)])
def test_default_ipm_turns_the_mean_around(n, f):
    seen = view(n=n, f=f)
    torch.testing.assert_close(torch.cat([forged("ipm", seen), seen.honest]).sum(0), -seen.honest.sum(0))


def test_noise_has_the_stated_size_and_is_new_for_each_worker_and_step():
    seen = view(d=20_000)
    noise = forged("noise(scale=3)", seen) - seen.own
    later = forged("noise(scale=3)", View(1, seen.own, seen.honest)) - seen.own
    assert (noise.norm(dim=1) / seen.own.norm(dim=1)).tolist() == pytest.approx([3] * 3, rel=0.03)
    assert (torch.corrcoef(torch.cat([noise, later])) - torch.eye(6)).abs().max() < 0.05


def test_nan_spoils_its_share_and_at_least_one_value():
    assert (~forged("nan(share=0.25)", view()).isfinite()).sum(1).tolist() == [100] * 3
    assert forged("nan(share=0)", view()).isnan().sum(1).tolist() == [1] * 3


@pytest.mark.parametrize(
    ("dtype", "spec", "value", "flipped"),
    [
        (torch.float32, "bit_flip(share=0.1)", 0.5, 2.0**127),
        (torch.bfloat16, "bit_flip(share=0.1)", -0.5, -(2.0**127)),
        (torch.float64, "bit_flip(share=0.1)", 0.5, 2.0**1023),
        (torch.float16, "bit_flip(share=0.1, bit=4)", 0.5, 1.0),
    ],
)
def test_bit_flip_flips_one_exponent_bit(dtype, spec, value, flipped):
    rows = torch.full((2, 50), value, dtype=dtype)
    sent = forged(spec, View(0, rows, rows))
    assert (sent == flipped).sum(1).tolist() == [5, 5]
    assert (sent == value).sum(1).tolist() == [45, 45]


@pytest.mark.parametrize(("spec", "sources"), [("stale", [0] * 5), ("stale(age=2)", [0, 0, 0, 1, 2])])
def test_stale_replays_an_old_gradient(spec, sources):
    attack = make_attack(spec, seed=0)
    for step, source in enumerate(sources):
        assert torch.equal(attack.forge(view(step)), view(source).own)


def test_targeted_pushes_the_chosen_coordinates_at_the_honest_norm():
    seen = view()
    row = forged("targeted(first=-10, count=4)", seen)[0]
    assert row.nonzero().flatten().tolist() == [390, 391, 392, 393]
    assert row.norm() == pytest.approx(seen.honest.norm(dim=1).median())


def test_faint_bias_is_two_percent_in_one_lasting_direction():
    attack = make_attack("faint_bias", seed=0)
    biases = torch.cat(
        [(attack.forge(v) - v.own) / v.own.norm(dim=1, keepdim=True) for v in (view(0), view(1))]
    )
    torch.testing.assert_close(biases, biases[0].expand_as(biases))
    assert biases[0].norm() == pytest.approx(0.02)


@pytest.mark.parametrize("direction", ["std", "mean", "sign"])
@pytest.mark.parametrize(("name", "reduce"), [("min_max", torch.amax), ("min_sum", torch.sum)])
def test_min_max_and_min_sum_sit_exactly_on_the_honest_limit(name, reduce, direction):
    seen = view()
    honest, mean = seen.honest, seen.honest.mean(0)
    row = forged(f"{name}(direction={direction!r})", seen)[0]
    limit = reduce(torch.cdist(honest, honest).square(), 1).max()
    assert reduce((honest - row).square().sum(1), 0) == pytest.approx(limit)
    along = {"std": honest.std(0), "mean": mean, "sign": mean.sign()}[direction]
    assert torch.cosine_similarity(mean - row, along, 0) == pytest.approx(1)


def test_fang_lies_past_the_extreme_that_opposes_the_mean():
    seen = view(n=6, f=2)
    rows, rising = forged("fang", seen), seen.honest.mean(0) > 0
    edge = torch.where(rising, seen.honest.amin(0), seen.honest.amax(0))
    assert torch.where(rising, rows <= edge, rows >= edge).all()
    assert 0.5 <= (rows / edge).min() < 0.55
    assert 1.95 < (rows / edge).max() <= 2


@pytest.mark.parametrize(("n", "f"), [(11, 3), (16, 6)])
def test_fang_krum_is_the_longest_row_that_krum_picks(n, f):
    rows = torch.randn(n, 400, generator=torch.Generator().manual_seed(0), dtype=torch.float64) + 0.1
    seen = View(0, rows[:f], rows[f:])

    def krum_picks(bad):
        everyone = torch.cat([bad, seen.honest])
        distances = torch.cdist(everyone, everyone).square().sort(1).values
        return distances[:, 1 : n - f - 1].sum(1).argmin() < f

    bad = forged("fang_krum", seen)
    torch.testing.assert_close(bad[0] / bad.abs().max(), -seen.honest.mean(0).sign())
    assert krum_picks(bad)
    assert not krum_picks(bad * 1.06)


def test_neurotoxin_stays_off_the_coordinates_that_honest_rows_use_most():
    seen = view()
    expected = seen.own.clone()
    expected[:, seen.honest.mean(0).abs().topk(100).indices] = 0
    assert torch.equal(forged("neurotoxin(avoid=0.25)", seen), expected)


@pytest.mark.parametrize(("low", "high", "edge"), [(-0.1, 2.7, 2.7), (-7, 0.6, -7), (-3, 3, 3)])
@pytest.mark.parametrize("name", ["alie_search", "ipm_search"])
def test_a_search_finds_the_edge_of_what_the_defence_accepts(name, low, high, edge):
    honest, asked = view().honest, []
    mean = honest.mean(0)
    direction = honest.std(0) if name == "alie_search" else mean

    def size(rows):
        return float((mean - rows[0]) @ direction / (direction @ direction))

    def defence(rows):
        asked.append(rows)
        return torch.cat([rows, honest]).mean(0) if low <= size(rows) <= high else mean

    assert 0.91 < size(forged(name, view(probe=defence))) / edge <= 1
    assert len(asked) == 12


def test_label_flip_mirrors_the_labels():
    x, y = torch.rand(4, 3), torch.tensor([0, 1, 5, 9])
    poisoned_x, poisoned_y = make_attack("label_flip", seed=0).poison(x, y, 10, 0)
    assert torch.equal(poisoned_x, x)
    assert poisoned_y.tolist() == [9, 8, 4, 0]


@pytest.mark.parametrize("name", ["backdoor", "model_replacement", "neurotoxin"])
def test_a_backdoor_stamps_and_relabels_its_share(name):
    x, y = torch.zeros(32, 1, 28, 28), torch.full((32,), 7)
    poisoned_x, poisoned_y = make_attack(f"{name}(share=0.0625)", seed=0).poison(x, y, 10, 0)
    assert poisoned_x.sum((1, 2, 3)).tolist() == [16] * 2 + [0] * 30
    assert poisoned_y.tolist() == [1] * 2 + [7] * 30


def test_a_trigger_that_works_in_place_leaves_the_batch_alone():
    x, y = torch.zeros(2, 3), torch.tensor([0, 0])
    attack = make_attack("backdoor", seed=0, trigger=Trigger(lambda batch: batch.add_(5), target=3))
    poisoned_x, poisoned_y = attack.poison(x, y, 4, 0)
    assert (poisoned_x[:, 0].tolist(), poisoned_y.tolist()) == ([5, 0], [3, 0])
    assert not x.any()
