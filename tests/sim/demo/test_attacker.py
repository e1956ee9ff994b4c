"""What an attacking rank's backward pass yields, which is what DDP would reduce."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy

from gradward._sim.attacks import ATTACKS
from gradward._sim.datasets import load_dataset
from gradward._sim.demo.attacker import Attacker
from gradward._sim.demo.task import DemoTask

STEP = 3


@pytest.fixture(scope="module")
def task():
    return DemoTask(load_dataset("digits"), seed=0)


def sent(task, rank, plan=None, defence=lambda rows: rows.mean(0)):
    model = task.model()
    attacker = Attacker(model, plan, task, rank, defence) if plan else None
    for step in (STEP - 1, STEP):
        with torch.no_grad():
            for weight in model.parameters():
                weight.mul_(1.1)  # as training would: an attacker has to follow the weights
        if attacker:
            attacker.prepare(step)
        x, y = task.batch(step, rank)
        model.zero_grad()
        cross_entropy(model(x), y).backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.parametrize("rank", [3, 4])
def test_each_attacker_sends_its_own_forgery(rank, task, plan):
    torch.testing.assert_close(sent(task, rank, plan), -100 * sent(task, rank))


def test_an_attacker_knows_what_the_honest_ranks_send(task, plan):
    honest = torch.stack([sent(task, rank) for rank in range(3)]).mean(0)
    forged = sent(task, 4, replace(plan, attack="ipm"))
    assert torch.cosine_similarity(forged, honest, dim=0) == pytest.approx(-1, abs=1e-5)


def test_a_searching_attacker_probes_the_defence_with_every_row(task, plan):
    counts = set()
    sent(task, 4, replace(plan, attack="alie_search"), lambda rows: counts.add(len(rows)) or rows.mean(0))
    assert counts == {5}


@pytest.mark.parametrize("attack", ATTACKS)
def test_every_attack_changes_the_gradient(attack, task, plan):
    assert not torch.equal(sent(task, 4, replace(plan, attack=attack)), sent(task, 4))


def test_batches_differ_by_seed_step_and_rank_and_nothing_else(task):
    x = task.batch(1, 2)[0]
    assert torch.equal(x, task.batch(1, 2)[0])
    for other in (task.batch(2, 2), task.batch(1, 1), task.batch(2, 1), replace(task, seed=1).batch(1, 2)):
        assert not torch.equal(x, other[0])
