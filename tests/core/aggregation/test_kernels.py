"""The compiled kernels equal the plain torch ones, on every instruction set and number of threads."""

import functools
import logging

import llvmlite.binding
import numpy as np
import pytest
import torch

from gradward._core.aggregation import kernels, rows
from gradward._core.aggregation.kernels import compiled, ir_columns, jit, portable
from gradward._core.aggregation.kernels.block import SEGMENT, Block, Mixing, SketchMap, Window
from gradward._core.aggregation.kernels.emitter import Machine
from tests.core.aggregation.samples import (
    DTYPES,
    EVERY,
    N,
    assert_close,
    expected,
    normal,
    ours,
    tolerance_left,
    whole_numbers,
)

TARGETS = {
    "avx512": (Machine(64, 32, converts_half=True), "x86-64", "+avx512f,+avx2,+fma,+f16c"),
    "avx2": (Machine(32, 16, converts_half=True), "x86-64", "+avx,+avx2,+fma,+f16c"),
    "sse2": (Machine(16, 16, converts_half=False), "x86-64", "+sse2"),
}


@pytest.fixture(scope="class", params=TARGETS)
def target(request):
    """Kernels of that shape, in those instructions where this processor has them, else in its own."""
    machine, name, features = TARGETS[request.param]
    native = set(features.split(",")) <= set(jit.processor()[1].split(","))
    halves = machine.converts_half and jit.machine().converts_half
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "machine", lambda: Machine(machine.vector_bytes, machine.registers, halves))
        if native:
            patch.setattr(jit, "processor", lambda: (name, features))
        patch.setattr(compiled, "_kernel", functools.cache(compiled._kernel.__wrapped__))
        yield


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def blocks(n, dtype, centred=False):
    """Some rows out of order, in widths on both sides of a vector and of a tile."""
    for d in (1, 63, 64, 65, 513, 1100):
        data = torch.from_numpy(normal(n + 2, d)).to(dtype)
        yield Block(data, np.random.default_rng(0).permutation(n + 2)[:n], data[0] / 2 if centred else None)


