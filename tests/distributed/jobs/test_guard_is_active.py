"""A job can tell that its guard is on, and cannot lose it without noticing."""

import json
import os

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard

import gradward
from gradward._evidence import verify
from tests.distributed.jobs.jobs import (
    heard,
    loss_of,
    network,
    protected,
    train,
    unprotected,
    weights,
)
from tests.processes import run_processes
from tests.ranks import run_ranks


def through_the_inner_module(model, rank):
    loss_of(model.module, 9, rank).backward()


def under_no_sync(model, rank):
    with model.no_sync():
        loss_of(model, 9, rank).backward()


def with_a_second_backward_pass(model, rank):
    loss_of(model, 9, rank).backward()
    loss_of(model.module, 10, rank).backward()


def by_assignment(model, rank):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize(
    "bypass", [through_the_inner_module, under_no_sync, with_a_second_backward_pass, by_assignment]
)
def test_a_step_that_bypassed_the_guard_is_an_error_and_moves_nothing(bypass, before, closure):
    def rank(group):
        model, optimizer, guard = protected(network(), group)
        train(model, optimizer, group.rank(), range(before))
        start = weights(model)
        optimizer.zero_grad()
        if not closure:
            bypass(model, group.rank())
        with pytest.raises(gradward.ConfigError, match="did not pass through gradward"):
            optimizer.step((lambda: bypass(model, group.rank())) if closure else None)
        assert torch.equal(weights(model), start)
        train(model, optimizer, group.rank(), [5])
        assert guard.summary()["protected_steps"] == guard.summary()["optimizer_steps"] == before + 1

    run_ranks(3, rank)


def test_steps_without_gradients_several_optimizers_and_closures_are_fine():
    def rank(group):
        model = nn.parallel.DistributedDataParallel(network(), process_group=group)
        first = torch.optim.Adam(model.module[0].parameters())
        second = torch.optim.LBFGS(model.module[2].parameters(), max_iter=1)
        guard = gradward.protect(model, [first, second])
        first.step()
        get_optimizer_state_dict(model.module[0], first)  # Steps on zeros, to build the state.

        def closure():
            model.zero_grad()
            (loss := loss_of(model, 0, group.rank())).backward()
            return loss

        second.step(closure=closure)
        first.step()
        assert guard.summary()["protected_steps"] == guard.summary()["optimizer_steps"] == 2

    run_ranks(3, rank)


def test_a_model_that_is_wrapped_anew_needs_and_takes_a_new_guard():
    def work(rank):
        model, optimizer, _ = protected(module := network())
        train(model, optimizer, rank, range(2))
        model = None
        model = nn.parallel.DistributedDataParallel(module)
        with pytest.raises(gradward.ConfigError, match="wrapping the model anew"):
            train(model, optimizer, rank, [2])
        guard = gradward.protect(model, optimizer)
        train(model, optimizer, rank, range(3, 5))
        assert guard.summary()["protected_steps"] == 2

    run_processes(3, work)


def test_the_summary():
    def rank(group):
        model, optimizer, guard = protected(network(), group)
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2, 7))]})
        train(model, optimizer, group.rank(), range(20), -100 if group.rank() == 4 else 1)
        return guard.summary()

    summary = run_ranks(5, rank)[0]
    wanted = {
        "mode": "collective",
        "topology": "ddp",
        "n": 5,
        "tolerance": 2,
        "tolerance_left": 1,
        "named": [4],
    }
    assert wanted.items() <= json.loads(json.dumps(summary)).items()
    for part in "Protected: 20 of 20", "Tolerance left: 1 of 2", "shape (2, 7)", "the job's network":
        assert part in str(summary)


def test_two_ranks_claim_no_protection():
    def rank(group):
        model, optimizer, guard = protected(network(), group)
        train(model, optimizer, group.rank(), range(2))
        return str(guard.summary())

    assert all("Protected: 0 of 2" in text and "no majority" in text for text in run_ranks(2, rank))


