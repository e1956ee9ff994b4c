"""The Triton kernels equal the CPU's: in Triton's interpreter, and on a CUDA device where there is one."""

import json
import os
import sys

import numpy as np
import pytest
import torch

from gradward import ConfigError, Guard, aggregate
from gradward._core.aggregation import kernels
from gradward._core.aggregation.kernels import compiled, portable
from gradward._core.aggregation.kernels.block import CELL_STEP, SEGMENT, Block, Mixing, SketchMap, Window
from tests.commands import Forked, output_of
from tests.core.aggregation.samples import DTYPES, assert_close, normal, whole_numbers
from tests.devices import needs_cuda
from tests.streams import stream

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    if request.param == "cuda":
        return torch.device("cuda")
    request.getfixturevalue("interpreter")
    return torch.device("cpu")


@pytest.fixture
def both(device):
    """Calls `job(kernels, block)` for the CPU and for Triton, and compares. Returns Triton's result."""
    from gradward._core.aggregation.kernels import gpu

    def moved(tensor):
        there = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        return there.copy_(tensor)

    def compare(job, block, each=False):
        origin = None if block.origin is None else moved(block.origin)
        result, wanted = job(gpu, Block(moved(block.data), block.index, origin)).cpu(), job(compiled, block)
        finite = wanted.isfinite()
        assert torch.equal(result.isfinite(), finite)
        assert_close(result[finite], wanted[finite].double().numpy())
        if each:
            torch.testing.assert_close(result[finite], wanted[finite], rtol=1e-13, atol=0)
        return result

    return compare


def measuring(kind):
    return lambda kernels, block: kernels.measure(block, kind)


def sorting(span):
    def job(kernels, block):
        out = block.data.new_zeros(block.width + 2)
        kernels.window(block, span, out[1:-1])
        return out

    return job


def mixing(weights):
    def job(kernels, block):
        out = block.data.new_zeros(len(weights), block.width + 2)
        kernels.mixer(Mixing(weights, weights.sum(1)))(block, out[:, 1:-1])
        return out

    return job


