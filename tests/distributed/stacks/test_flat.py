"""DeepSpeed, Megatron-Core and the first FSDP, each the real one."""

import functools
import math
import os
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradward
from tests.devices import needs_cuda
from tests.distributed.stacks.flat_jobs import job_for
from tests.launching import Launcher, as_under_torchrun
from tests.processes import run_processes

BAD, WARM = 1, 14
BF16, FP16 = torch.bfloat16, torch.float16
OFFLOAD, SUMS = {"offload_optimizer": {"device": "cpu"}}, {"data_types": {"grad_accum_dtype": "fp32"}}
SETTINGS = {
    "deepspeed": [
        {"stage": 0, "passes": 2},
        {"stage": 0, "dtype": BF16},
        {"stage": 1, "passes": 2, "zero": {"overlap_comm": True}},
        {"stage": 1, "passes": 2, "dtype": BF16, "more": SUMS},
        {"stage": 2, "passes": 2, "dtype": BF16, "zero": {"overlap_comm": True}},
        {"stage": 2, "zero": {"contiguous_gradients": False}},
        {"stage": 2, "passes": 2, "zero": OFFLOAD},
        {"stage": 3, "passes": 2, "dtype": BF16},
        {"stage": 3, "zero": {"reduce_scatter": False, **OFFLOAD}},
    ],
    "megatron": [{"passes": 2}, {"sharded": True, "overlap": True, "passes": 2, "dtype": BF16}],
    "fsdp1": [
        {"passes": 2},
        {"original": False, "dtype": BF16, "strategy": "SHARD_GRAD_OP"},
        {"strategy": "NO_SHARD"},
        {"strategy": "HYBRID_SHARD"},
    ],
}
USUAL = [
    *(("deepspeed", {"stage": stage}) for stage in range(4)),
    ("megatron", {"sharded": True}),
    ("fsdp1", {}),
]
MESHES = [{"slices": 2, "sharded": True}, {"stages": 2, "loops": 2, "passes": 2, "overlap": True}]
each_usual = pytest.mark.parametrize(("stack", "settings"), USUAL, ids=str)


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=needs_cuda)])
def ranks(request):
    def over_nccl(n, function):
        def work(rank):
            as_under_torchrun(rank, n)
            os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())
            return function(rank)

        return run_processes(n, work, backend="nccl")

    if request.param == "nccl":
        yield over_nccl
    else:
        with Launcher(f"{__package__}.deepspeed_jobs", f"{__package__}.megatron_jobs") as launcher:
            yield launcher.ranks


def assert_same_bits(stack, settings, steps=4, **keywords):
    stock = job_for(stack, protect=False, **settings).train(range(steps))
    job = job_for(stack, **settings, **keywords).train(range(steps))
    assert torch.equal(job.weights(), stock.weights()), settings
    assert job.weights().isfinite().all()
    assert not job.said("backward_collective") + job.said("uncovered") + job.said("reduction_fault")
    assert (job.guard.summary()["left_out"], job.guard.summary()["path"]) == ([], "native")
    return job, stock


@pytest.mark.parametrize("stack", SETTINGS)
def test_a_healthy_job_keeps_its_bits_and_a_fault_stays_out(ranks, stack):
    def work(rank):
        for settings in SETTINGS[stack]:
            job, _ = assert_same_bits(stack, settings)
            assert job.guard.summary()["steps"] == job.guard.summary()["protected_steps"] == 4
            faults = [
                job_for(stack, **settings).train([0]).train([1], x if rank == BAD else 1)
                for x in (math.nan, 1e30)
            ]
            assert torch.equal(faults[0].weights(), faults[1].weights()), settings
            assert faults[0].guard.summary()["left_out"] == [{"worker": BAD, "steps": 1}]
            assert not faults[0].said("dropped")
        assert_same_bits(stack, SETTINGS[stack][0], action="watch")

    ranks(4 if stack == "fsdp1" else 3, work)


