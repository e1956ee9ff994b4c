"""A gross outlier is recomputed on its own rank and on the others, which shows its cause."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gradward._core import find_cause
from gradward._evidence import verify, write_report
from gradward.data import KeyedSampler
from tests.distributed.jobs.jobs import batch, loss_of, network, protected, same_on_all, weights
from tests.processes import run_processes
from tests.ranks import run_ranks


def run(factor, n=4, steps=4, tensor=False, **keywords):
    """`factor(rank, worker, step, replaying)` multiplies the gradient, or the last bias's, that `rank` gets.

    Only the first two steps are audited. Returns the verdicts, each event's step and cause, and the guard.
    """

    def job(group):
        rank, events = group.rank(), []

        def loss(model, worker, step, replaying=True):
            by, plain = factor(rank, worker, step, replaying), loss_of(model, step, worker)
            return plain + (by - 1) * [*model.parameters()][-1].sum() if tensor else plain * by

        options = {"replay": loss, "replay_share": 1e-12, "iid": True, "on_event": events.append}
        model, optimizer, guard = protected(network(), group, lr=0.01, **options | keywords)
        for step in range(steps):
            optimizer.zero_grad()
            loss(model, rank, step, False).backward()
            optimizer.step()
        guard.close()
        causes = [(each.step, each.data["cause"]) for each in events if each.kind == "recomputed"]
        return (guard.named, causes), guard, weights(model)

    found, guards, ends = zip(*run_ranks(n, job), strict=True)
    assert all(each == found[0] for each in found)
    assert same_on_all(ends).abs().max() < 2
    return *found[0], guards[0]


@pytest.mark.parametrize(("by", "tensor"), [(1e6, False), (torch.nan, False), (50, True)])
def test_a_device_that_repeats_its_fault_is_named_at_once(by, tensor, tmp_path):
    def factor(rank, worker, step, replaying):
        return by if (rank, step) == (1, 2) else 1

    named, causes, guard = run(factor, tensor=tensor, run_dir=tmp_path)
    assert causes == [(2, "device")]
    assert [(v.worker, v.kind, v.since, v.step) for v in named.values()] == [(1, "device", 2, 2)]
    assert named[1].parameters == ("2.bias",) * tensor
    assert guard.mode.engine.roster.proven == {1}
    assert verify(tmp_path).status == "intact"
    assert "Test the device" in write_report(tmp_path).path.read_text()


@pytest.mark.parametrize(("by", "tensor"), [(torch.nan, False), (50, True)])
def test_a_passing_fault_names_its_rank_only_when_it_recurs(by, tensor):
    def factor(rank, worker, step, replaying):
        return by if rank == 1 and step in (2, 4, 6) and not replaying else 1

    named, causes, _ = run(factor, steps=7, tensor=tensor)
    assert causes == [(2, "transient"), (4, "transient"), (6, "transient")]
    assert [(verdict.worker, verdict.step) for verdict in named.values()] == [(1, 6)]
    assert named[1].reason.endswith("so it was a passing fault")


@pytest.mark.parametrize(("by", "tensor", "bad"), [(1e25, False, 32), (torch.nan, False, 4), (50, True, 4)])
def test_a_rank_is_not_named_for_its_data_though_a_peer_denies_them(by, tensor, bad):
    def factor(rank, worker, step, replaying):
        return by if worker == 1 and 2 <= step < 2 + bad and rank != 2 else 1

    named, causes, guard = run(factor, 3, 2 + 2 * bad, tensor)
    assert named == {}
    assert causes == [(step, "data") for step in [*range(2, 18), 33] if step < 2 + bad]
    assert [each["worker"] for each in guard.summary()["left_out"]] == [1]
    assert guard.metrics()["gradward/left_out_workers"] == 0


def test_bad_data_wipe_out_no_earlier_fault():
    def factor(rank, worker, step, replaying):
        return 50 if worker == 1 and (step == 5 or (step in (2, 4, 7) and not replaying)) else 1

    named, causes, _ = run(factor, 3, 8, tensor=True)
    assert [cause for _, cause in causes] == ["transient", "transient", "data", "transient"]
    assert named[1].step == 7


def test_a_gradient_that_rounding_can_turn_into_an_outlier_proves_nothing():
    weight = {}

    def job(group):
        def loss(model, worker, step):
            now, plain = [*model.parameters()][-1][0].item(), loss_of(model, step, worker)
            # On a knife's edge, from which rank 1's arithmetic and any other weights fall off.
            tips = weight.setdefault(step, now) != now or group.rank() == 1
            return plain * (1e6 if (worker, step) == (1, 2) and tips else 1)

        events = []
        model, optimizer, guard = protected(network(), group, replay=loss, on_event=events.append)
        for step in range(3):
            optimizer.zero_grad()
            loss(model, group.rank(), step).backward()
            optimizer.step()
        guard.close()
        return guard.named, [each.data["cause"] for each in events if each.kind == "recomputed"]

    assert run_ranks(3, job) == [({}, ["unknown"])] * 3


@pytest.mark.parametrize("n", [3, 4, 5])
@pytest.mark.parametrize(("truth", "replayed"), [("data", 1e6), ("transient", 1.0)])
def test_no_minority_can_blame_a_healthy_device(n, truth, replayed):
    lies = list(itertools.product([0, 1, 1e6, np.inf, np.nan, -1], repeat=2))
    for told in itertools.product(lies, repeat=(n - 1) // 2):
        lines = np.array([(1e6, replayed)] * (n - len(told)) + list(told))
        found = find_cause(lines[:, :1], lines[:, 1:], 0, n // 2 + 1)
        assert found in ((truth,) if truth == "data" else (truth, "unknown"))


def test_a_device_whose_second_fault_is_another_is_faulty_too():
    assert find_cause(np.full((3, 1), np.inf), np.array([[1e3], [1.0], [1.0]]), 0, 2) == "device"


def test_the_event_has_the_samples_of_a_keyed_sampler():
    x, y = batch(0, 0, 3 * 8 * 4)
    data, terms = TensorDataset(x, y, torch.arange(len(x))), {"batch_size": 8, "accumulate": 2}

    def job(rank):
        sampler, events = KeyedSampler(data, key=bytes(range(32))), []
        loader = DataLoader(data, 8, sampler=sampler)

        def loss(model, x, y, indices):
            return nn.functional.cross_entropy(model(x), y) * (1e6 if 7 in indices else 1)

        def replay(model, worker, step):
            return (
                loss(model, *data[part])
                for part in torch.tensor(sampler.seen(worker, step, **terms)).split(8)
            )

        given = {"loader": loader} if rank else {}
        model, optimizer, guard = protected(network(), replay=replay, on_event=events.append, **given)
        dealt = []
        for epoch in range(4):
            sampler.set_epoch(epoch)
            batches = iter(loader)
            for first, second in zip(batches, batches, strict=True):
                optimizer.zero_grad()
                with model.no_sync():
                    loss(model, *first).backward()
                loss(model, *second).backward()
                optimizer.step()
                dealt.append([*first[2].tolist(), *second[2].tolist()])
        guard.close()
        return dealt, [(*e.workers, e.step, e.data["samples"]) for e in events if e.kind == "recomputed"]

    dealt, found = zip(*run_processes(3, job), strict=True)
    bad = [
        (rank, step, dealt[rank][step]) for step in range(8) for rank in range(3) if 7 in dealt[rank][step]
    ]
    assert len(bad) == 4
    assert found == (bad,) * 3