def sketching(starts):
    def job(kernels, block):
        generator, device = np.random.default_rng(0), block.data.device
        places = generator.integers([SEGMENT, starts], size=(-(-block.width // SEGMENT), 2)) * [1, CELL_STEP]
        signs = generator.choice([-1.0, 1], 2 * SEGMENT)
        out = torch.ones(len(block.index), SEGMENT + starts * CELL_STEP, dtype=torch.float64, device=device)
        kernels.sketch(block, SketchMap(torch.tensor(signs).to(device), torch.tensor(places).to(device)), out)
        return out

    return job


def sample(n, d, dtype, centred=False, spoiled=False):
    """Some rows out of order. The row that is not among them, and what lies beside them, is NaN."""
    data, index = torch.full((n + 1, d + 16), torch.nan, dtype=dtype), np.random.default_rng(0).permutation(n)
    data[1:, :d] = torch.from_numpy(normal(n, d))
    origin = data[1, :d] / 2 if centred else None
    if spoiled:
        data[1, 0], data[2, d // 2], data[-1, d - 1] = np.nan, np.inf, -np.inf
    return Block(data[:, :d], index + 1, origin)


@every_dtype
@pytest.mark.parametrize(("kind", "centred"), [("norms", True), ("distances", False), ("products", True)])
def test_measure(both, dtype, kind, centred):
    both(measuring(kind), sample(1, 1, dtype, centred))
    both(measuring(kind), sample(4, 528, dtype, centred))
    both(measuring(kind), sample(5, 77, dtype, centred, spoiled=True))


@pytest.mark.parametrize("kind", ["norms", "distances", "products"])
def test_measure_in_several_groups_and_parts(both, kind):
    both(measuring(kind), sample(9, 100, torch.float32, spoiled=True))
    both(measuring(kind), sample(2, 4200, torch.bfloat16))


@every_dtype
@pytest.mark.parametrize(
    ("n", "span"),
    [
        (3, Window(1, 2)),
        (8, Window(3, 5)),
        (8, Window(3, 5, 6)),
        (7, Window(2, 5, 2)),
        (33, Window(9, 24)),
        (65, Window(32, 33)),
    ],
    ids=str,
)
def test_window(both, dtype, n, span):
    both(sorting(span), sample(n, 1100 if n < 10 else 50, dtype, spoiled=True))


@pytest.mark.parametrize("span", [Window(3, 4, 4), Window(2, 5, 5)], ids=str)
def test_of_two_equally_near_values_the_same_is_taken(both, span):
    both(sorting(span), Block.whole(torch.from_numpy(normal(7, 500)).round().float()))


@every_dtype
@pytest.mark.parametrize("centred", [False, True])
def test_mix(both, dtype, centred):
    weights = abs(normal(3, 7))
    weights[:, 2] = weights[1, :4] = 0
    both(mixing(weights), sample(7, 1100, dtype, centred, spoiled=True))


@every_dtype
def test_sketch(both, dtype):
    both(sketching(starts=3), sample(9, 1100, dtype, spoiled=True))


def test_sketch_in_several_parts(both):
    both(sketching(starts=2), sample(2, 30 * SEGMENT + 1, torch.float32))


def test_columns_that_are_not_adjacent(both):
    block = Block.whole(torch.from_numpy(normal(300, 3)).float().T)
    for job in (measuring("distances"), sorting(Window(1, 2)), mixing(np.ones((1, 3))), sketching(2)):
        both(job, block)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_huge_tiny_and_close_rows_keep_their_distances(both, dtype):
    limits = torch.finfo(dtype)
    data = torch.from_numpy(whole_numbers(6, 64))
    data[0], data[1] = limits.max, -limits.max
    data[2:4] *= limits.smallest_normal * limits.eps
    data[4:] = limits.max
    data[4:, 0] = torch.tensor([1, 1 + limits.eps])
    distances = both(measuring("distances"), Block.whole(data.to(dtype)), each=True)
    assert distances.isfinite().all()
    assert distances.all()
    assert distances[4, 5] == limits.eps**2


@every_dtype
def test_means_are_rounded_alike_at_both_ends_of_the_range(both, dtype):
    limits = torch.finfo(dtype)
    scales = torch.tensor([limits.max / 128, limits.smallest_normal * limits.eps, 1], dtype=torch.float64)
    block = Block.whole((torch.from_numpy(whole_numbers(6, 300)) * scales.repeat(100)).to(dtype))
    assert both(sorting(Window(1, 5)), block, each=True).isfinite().all()
    if dtype != torch.float64:
        assert both(mixing(np.array([[1.0, 1, 0, 1, 1, 0]])), block, each=True).isfinite().all()


def test_rows_more_than_two_to_the_32_values_apart(device, tmp_path):
    from gradward._core.aggregation.kernels import gpu

    pitch, values = 2**31 - 16, torch.from_numpy(normal(4, 48)).half()
    if device.type == "cuda":
        memory = torch.empty(3 * pitch + 48, dtype=torch.float16, device=device)
    else:  # A sparse file, of which only four pages are ever touched.
        memory = torch.from_numpy(np.memmap(tmp_path / "rows", np.float16, "w+", shape=3 * pitch + 48))
    block = Block.whole(memory.as_strided((4, 48), (pitch, 1)).copy_(values))
    for job in (measuring("distances"), sorting(Window(1, 3)), mixing(np.ones((1, 4))), sketching(2)):
        assert_close(job(gpu, block).cpu(), job(compiled, Block.whole(values)).double().numpy())


RULES = ["auto", "median", "trimmed_mean", "meamed", "phocas", "krum", "geometric_median", "nnm+trimmed_mean"]


@pytest.mark.parametrize("rule", RULES)
def test_rules_through_aggregate(device, rule, monkeypatch):
    rows = torch.from_numpy(whole_numbers(7, 200))
    rows[1], rows[3, 5] = rows[1] * 2.0**100, np.nan
    wanted = {dtype: aggregate(rows.to(dtype), rule, f=2) for dtype in (torch.float32, torch.bfloat16)}
    monkeypatch.setenv("GRADWARD_KERNELS", "triton")
    for dtype, vector in wanted.items():
        result = aggregate(rows.to(device, dtype), rule, f=2)
        assert (result.dtype, result.device.type) == (dtype, device.type)
        assert_close(result.cpu(), vector.double().numpy(), rule)


def test_rows_without_columns(device, monkeypatch):
    monkeypatch.setenv("GRADWARD_KERNELS", "triton")
    assert aggregate(torch.empty(3, 0, device=device), "median").shape == (0,)


def assert_guards_agree(choice, device, monkeypatch, steps, d):
    ours, theirs = Guard(5, seed=0), Guard(5, seed=0)
    for step, rows in enumerate(stream(5, steps, d)):
        rows[2] *= -100
        if step == 2:
            rows[4, 7] = np.inf
        wanted = theirs.step(rows)
        with monkeypatch.context() as patch:
            patch.setenv("GRADWARD_KERNELS", choice)
            result = ours.step(rows.to(device))
        assert result.excluded == wanted.excluded
        assert_close(result.update.cpu(), wanted.update.double().numpy())
    assert 2 in result.excluded
    assert ours.named.keys() == theirs.named.keys()
    trails = (guard.engine.detector.directions.slow for guard in (ours, theirs))
    torch.testing.assert_close(*trails, rtol=0, atol=1e-12)


def test_a_guard_decides_and_remembers_the_same(device, monkeypatch):
    assert_guards_agree("triton", device, monkeypatch, steps=4, d=400)


@needs_cuda
@pytest.mark.parametrize("choice", ["portable", "triton"])
def test_a_long_run_of_wide_rows_on_the_device(choice, monkeypatch):
    assert_guards_agree(choice, torch.device("cuda"), monkeypatch, steps=40, d=4_000_037)


@needs_cuda
@pytest.mark.parametrize("rule", RULES)
def test_the_same_bits_every_time(rule, monkeypatch):
    monkeypatch.setenv("GRADWARD_KERNELS", "triton")
    rows = torch.randn(11, 4_000_000, device="cuda")
    first = aggregate(rows, rule, f=2)
    assert all(torch.equal(aggregate(rows, rule, f=2), first) for _ in range(5))


def test_the_kernels_compile_for_a_real_card(tmp_path):
    pytest.importorskip("triton")
    options = [
        "--dtypes",
        "bfloat16",
        "--kernels",
        "phocas",
        "distances",
        "centred mix",
        "sketch",
        "summary",
        "scale",
    ]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    compiler = Forked("tests.core.aggregation.ahead_of_time", options, environment)
    try:
        found = [json.loads(line) for line in output_of(compiler).splitlines()]
    finally:
        compiler.kill()
    assert len(found) == 6
    for kernel in found:
        assert kernel["vector_loads"], kernel
        assert not any(kernel[fault] for fault in ("spilled_bytes", "atomics", "flushes_subnormals")), kernel


class TestChoice:
    def test_triton_is_no_default_for_rules(self, monkeypatch):
        monkeypatch.delenv("GRADWARD_KERNELS", raising=False)
        assert kernels.kernels_for(torch.device("cuda")) is portable
        assert kernels.kernels_for(torch.device("cpu")) is compiled

    def test_the_variable_chooses(self, interpreter, monkeypatch):
        for choice, wanted in (("portable", portable), ("triton", interpreter)):
            monkeypatch.setenv("GRADWARD_KERNELS", choice)
            assert kernels.kernels_for(torch.device("cpu")) is wanted

    def test_an_unknown_value(self, monkeypatch):
        monkeypatch.setenv("GRADWARD_KERNELS", "tritn")
        with pytest.raises(ConfigError, match=r"GRADWARD_KERNELS.*Did you mean 'triton'"):
            aggregate(torch.ones(3, 2))

    def test_triton_is_missing(self, monkeypatch):
        monkeypatch.setenv("GRADWARD_KERNELS", "triton")
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.delitem(sys.modules, "gradward._core.aggregation.kernels.gpu", raising=False)
        monkeypatch.delattr(kernels, "gpu", raising=False)
        with pytest.raises(ConfigError, match=r"pip install 'gradward\[triton\]'"):
            aggregate(torch.ones(3, 2))

    def test_rows_on_the_cpu_without_the_interpreter(self, interpreter, monkeypatch):
        monkeypatch.setenv("GRADWARD_KERNELS", "triton")
        monkeypatch.setattr(interpreter, "INTERPRETED", False)
        with pytest.raises(ConfigError, match="needs rows on a CUDA device"):
            aggregate(torch.ones(3, 2))