@each_usual
def test_a_quiet_attacker_is_named_and_stays_named_after_a_checkpoint(ranks, stack, settings, tmp_path):
    def work(rank):
        job, step = job_for(stack, **settings).train(range(WARM)), WARM
        assert (job.guard.mode.engine.watched_columns() >= 0).any()
        while not job.guard.named and step < 120:
            job.train([step := step + 1], -1.5 if rank == BAD else 1)
        job.save(tmp_path / "checkpoint")
        resumed = job_for(stack, **settings)
        if settings == {"stage": 0}:  # Without the optimizer's state, a new job starts from these weights.
            resumed.model.load_checkpoint(tmp_path / "checkpoint", None, True, False)
            assert not resumed.guard.named
        resumed.load(tmp_path / "checkpoint")
        return list(job.guard.named), list(resumed.train([0]).guard.named)

    assert ranks(3, work) == [([BAD], [BAD])] * 3


@each_usual
def test_a_step_with_a_leak_moves_no_weight_and_one_around_the_guard_is_refused(ranks, stack, settings):
    def work(rank):
        job = job_for(stack, betas=(0.0, 0.9), **settings).train(range(WARM))
        before = job.weights()
        assert torch.equal(job.train([WARM], -7 if rank == BAD else 1).weights(), before)
        assert not torch.equal(job.train([WARM + 1]).weights(), before)
        assert job.said("dropped") == [(WARM, (BAD,))]
        job.backward_around_the_guard()
        with pytest.raises(gradward.ConfigError, match="did not pass through"):
            job.step()

    ranks(3, work)


@each_usual
def test_the_loss_scale_falls_as_it_would_without_the_guard(ranks, stack, settings):
    def work(rank):
        more = {"passes": 2} if stack == "deepspeed" else {}
        job, stock = assert_same_bits(stack, {"dtype": FP16, **settings, **more}, steps=10)
        before = job.scale()
        job.train([10], 1e9), stock.train([10], 1e9)
        assert torch.equal(job.train([11]).weights(), stock.train([11]).weights())
        assert job.scale() == stock.scale() < before
        assert 0 < job.guard.summary()["protected_steps"] < 12

    ranks(3, work)


@each_usual
def test_adams_state_is_found_for_each_weight(ranks, stack, settings):
    """After one step Adam's first moment has the sign against which its weight has moved."""

    def work(rank):
        job = job_for(stack, **settings)
        before = job.whole_weights()
        moves, covered = job.train([0]).whole_weights() - before, torch.zeros(len(before))
        for moments in job.guard.mode.read_moments():
            first = moments.values("exp_avg").cpu()
            columns = slice(moments.first_column, moments.first_column + len(first))
            assert (moves[columns].sign() == -first.sign())[first.abs() > 1e-7].all()
            covered[columns] = 1
        return covered

    assert torch.stack(ranks(3, work)).any(0).all()


@pytest.mark.parametrize("settings", MESHES, ids=["tensor", "pipeline"])
def test_under_megatron_a_fault_is_traced_to_its_replica(ranks, settings):
    def work(rank):
        job, _ = assert_same_bits("megatron", settings, steps=WARM)
        for step in range(8):
            job.train([WARM + step], (math.nan if step % 2 else 1e4) if rank == 5 else 1)
        assert job.weights().abs().max() < 2
        return list(job.guard.named)

    assert ranks(6, work) == [[4 if "slices" in settings else 2]] * 6


def test_a_wrapped_load_checkpoint_restores_the_guard_only_with_the_optimizer(ranks, tmp_path):
    def steps_after_loading(keeps_signature, *arguments, **keywords):
        job = job_for("deepspeed", stage=0, protect=False)
        stock = job.model.load_checkpoint

        def load(*arguments, retries=1, **keywords):
            return stock(*arguments, **keywords)

        job.model.load_checkpoint = functools.wraps(stock)(load) if keeps_signature else load
        job.protect(job.model)
        job.model.load_checkpoint(tmp_path, *arguments, **keywords)
        return job.guard.summary()["steps"]

    def work(rank):
        job_for("deepspeed", stage=0).train(range(2)).save(tmp_path)
        return [
            steps_after_loading(False, load_module_only=True),
            steps_after_loading(False, load_optimizer_states=False),
            steps_after_loading(False, None, True, True, True, True),
            steps_after_loading(True, retries=2),
        ]

    assert ranks(3, work) == [[0, 0, 0, 2]] * 3


