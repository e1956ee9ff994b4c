"""No rank is trusted with the buffers or the weights, rank 0 included."""

import copy
import io

import pytest
import torch
from torch import nn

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
from tests.ranks import run_ranks


def test_rank_0_cannot_poison_batch_norm():
    def work(rank):
        model, optimizer, _ = protected(network(0, norm := nn.BatchNorm1d(16)))
        for step in range(5):
            if rank == 0:
                norm.running_mean.fill_(1e6)[0] = torch.nan
                norm.running_var.fill_(-1)
                norm.num_batches_tracked.fill_(2**62)
            train(model, optimizer, rank, [step])
        assert norm.running_mean.abs().max() < 2
        assert norm.running_var.min() > 0.1
        assert (norm.num_batches_tracked.item(), norm.num_batches_tracked.dtype) == (5, torch.int64)
        (loss_of(model, 5, rank) + loss_of(model, 6, rank)).backward()  # Two forward passes, as in a GAN.
        with torch.no_grad():
            loss_of(model.eval(), 7, rank)
        copies = copy.deepcopy(model), torch.load(io.BytesIO(saved(model)), weights_only=False)
        for other in copies:
            torch.testing.assert_close(loss_of(other, 7, rank), loss_of(model.module, 7, rank))
        assert b"gradward" not in saved(model)
        return norm.running_var

    same_on_all(run_processes(4, work))


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


def test_one_flipped_bit_is_named_and_repaired_with_the_optimizers_state():
    def work(rank):
        model, optimizer, guard = protected(network())
        train(model, optimizer, rank, range(5))
        if rank == 0:
            model.module[2].weight.data.view(torch.int32)[0, 0] ^= 1 << 24
            optimizer.state[model.module[2].weight]["momentum_buffer"] += 1e-3
        train(model, optimizer, rank, range(5, 25))
        (verdict,) = guard.named.values()
        assert (verdict.worker, verdict.kind, verdict.step, verdict.parameters) == (
            0,
            "weights",
            20,
            ("2.weight",),
        )
        return weights(model)

    same_on_all(run_processes(3, work))


def test_initial_weights_are_voted_on():
    def rank(group):
        model, _, guard = protected(network(seed=int(group.rank() == 0)), group, {"init_sync": False})
        assert list(guard.named) == [0]
        return weights(model)

    assert torch.equal(same_on_all(run_ranks(3, rank)), weights(network()))


def test_without_a_majority_nobody_is_named_and_nothing_is_vouched_for():
    def rank(group):
        model, _, guard = protected(network(seed=group.rank()), group, {"init_sync": False})
        with pytest.raises(gradward.QuorumError, match="No majority"):
            guard.vouch()
        assert guard.named == {}
        assert torch.equal(weights(model), weights(network(seed=group.rank())))

    with heard() as kinds:
        run_ranks(3, rank)
    assert set(kinds) == {"replicas_differ"}


@pytest.mark.parametrize(
    ("dtype", "error", "named"),
    [(torch.float32, 1.2e-7, []), (torch.bfloat16, 0.016, []), (torch.float32, 1.0, [2])],
)
def test_a_rank_that_rounds_differently_is_repaired_and_not_named(dtype, error, named):
    def rank(group):
        module = network().to(dtype)
        module.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
        model, optimizer, guard = protected(module, group, verify_every=2, lr=1e-4)
        train(model, optimizer, group.rank(), range(2))
        module[0].weight.data *= 1 + error * (group.rank() == 2)
        train(model, optimizer, group.rank(), range(2, 4))
        assert list(guard.named) == named
        return weights(model)

    with heard() as kinds:
        same_on_all(run_ranks(3, rank))
    assert ("repaired" in kinds) == (not named)


class Averaged(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.model, self.average = network(), network().requires_grad_(not frozen)
        self.best = nn.Parameter(torch.zeros(20), requires_grad=False)

    def forward(self, x):
        return self.model(x)


@pytest.mark.parametrize(("frozen", "keeper"), [(True, 0), (True, 2), (False, 0)])
def test_an_average_of_the_weights_on_one_rank_ends_as_in_plain_ddp(frozen, keeper):
    def work(rank):
        results = []
        for wrap in unprotected, protected:
            model, optimizer, *guard = wrap(module := Averaged(frozen), ddp={"find_unused_parameters": True})
            with heard() as kinds:
                for step in range(22):
                    train(model, optimizer, rank, [step])
                    for mean, now in zip(module.average.parameters(), module.model.parameters(), strict=True):
                        mean.data.lerp_(now.data, 0.1 * (rank == keeper))
                    module.best.data += rank == 0
            digest = guard and guard[0].vouch(model.state_dict())
            results.append(weights(model))
        torch.testing.assert_close(*results)
        assert (guard[0].named, kinds) == ({}, ["frozen_differs"])
        assert "Not compared between replicas: 'average.0.bias'" in str(guard[0].summary())
        return digest

    assert len(set(run_processes(3, work))) == 1


@pytest.mark.parametrize(("bad", "values"), [(0, 1), (1, 16)], ids=["a flip on rank 0", "a row on rank 1"])
def test_a_fault_in_a_frozen_layer_is_named_and_repaired(bad, values):
    def rank(group):
        module = network()
        module[2].requires_grad_(False)
        model, optimizer, guard = protected(module, group, verify_every=2)
        train(model, optimizer, group.rank(), range(2))
        module[2].weight.data[0, :values] *= 1 + 15 * (group.rank() == bad)
        train(model, optimizer, group.rank(), range(2, 4))
        assert {worker: verdict.kind for worker, verdict in guard.named.items()} == {bad: "weights"}
        return weights(model)

    same_on_all(run_ranks(3, rank))


def test_watching_names_a_replica_and_leaves_it_alone():
    def rank(group):
        model, _, guard = protected(
            network(seed=int(group.rank() == 1)), group, {"init_sync": False}, action="watch"
        )
        assert list(guard.named) == [1]
        assert torch.equal(weights(model), weights(network(seed=int(group.rank() == 1))))

    run_ranks(3, rank)


def test_an_embedding_that_rescales_its_rows_blames_nobody():
    def rank(group):
        model, optimizer, guard = protected(nn.Embedding(9, 40, max_norm=1), group, verify_every=1)
        for _ in range(3):
            model(torch.tensor([0, 1] if group.rank() else [0, 2])).sum().backward()
            optimizer.step()
        assert guard.named == {}
        assert "Not compared between replicas: 'weight'" in str(guard.summary())

    run_ranks(3, rank)


def test_the_majority_vouches_for_a_checkpoint_and_not_for_an_altered_one(tmp_path):
    def work(rank):
        model, optimizer, guard = protected(network(0, nn.BatchNorm1d(16)))
        train(model, optimizer, rank, range(3))
        right = weights(model)
        model.module[0].bias.data += rank == 0
        digest = guard.vouch()
        assert torch.equal(weights(model), right)
        if rank == 0:
            torch.save(model.state_dict(), tmp_path / "model.pt")
        torch.distributed.barrier()
        state = torch.load(tmp_path / "model.pt", weights_only=True)
        assert guard.vouch(state) == guard.vouch(model.module.state_dict()) == digest
        for key in "module.0.weight", "module.1.running_var":
            with pytest.raises(gradward.ArtefactError, match="on rank 1 are not"):
                guard.vouch({**state, key: state[key] + 1e-3} if rank == 1 else None)
        train(model, optimizer, rank, [3])
        assert guard.vouch() != digest
        return digest

    assert len(set(run_processes(3, work))) == 1
