"""The searches against a guard, tried on guards with a known weakness."""

import copy
from types import SimpleNamespace

import pytest
import torch

from gradward import ConfigError
from gradward._base.events import Event
from gradward._sim.attacks import ARENA_ATTACKS, View, make_attack
from tests.docs.pages import page

ATTACKERS, HONEST = (1, 3, 6), [0, 2, 4, 5]


class NamesTheFurthest:
    """Judges by distances to others, which attackers can steer."""

    def __init__(self):
        self.named, self.strikes = {}, torch.zeros(7)

    def step(self, rows):
        distances = torch.cdist(rows, rows).nan_to_num(1e9).median(1).values
        far = distances > 1.5 * distances.median()
        self.strikes = (self.strikes + 1) * far
        self.named |= dict.fromkeys((self.strikes >= 5).nonzero().flatten().tolist())
        return SimpleNamespace(excluded=far.nonzero().flatten().tolist(), events=())


class GivesUpOnZeros:
    """Leaves out long gradients, until anyone has sent zeros."""

    def __init__(self):
        self.named, self.lenient = {}, False

    def step(self, rows):
        norms, events = rows.norm(dim=1), ()
        if not self.lenient and not norms.all():
            self.lenient, events = True, (Event("unequal_data", 0, ""),)
        long = [] if self.lenient else (norms > 2 * norms.min()).nonzero().flatten().tolist()
        return SimpleNamespace(excluded=long, events=events)


def last_step(spec, guard, steps):
    attack, generator = make_attack(spec, seed=0, in_arena=True), torch.Generator().manual_seed(0)
    for step in range(steps):
        rows = torch.randn(7, 200, generator=generator)
        own = rows[list(ATTACKERS)]
        view = View(step, own, rows[HONEST], attackers=ATTACKERS, copy_guard=lambda: copy.deepcopy(guard))
        assert torch.equal(view.with_honest(own), rows)
        result = guard.step(view.with_honest(attack.forge(view)))
    return result


@pytest.mark.parametrize(("candidates", "succeeds"), [(15, True), (0, False)])
def test_the_search_frames_an_honest_worker_where_that_can_be_done(candidates, succeeds):
    last_step(f"frame(horizon=6,candidates={candidates})", guard := NamesTheFurthest(), steps=60)
    assert bool(guard.named) == succeeds
    assert set(guard.named) <= set(HONEST)


@pytest.mark.parametrize(("candidates", "succeeds"), [(15, True), (0, False)])
def test_the_search_finds_what_switches_detection_off(candidates, succeeds):
    spec = f"shield(horizon=3,wait=6,factor=-100,candidates={candidates})"
    assert (ATTACKERS[-1] not in last_step(spec, GivesUpOnZeros(), steps=10).excluded) == succeeds


@pytest.mark.parametrize("name", ARENA_ATTACKS)
def test_the_arenas_own_attacks_are_in_the_manual_and_refused_elsewhere(name):
    assert f"`{name}`" in page("attacks").read_text()
    with pytest.raises(ConfigError, match="only in `gradward arena`"):
        make_attack(name, seed=0)
