"""FSDP2, on real processes."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter

import gradward
from gradward._distributed.modes import plain_sharded
from tests.distributed.jobs.jobs import (
    heard,
    loss_of,
    train,
)
from tests.processes import run_processes


def nested(wide=7):
    """Layers that three ranks cannot share evenly, one with fewer rows than ranks, in units within units."""
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(5, wide), nn.Tanh(), nn.Linear(wide, 2), nn.Tanh())
    return nn.Sequential(nn.Linear(12, 5), nn.Tanh(), inner, nn.Linear(2, 3))


def sharded(module, protect=True, lr=0.1, options=None, **keywords):
    for unit in module[2][0], module[2], module:
        fully_shard(unit, **(options or {}))
    optimizer = torch.optim.SGD(module.parameters(), lr=lr, momentum=0.9)
    return module, optimizer, gradward.protect(module, optimizer, **keywords) if protect else None


def whole(tensors):
    return torch.cat([tensor.full_tensor().detach().flatten() for tensor in tensors])


def rows_of(module, step, factors):
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    gradients = (
        torch.autograd.grad(factor * loss_of(module, step, r), trained) for r, factor in enumerate(factors)
    )
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in gradients])


def stream_everything():
    plain_sharded.MOST_KEPT_BYTES = 0


@pytest.mark.parametrize(
    ("n", "streamed", "rules"),
    [
        (3, False, ["median"]),
        (3, True, ["median"]),
        (5, False, ["krum", "geometric_median", "centered_clipping", "nnm+trimmed_mean"]),
        (5, True, ["trimmed_mean", "multi_krum"]),
    ],
)
def test_every_unit_gets_the_unsharded_result(n, streamed, rules):
    def work(rank):
        if streamed:
            stream_everything()
        factors = [1, -100, 1, 1, 1][:n]
        for rule in rules:
            module, twin, guard = nested(), nested(), gradward.Guard(n, rule, f=1)
            module[0].bias.requires_grad = twin[0].bias.requires_grad = False
            model, _, _ = sharded(module, rule=rule, f=1)
            for step in range(3):
                model.zero_grad()
                (factors[rank] * loss_of(model, step, rank)).backward()
                rows = rows_of(twin, step, factors)
                wanted = guard.step(rows).update
                torch.testing.assert_close(
                    whole(p.grad for p in model.parameters() if p.requires_grad), wanted
                )

    run_processes(n, work)


@pytest.mark.parametrize(("rule", "streamed"), [("auto", False), ("median", False), ("median", True)])
def test_attackers_are_named_on_the_evidence_of_all_units(rule, streamed):
    def work(rank):
        if streamed:
            stream_everything()
        model, optimizer, guard = sharded(nested(wide=3000), lr=0.01, rule=rule)
        layer = model[2][2]
        if rank == 1:  # Attacks one parameter of one unit, once FSDP has gathered it.
            once = layer.register_forward_pre_hook(
                lambda *_: once.remove() or (layer.weight.register_hook(lambda g: -200 * g) and None)
            )
        first = loss_of(model, 99, 0).item()
        train(model, optimizer, rank, range(25))
        train(model, optimizer, rank, range(25, 28), torch.nan if rank == 4 else 1)
        assert {v.worker: v.kind for v in guard.named.values()} == {1: "distance", 4: "not_finite"}
        assert guard.named[1].parameters[0] == "2.2.weight"
        assert loss_of(model, 99, 0) < first - 0.1
        assert (guard.summary()["topology"], guard.summary()["protected_steps"]) == ("fsdp", 28)

    run_processes(5, work)


def test_accumulation_loss_scaling_and_refusals():
    def work(rank):
        model, optimizer, guard = sharded(nested(), rule="median")
        twin = nested()
        for sync in False, True:
            model.zero_grad()
            model.set_requires_gradient_sync(sync)
            loss_of(model, 0, rank).backward()
            model.set_requires_gradient_sync(True)
            loss_of(model, 1, rank).backward()
            first, second = (rows_of(twin, step, [1] * 3) for step in range(2))
            wanted = (
                first.median(0).values + second.median(0).values
                if sync
                else (first + second).median(0).values
            )
            torch.testing.assert_close(whole(p.grad for p in model.parameters()), wanted)
        before = whole(model.parameters())
        with pytest.raises(gradward.QuorumError):
            train(model, optimizer, rank, [2], torch.nan if rank else 1)
        with pytest.raises(gradward.QuorumError):
            optimizer.step()
        assert torch.equal(whole(model.parameters()), before)
        train(model, optimizer, rank, [3])
        model[2].set_custom_reduce_scatter(DefaultReduceScatter())
        with pytest.raises(gradward.ConfigError, match="did not pass through"):
            train(model, optimizer, rank, [4])

        half = MixedPrecisionPolicy(torch.float16, torch.float32)
        model, optimizer, guard = sharded(nested(), options={"mp_policy": half})
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
        for step in range(12):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step, rank)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert guard.named == {}
        assert whole(model.parameters()).isfinite().all()
        assert guard.summary()["protected_steps"] >= 3
        return scaler.get_scale()

    (scale,) = set(run_processes(3, work))
    assert 2**12 < scale < 2**21


@pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="An older torch cannot recover.")
def test_a_failed_backward_pass_leaves_nothing_behind():
    def fail(_):
        raise MemoryError

    def work(rank):
        results = []
        for keywords in {"protect": False}, {}, {"rule": "trimmed_mean", "f": 0}, {"action": "watch"}:
            model, optimizer, _ = sharded(nested(), **keywords)
            for step in range(2):
                hook = model[0].register_forward_hook(lambda _, __, out: out.register_hook(fail) and None)
                with pytest.raises(MemoryError):
                    loss_of(model, 9, rank).backward()
                hook.remove()
                model.reset_iter_state()
                train(model, optimizer, rank, [step])
            results.append(whole(model.parameters()))
        torch.testing.assert_close(results[1:], results[:1] * 3)

    run_processes(3, work)


def test_what_cannot_be_covered_is_refused():
    def work(rank):
        model, optimizer, guard = sharded(nested())
        with pytest.raises(gradward.ConfigError, match=r"already set on the root, 2, 2\.0"):
            gradward.protect(model, optimizer)
        with pytest.raises(gradward.ConfigError, match="no majority can vouch"):
            guard.vouch()
        fully_shard((model := nested())[2])
        with pytest.raises(gradward.ConfigError, match="FSDP root"):
            gradward.protect(model, torch.optim.SGD(model.parameters()))

    run_processes(4, work)


@pytest.mark.parametrize("n", [1, 2])
def test_too_few_ranks_run_and_say_so(n):
    def work(rank):
        with heard() as kinds:
            model, optimizer, guard = sharded(nested())
            train(model, optimizer, rank, range(2))
        return kinds, guard.summary()["protected_steps"], guard.summary()["optimizer_steps"]

    assert run_processes(n, work) == [(["no_majority"], 0, 2)] * n


def test_a_distributed_checkpoint_carries_the_guard(tmp_path):
    def run(rank, steps):
        model, optimizer, guard = sharded(nested(), seed=0)
        if steps.start:
            weights, moments = get_state_dict(model, optimizer)
            dcp.load({"model": weights, "optimizer": moments, "guard": guard}, checkpoint_id=tmp_path)
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        train(model, optimizer, rank, steps, -100 if rank == 1 else 1)
        if steps.stop == 17:
            weights, moments = get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optimizer": moments, "guard": guard}, checkpoint_id=tmp_path)
        return whole(model.parameters()).tolist(), guard.named

    (_, expected), *_ = run_processes(3, lambda rank: (run(rank, range(17)), run(rank, range(20))))
    assert run_processes(3, lambda rank: run(rank, range(17, 20))) == [expected] * 3
    assert list(expected[1]) == [1]


def test_a_model_may_be_moved_but_a_part_of_one_is_refused():
    def work(rank):
        model, optimizer, guard = sharded(nested())
        for step in range(2):
            train(model.to("cpu"), optimizer, rank, [step])
        assert guard.summary()["protected_steps"] == 2
        model, optimizer, _ = sharded(nested(), protect=False)
        gradward.protect(model[2], optimizer)
        with pytest.raises(gradward.ConfigError, match="Pass it the root"):
            train(model, optimizer, rank, [0])

    run_processes(3, work)
