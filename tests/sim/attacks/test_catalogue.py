"""What holds for every attack: schedules, determinism, and the handling of names."""

import math
from pathlib import Path

import pytest
import torch

from gradward import ConfigError
from gradward._sim.attacks import ATTACKS, View, make_attack


def view(step=0, *, n=7, f=2, scale=1.0, dtype=torch.float32):
    rows = (torch.randn(n, 60, generator=torch.Generator().manual_seed(step)) * scale).to(dtype)
    return View(step, rows[:f], rows[f:], lambda bad: torch.cat([bad, rows[f:]]).median(0).values)


def same(left, right):
    return torch.allclose(left, right, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ATTACKS)
class TestEveryAttack:
    def test_colluders_agree_and_inputs_are_untouched(self, name):
        first, second = make_attack(name, seed=5), make_attack(name, seed=5)
        for step in range(3):
            seen = view(step)
            assert same(first.forge(seen), second.forge(view(step)))
            assert torch.equal(seen.own, view(step).own)
            assert torch.equal(seen.honest, view(step).honest)

    def test_it_behaves_until_it_starts_and_then_does_not(self, name):
        attack = make_attack(f"{name}(start=2)", seed=0)
        x, y = torch.zeros(4, 8), torch.zeros(4, dtype=torch.int64)

        def behaves(step):
            return (
                same(attack.forge(view(step)), view(step).own) and not attack.poison(x, y, 3, step)[1].any()
            )

        assert all([behaves(0), behaves(1)])
        assert not all([behaves(2), behaves(3)])

    @pytest.mark.parametrize("scale", [0.0, 1e30, math.inf, math.nan])
    def test_it_survives_a_dead_or_diverged_model(self, name, scale):
        assert make_attack(name, seed=0).forge(view(scale=scale)).shape == (2, 60)

    @pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
    @pytest.mark.parametrize(("n", "f"), [(2, 1), (3, 1), (5, 4)])
    def test_it_works_on_the_smallest_clusters(self, name, n, f, dtype):
        rows = make_attack(name, seed=0).forge(view(n=n, f=f, dtype=dtype))
        assert (rows.shape, rows.dtype) == ((f, 60), dtype)
        assert name in ("nan", "bit_flip") or rows.isfinite().all()

    def test_it_is_in_the_manual(self, name):
        assert f"`{name}`" in (Path(__file__).parents[3] / "docs" / "attacks.md").read_text()


def test_the_seed_matters():
    assert not same(*(make_attack("noise", seed=seed).forge(view()) for seed in (0, 1)))


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("start=2", [1, 1, 0, 0, 0, 0, 0]),
        ("start=1, ramp=4", [1, 0.75, 0.5, 0.25, 0, 0, 0]),
        ("start=1, bursts=(2, 1)", [1, 0, 0, 1, 0, 0, 1]),
        ("start=1, every=3", [1, 0, 1, 1, 0, 1, 1]),
    ],
)
def test_schedules(options, kept):
    attack, ones = make_attack(f"zero({options})", seed=0), torch.ones(1, 1)
    assert [float(attack.forge(View(step, ones, ones))) for step in range(7)] == kept


def test_a_ramp_poisons_more_and_more_samples():
    attack = make_attack("backdoor(ramp=4)", seed=0)
    x, y = torch.zeros(16, 8), torch.zeros(16, dtype=torch.int64)
    assert [int(attack.poison(x, y, 2, step)[1].sum()) for step in range(5)] == [2, 4, 6, 8, 8]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("signflip", "Did you mean 'sign_flip'"),
        ("scaling(facter=2)", "Did you mean 'factor'"),
        ("noise(seed=2)", "Unknown option of noise"),
        ("alie(z='big')", "z of attack 'alie' must be a finite number"),
        ("alie(z=1e999)", "finite number"),
        ("alie(z=True)", "finite number"),
        ("backdoor(share=2)", "from 0 to 1"),
        ("zero(start=-1)", "whole number of at least 0"),
        ("zero(ramp=1.5)", "whole number"),
        ("zero(bursts=5)", "two positive whole numbers"),
        ("min_max(direction='up')", "one of 'std', 'mean', 'sign'"),
        ("mimic(worker=5)", "numbered 0 to 4"),
        ("targeted(first=58, count=3)", "among its 60"),
        ("alie_search", "gradward arena"),
    ],
)
def test_mistakes_are_refused_with_what_would_work(spec, message):
    with pytest.raises(ConfigError, match=message):
        make_attack(spec, seed=0).forge(View(0, view().own, view().honest))
