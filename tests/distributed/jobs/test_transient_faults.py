"""Passing faults, wrong verdicts and ordinary habits, in real jobs of each kind."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import gradward
from gradward._base.events import Verdict
from tests.distributed.jobs.jobs import heard, loss_of, network, train
from tests.processes import run_processes

each_kind = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


def job(kind, protect=True, lr=0.05, **keywords):
    model = (nn.parallel.DistributedDataParallel if kind == "ddp" else fully_shard)(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    return model, optimizer, protect and gradward.protect(model, optimizer, seed=0, **keywords)


def whole(tensors):
    return torch.cat([getattr(each, "full_tensor", each.clone)().detach().flatten() for each in tensors])


def gradient(model):
    return whole(parameter.grad for parameter in model.parameters())


@each_kind
def test_two_passing_nans_are_dropped_and_reported(kind):
    def work(rank):
        events = []
        model, optimizer, guard = job(kind, on_event=events.append)
        plain, plain_optimizer, _ = job(kind, protect=False)
        train(plain, plain_optimizer, rank, range(24))
        for step in range(24):
            train(model, optimizer, rank, [step], torch.nan if (step, rank) in ((5, 3), (20, 1)) else 1)
        guard.close()
        assert guard.named == {}
        assert guard.summary()["left_out"] == [{"worker": 1, "steps": 1}, {"worker": 3, "steps": 1}]
        assert loss_of(model, 99, 0) < loss_of(plain, 99, 0) + 0.02 < loss_of(network(), 99, 0)
        return [(event.step, event.workers) for event in events if event.kind == "not_finite"]

    assert run_processes(4, work)[0] == [(5, (3,)), (20, (1,))]


@each_kind
@pytest.mark.parametrize("lasting", [False, True], ids=["one nan", "nans throughout"])
def test_after_a_nan_an_attacker_among_three_is_still_kept_out(kind, lasting):
    def work(rank):
        model, optimizer, guard = job(kind)
        for step in range(26):
            nan = rank == 0 and (step == 2 or lasting)
            train(model, optimizer, rank, [step], torch.nan if nan else -1e4 if rank == 2 and step > 5 else 1)
            assert gradient(model).norm() < 5
        return list(guard.named)

    assert run_processes(3, work) == [[0] if lasting else [2]] * 3


@each_kind
def test_a_rank_that_pads_its_epoch_with_a_zero_loss_changes_nothing(kind):
    def work(rank):
        results = []
        for protect in False, True:
            model, optimizer, guard = job(kind, protect)
            train(model, optimizer, rank, range(10))
            train(model, optimizer, rank, range(10, 30), int(rank != 2))
            results.append(whole(model.parameters()))
        torch.testing.assert_close(*results)
        assert guard.named == {}

    run_processes(4, work)


@each_kind
def test_the_update_stays_bounded_whichever_honest_ranks_are_named(kind):
    def work(rank):
        for keywords in {}, {"rule": "median"}, {"rule": "trimmed_mean", "f": 2}:
            for framed in [2], [2, 4]:
                model, optimizer, guard = job(kind, **keywords)
                train(model, optimizer, rank, range(1))
                for honest in framed:
                    guard.mode.engine.roster.name(
                        honest, Verdict(honest, 0, 0, "drift", "by mistake", ()), ""
                    )
                for step, factor in enumerate([-1e6, 1, -20], 1):
                    train(model, optimizer, rank, [step], factor if rank < 2 else 1)
                    assert gradient(model).norm() < 3, (keywords, framed, step)

    run_processes(5, work)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize("to_none", [True, False])
def test_steps_and_verdicts_count_optimizer_steps_not_micro_batches(kind, to_none):
    def run(rank, steps, factor, **keywords):
        model, optimizer, guard = job(kind, **keywords)
        for step in range(steps):
            optimizer.zero_grad(to_none)
            for part in range(3):
                (
                    loss_of(model, 3 * step + part, rank) * (factor if rank == 1 and step >= 2 else 1)
                ).backward()
            optimizer.step()
        return whole(model.parameters()), guard

    def work(rank):
        (plain, _), (weights, guard) = run(rank, 3, 1, protect=False), run(rank, 3, 1)
        torch.testing.assert_close(weights, plain)
        assert guard.summary()["steps"] == guard.summary()["protected_steps"] == 3
        if to_none:
            with heard() as kinds:
                (verdict,) = run(rank, 90, -100, rule="mean", lr=1e-4, rollback=True)[1].named.values()
            assert (verdict.worker, verdict.since, kinds.count("rolled_back")) == (1, 2, 1)
            assert verdict.step >= 16  # Fifteen strikes, as without micro-batches.

    run_processes(3, work)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_backward_pass_after_the_gradients_were_cleared_is_a_new_step(kind):
    def work(rank):
        model, optimizer, guard = job(kind)
        for step in range(3):
            loss = loss_of(model, step, rank)
            optimizer.zero_grad()
            loss.backward()
        return guard.summary()["steps"]

    assert run_processes(3, work) == [3] * 3
