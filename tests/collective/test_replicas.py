"""No rank is trusted with the buffers or the weights, rank 0 included."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

import gradward
from gradward._collective import buffers, meeting
from gradward._collective.exchange import Exchange
from tests.collective.jobs import (
    heard,
    loss_of,
    network,
    protected,
    same_on_all,
    train,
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


@pytest.mark.parametrize("length", [7, 50_003])
def test_buffers_of_every_type_get_the_lower_median_of_the_voters(length):
    values = torch.randint(0, 100, (5, length, 2), generator=torch.Generator().manual_seed(0))
    types = torch.float16, torch.bfloat16, torch.float64, torch.int16, torch.int64, torch.uint8, torch.bool

    def kinds(numbers):
        return [(numbers > 50 if dtype == torch.bool else numbers.to(dtype, copy=True)).T for dtype in types]

    def rank(group):
        mine = kinds(values[group.rank()])
        buffers.combine(Exchange(group, torch.device("cpu")), [*mine, torch.zeros(0)], np.arange(1, 5))
        torch.testing.assert_close(mine, kinds(values[1:].median(0).values), rtol=0, atol=0)

    run_ranks(5, rank)


def test_one_flipped_bit_is_named_and_repaired_with_the_optimizers_state():
    def work(rank):
        model, optimizer, guard = protected(network())
        train(model, optimizer, rank, range(5))
        if rank == 0:
            model.module[2].weight.data.view(torch.int32)[0, 0] ^= 1 << 12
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


@pytest.mark.parametrize(("error", "named"), [(1e-6, []), (1.0, [2])])
def test_other_hardware_may_round_differently(error, named):
    def work(rank):
        meeting._hardware = lambda _: f"type {rank // 2}"
        model, optimizer, guard = protected(network(), verify_every=2)
        train(model, optimizer, rank, range(2))
        model.module[0].weight.data *= 1 + error * (rank == 2)
        train(model, optimizer, rank, range(2, 4))
        assert list(guard.named) == named
        return weights(model)

    same_on_all(run_processes(3, work))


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
