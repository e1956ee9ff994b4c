"""DDP's other features, and checkpoints, on real processes."""

import importlib
import os
import socket

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradward
from gradward._distributed.modes.plain import PlainMode
from tests.distributed.jobs.jobs import (
    network,
    protected,
    train,
    weights,
)
from tests.processes import run_processes, run_processes_after
from tests.syncs import PretendedDevice


class Tied(nn.Module):
    """Has an embedding that is also the output layer, a frozen layer, a buffer and a branch."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.out = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.frozen, self.norm, self.branch = (
            nn.Linear(8, 8).requires_grad_(False),
            nn.BatchNorm1d(8),
            nn.Linear(8, 8),
        )
        self.out.weight = self.words.weight

    def forward(self, ids, branch=True):
        hidden = self.norm(self.frozen(self.words(ids)))
        return nn.functional.cross_entropy(
            self.out(self.branch(hidden) if branch else hidden), (ids + 1) % 11
        )


def words(step, rank):
    return torch.randint(11, (24,), generator=torch.Generator().manual_seed(100 * step + rank))


def test_accumulation_with_a_branch_in_the_first_micro_batch_is_one_defended_step():
    def work(rank):
        model, optimizer, guard = protected(
            Tied(), ddp={"find_unused_parameters": True}, rule="median", lr=0.01
        )
        for step in range(3):
            twin = Tied()
            twin.load_state_dict(model.module.state_dict())
            trained = [parameter for parameter in twin.parameters() if parameter.requires_grad]
            losses = [sum(twin(words(4 * step + i, r), i == 0) for i in range(4)) for r in range(3)]
            rows = torch.stack(
                [torch.cat([g.flatten() for g in torch.autograd.grad(loss, trained)]) for loss in losses]
            )
            optimizer.zero_grad()
            with model.no_sync():
                for i in range(3):
                    model(words(4 * step + i, rank), i == 0).backward()
            model(words(4 * step + 3, rank), False).backward()
            update = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
            torch.testing.assert_close(update, rows.median(0).values, atol=1e-4, rtol=1e-4)
            optimizer.step()
        assert guard.summary()["steps"] == guard.summary()["protected_steps"] == 3

    run_processes(3, work)


def load_the_compiler():
    """Most of a first compilation is imports and tables, which the ranks can share."""
    torch.compile(Tied(), backend="aot_eager")(words(0, 0)).backward()
    torch.compiler.reset()


def test_compile_inside_or_outside_ddp_and_a_static_graph_equal_eager():
    def work(rank):
        def run(inside=lambda module: module, outside=lambda model: model, **ddp):
            model = outside(nn.parallel.DistributedDataParallel(inside(Tied()), **ddp))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
            guard = gradward.protect(model, optimizer, seed=0)
            for step in range(18):
                optimizer.zero_grad()
                (model(words(step, rank)) * (-100 if rank == 1 else 1)).backward()
                optimizer.step()
            assert list(guard.named) == [1]
            return weights(model)

        eager, dynamo = run(), importlib.import_module("torch._dynamo")
        torch.testing.assert_close(run(static_graph=True), eager)
        with dynamo.config.patch(error_on_recompile=True):
            torch.testing.assert_close(
                run(inside=lambda m: torch.compile(m, backend="aot_eager", fullgraph=True)), eager
            )
            dynamo.reset()
            torch.testing.assert_close(run(outside=lambda m: torch.compile(m, backend="aot_eager")), eager)

    run_processes_after(load_the_compiler, 3, work)


def test_sub_groups_have_their_own_guards_and_name_ranks_of_the_whole_job():
    def work(rank):
        groups = [dist.new_group([0, 2, 4]), dist.new_group([1, 3, 5])]
        model, optimizer, guard = protected(network(0, nn.BatchNorm1d(16)), groups[rank % 2])
        train(model, optimizer, rank, range(20), -100 if rank == 5 else 1)
        return list(guard.named), guard.summary()["n"]

    assert run_processes(6, work) == [([], 3), ([5], 3)] * 3


def test_the_record_of_a_nan_that_keeps_coming():
    def work(rank):
        model, optimizer, guard = protected(network())
        train(model, optimizer, rank, range(7))
        if rank == 2:
            model.module[2].bias.register_hook(lambda g: g.index_fill(0, torch.tensor(1), torch.nan))
        train(model, optimizer, rank, range(7, 10))
        (verdict,) = guard.named.values()
        return verdict.worker, verdict.host, verdict.device, verdict.since, verdict.parameters

    assert run_processes(4, work) == [(2, socket.gethostname(), "cpu", 7, ("2.bias",))] * 4


def resumable(rank, steps, folder, machines="abcde", bad="d", own=True, **keywords):
    os.environ["GRADWARD_MACHINE"] = machines[rank]
    model, optimizer, guard = protected(network(0, nn.BatchNorm1d(16)), seed=0, **keywords)
    parts = {"model": model.module, "optimizer": optimizer, "guard": guard}
    if steps.start:
        saved = torch.load(folder / f"{steps.start}-{rank * own}.pt", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    train(model, optimizer, rank, steps, -100 if machines[rank] in bad else 1)
    torch.save({name: part.state_dict() for name, part in parts.items()}, folder / f"{steps.stop}-{rank}.pt")
    assert list(model.module.state_dict()) == list(network(0, nn.BatchNorm1d(16)).state_dict())
    return weights(model).tolist(), guard.named, guard.summary()["named_elsewhere"]


@pytest.mark.parametrize("own", [True, False], ids=["own state", "rank 0's"])
def test_twenty_steps_equal_ten_and_ten_in_new_processes(own, tmp_path):
    def first(rank):
        resumable(rank, range(10), tmp_path)
        return resumable(rank, range(20), tmp_path)

    whole = run_processes(5, first)
    resumed = run_processes(5, lambda rank: resumable(rank, range(10, 20), tmp_path, own=own))
    for (ours, *said), (theirs, *wanted) in zip(resumed, whole, strict=True):
        # DDP's first step has other buckets than the later ones, and so rounds differently.
        assert (ours, said) == (pytest.approx(theirs, abs=1e-5), wanted)
    assert list(whole[0][1]) == [3]


def test_blame_follows_the_machine_and_waits_for_one_that_is_away(tmp_path):
    def run(steps, machines, bad=""):
        job = lambda rank: resumable(rank, steps, tmp_path, machines, bad, False, rule="median", momentum=0.5)  # noqa: E731
        _, named, away = run_processes(len(machines), job)[0]
        return {worker: (verdict.host, verdict.since) for worker, verdict in named.items()}, [
            s["host"] for s in away
        ]

    assert run(range(8), "abcde", "d") == ({}, [])
    assert run(range(8, 18), "dbcae", "d") == ({0: ("d", 0)}, [])
    assert run(range(18, 20), "eab") == ({}, ["d"])
    assert run(range(20, 22), "fdab") == ({1: ("d", 0)}, [])


def test_a_step_of_a_static_rule_waits_for_the_device_once():
    reduce, waits = PlainMode.reduce, []

    def counted(mode, **keywords):
        with PretendedDevice() as device:
            for bucket in mode._buckets:
                device.holding(bucket.gradients), device.holding(bucket.inbox)
            results = reduce(mode, **keywords)
        waits.append(len(device.waits))
        return results

    def work(rank):
        model, optimizer, _ = protected(network(), rule="median")
        train(model, optimizer, rank, range(5))
        PlainMode.reduce = counted
        train(model, optimizer, rank, range(5, 8))
        return waits

    assert run_processes(3, work) == [[1, 1, 1]] * 3