def test_what_is_not_covered_is_refused_by_name(ranks):
    def work(rank):
        for stack, name in ("deepspeed", "DeepSpeed"), ("megatron", "Megatron"), ("fsdp1", "the first FSDP"):
            with pytest.raises(
                gradward.ConfigError, match=f"(?s)rollback is not covered under {name}"
            ) as error:
                job_for(stack, rollback=True, rule="median")
            assert "rule median" in str(error.value)
        with pytest.raises(gradward.ConfigError, match="torch_autocast with float16 is not covered"):
            job_for("deepspeed", more={"torch_autocast": {"enabled": True, "dtype": "float16"}})
        with pytest.raises(gradward.ConfigError, match="protected already"):
            gradward.protect(job_for("deepspeed").model)
        with pytest.raises(gradward.ConfigError, match="get_megatron_optimizer"):
            gradward.protect(job_for("megatron", protect=False).chunks)
        for stack, package in ("deepspeed", "deepspeed"), ("megatron", "megatron.core"):
            sys.modules[package].__version__ = "0.9.1"
            with pytest.raises(gradward.ConfigError, match=r"0\.9\.1 is not covered. Install"):
                job_for(stack)
        os.environ["GRADWARD_MODE"] = "off"
        for stack in SETTINGS:
            assert job_for(stack).train(range(2)).guard.summary()["optimizer_steps"] == 2

    ranks(3, work)


@pytest.mark.parametrize("stage", [0, 2])
def test_a_thawed_layer_is_refused_in_a_model_that_turns_gradients_on_itself(ranks, stage):
    def work(rank):
        job = job_for("deepspeed", stage=stage, protect=False)
        module = job.model.module
        module[0].requires_grad_(False)
        module.forward = torch.enable_grad()(module.forward)
        job.protect(job.model)
        job.train([0]).model.requires_grad_(True)
        loss = job.loss(torch.no_grad()(job.model), 1)
        with pytest.raises(gradward.ConfigError, match=r"'0\.weight'.* frozen when"):
            job.model.backward(loss)

    ranks(3, work)


def test_a_model_that_is_recomputed_between_two_reductions_keeps_its_step(ranks):
    def train(job, factor=1):
        def recomputed(x):
            return checkpoint(job.model, x.requires_grad_(), use_reentrant=True)

        job.model.backward(job.loss(recomputed, 0) + job.loss(recomputed, 1) * factor)
        job.step()
        return job.weights()

    def work(rank):
        stock, job = (job_for("deepspeed", stage=3, protect=each) for each in (False, True))
        assert torch.equal(train(job), train(stock))
        assert train(job, math.nan if rank == BAD else 1).isfinite().all()
        assert job.guard.summary()["left_out"] == [{"worker": BAD, "steps": 1}]

    ranks(3, work)


def test_what_would_escape_the_guard_is_covered_or_refused(ranks):
    def coalesced(job):
        for step in range(3):
            with job.model.coalesce_grad_reduction():
                job.backward(step)
            job.step()
        return job.weights()

    def work(rank):
        for stage in 2, 3:
            stock, *jobs = (
                job_for("deepspeed", stage=stage, **each)
                for each in ({"protect": False}, {}, {"action": "watch"})
            )
            wanted = coalesced(stock)
            assert all(torch.equal(coalesced(job), wanted) for job in jobs)
        job = job_for("deepspeed", stage=0, protect=False)
        job.model.module[0].requires_grad_(False)
        job.protect(job.model)
        job.train([0]).model.requires_grad_(True)
        with torch.no_grad():  # As when PEFT switches to a reference adapter.
            job.loss(job.model, 1)
        with pytest.raises(gradward.ConfigError, match=r"'0\.weight'.* frozen when"):
            job.train([1])
        jobs = [job_for("megatron", protect=False) for _ in range(2)]
        with pytest.raises(gradward.ConfigError, match="outside these chunks"):
            gradward.protect(jobs[0].chunks, jobs[1].optimizer)

    ranks(3, work)
