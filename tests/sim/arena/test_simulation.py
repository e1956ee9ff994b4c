"""Whole runs."""

import dataclasses

import pytest
import torch

from gradward import QuorumError
from gradward._base.events import Event, announce
from gradward._sim.arena import RunSettings, make_defence, simulate
from gradward._sim.arena.baselines import PlainMean
from gradward._sim.arena.simulation import Cluster

SETTINGS = RunSettings(workers=8, attackers=2, steps=120)


def play(task, attack, defence="mean", **changes):
    settings = dataclasses.replace(SETTINGS, **changes)
    return simulate(
        task, attack, make_defence(defence, settings) if isinstance(defence, str) else defence, settings
    )


class Witness(PlainMean):
    """Keeps the rows that it is given, and always leaves out the same workers."""

    def __init__(self, excluded=(), named=None):
        self.seen, self.excluded, self.verdicts = [], excluded, named or {}

    def step(self, rows, reference):
        self.seen.append(rows.clone())
        return rows.mean(0), self.excluded

    def named(self):
        return self.verdicts


@pytest.mark.parametrize("attack", ["scaling", "ipm", "noise", "nan", "bit_flip", "alie_search"])
def test_loud_attacks_wreck_the_mean(digits, attack):
    assert play(digits, attack).accuracy < play(digits, "none").accuracy - 0.2


def test_a_backdoor_opens_without_costing_accuracy(digits):
    clean, attacked = play(digits, "none", steps=300), play(digits, "backdoor(share=0.25)", steps=300)
    assert attacked.accuracy > clean.accuracy - 0.03 > 0.85
    assert clean.backdoor < 0.1 < 0.9 < attacked.backdoor


def test_a_diverged_model_is_neither_accurate_nor_backdoored(digits):
    record = play(digits, "model_replacement(factor=1e38)")
    assert (record.accuracy, record.backdoor) == (0, 0)
    assert record.ended.startswith("diverged at step")


def test_a_run_depends_on_its_seed_alone_and_leaves_the_global_one(digits):
    state = torch.get_rng_state()
    first = play(digits, "noise(scale=20)", steps=20)
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(3)
    assert first == play(digits, "noise(scale=20)", steps=20)
    assert first.accuracy != play(digits, "noise(scale=20)", steps=20, seed=1).accuracy


def test_an_attack_changes_the_attackers_rows_and_no_others(digits):
    clean, attacked = Witness(), Witness()
    play(digits, "none", clean, steps=1)
    record = play(digits, "label_flip", attacked, steps=1)
    changed = (clean.seen[0] != attacked.seen[0]).any(1).nonzero().flatten()
    assert tuple(changed.tolist()) == record.attackers
    assert len(record.attackers) == 2


def test_naming_is_counted_from_the_start_of_the_attack(digits):
    first, second = play(digits, "zero", steps=1).attackers
    honest = min({0, 1, 2} - {first, second})
    caught = play(digits, "zero(start=3)", Witness([first, honest], {first: 3, second: 7}), steps=10)
    assert (caught.steps_to_name, caught.honest_named) == (5, 0)
    assert (caught.attackers_left_out, caught.honest_left_out) == (1 / 2, 1 / 6)
    # A worker that is named before it has done anything was accused wrongly.
    hasty = play(digits, "zero(start=3)", Witness(named={first: 2, second: 7, honest: 9}), steps=10)
    assert (hasty.steps_to_name, hasty.honest_named) == (None, 2)


def test_warnings_and_a_lost_quorum_are_results(digits):
    class GivesUp(PlainMean):
        def step(self, rows, reference):
            announce(Event("named", 0, "a verdict"))
            announce(Event("unequal_data", 0, "unequal data"))
            raise QuorumError("too many")

    record = play(digits, "zero", GivesUp())
    assert (record.ended, record.warnings) == ("stopped at step 0: too many", ("unequal data",))


@pytest.mark.parametrize("pooled", [False, True])
def test_workers_share_samples_only_when_the_data_are_pooled(digits, pooled):
    first, second = next(Cluster(digits, None, RunSettings(batch=500, pooled=pooled)).batches)[:2].tolist()
    assert bool(set(first) & set(second)) == pooled