@pytest.mark.parametrize(("value", "mode", "named"), [("off", "off", []), (" Watch", "watch", [1])])
def test_the_environment_turns_the_guard_down_loudly(value, mode, named, monkeypatch, capsys):
    def rank(group):
        factor = 20 if group.rank() == 1 else 1
        (model, optimizer, guard), plain = (
            protected(network(), group, lr=0.001),
            unprotected(network(), group),
        )
        plain[1].param_groups[0]["lr"] = 0.001
        train(model, optimizer, group.rank(), range(30), factor)
        train(*plain, group.rank(), range(30), factor)
        assert torch.equal(weights(model), weights(plain[0]))
        guard.load_state_dict(guard.state_dict())
        wanted = {"mode": mode, "named": named, "protected_steps": 0, "optimizer_steps": 30, "tolerance": 0}
        assert wanted.items() <= guard.summary().items()

    monkeypatch.setenv("GRADWARD_MODE", value)
    with heard() as kinds:
        run_ranks(3, rank)
    assert kinds.count("switched") == 3
    assert f"GRADWARD_MODE={mode} is set, so THE JOB IS NOT PROTECTED" in capsys.readouterr().err


@pytest.mark.parametrize("topology", ["ddp", "tree", "fsdp"])
def test_off_runs_no_collective_of_its_own(topology, tmp_path):
    def work(rank):
        os.environ["GRADWARD_MODE"] = "off"
        keywords, results = {"topology": "tree"} if topology == "tree" else {}, []
        for line in False, True:
            before = torch.distributed.group.WORLD._get_sequence_number_for_group()
            model = (fully_shard if topology == "fsdp" else nn.parallel.DistributedDataParallel)(network())
            optimizer = torch.optim.Adam(model.parameters())
            if line:
                guard = gradward.protect(model, optimizer, run_dir=tmp_path, **keywords)
            train(model, optimizer, rank, range(3))
            count = torch.distributed.group.WORLD._get_sequence_number_for_group() - before
            results.append((count, loss_of(model, 9, rank).item()))
        guard.close()
        assert results[0] == results[1]
        assert (results[0][0] > 0, guard.summary()["n"]) == (True, 3)

    run_processes(3, work)
    assert verify(tmp_path).status == "intact"


def test_off_works_on_a_job_that_would_be_refused(monkeypatch):
    monkeypatch.setenv("GRADWARD_MODE", "off")
    model = nn.Embedding(3, 3, sparse=True)
    assert gradward.protect(model, torch.optim.SGD(model.parameters())).summary()["mode"] == "off"


def test_a_misspelt_or_uneven_switch_is_refused_on_every_rank():
    def work(rank):
        for value, message in ("of", "Did you mean 'off'"), ("off", "the same GRADWARD_MODE"):
            os.environ["GRADWARD_MODE"] = value if rank == 1 else ""
            with pytest.raises(gradward.ConfigError, match=message):
                protected(network())

    run_processes(3, work)


def test_a_new_optimizer_joins_the_same_guard():
    def rank(group):
        model, optimizer, guard = protected(network(), group)
        train(model, optimizer, group.rank(), range(2))
        optimizer = torch.optim.Adam(model.parameters())
        assert gradward.protect(model, optimizer) is guard
        train(model, optimizer, group.rank(), range(2))
        with pytest.raises(gradward.ConfigError, match="did not pass through"):
            train(model.module, optimizer, group.rank(), [3])
        assert guard.summary()["protected_steps"] == 4

    run_ranks(3, rank)


def test_an_optimizer_that_the_guard_was_not_told_of_is_reported():
    def rank(group):
        model, _, _ = protected(network(), group)
        train(model, torch.optim.Adam(model.parameters()), 0, range(513))

    with heard() as kinds:
        run_ranks(1, rank)
    assert kinds == ["no_majority", "no_optimizer"]
