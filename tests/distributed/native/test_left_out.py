"""What a bad gradient can do on the native path: nothing under DDP, and a bounded amount under FSDP2."""

import json
import math

import numpy as np
import pytest
import torch
from torch.distributed.fsdp import FSDPModule

import gradward
from gradward._evidence import write_report
from tests.devices import each_device
from tests.distributed.native.jobs import Job
from tests.processes import run_processes

BAD, WARM = 1, 15  # The detector's limits are wider for the first 12 steps.
SMALL, FIRST_REDUCED, LAST_REDUCED = "middle.0.weight", "middle.1.weight", "last.bias"


def on_bad(job, factor):
    return factor if job.rank == BAD else 1


def without_bad(rows):
    return torch.cat([rows[:BAD], rows[BAD + 1 :]]).mean(0)


@each_device
@pytest.mark.parametrize("views", [False, True])
def test_under_ddp_what_is_left_out_has_no_effect(views, device):
    def work(rank):
        wrapping = {"gradient_as_bucket_view": views, "find_unused_parameters": True}
        job, updates = Job("ddp", device=device, wrapping=wrapping).train(range(WARM)), []
        state, wanted = job.guard.state_dict(), without_bad(job.rows(WARM))
        for fault in (math.nan, None), (-7, None), (1e30, None), (30, SMALL), (math.inf, LAST_REDUCED):
            job.guard.load_state_dict(state)
            job.backward(WARM, on_bad(job, fault[0]), fault[1])
            updates.append(job.gradient())
            assert job.guard.summary()["left_out"] == [{"worker": BAD, "steps": 1}]
            job.backward(WARM + 1)
        assert all(torch.equal(update, updates[0]) for update in updates)
        torch.testing.assert_close(updates[0], wanted, rtol=1e-3, atol=1e-4 if device == "cuda" else 1e-7)

    run_processes(4, work)


@pytest.mark.parametrize(("iid", "factor", "most"), [(None, -100, 1.1), (False, 2.5, 1.25)])
def test_under_ddp_a_lasting_fault_is_reduced_once_a_step(iid, factor, most):
    """A weight that stays is foreseen. With weights that keep changing, the reduction waits for them."""

    def work(rank):
        job, steps = Job("ddp", iid=iid).train(range(2)), 30
        exchange, values = job.guard.mode.exchange, []
        exchange.all_reduce = lambda vector, stock=exchange.all_reduce: (
            values.append(len(vector)) or stock(vector)
        )
        job.train(range(2, 2 + steps), on_bad(job, factor))
        return sum(values) / steps / len(job.weights())

    assert all(1 < times <= most for times in run_processes(4, work))


@each_device
@pytest.mark.parametrize("tensor", [None, FIRST_REDUCED, SMALL, LAST_REDUCED])
def test_under_fsdp_what_is_loud_or_not_finite_never_reaches_the_update(tensor, device):
    def work(rank):
        job, updates = Job("fsdp", device=device).train(range(WARM)), []
        state, rows = job.guard.state_dict(), job.rows(WARM)
        for factor in math.nan, math.inf, -1e30, 1e3, -300:
            job.guard.load_state_dict(state)
            job.backward(WARM, on_bad(job, factor), tensor)
            updates.append(job.gradient())
            assert job.guard.summary()["left_out"] == [{"worker": BAD, "steps": 1}], factor
        assert all(torch.equal(update, updates[0]) for update in updates)
        # Units that were reduced before the fault have that rank's sound values.
        gaps = torch.stack([updates[0] - without_bad(rows), updates[0] - rows.mean(0)]).abs().amin(0)
        assert gaps.max() < (1e-3 if device == "cuda" else 1e-6)
        job.backward(WARM + 1)  # The rank is back at once.
        assert job.guard.summary()["left_out"] == [{"worker": BAD, "steps": 1}]

    run_processes(4, work)


