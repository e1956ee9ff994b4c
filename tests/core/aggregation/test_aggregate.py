"""Tensors and arrays in any layout are read as they are, and the result comes back in kind."""

import numpy as np
import pytest
import torch

from gradward import aggregate
from tests.core.aggregation.samples import (
    DTYPES,
    EVERY,
    N,
    assert_close,
    expected,
    normal,
    ours,
    tolerance_left,
)

# Nothing here opens a resource, so such a warning is about what another test left.
pytestmark = pytest.mark.filterwarnings("error", "default::ResourceWarning")
D = 1700


def read_only(rows):
    rows.flags.writeable = False
    return rows


def misaligned(rows):
    return np.frombuffer(b"\0" + rows.tobytes(), rows.dtype, offset=1).reshape(rows.shape)


def field_of_records(rows):
    records = np.zeros(rows.shape, dtype=[("value", rows.dtype), ("flag", np.uint8)])
    records["value"] = rows
    return records["value"]


TENSOR_VIEWS = {
    "transposed": lambda big: big[:N, :D].T.contiguous().T,
    "stepped rows": lambda big: big[::2, :D],
    "stepped columns": lambda big: big[:N, ::2],
    "offset": lambda big: big[3 : 3 + N, 5 : 5 + D],
    "expanded rows": lambda big: big[0, :D].expand(N, D),
    "expanded columns": lambda big: big[:N, :1].expand(N, D),
    "overlapping": lambda big: big[0].unfold(0, D, 7)[:N],
    "lazily negated": lambda big: big[:N, :D]._neg_view(),
}
ARRAY_VIEWS = {
    "column major": lambda big: np.asfortranarray(big[:N, :D]),
    "stepped": lambda big: big[::2, ::2],
    "reversed rows": lambda big: big[::-2, :D],
    "reversed columns": lambda big: big[:N, ::-2],
    "reversed both": lambda big: big[::-2, ::-2],
    "broadcast": lambda big: np.broadcast_to(big[0, :D], (N, D)),
    "read only": lambda big: read_only(big[:N, :D]),
    "swapped bytes": lambda big: big[:N, :D].astype(big.dtype.newbyteorder()),
    "misaligned": lambda big: misaligned(big[:N, :D]),
    "field of records": lambda big: field_of_records(big[:N, :D]),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("view", TENSOR_VIEWS)
def test_tensor_strides(view, dtype):
    rows = TENSOR_VIEWS[view](torch.from_numpy(normal(2 * N, 2 * D)).to(dtype))
    packed = torch.empty(N, D, dtype=dtype).copy_(rows)
    for rule in EVERY:
        assert_close(ours(rule, rows), ours(rule, packed).double().numpy(), rule)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize("view", ARRAY_VIEWS)
def test_array_strides(view, dtype):
    rows = ARRAY_VIEWS[view](normal(2 * N, 2 * D).astype(dtype))
    packed = torch.from_numpy(np.array(rows, dtype=dtype, order="C"))
    for rule in EVERY:
        result = ours(rule, rows)
        assert (type(result), result.dtype, result.flags.writeable) == (np.ndarray, rows.dtype, True)
        assert_close(result.astype(dtype), ours(rule, packed).double().numpy(), rule)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("container", [list, tuple])
def test_a_sequence_of_rows(container, convert):
    rows = normal(N, 9)
    result = aggregate(container(map(convert, rows)), "median")
    assert type(result) is type(convert(rows))
    assert_close(result, expected("median", rows))


def test_a_mapped_file(tmp_path):
    np.save(tmp_path / "rows.npy", rows := normal(N, 100))
    assert_close(ours("krum", np.load(tmp_path / "rows.npy", mmap_mode="r")), expected("krum", rows))


@pytest.mark.parametrize("rule", EVERY)
def test_torch_settings_do_not_reach_the_result(rule):
    rows = torch.from_numpy(normal(N, 100)).float()
    wanted = ours(rule, rows)
    tracked = ours(rule, torch.nn.Parameter(rows))
    assert not tracked.requires_grad
    assert torch.equal(tracked, wanted)
    for setting in (torch.inference_mode(), torch.autocast("cpu"), torch.device("meta")):
        with setting:
            result = ours(rule, rows)
        assert torch.equal(result, wanted)


@pytest.mark.parametrize("rule", EVERY)
def test_numpy_error_settings_do_not_reach_the_result(rule):
    rows = normal(N, 20) * 1e-300
    rows[3], rows[4, 0] = 1e308, np.inf
    wanted = ours(rule, rows, f := tolerance_left(rule, N - 1))
    with np.errstate(all="raise"):
        assert np.array_equal(ours(rule, rows, f), wanted)


def test_the_reference_may_be_of_another_kind_and_dtype():
    rows, reference = normal(N, 9), torch.arange(9, dtype=torch.bfloat16, requires_grad=True)
    wanted = aggregate(rows, "fltrust", reference=np.arange(9.0))
    assert np.array_equal(aggregate(rows, "fltrust", reference=reference), wanted)
