"""Uneven inputs, on real processes."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join

import gradward
from tests.distributed.jobs.jobs import (
    heard,
    loss_of,
    network,
    protected,
    same_on_all,
    train,
    unprotected,
    weights,
)
from tests.processes import run_processes

BATCHES = (3, 3, 3, 6, 6)


def test_uneven_inputs_train_as_in_plain_ddp():
    def work(rank):
        for divide in True, False:
            plain = unprotected(network())
            with Join([plain[0]], divide_by_initial_world_size=divide):
                train(*plain, rank, range(BATCHES[rank]))
            for keywords in {}, {"rule": "mean"}, {"action": "watch"}:
                model, optimizer, guard = protected(network(), **keywords)
                with model.join(divide_by_initial_world_size=divide):
                    train(model, optimizer, rank, range(BATCHES[rank]))
                torch.testing.assert_close(weights(model), weights(plain[0]))
                assert guard.named == {}
        return weights(model)

    same_on_all(run_processes(5, work))


def test_no_rule_takes_a_zero_step_and_many_epochs_blame_nobody():
    def work(rank):
        finals = []
        for keywords in {}, {"rule": "median"}, {"rule": "krum", "f": 1}, {"rule": "trimmed_mean", "f": 2}:
            module = network(0, nn.BatchNorm1d(16))
            model, optimizer, guard = protected(
                module, ddp={"find_unused_parameters": True}, verify_every=2, **keywords
            )
            with heard() as kinds:
                for epoch in range(2 if keywords else 8):
                    with Join([model]):
                        for step in range(BATCHES[rank]):
                            train(model, optimizer, rank, [10 * epoch + step])
                            assert module[-1].weight.grad.norm() > 0.01
            assert (guard.named, kinds) == ({}, ["few_present"])
            finals += [weights(model), module[1].running_mean]
        return torch.cat(finals)

    same_on_all(run_processes(5, work))


def test_a_named_rank_that_finishes_last_does_not_hand_out_its_weights():
    def work(rank):
        model, optimizer, guard = protected(network())
        with Join([model]):
            train(model, optimizer, rank, range((22, 25, 25, 25, 28)[rank]), -100 if rank == 4 else 1)
            if rank == 4:
                model.module[0].bias.data += 1000
        assert list(guard.named) == [4]
        assert loss_of(model.module, 99, 0) < 0.6
        return weights(model)

    same_on_all(run_processes(5, work))


def test_a_refusal_reaches_the_ranks_that_have_run_out():
    def work(rank):
        model, optimizer, _ = protected(network(), action="stop")
        with pytest.raises(gradward.WorkerNamedError, match="Worker 3"), Join([model]):
            train(model, optimizer, rank, range(2 if rank == 0 else 30), -100 if rank == 3 else 1)

    run_processes(4, work)


def test_the_loss_scale_is_the_same_again_after_uneven_epochs():
    def work(rank):
        model, optimizer, guard = protected(network())
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)
        for epoch in range(3):
            with Join([model]):
                for step in range(BATCHES[rank]):
                    optimizer.zero_grad()
                    scaler.scale(loss_of(model, 10 * epoch + step, rank)).backward()
                    scaler.step(optimizer)
                    scaler.update()
        assert (guard.named, scaler.get_scale()) == ({}, 4.0 * 2**18)
        return weights(model)

    same_on_all(run_processes(5, work))


@pytest.mark.parametrize("batches", [(3, 3, 3, 3), (4, 4, 4, 2)], ids=str)
def test_rank_0_does_not_hand_out_its_buffers_or_weights_at_the_end(batches):
    def work(rank):
        model, optimizer, _ = protected(network(0, norm := nn.BatchNorm1d(16)))
        with Join([model]):
            train(model, optimizer, rank, range(batches[rank]))
            norm.running_mean += 1e6 * (rank == 0)
            norm.bias.data += 1e6 * (rank == 0)
        return torch.cat([weights(model), norm.running_mean])

    assert same_on_all(run_processes(4, work)).abs().max() < 10


@pytest.mark.parametrize("start", [0, 3], ids=["suspect before", "strikes in the tail"])
def test_one_of_the_last_two_ranks_cannot_wreck_the_model(start):
    def work(rank):
        for rule in "auto", "median":
            model, optimizer, _ = protected(network(0, norm := nn.BatchNorm1d(16)), rule=rule)
            with Join([model]):
                for step in range(BATCHES[rank]):
                    bad = rank == 3 and step >= start
                    train(model, optimizer, rank, [step], -1e6 if bad else 1)
                    norm.running_var -= 5 * bad
            assert weights(model).abs().max() < 2
            assert norm.running_var.min() > 0

    run_processes(5, work)
