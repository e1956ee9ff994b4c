"""How often the host waits for the device in a step, and for how much."""

import warnings

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradward import Guard, aggregate
from gradward._core.aggregation.kernels import compiled, portable
from gradward._core.aggregation.kernels.block import Block
from gradward._core.aggregation.rows import Rows
from gradward._core.arrays import to_device
from tests.core.aggregation.samples import COLUMNWISE, STAGED, F, N, assert_close
from tests.devices import needs_cuda
from tests.streams import stream
from tests.syncs import CUDA, PretendedDevice

ONE_WAIT = [
    "auto",
    *COLUMNWISE,
    *["krum", "multi_krum", "bulyan", "monna", "mda", "smea", "caf"],
    *STAGED,
    *["nnm+trimmed_mean", "bucketing+median"],
]
MORE_WAITS = {
    "geometric_median": 2,
    "centered_clipping": 2,
    "signguard": 2,
    "dnc(columns=100)": 2,
    "nnm+krum": 2,
    "fltrust": 5,
}
WIDTH = 1000


def steps(rule, n=N, count=2, tamper=None, **options):
    """Each step's device, having checked that the step gives what it gives on the host."""
    ours, theirs = (Guard(n, rule, f=None if rule == "auto" else F, seed=0, **options) for _ in range(2))
    for step, rows in enumerate(stream(n, count, WIDTH)):
        if tamper:
            tamper(step, rows)
        trusted = rows.mean(0) if rule == "fltrust" else None
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("GRADWARD_KERNELS", raising=False)
            wanted = theirs.step(rows, reference=trusted).update.double().numpy()
        with PretendedDevice() as device:
            reference = None if trusted is None else device.holding(trusted)
            update = ours.step(device.holding(rows), reference=reference).update
            assert update.device == CUDA
        assert_close(update, wanted, rule)
        yield device


def assert_reads(device, count, n=N):
    assert [wait.kind for wait in device.waits] == ["read"] * count, device.waits
    assert max(wait.values for wait in device.waits) <= 800 * n < WIDTH * n  # Never the rows.


@pytest.mark.parametrize(("rule", "count"), (dict.fromkeys(ONE_WAIT, 1) | MORE_WAITS).items())
def test_a_step_with_the_default_kernels(rule, count):
    for device in steps(rule):
        assert_reads(device, count)


@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize("rule", ["auto", "median", "phocas", "krum"])
def test_a_step_with_triton(rule, monkeypatch):
    monkeypatch.setenv("GRADWARD_KERNELS", "triton")
    for device in steps(rule, n=7):
        assert_reads(device, 1, n=7)


@pytest.mark.parametrize(("rule", "count"), [("median", 1), ("krum", 2)])
def test_momentum_costs_a_second_wait_if_the_rule_measures_it(rule, count):
    for device in steps(rule, momentum=0.9):
        assert_reads(device, count)


@pytest.mark.parametrize("rule", ["auto", "median"])
@pytest.mark.parametrize("factor", [-100, np.nan])
def test_a_worker_that_is_out_costs_no_more_waits_once_named(rule, factor):
    counts = [
        len(device.waits) for device in steps(rule, count=30, tamper=lambda _, rows: rows[3].mul_(factor))
    ]
    assert sorted(counts) == [1] * 29 + [2]


@pytest.mark.parametrize("rule", ["auto", "median", "krum"])
def test_aggregate(rule):
    with PretendedDevice() as device:
        aggregate(device.holding(next(stream(N, 1, WIDTH))), rule, f=F)
    assert_reads(device, 1)


def test_small_rows_take_few_launches_however_many_there_are():
    def launches(n, d):
        guard, rows = Guard(n), next(stream(n, 1, d))
        with PretendedDevice() as device:
            guard.step(device.holding(rows))
        return device.launches

    assert max(launches(4, 100), launches(64, 100), launches(4, 200_000)) < 100


def test_the_portable_distances_write_out_no_differences():
    rows, sizes = next(stream(N, 1, 40_000)), []
    rows[4, 0], rows[6] = np.nan, rows[5] + 1e-6

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(0 if func.is_view else result.numel())
            return result

    with Sizes():
        result = portable.measure(Block.whole(rows), "distances")
    wanted = compiled.measure(Block.whole(rows), "distances")
    torch.testing.assert_close(result, wanted, rtol=1e-12, atol=0, equal_nan=True)
    assert sum(sizes) < 3 * rows.numel()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_large_rows_go_in_few_pieces(dtype):
    rows = Rows.of([torch.empty(8, 64_000_000, dtype=dtype, device="meta")])
    assert len(list(rows.pieces())) <= 32


@needs_cuda
@pytest.mark.parametrize("choice", ["portable", "triton"])
@pytest.mark.parametrize("rule", ONE_WAIT)
def test_torch_counts_one_wait_on_a_real_device(rule, choice, monkeypatch):
    monkeypatch.setenv("GRADWARD_KERNELS", choice)
    guard = Guard(N, rule, f=None if rule == "auto" else F, seed=0)
    *early, last = (rows.cuda() for rows in stream(N, 3, 100_000))
    for rows in early:
        guard.step(rows)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            guard.step(last)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


class TestTheCounter:
    WAITING = {  # noqa: RUF012
        "cpu": (lambda x: x.cpu(), "read"),
        "to": (lambda x: (x + 1).to("cpu", torch.float64), "read"),
        "item": (lambda x: x.sum().item(), "read"),
        "bool": (lambda x: bool(x.isfinite().all()), "read"),
        "tolist": (lambda x: x[1:].tolist(), "read"),
        "nonzero": (lambda x: x.nonzero(), "read"),
        "mask": (lambda x: x[x > 0], "read"),
        "equal": (lambda x: torch.equal(x, x), "read"),
        "copy out": (lambda x: torch.empty(3).copy_(x), "read"),
        "copy in": (lambda x: x.copy_(torch.ones(3)), "upload"),
        "tensor": (lambda x: torch.tensor([1, 2], device=x.device), "upload"),
        "pageable": (lambda x: torch.ones(2).to(x.device, non_blocking=True), "upload"),
        "host index": (lambda x: x[np.array([0, 2])], "upload"),
    }

    @pytest.mark.parametrize("name", WAITING)
    def test_sees(self, name):
        action, kind = self.WAITING[name]
        with PretendedDevice() as device:
            action(device.holding(torch.ones(3)))
        assert [wait.kind for wait in device.waits] == [kind]

    def test_passes_over_the_host_and_pinned_uploads(self):
        with PretendedDevice() as device:
            torch.ones(3).cpu().sum().item()
            assert (to_device(np.ones(3), CUDA) * torch.zeros(3, device=CUDA)).is_cuda
        assert not device.waits

    def test_refuses_what_a_device_would(self):
        with PretendedDevice() as device:
            there = device.holding(torch.ones(3))
            with pytest.raises(TypeError):
                there.numpy()
            with pytest.raises(RuntimeError):
                there + torch.ones(3)
