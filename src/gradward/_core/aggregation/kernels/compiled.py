"""The kernels for the CPU: lays out each job, and hands it to generated machine code.

How columns are split into tasks depends on the shape alone, so results do not change with the number
of threads.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gradward._core.aggregation.kernels import ir_bucket, ir_columns, ir_rows, jit, portable
from gradward._core.aggregation.kernels.block import Block, Measure, Mixing, SketchMap, Window, sparse_rows
from gradward._core.aggregation.kernels.bucket import CELLS, BucketMap, Spans, sum_type, tasks_of
from gradward._core.arrays import Floats, Indices

_NARROWEST = 64  # The most columns that any kernel reads at once.
_TASK_ELEMENTS = 1 << 16
_LONG_ROW = 1 << 15
_BUCKET_TASK = 1 << 17


def measure(block: Block, kind: Measure) -> torch.Tensor:
    block = _readable(block)
    n, size = len(block.index), ir_rows.side(jit.machine())
    padded = 0 if kind == "norms" else -(-n // size) * size
    # Each part has a square of its own, and together they stay a small share of the input.
    most = min(64, max(1, block.width * block.data.element_size() // (256 * max(padded, 1))))
    span = _round_up(max(-(-block.width // most), _TASK_ELEMENTS // n), ir_rows.TILE)
    parts = -(-block.width // span)
    stripes = max(1, min(-(-torch.get_num_threads() // parts), padded // 32))
    threads = _threads(parts * stripes)
    out, norms = np.zeros((parts, padded, padded)), np.zeros((parts, stripes, n))
    scratch = torch.zeros(threads, padded, ir_rows.PITCH, dtype=torch.float64, device="cpu")
    rows = _addresses(block)
    job = [parts * stripes, span, block.width, rows.ctypes.data, n, padded, stripes]
    job += [out.ctypes.data, norms.ctypes.data, scratch.data_ptr(), _origin_address(block)]
    # A kernel for each n is worth compiling only for long rows.
    few = n if kind != "norms" and n <= ir_rows.FEW and block.width >= _LONG_ROW else None
    _kernel(ir_rows.measure_source, block.data.dtype, _origin_type(block), kind, few).run(job, threads)
    with np.errstate(over="ignore", invalid="ignore"):
        lengths = norms[:, 0].sum(0)
        if kind == "norms":
            return torch.from_numpy(lengths)
        lower = (out[0] if parts == 1 else out.sum(0))[:n, :n]
        square = lower + lower.T
    np.fill_diagonal(square, lengths)
    return torch.from_numpy(square)


def mixer(mixing: Mixing) -> Callable[[Block, torch.Tensor], None]:
    has_base, tables = _tables(mixing)

    def mix(block: Block, out: torch.Tensor) -> None:
        block = _readable(block)
        target = _writable(out, block)
        fields = [target.data_ptr(), target.stride(0), len(target), *(table.ctypes.data for table in tables)]
        types = block.data.dtype, target.dtype, _origin_type(block)
        kernel = _kernel(ir_columns.mix_source, *types, mixing.overflow_safe, has_base)
        _run_columns(kernel, block, [*fields, _origin_address(block)], target, out)

    return mix


def mixed_window(mixing: Mixing, span: Window) -> Callable[[Block, torch.Tensor], None] | None:
    n = len(mixing.weights)
    if mixing.overflow_safe or n > ir_columns.UNROLLED_ROWS:
        return None
    has_base, tables = _tables(mixing)

    def run(block: Block, out: torch.Tensor) -> None:
        block = _readable(block)
        target = _writable(out, block)
        kernel = _kernel(ir_columns.mixed_window_source, block.data.dtype, target.dtype, n, span, has_base)
        fields = [target.data_ptr(), 0, n, *(table.ctypes.data for table in tables)]
        _run_columns(kernel, block, fields, target, out)

    return run


def _tables(mixing: Mixing) -> tuple[bool, tuple[Indices, Indices, Floats, Floats]]:
    weights = mixing.weights if mixing.overflow_safe else _from_common_sum(mixing.weights)
    return len(weights) > len(mixing.weights), (*sparse_rows(weights), mixing.divisors.astype(np.float64))


def _from_common_sum(weights: Floats) -> Floats:
    """The weights as corrections to one more line, that of the rows in most sums, where that saves work.

    A row in most sums cannot be a minority's outlier, so taking it out again cancels nothing of note.
    """
    if len(weights) < 4 or not np.isin(weights, (0, 1)).all():
        return weights
    common = (2 * weights.sum(0) > len(weights)).astype(np.float64)
    corrected = np.vstack([weights - common, common])
    return corrected if np.count_nonzero(corrected) < np.count_nonzero(weights) else weights


def window(block: Block, span: Window, out: torch.Tensor) -> None:
    block = _readable(block)
    n, target = len(block.index), _writable(out, block)
    kernel = _kernel(ir_columns.window_source, block.data.dtype, target.dtype, n, span)
    table = _network_table(n, span)
    _run_columns(kernel, block, [target.data_ptr(), table.ctypes.data], target, out)


def sketch(block: Block, sketch_map: SketchMap, out: torch.Tensor) -> None:
    block = _readable(block)
    rows = _addresses(block)
    job = [len(rows), 0, block.width, rows.ctypes.data, out.data_ptr(), out.stride(0)]
    job += [sketch_map.signs.data_ptr(), sketch_map.places.data_ptr()]
    _kernel(ir_rows.sketch_source, block.data.dtype).run(
        job, _threads(len(rows) * block.width // _TASK_ELEMENTS)
    )


def summarise(values: torch.Tensor, spans: Spans, bucket_map: BucketMap) -> torch.Tensor:
    if not reads_in_place(values):
        return portable.summarise(values, spans, bucket_map)
    tasks = tasks_of(spans, _BUCKET_TASK, values.device)
    count, summary = len(tasks.table), np.zeros(CELLS + 2 * len(spans.lengths))
    results = np.empty((count, CELLS + 2), np.float64 if values.itemsize == 8 else np.float32).ctypes
    job = [count, 0, spans.pitch, tasks.table.data_ptr(), values.data_ptr(), results.data]
    job += [bucket_map.signs.data_ptr(), *bucket_map.factors]
    _kernel(ir_bucket.summarise_source, values.dtype).run(job, _threads(len(values) // _BUCKET_TASK))
    job = [count, 0, len(spans.lengths), tasks.spans.data_ptr(), results.data, summary.ctypes.data]
    _kernel(ir_bucket.merge_source, sum_type(values.dtype)).run(job, 1)
    return torch.from_numpy(summary)


def scale(values: torch.Tensor, factor: torch.Tensor) -> None:
    if not factor:
        values.zero_()
    elif factor != 1:
        values.mul_(factor)


@functools.lru_cache(maxsize=512)
def _kernel(source: Callable[..., str], *variant: Any) -> jit.Kernel:
    return jit.compile_kernel(source(jit.machine(), *variant))


@functools.lru_cache(maxsize=64)
def _network_table(n: int, span: Window) -> Indices:
    return np.array(ir_columns.exchanges_for(n, span), dtype=np.int64)


def _run_columns(
    kernel: jit.Kernel, block: Block, fields: list[int], target: torch.Tensor, out: torch.Tensor
) -> None:
    rows = _addresses(block)
    span = _round_up(max(_TASK_ELEMENTS // len(rows), block.width // 256), _NARROWEST)
    tasks = -(-block.width // span)
    kernel.run([tasks, span, block.width, rows.ctypes.data, *fields], _threads(tasks))
    if target is not out:
        out.copy_(target[..., : out.shape[-1]])


def reads_in_place(data: torch.Tensor) -> bool:
    return data.stride(-1) == 1 and not data.is_neg() and _native(data.dtype)


def _native(dtype: torch.dtype) -> bool:
    return dtype != torch.float16 or jit.machine().converts_half


def _readable(block: Block) -> Block:
    """The block as kernels take it: adjacent columns, a type they can load, at least one full vector."""
    short = max(0, _NARROWEST - block.width)
    if not short and reads_in_place(block.data) and (block.origin is None or reads_in_place(block.origin)):
        return block

    def copy(data: torch.Tensor) -> torch.Tensor:
        shape = (*data.shape[:-1], block.width + short)
        dtype = data.dtype if _native(data.dtype) else torch.float32
        fresh = data.new_zeros(shape, dtype=dtype) if short else data.new_empty(shape, dtype=dtype)
        fresh[..., : block.width] = data
        return fresh

    return Block(copy(block.data), block.index, None if block.origin is None else copy(block.origin))


def _writable(out: torch.Tensor, block: Block) -> torch.Tensor:
    if out.shape[-1] == block.width and reads_in_place(out):
        return out
    return out.new_empty(
        (*out.shape[:-1], block.width), dtype=out.dtype if _native(out.dtype) else torch.float32
    )


def _addresses(block: Block) -> Indices:
    pitch = block.data.stride(0) * block.data.element_size()
    return block.data.data_ptr() + block.index.astype(np.int64) * pitch


def _origin_type(block: Block) -> torch.dtype | None:
    return None if block.origin is None else block.origin.dtype


def _origin_address(block: Block) -> int:
    return 0 if block.origin is None else block.origin.data_ptr()


def _threads(tasks: int) -> int:
    # The whole pool or none of it: OpenMP ends the threads that a smaller team leaves out.
    return torch.get_num_threads() if tasks > 1 else 1


def _round_up(value: int, multiple: int) -> int:
    return max(1, -(-value // multiple)) * multiple
