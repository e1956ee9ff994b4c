"""Loss scaling and half precision, on real processes."""

import pytest
import torch
from torch import nn

import gradward
from tests.distributed.jobs.jobs import (
    batch,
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


def train_scaled(model, optimizer, rank, steps, scale, spoil=lambda step: 1, half=True, **options):
    """Returns the scale after each step."""
    scaler, scales = torch.amp.GradScaler("cpu", init_scale=scale, **options), []
    for step in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=half):
            loss = loss_of(model, step, rank)
        scaler.scale(loss * spoil(step)).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales


def test_a_scale_of_2_to_the_40_falls_as_in_plain_ddp_and_nobody_is_blamed():
    def work(rank):
        plain = unprotected(network())
        expected = train_scaled(*plain, rank, 45, 2.0**40, growth_interval=4)
        for keywords in {}, {"action": "watch"}, {"action": "stop"}, {"rule": "mean"}:
            model, optimizer, guard = protected(network(), **keywords)
            assert train_scaled(model, optimizer, rank, 45, 2.0**40, growth_interval=4) == expected
            torch.testing.assert_close(weights(model), weights(plain[0]), atol=2e-3, rtol=0)
            assert guard.named == {}
            assert 10 < guard.summary()["optimizer_steps"] < 30
        return weights(model)

    same_on_all(run_processes(5, work))


def test_a_rank_that_always_overflows_is_named_and_the_scale_comes_back():
    def work(rank):
        for scale, fused in (2.0**16, False), (2.0**16, True), (256.0, False):
            model = nn.parallel.DistributedDataParallel(network())
            optimizer = torch.optim.Adam(model.parameters(), lr=0.02, fused=fused)
            guard = gradward.protect(model, optimizer)
            scales = train_scaled(model, optimizer, rank, 30, scale, lambda _: torch.inf if rank == 2 else 1)
            assert [(v.worker, v.kind, v.since) for v in guard.named.values()] == [(2, "overflow", 0)]
            assert min(scales) >= scale / 8
            assert scales[-1] == scale
            assert loss_of(model.module, 99, 0) < 0.7
        return weights(model)

    same_on_all(run_processes(5, work))


def test_a_rank_that_overflows_now_and_then_cannot_drive_the_scale_to_zero():
    def work(rank):
        model, optimizer, _ = protected(network(), lr=0.001)
        spoil = lambda step: torch.nan if rank == 0 and step % 3 == 0 else 1  # noqa: E731
        with heard() as kinds:
            assert min(train_scaled(model, optimizer, rank, 60, 2.0**16, spoil)) >= 1024
        assert kinds == ["overflow_dropped", "left_out"]

    run_processes(3, work)


def test_rules_with_state_or_a_radius_do_not_feel_the_scale():
    def work(rank):
        for keywords in (
            {"rule": "centered_clipping"},
            {"rule": "clip(radius=0.1)+mean"},
            {"rule": "median", "momentum": 0.9},
        ):
            scaled, plain = protected(network(), **keywords), protected(network(), **keywords)
            assert train_scaled(*scaled[:2], rank, 8, 64.0, half=False, growth_interval=2)[-1] == 1024
            train(*plain[:2], rank, range(8))
            torch.testing.assert_close(weights(scaled[0]), weights(plain[0]))

    run_processes(3, work)


def test_a_scaler_that_serves_another_model_excuses_nothing():
    def work(rank):
        other = torch.amp.GradScaler("cpu")
        other.scale(torch.ones(1))
        model, optimizer, guard = protected(network())
        with pytest.raises(gradward.QuorumError, match="no GradScaler is there to skip"):
            train(model, optimizer, rank, [0], torch.nan)
        train(model, optimizer, rank, range(1, 4), torch.nan if rank == 1 else 1)
        assert [(verdict.worker, verdict.kind) for verdict in guard.named.values()] == [(1, "not_finite")]
        assert weights(model).isfinite().all()

    run_processes(3, work)


def test_bfloat16_under_autocast_and_as_the_weights_own_type():
    def work(rank):
        for module, cast in (network(), True), (network().bfloat16(), False):
            model, optimizer, guard = protected(module)
            for step in range(30):
                x, y = batch(step, rank)
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.bfloat16, enabled=cast):
                    loss = nn.functional.cross_entropy(model(x.bfloat16()), y)
                (loss * (-50 if rank == 3 else 1)).backward()
                optimizer.step()
            assert list(guard.named) == [3]
            assert loss < 0.6
        return weights(model)

    same_on_all(run_processes(4, work))


def test_scalers_that_come_late_or_are_replaced_are_found():
    def work(rank):
        model, optimizer, guard = protected(network())
        train(model, optimizer, rank, [0])
        for _ in range(2):
            assert train_scaled(model, optimizer, rank, 12, 2.0**24)[-1] < 2.0**21
        assert guard.named == {}
        assert guard.summary()["protected_steps"] > 5

    run_processes(3, work)


def test_halvings_that_are_owed_survive_a_checkpoint():
    def work(rank):
        model, optimizer, guard = protected(network())
        *_, scale = train_scaled(model, optimizer, rank, 8, 2.0**16, lambda _: torch.inf if rank == 2 else 1)
        model, optimizer, resumed = protected(network())
        resumed.load_state_dict(guard.state_dict())
        assert scale < train_scaled(model, optimizer, rank, 5, scale)[-1] == 2.0**16

    run_processes(3, work)


def test_the_scaler_that_is_given_is_the_one_that_counts():
    def work(rank):
        other = torch.amp.GradScaler("cpu", init_scale=2.0)
        other.scale(torch.ones(1))
        scaler, model = (
            torch.amp.GradScaler("cpu", init_scale=64.0),
            nn.parallel.DistributedDataParallel(network()),
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        with pytest.raises(gradward.ConfigError, match="scaler"):
            gradward.protect(model, optimizer, scaler=64.0)
        gradward.protect(model, optimizer, rule="clip(radius=0.1)+mean", scaler=scaler)
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step, rank)).backward()
            scaler.step(optimizer)
            scaler.update()
        unscaled = protected(
            network(),
            rule="clip(radius=0.1)+mean",
            lr=0.05,
            scaler=torch.amp.GradScaler("cpu", enabled=False),
        )
        train(*unscaled[:2], rank, range(3))
        torch.testing.assert_close(weights(model), weights(unscaled[0]))

    run_processes(3, work)
