"""All ranks take one sound rank's whole buffers: rank 0's, as in plain DDP, while those are sound."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from gradward._base.events import Verdict
from gradward._distributed.exchange import Exchange
from gradward._distributed.replicas.buffers import Buffers
from tests.distributed.jobs.jobs import (
    batch,
    heard,
    loss_of,
    network,
    protected,
    same_on_all,
    train,
    unprotected,
)
from tests.processes import run_processes
from tests.ranks import run_ranks


class Bank(nn.Module):
    """Each rank fills its buffers from its own data, or by its own chance."""

    def __init__(self, rank, slots):
        super().__init__()
        self.chance = torch.Generator().manual_seed(rank)
        self.register_buffer("units", torch.zeros(64, 8))
        self.register_buffer("order", torch.arange(64))
        self.register_buffer("queue", torch.zeros(slots, 16))
        self.register_buffer("end", torch.tensor(0))
        self.register_buffer("mask", torch.full((9, 9), -torch.inf).triu(1))

    def forward(self, x):
        self.units.copy_(nn.functional.normalize(torch.randn(64, 8, generator=self.chance)))
        self.order = torch.randperm(64, generator=self.chance)
        self.queue[self.end : self.end + len(x)] = x.detach()
        self.end += len(x)
        return x


def state(model):
    return {name: buffer.clone() for name, buffer in model.named_buffers()}


@pytest.mark.parametrize("slots", [640, 4000], ids=["gathered", "sharded"])
def test_a_healthy_job_has_the_buffers_of_plain_ddp(slots):
    def work(rank):
        results = []
        for wrap in unprotected, protected:
            model, optimizer, *_ = wrap(network(0, Bank(rank, slots), nn.BatchNorm1d(16)))
            with heard() as kinds:
                train(model, optimizer, rank, range(15))
            model._sync_buffers()
            results.append(state(model))
        torch.testing.assert_close(*results)
        assert kinds == []

    run_processes(4, work)


@pytest.mark.parametrize("keywords", [{}, {"verify": True}], ids=str)
def test_in_place_of_a_bad_rank_0_all_take_one_other_ranks_whole_buffers(keywords):
    def work(rank):
        model, optimizer, _ = protected(network(0, bank := Bank(rank, 64)), **keywords)
        train(model, optimizer, rank, [0])
        bank.units[3, 3] += 1000 * (rank == 0)
        own = state(bank)
        with heard() as kinds:
            model._sync_buffers()
        assert kinds == ["buffer_replaced"]
        return own, state(bank)

    owns, taken = zip(*run_processes(4, work), strict=True)
    torch.testing.assert_close(taken[1:], taken[:1] * 3, rtol=0, atol=0)
    assert [all(map(torch.equal, own.values(), taken[0].values())) for own in owns[1:]].count(True) == 1


def test_an_average_in_buffers_that_only_rank_0_updates_is_kept_and_declared():
    def work(rank):
        results = []
        for wrap in unprotected, protected:
            module = network()
            module.register_buffer("average", module[0].weight.detach().clone())
            module.register_buffer("updates", torch.tensor(0))
            model, optimizer, *guard = wrap(module)
            for step in range(10):
                train(model, optimizer, rank, [step])
                if rank == 0:
                    module.average.lerp_(module[0].weight.detach(), 0.2)
                    module.updates += 1
            results.append(state(model))
        torch.testing.assert_close(*results)
        assert "only rank 0 updates, and that all copy from it: 'average', 'updates'" in str(
            guard[0].summary()
        )

    run_processes(3, work)


def test_a_copy_with_batch_norm_that_rank_0_updates_now_and_then_is_kept():
    def work(rank):
        results = []
        for wrap in unprotected, protected:
            module = nn.Sequential(online := nn.Sequential(nn.BatchNorm1d(12), network()))
            online[0].average = average = copy.deepcopy(online).requires_grad_(False)
            model, optimizer, *_ = wrap(module)
            with heard() as kinds:
                for step in range(13):
                    optimizer.zero_grad()
                    model(5 * batch(step, rank)[0] + 20).square().mean().backward()
                    optimizer.step()
                    if rank == 0 and step % 4 == 3:
                        for kept, now in zip(average[0].buffers(), online[0].buffers(False), strict=True):
                            kept.copy_(now)
            results.append(state(average))
        torch.testing.assert_close(*results)
        assert (kinds, results[1]["0.num_batches_tracked"]) == ([], 12)

    run_processes(3, work)


@pytest.mark.parametrize("n", [3, 4])
def test_chance_does_not_cost_rank_0_a_buffer_of_one_value_but_a_fault_does(n):
    draws = torch.randn(151, n, generator=torch.Generator().manual_seed(0))
    draws[150, 0] = 1e4

    def rank(group):
        buffers, level = Buffers(Exchange(group, torch.device("cpu"))), torch.tensor(1.0)
        for step, row in enumerate(draws):
            levels = 0.9 * level + 0.1 * (row + 1)
            level = levels[group.rank()].clone()
            wrong = buffers.share({"level": level}, np.arange(n))
            assert (wrong, bool(level == levels[0])) == (["level"] * (step == 150), step < 150), step

    run_ranks(n, rank)


@pytest.mark.parametrize(
    "spoil",
    [lambda x: x.zero_(), lambda x: x.neg_(), lambda x: x[0].mul_(0.9), lambda x: x[0].fill_(torch.nan)],
    ids=["zeroed", "negated", "one value", "nan"],
)
def test_a_constant_that_rank_0_has_spoilt_is_put_right(spoil):
    def rank(group):
        constant = torch.ones(20)
        if group.rank() == 0:
            spoil(constant)
        wrong = Buffers(Exchange(group, torch.device("cpu"))).share({"scale": constant}, np.arange(3))
        assert (wrong, constant.tolist()) == (["scale"], [1] * 20)

    run_ranks(3, rank)


def test_rank_0_cannot_wear_down_batch_norm_with_its_data():
    def work(rank):
        model, optimizer, _ = protected(nn.Sequential(norm := nn.BatchNorm1d(12), nn.Linear(12, 3)), lr=0)
        for step in range(60):
            model(batch(step, rank)[0] * (rank != 0)).sum().backward()
            optimizer.step()
        model._sync_buffers()
        return norm.running_var

    assert same_on_all(run_processes(4, work)).min() > 0.6


def test_honest_ranks_that_are_named_still_outvote_bad_buffers():
    def work(rank):
        model, optimizer, guard = protected(network(0, norm := nn.BatchNorm1d(16)))
        for honest in 2, 3:
            guard.mode.engine.roster.name(honest, Verdict(honest, 0, 0, "drift", "by mistake", ()), "")
        for step in range(3):
            norm.running_mean -= 1e6 * (rank < 2)
            train(model, optimizer, rank, [step])
        with torch.no_grad():
            loss_of(model.eval(), 9, rank)
        return norm.running_mean

    assert same_on_all(run_processes(5, work)).abs().max() < 2


@pytest.mark.parametrize("length", [7, 50_003])
def test_buffers_of_every_type_come_whole_from_the_first_voter(length):
    values = torch.randint(0, 100, (5, length, 2), generator=torch.Generator().manual_seed(0))
    types = torch.float16, torch.bfloat16, torch.float64, torch.int16, torch.int64, torch.uint8, torch.bool

    def kinds(numbers):
        made = {dtype: numbers.to(dtype, copy=True) for dtype in (*types, torch.complex64)}
        return {str(dtype): (numbers > 50 if dtype == torch.bool else made[dtype]).T for dtype in made}

    def rank(group):
        mine = kinds(values[group.rank()])
        Buffers(Exchange(group, torch.device("cpu"))).share({**mine, "none": torch.zeros(0)}, np.arange(1, 5))
        torch.testing.assert_close(mine, kinds(values[1]), rtol=0, atol=0)

    run_ranks(5, rank)
