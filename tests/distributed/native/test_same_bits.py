"""A healthy job keeps the framework's own reduction, and ends with the weights that it would have had."""

import collections
import contextlib
import inspect
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

from tests.devices import each_device
from tests.distributed.native.jobs import Job
from tests.processes import run_processes

VIEWS = {"gradient_as_bucket_view": True}


def plain(job):
    job.train(range(4))


def kept_gradients(job):
    for step in range(4):
        job.optimizer.zero_grad(set_to_none=False)
        job.loss(step).backward()
        job.optimizer.step()


def accumulating(job):
    for step in range(4):
        job.optimizer.zero_grad()
        for part in range(3):
            with job.without_sync() if step % 2 and part < 2 else contextlib.nullcontext():
                job.loss(3 * step + part).backward()
        torch.nn.utils.clip_grad_norm_(job.model.parameters(), 0.5, foreach=False)
        job.optimizer.step()


def scaled(job):
    """The first steps overflow."""
    scaler = torch.amp.GradScaler(job.device.type, init_scale=2.0**25, backoff_factor=1 / 16)
    for step in range(7):
        job.optimizer.zero_grad()
        with torch.autocast(job.device.type, torch.float16):
            loss = job.loss(step)
        scaler.scale(loss).backward()
        scaler.step(job.optimizer)
        scaler.update()
    assert 2**8 < scaler.get_scale() < 2**25


def uneven(by_all):
    def run(job):
        for _ in range(2):
            with Join([job.model], divide_by_initial_world_size=by_all):
                job.train(range(4 - 2 * (job.rank == 1)))
            job.optimizer.state.clear()  # In stock DDP that rank's would lag, and its weights drift.

    return run


def compiled(job):
    job.model = torch.compile(job.model, backend="aot_eager")
    plain(job)


def assert_same_bits(stack, script, n=3, guards=None, backend="gloo", **settings):
    def work(rank):
        script(stock := Job(stack, protect=False, **settings))
        for keywords in guards or [{}]:
            script(job := Job(stack, **settings, **keywords))
            assert torch.equal(job.weights(), stock.weights()), keywords
            assert job.weights().isfinite().all()
            assert (job.guard.summary()["left_out"], job.said("reduction_fault")) == ([], [])
            assert job.guard.summary()["steps"] >= 4
            assert job.guard.summary()["path"] == "native"

    run_processes(n, work, backend=backend)


@each_device
@pytest.mark.parametrize("stack", ["ddp", "fsdp"])
@pytest.mark.parametrize("script", [plain, kept_gradients, accumulating])
def test_under_auto_mean_and_watch(stack, script, device):
    guards = {}, {"rule": "mean"}, {"rule": "median", "action": "watch"}
    assert_same_bits(stack, script, guards=guards, device=device)


@pytest.mark.parametrize(("stack", "wrapping"), [("ddp", {"bucket_cap_mb": 25}), ("fsdp", {})])
def test_compiled(stack, wrapping):
    assert_same_bits(stack, compiled, wrapping=wrapping)


@pytest.mark.parametrize("script", [plain, kept_gradients, accumulating, scaled, uneven(True), uneven(False)])
def test_with_bucket_views(script):
    assert_same_bits("ddp", script, n=6 if script is kept_gradients else 3, wrapping=VIEWS)


@pytest.mark.parametrize("script", [scaled, uneven(True), uneven(False)])
def test_loss_scaling_and_join(script):
    assert_same_bits("ddp", script, n=4)


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": torch.bfloat16},
        {"dtype": torch.float64},
        {"unused": True, "wrapping": {"find_unused_parameters": True}},
        {"unused": True, "wrapping": {"static_graph": True, **VIEWS}},
    ],
    ids=str,
)
def test_other_kinds_of_ddp(settings):
    assert_same_bits("ddp", kept_gradients, **settings)


@pytest.mark.parametrize("views", [{}, VIEWS], ids=str)
def test_with_batched_copies(views):
    known = "batched_grad_copy" in inspect.signature(DistributedDataParallel).parameters
    assert_same_bits("ddp", accumulating, wrapping=views | ({"batched_grad_copy": True} if known else {}))


def summed(job):
    for unit in job.module.middle[1], job.module.middle, job.module:
        unit.set_gradient_divide_factor(6.0)
        unit.set_force_sum_reduction_for_comms(True)
    plain(job)


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        (accumulating, {"wrapping": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}}),
        (accumulating, {"wrapping": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}}),
        (plain, {"wrapping": {"mp_policy": MixedPrecisionPolicy(torch.float16)}}),
        (scaled, {"wrapping": {"mp_policy": MixedPrecisionPolicy(torch.float16, torch.float32)}}),
        (
            plain,
            {
                "wrapping": {
                    "offload_policy": CPUOffloadPolicy(pin_memory=False),
                    "reshard_after_forward": False,
                }
            },
        ),
        (plain, {"unused": True}),
        (summed, {}),
    ],
)
def test_other_kinds_of_fsdp(script, settings):
    assert_same_bits("fsdp", script, **settings)


def test_fsdp_with_shards_along_another_axis():
    wrapping = {"shard_placement_fn": lambda weight: Shard(1) if weight.shape == (3, 20) else None}
    assert_same_bits("fsdp", plain, n=4, wrapping=wrapping)


@pytest.mark.parametrize("stack", ["ddp", "fsdp"])
def test_the_gradient_travels_once_and_nothing_goes_all_to_all(stack):
    def work(rank):
        calls = collections.Counter()

        class Counting(torch.utils._python_dispatch.TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                calls[func.__name__.split(".")[0]] += func.namespace == "c10d"
                return func(*args, **(kwargs or {}))

        with mock.patch.object(dist, "all_to_all_single", side_effect=AssertionError):
            job = Job(stack).train(range(3))
            with Counting():
                job.train([3])
        return +calls

    (calls, *_) = run_processes(3, work)
    reductions = sum(count for name, count in calls.items() if "reduce" in name)
    gathers = sum(count for name, count in calls.items() if "gather" in name)
    # There are three buckets, or units. FSDP2 gathers five times, the gate three and the step once.
    assert (reductions, gathers, calls.total()) == ((3, 1, 4) if stack == "ddp" else (3, 9, 12))
