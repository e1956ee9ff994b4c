"""Honest ranks that differ for reasons of their own are not blamed, and what only they train learns."""

import pytest
import torch
from torch import nn

from tests.distributed.jobs.jobs import (
    batch,
    heard,
    loss_of,
    network,
    protected,
)
from tests.processes import run_processes
from tests.ranks import run_ranks


class Branched(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.branch = network(), network(1)

    def forward(self, step, rank, branch, masked=False):
        loss = loss_of(self.trunk, step, rank)
        if branch or masked:
            loss = loss + 3 * branch * loss_of(self.branch, step + 5000, rank)
        return loss


def run_branched(rank, users, start=0, masked=False, bad=None, steps=80, **keywords):
    model, optimizer, guard = protected(Branched(), ddp={"find_unused_parameters": True}, lr=0.05, **keywords)
    for step in range(start + steps):
        optimizer.zero_grad()
        loss = model(step, rank, rank in users and step >= start, masked)
        (loss * (-100 if rank == bad else 1)).backward()
        optimizer.step()
    return list(guard.named), float(loss_of(model.module.branch, 999, 0, 500).detach())


@pytest.mark.parametrize(
    "case",
    [
        {"users": (1, 3)},
        {"users": (0,), "masked": True},
        {"users": (1, 3), "start": 60},
        {"users": (0, 1, 2)},
    ],
    ids=str,
)
def test_a_branch_that_few_ranks_use_learns(case):
    for named, loss in run_processes(5, lambda rank: run_branched(rank, **case)):
        assert named == []
        assert loss < 0.3


@pytest.mark.parametrize("bad", [3, 4])
def test_a_branch_is_no_cover_for_a_loud_attack(bad):
    for named, loss in run_processes(5, lambda rank: run_branched(rank, (1, 3), bad=bad)):
        assert named == [bad]
        assert loss < 0.4


def test_a_rule_that_freezes_the_branch_says_so():
    def work(rank):
        with heard() as kinds:
            named, loss = run_branched(rank, (1, 3), rule="median", steps=40)
        assert (named, "outvoted" in kinds) == ([], True)
        assert loss == pytest.approx(float(loss_of(network(1), 999, 0, 500).detach()))

    run_processes(5, work)


def run_embedding(rank, rare, bad=None, steps=120, **keywords):
    """Ranks 0 and 1 put `rare` lookups of each batch in the last five rows. Returns those rows' error."""
    generator = torch.Generator().manual_seed(rank)
    wanted = torch.randn(25, 8, generator=torch.Generator().manual_seed(99))
    model, optimizer, guard = protected(
        nn.Embedding.from_pretrained(torch.zeros(25, 8), freeze=False), **keywords
    )
    for _ in range(steps):
        ids = torch.randint(20, (32,), generator=generator)
        if rank < 2:
            ids[:rare] = torch.randint(20, 25, (rare,), generator=generator)
        targets = wanted[ids] + 0.05 * torch.randn(32, 8, generator=generator)
        optimizer.zero_grad()
        found = torch.cat([model(half) for half in ids.chunk(2)])  # The rare ones are in the first call.
        ((found - targets).square().sum(1).mean() * (-1 if rank == bad else 1)).backward()
        optimizer.step()
    return list(guard.named), float((model.module.weight.detach() - wanted)[20:].square().mean())


def test_rare_embedding_rows_learn():
    def work(rank):
        for rare in 2, 16:
            named, error = run_embedding(rank, rare, lr=0.2)
            assert named == []
            assert error < 0.03
        with heard() as kinds:
            _, error = run_embedding(rank, 8, rule="median", steps=30)
        assert ("outvoted" in kinds, error > 0.5) == (True, True)

    run_processes(5, work)


def test_ranks_whose_rare_rows_a_rule_freezes_are_not_named():
    found = run_processes(5, lambda rank: run_embedding(rank, 8, rule="median"))
    assert [named for named, _ in found] == [[]] * 5


def test_an_embedding_is_no_excuse_for_a_rank_that_looks_up_the_usual_rows():
    assert [named for named, _ in run_processes(5, lambda rank: run_embedding(rank, 0, bad=3))] == [[3]] * 5


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_large_share_of_the_tokens_that_moves_between_ranks(reduction):
    def work(rank):
        model, optimizer, guard = protected(network(), lr=1e-4 if reduction == "sum" else 0.05)
        for step in range(200):
            large = step % 5 if step < 100 else int(batch(step, 9)[0][0, 0].abs() * 1000) % 5
            x, y = batch(step, rank, 1000 if rank == large else 10)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y, reduction=reduction).backward()
            optimizer.step()
        return guard.named

    assert run_processes(5, work) == [{}] * 5


def test_an_embedding_that_takes_something_other_than_ids():
    class Positions(nn.Embedding):
        def forward(self, like):
            return like + super().forward(torch.arange(len(like)))

    def rank(group):
        model, optimizer, guard = protected(Positions(4, 3), group, rule="median")
        model(torch.rand(4, 3)).square().sum().backward()
        optimizer.step()
        return guard.summary()["protected_steps"]

    assert run_ranks(3, rank) == [1] * 3