@pytest.mark.parametrize(("step", "factor"), [(0, 100), (0, 1e30), (WARM, -7), (WARM, 10)])
def test_under_fsdp_a_step_with_too_large_a_leak_is_dropped(step, factor, tmp_path):
    def work(rank):
        job = Job("fsdp", run_dir=tmp_path).train(range(step))
        rows = job.rows(step)
        job.backward(step, on_bad(job, factor))
        if factor == 1e30:  # The gate knows that much without any history.
            return torch.testing.assert_close(job.gradient(), without_bad(rows))
        assert not job.gradient().any()
        assert job.guard.summary()["left_out"] == [{"worker": BAD, "steps": 1}]
        assert job.guard.metrics()["gradward/left_out_workers"] == 1
        job.backward(step, on_bad(job, factor))
        torch.testing.assert_close(job.gradient(), without_bad(rows))
        assert job.said("dropped") == [(step, (BAD,))]

    run_processes(4, work)
    assert [each.who for each in write_report(tmp_path).found.left_out] == [BAD]


@pytest.mark.parametrize(
    ("passes", "records", "counted"),
    [
        ([{BAD: -9}], [(True, None)], [0] * 5),
        ([{}, {BAD: -9}], [(None, None), (True, None)], [0] * 5),
        ([{3: math.nan}, {BAD: -9}], [(None, None), (True, None)], [0] * 5),
        ([{BAD: -9}, {}], [(True, None), (None, [0, 2, 3, 4])], [1, 0, 1, 1, 1]),
    ],
)
def test_under_fsdp_the_log_counts_no_gradient_that_was_dropped(passes, records, counted, tmp_path):
    """`passes` has each backward pass's factors, by rank."""

    def work(rank):
        job = Job("fsdp", run_dir=tmp_path, iid=True).train(range(WARM))
        job.optimizer.zero_grad()
        for part, factors in enumerate(passes):
            (job.loss(WARM + part) * factors.get(rank, 1)).backward()
        assert job.gradient().any() == any(counted)
        assert job.said("dropped") == [(WARM, (BAD,))]

    run_processes(5, work)
    log = map(json.loads, min(tmp_path.glob("*.jsonl")).read_text().splitlines())
    logged = [each["data"] for each in log if (each["kind"], each["step"]) == ("step", WARM)]
    assert [(data.get("dropped"), data.get("counted")) for data in logged] == records
    (segment,) = write_report(tmp_path).found.history.segments
    assert segment.steps.counted(np.arange(5), np.full(5, WARM), np.full(5, WARM + 1)).tolist() == counted


