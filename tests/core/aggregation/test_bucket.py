"""The kernels that summarise a rank's own bucket: each backend against the definition."""

import logging

import numpy as np
import pytest
import torch

from gradward._core.aggregation import kernels
from gradward._core.aggregation.kernels import compiled, portable
from gradward._core.aggregation.kernels.bucket import CELLS, BucketMap, Spans
from gradward._core.detection.own_summary import OwnSummary, tensor_sizes
from tests.core.aggregation.samples import DTYPES
from tests.devices import CPU, needs_cuda
from tests.syncs import CUDA, PretendedDevice

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
BACKENDS = [
    "compiled",
    "portable",
    "interpreter",
    *(pytest.param(each, marks=needs_cuda) for each in ("triton", "cuda")),
]


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The kernels, and their device."""
    if request.param == "triton":
        from gradward._core.aggregation.kernels import gpu

        return gpu, CUDA
    if request.param == "interpreter":
        return request.getfixturevalue("interpreter"), CPU
    return {"compiled": (compiled, CPU), "portable": (portable, CPU), "cuda": (portable, CUDA)}[request.param]


@pytest.fixture
def summarise(backend):
    module, device = backend
    return lambda values, spans: module.summarise(
        values.to(device), spans, BucketMap.drawn(b"key", device)
    ).cpu()


def defined(values, spans):
    bucket_map, sketch, sizes = BucketMap.drawn(b"key", CPU), np.zeros(CELLS), []
    for span, part in enumerate(values.double().view(spans.rows, -1).split(spans.lengths, 1)):
        segments = [segment.numpy() for row in part if len(row) for segment in row.split(CELLS)]
        places = bucket_map.places(spans.first_segment(span) + torch.arange(len(segments)))
        for segment, sign, cell in zip(segments, *(8 * each.numpy() for each in places), strict=True):
            sketch[(cell + np.arange(len(segment))) % CELLS] += (
                segment * bucket_map.signs.numpy()[sign:][: len(segment)]
            )
        sizes.append([part.square().sum(), part.abs().max() if part.numel() else 0])
    return torch.tensor([*sketch, *np.array(sizes, dtype=float).T.flatten()])


def normal(spans, dtype=torch.float32, seed=0):
    return torch.randn(spans.rows * spans.pitch, generator=torch.Generator().manual_seed(seed)).to(dtype)


@every_dtype
@pytest.mark.parametrize(
    "spans", [Spans((4, 0, 9, 2), (1300, 0, 1, 512)), Spans((1, 0), (520, 8), 3), Spans((7,), (9,), 1, 5)]
)
def test_it_is_as_defined(summarise, spans, dtype):
    values = normal(spans, dtype)
    torch.testing.assert_close(summarise(values, spans), defined(values, spans), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("spans", [Spans((0, 1), (300_001, 7), 2), Spans((0, 1), (700, 3), 600)])
def test_many_tasks_and_pieces(summarise, backend, spans):
    if getattr(backend[0], "INTERPRETED", False):  # Its tasks are smaller, and it is slow.
        spans = Spans(spans.tensors, (min(spans.lengths[0], 17_001), 7), min(spans.rows, 30))
    values = normal(spans)
    torch.testing.assert_close(summarise(values, spans), defined(values, spans), rtol=1e-5, atol=1e-3)


@every_dtype
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_shows_in_its_own_tensor(summarise, dtype, bad):
    spans = Spans((0, 1, 2), (515, 3, 600))
    for place, tensor in (0, 0), (514, 0), (515, 1), (1117, 2):
        values = normal(spans, dtype)
        values[place] = bad
        sizes = tensor_sizes(summarise(values, spans)[CELLS:]).view(2, 3)
        assert sizes.isposinf().tolist() == [[at == tensor for at in range(3)]] * 2
        assert not sizes.isnan().any()


@every_dtype
def test_extreme_values_are_neither_infinite_nor_zero(summarise, dtype):
    limits = torch.finfo(dtype)
    values = torch.tensor([-limits.max, 1, limits.tiny, 0, 0, 0], dtype=dtype)
    sizes = tensor_sizes(summarise(values, Spans((0, 1, 2), (2, 2, 2)))[CELLS:])
    torch.testing.assert_close(
        sizes, torch.tensor([limits.max, limits.tiny, 0] * 2, dtype=torch.float64), atol=0, rtol=1e-6
    )


def test_sketches_add_up_however_the_tensors_are_grouped(summarise):
    whole = Spans((0, 1), (700, 1100), 3)
    rows, sketch = normal(whole).view(3, -1), lambda *given: summarise(*given)[:CELLS]
    by_row = sum(sketch(row, Spans((0, 1), (700, 1100), 1, at)) for at, row in enumerate(rows))
    swapped = sketch(rows.roll(1100, 1).flatten(), Spans((1, 0), (1100, 700), 3))
    torch.testing.assert_close([by_row, swapped], [sketch(rows.flatten(), whole)] * 2, rtol=0, atol=1e-4)


@pytest.mark.parametrize("shape", [(2048, 512), (512, 2048), (1500, 700)])
@pytest.mark.parametrize(("power", "error"), [(1, 0.15), (3, 0.4)])
def test_the_sketch_keeps_the_length_of_a_gradient_of_rank_one(shape, power, error):
    """Its rows are parallel. With the higher power a few columns hold it all, and fill fewer cells."""
    generator = torch.Generator().manual_seed(0)
    values = torch.outer(torch.ones(shape[0]), torch.randn(shape[1], generator=generator) ** power).flatten()
    maps = (BucketMap.drawn(bytes([key]), CPU) for key in range(30))
    sketches = torch.stack(
        [compiled.summarise(values, Spans((0,), (len(values),)), each)[:CELLS] for each in maps]
    )
    assert (sketches.norm(dim=1) / values.norm() - 1).abs().max() < error


@every_dtype
def test_scaling(backend, dtype, monkeypatch):
    module, device = backend
    monkeypatch.setattr(module, "_PROGRAMS", 2, raising=False)
    values = normal(Spans((0,), (2500,)), dtype)
    values[7] = np.nan
    for factor, wanted in (1, values), (0, torch.zeros_like(values)), (1.5, values * 1.5):
        module.scale(
            scaled := values.to(device, copy=True), torch.tensor(factor, dtype=torch.float64, device=device)
        )
        torch.testing.assert_close(scaled.cpu(), wanted, rtol=0, atol=0, equal_nan=True)


def test_watched_values_are_found_in_a_sharded_buffer():
    first, second = torch.arange(7.0), 100 + torch.arange(4.0)
    padded = torch.cat([torch.cat([each, torch.zeros(2)]).view(3, -1) for each in (second, first)], 1)
    watched = np.full(256, -1)
    watched[[3, 5, 200]] = 6, 10, 0
    summary = OwnSummary(b"", [7, 4], watched, CPU)
    summary.add(padded.flatten() / 4, Spans((1, 0), (2, 3), 3), 4)
    assert summary.line[-256:][[3, 5, 200, 0]].tolist() == [6, 103, 0, 0]
    assert tensor_sizes(summary.line[CELLS:-256]).tolist() == pytest.approx(
        [float(first.norm()), float(second.norm()), 6, 103]
    )


def test_the_portable_kernel_makes_no_float64_copy_and_never_waits():
    spans, made = Spans((0, 1), (100_000, 9)), []

    class Sizes(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            made.extend([result.numel()] if getattr(result, "dtype", None) == torch.float64 else [])
            return result

    with Sizes():
        portable.summarise(normal(spans), spans, BucketMap.drawn(b"", CPU))
    assert 0 < max(made) <= 64 * CELLS
    with PretendedDevice() as device:
        portable.summarise(device.holding(normal(spans)), spans, BucketMap.drawn(b"", CUDA))
    assert not device.waits


def test_triton_is_tried_out_before_it_is_the_default(interpreter, monkeypatch, caplog):
    tried = kernels._tried_triton.__wrapped__
    monkeypatch.setattr(interpreter, "_PROGRAMS", 2)
    assert tried(CPU) is interpreter
    monkeypatch.setattr(interpreter, "scale", lambda *_: None)
    with caplog.at_level(logging.WARNING, "gradward"):
        assert tried(CPU) is portable
    assert "cannot run its Triton kernels" in caplog.text


@needs_cuda
def test_triton_is_the_default_on_a_real_card(monkeypatch):
    monkeypatch.delenv("GRADWARD_KERNELS", raising=False)
    assert kernels.bucket_kernels_for(CUDA) is not portable