def spoiled(block):
    """The block with one value that is not finite in each of its first, middle and last columns."""
    data = block.data.clone()
    for row, column, value in ((0, 0, np.nan), (2, block.width // 2, np.inf), (-1, -1, -np.inf)):
        data[block.index[row], column] = value
    return Block(data, block.index, block.origin)


def assert_same(result, wanted):
    finite = wanted.isfinite()
    assert torch.equal(result.isfinite(), finite)
    assert_close(result[finite], wanted[finite].double().numpy())


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
class TestEqualToPortable:
    @pytest.mark.parametrize(("kind", "centred"), [("norms", True), ("distances", False), ("products", True)])
    def test_measure(self, dtype, kind, centred):
        for n in (3, 13, 40):
            for block in blocks(n, dtype, centred):
                for case in (block, spoiled(block)):
                    assert_same(compiled.measure(case, kind), portable.measure(case, kind))

    @pytest.mark.parametrize(("n", "kind", "centred"), [(4, "distances", False), (7, "products", True)])
    def test_measure_of_few_long_rows(self, dtype, n, kind, centred, monkeypatch):
        monkeypatch.setattr(compiled, "_LONG_ROW", 0)
        for block in blocks(n, dtype, centred):
            for case in (block, spoiled(block)):
                assert_same(compiled.measure(case, kind), portable.measure(case, kind))

    @pytest.mark.parametrize("span", [Window(2, 5), Window(3, 4, 5)])
    @pytest.mark.parametrize("gaps", [1, 5], ids=["from a common sum", "one by one"])
    def test_mix_and_window_in_one_pass(self, dtype, span, gaps):
        weights = np.array([np.roll(np.arange(7) >= gaps, shift) for shift in range(7)], dtype=np.float64)
        mixing = Mixing(weights, weights.sum(1))
        for block in blocks(7, dtype):
            # Whole numbers, so that both ways of summing agree on which of two values is nearer.
            block = Block((block.data * 8).round() * (7 - gaps), block.index)
            for case in (block, spoiled(block)):
                result, wanted = torch.zeros(2, block.width, dtype=dtype)
                mixed = torch.zeros(7, block.width, dtype=torch.float64)
                compiled.mixed_window(mixing, span)(case, result)
                portable.mixer(mixing)(case, mixed)
                portable.window(Block.whole(mixed), span, wanted)
                assert_same(result, wanted)

    @pytest.mark.parametrize(("overflow_safe", "centred"), [(False, False), (False, True), (True, False)])
    def test_mix(self, dtype, overflow_safe, centred):
        weights = abs(normal(3, 7))
        weights[:, 2] = 0
        mixing = Mixing(weights, weights.sum(1), overflow_safe)
        for block in blocks(7, dtype, centred):
            for case in (block, spoiled(block)):
                result, wanted = torch.zeros(2, 3, block.width, dtype=dtype)
                compiled.mixer(mixing)(case, result)
                portable.mixer(mixing)(case, wanted)
                assert_same(result, wanted)

    @pytest.mark.parametrize(
        ("n", "span"),
        [(6, Window(2, 4)), (7, Window(2, 5, 5)), (67, Window(9, 58)), (67, Window(33, 34, 20))],
        ids=str,
    )
    def test_window(self, dtype, n, span):
        for block in blocks(n, dtype):
            for case in (block, spoiled(block)):
                result, wanted = torch.zeros(2, block.width, dtype=dtype)
                compiled.window(case, span, result)
                portable.window(case, span, wanted)
                assert_same(result, wanted)

    def test_sketch(self, dtype):
        generator = np.random.default_rng(0)
        for block in blocks(7, dtype):
            places = generator.integers(SEGMENT, size=(-(-block.width // SEGMENT), 2))
            sketch_map = SketchMap(*map(torch.from_numpy, (generator.choice([-1.0, 1], 2 * SEGMENT), places)))
            for case in (block, spoiled(block)):
                result, wanted = torch.ones(2, 7, 2 * SEGMENT, dtype=torch.float64)
                compiled.sketch(case, sketch_map, result)
                portable.sketch(case, sketch_map, wanted)
                assert_same(result, wanted)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_kernels_keep_within_their_columns(dtype):
    for d in (1, 63, 64, 65, 100, 513):
        fenced, out = torch.full((2, N, d + 2), torch.nan, dtype=dtype)
        fenced[:, 1:-1] = 1
        block = Block.whole(fenced[:, 1:-1])
        compiled.window(block, Window(5, 6), out[0, 1:-1])
        compiled.mixer(Mixing(np.eye(N)[1:], np.ones(N - 1)))(block, out[1:, 1:-1])
        torch.testing.assert_close(out, fenced, equal_nan=True)
        assert torch.equal(compiled.measure(block, "distances"), torch.eye(N).double() * d)


@pytest.mark.parametrize("n", range(1, 15))
def test_pruned_networks_place_every_pattern_of_zeros_and_ones(n):
    # A network of exchanges that handles all of these handles all numbers.
    patterns = (np.arange(1 << n) >> np.arange(n)[:, None]) & 1
    ordered = np.sort(patterns, 0)
    for f in range((n + 1) // 2):
        values = patterns.copy()
        for a, b in ir_columns.sorting_network(n, f, n - f):
            values[a], values[b] = values[a] & values[b], values[a] | values[b]
        assert np.array_equal(values[f : n - f].sum(0), ordered[f : n - f].sum(0))


@pytest.mark.parametrize("rule", EVERY)
def test_every_rule_through_the_portable_kernels(rule, monkeypatch):
    monkeypatch.setattr(rows, "kernels_for", lambda device: portable)
    base = whole_numbers(N, 1600)
    wanted = expected(rule, base)
    for dtype, exponent in [*((dtype, 0) for dtype in DTYPES), (torch.float64, 1017), (torch.float64, -1000)]:
        result = ours(rule, torch.from_numpy(np.ldexp(base, exponent)).to(dtype), scale=2.0**exponent)
        assert_close(result, np.ldexp(wanted, exponent), rule)
    base[4, 9] = np.nan
    assert_close(ours(rule, base), expected(rule, np.delete(base, 4, 0), tolerance_left(rule, N - 1)), rule)


@pytest.mark.parametrize(("n", "d"), [(N, 20_011), (130, 700)])
@pytest.mark.parametrize("rule", [rule for rule in EVERY if rule != "caf"])
def test_the_same_bits_on_any_number_of_threads(rule, n, d, threads):
    # The weights of caf come from torch's eigensolver, which makes no such promise.
    data, results = normal(N if rule in ("mda", "smea") else n, d), []
    for count in (1, 2, 3):
        threads(count)
        results.append(ours(rule, data).tobytes())
    assert len(set(results)) == 1


@pytest.mark.parametrize("rule", ["median", "multi_krum", "geometric_median"])
def test_the_same_bits_without_the_openmp_pool(rule, threads, monkeypatch):
    data = normal(N, 50_021)
    threads(1)
    wanted = ours(rule, data)
    threads(3)
    monkeypatch.setattr(jit, "_openmp", lambda: None)
    assert np.array_equal(ours(rule, data), wanted)


def test_kernels_run_on_as_many_threads_as_torch(threads, monkeypatch):
    asked, run = [], jit.Kernel.run
    monkeypatch.setattr(jit.Kernel, "run", lambda *given: asked.append(given[2]) or run(*given))
    for count in (1, 3):
        threads(count)
        ours("krum", normal(N, 50_021).astype(np.float32))
        assert set(asked) == {count}
        asked.clear()


def test_a_system_that_forbids_compiling_is_told_of_the_slow_path(monkeypatch, caplog):
    def forbidden():
        raise OSError("no executable memory")

    monkeypatch.setattr(llvmlite.binding, "check_jit_execution", forbidden)
    with caplog.at_level(logging.WARNING, "gradward"):
        assert kernels._for_cpu.__wrapped__() is portable
    assert "no executable memory" in caplog.text