@pytest.mark.parametrize("n", [3, 7])
def test_under_fsdp_no_leak_is_longer_than_a_typical_gradient(n):
    """The attackers change their strength at every step, and rest in between to get back in."""
    bad = range(1, (n + 1) // 2)

    def work(rank):
        job, leaks, moved = Job("fsdp", iid=True).train(range(WARM)), [], 0
        engine, generator = job.guard.mode.engine, torch.Generator().manual_seed(n)
        for step in range(WARM, WARM + 40):
            factors, rows = torch.ones(n), job.rows(step)
            if step % 2:
                factors[list(bad)] = -(2 + 12 * torch.rand(len(bad), generator=generator))
            went_in = torch.tensor(engine.admission.weights(engine.named))
            job.train([step], float(factors[rank]))
            if job.gradient().any():
                sent, kept = rows * factors[:, None], went_in * (1 - torch.tensor(engine.admission.was_out))
                leak = job.gradient() - (kept / went_in.sum()).float() @ sent
                leaks.append(float(leak.norm() / sent.norm(dim=1).median()))
                moved += 1
        assert max(leaks) <= 1.001
        assert moved >= 40 - 3 * len(bad)  # They cannot keep the job from learning.
        assert set(job.guard.named) <= set(bad)

    run_processes(n, work)


@pytest.mark.parametrize("stack", ["ddp", "fsdp"])
@pytest.mark.parametrize(("factor", "kind"), [(30, "tensor"), (math.nan, "not_finite")])
def test_a_fault_in_one_small_tensor_is_named_by_the_third(stack, factor, kind):
    def work(rank):
        job = Job(stack).train(range(WARM))
        for step in range(WARM, WARM + 15):
            job.train([step], on_bad(job, factor) if step % 5 == 0 else 1, SMALL)
        (verdict,) = job.guard.named.values()
        assert job.weights().isfinite().all()
        return verdict.worker, verdict.step, verdict.kind in (kind, "bursts"), verdict.parameters

    assert run_processes(4, work) == [(BAD, WARM + 10, True, (SMALL,))] * 4


def test_under_fsdp_many_tokens_pass_the_gate():
    def work(rank):
        jobs = Job("fsdp").train(range(WARM)), Job("fsdp", protect=False).train(range(WARM))
        jobs[0].guard.observe(tokens=10 * on_bad(jobs[0], 200))
        for job in jobs:
            job.backward(WARM, on_bad(job, 200))
        assert torch.equal(jobs[0].gradient(), jobs[1].gradient())

    run_processes(3, work)


@pytest.mark.parametrize("stack", ["ddp", "fsdp"])
def test_too_many_that_are_not_finite_move_no_weight(stack):
    def work(rank):
        job = Job(stack).train(range(2))
        with pytest.raises(gradward.QuorumError):
            job.backward(2, math.nan if rank else 1, LAST_REDUCED)
        assert not job.gradient().any()
        assert job.train([3]).weights().isfinite().all()

    run_processes(3, work)


@pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="An older torch cannot recover.")
def test_under_fsdp_a_pass_that_failed_before_its_judgement_leaves_nothing():
    def fail(_):
        raise MemoryError

    def work(rank):
        job = Job("fsdp")
        hook = job.module.first.register_forward_hook(lambda _, __, out: out.register_hook(fail) and None)
        with hook, pytest.raises(MemoryError):
            job.backward(0)
        job.model.reset_iter_state()
        with pytest.raises(gradward.ConfigError, match="did not pass through"):
            job.optimizer.step()
        job.loss(1).backward()  # The gradients have not been cleared.
        reduced = slice(325, -63)  # The inner units. The root's own gradients had yet to be reduced.
        torch.testing.assert_close(job.gradient()[reduced], job.rows(1).mean(0)[reduced])

    run_processes(3, work)


@pytest.mark.parametrize(("iid", "factor"), [(None, 14), (False, -12)])
def test_under_fsdp_attackers_that_are_only_clipped_cannot_keep_having_steps_dropped(iid, factor):
    def work(rank):
        job = Job("fsdp", iid=iid)
        for step in range(60):
            job.train([step], factor if rank == step % 2 or (step < 2 and rank < 2) else 1)
        return len(job.said("dropped"))

    assert run_processes(5, work)[0] <= 8


def test_under_fsdp_a_hold_lasts_for_optimizer_steps_however_many_passes_they_have():
    def work(rank):
        job = Job("fsdp").train(range(WARM))
        for step in range(10):
            job.optimizer.zero_grad()
            for part in range(5):
                (job.loss(WARM + 5 * step + part) * on_bad(job, 9 if part == 4 else 1)).backward()
            job.optimizer.step()
        return len(job.said("dropped"))

    assert 1 <= run_processes(3, work)[0] <= 3


def test_under_fsdp_heavy_tails_seldom_cost_a_step():
    def work(rank):
        job, generator = Job("fsdp", iid=False), torch.Generator().manual_seed(rank)
        for step in range(80):
            job.train([step], float(torch.randn(1, generator=generator).exp()))
        return len(job.said("dropped")), job.guard.named

    dropped, named = run_processes(4, work)[0]
    assert dropped <= 2
    assert not named


def test_under_fsdp_two_ranks_have_no_typical_size_to_gate_by():
    def work(rank):
        jobs = Job("fsdp"), Job("fsdp", protect=False)
        for job in jobs:
            job.backward(0, on_bad(job, 1e5), SMALL)
        assert torch.equal(jobs[0].gradient(), jobs[1].gradient())

    run_processes(2, work)
