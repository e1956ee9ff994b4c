"""The kernels for CUDA devices: lays out each job, and hands it to Triton.

How columns are split among programs depends on shape and alignment alone, and no kernel adds
atomically, so the same input gives the same bits.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton

from gradward._core.aggregation.kernels import portable, triton_bucket, triton_kernels
from gradward._core.aggregation.kernels.block import (
    CELL_STEP,
    SEGMENT,
    Block,
    Measure,
    Mixing,
    SketchMap,
    Window,
    sparse_rows,
)
from gradward._core.aggregation.kernels.bucket import CELLS, BucketMap, Spans, sum_type, tasks_of
from gradward._core.aggregation.kernels.ir_columns import exchanges_for
from gradward._core.arrays import Indices, to_device

INTERPRETED = not isinstance(triton_kernels.mix, triton.JITFunction)
# More rows than this do not fit in a thread's registers, and are sorted by the portable kernel.
SORTED_ROWS = 64

_WARP, _THREADS = 32, 128
_GROUP = 8  # Rows whose 36 sums fit in a thread's registers. More rows go in pairs of half groups.
_PROGRAMS = 2048  # Several times what the largest cards run at once.
_LEAST_TILES = 4  # For each program, against the cost of writing its sums.
_SUMMARY_TILE, _LEAST_TASK, _LARGEST_TASK = 4, 1 << 14, 1 << 17  # In segments, and in values.


def measure(block: Block, kind: Measure) -> torch.Tensor:
    block, n = _readable(block), len(block.index)
    side = n if n <= _GROUP else _GROUP // 2
    groups, each = _count(n, side), 2 if block.data.dtype == torch.float64 else 4
    tasks, shape = (groups, (groups * side,)) if kind == "norms" else (groups**2, (groups * side,) * 2)
    parts = max(
        1, min(_PROGRAMS // groups, 4 * _PROGRAMS // tasks, block.width // (_LEAST_TILES * _THREADS * each))
    )
    sums = block.data.new_empty((parts, *shape), dtype=torch.float64)
    _launch(
        triton_kernels.measure,
        (tasks, parts),
        block,
        np.resize(block.index, groups * side),
        (block.origin, sums, groups),
        KIND=kind,
        SIDE=side,
        SEVERAL=groups > 1,
        THREADS=_THREADS,
        EACH=each,
        ALIGNED=not (block.data.data_ptr() % 16 or block.data.stride(0) % 16 or block.width % 16),
    )
    return sums.sum(0)[(slice(n),) * len(shape)]


def mixer(mixing: Mixing) -> Callable[[Block, torch.Tensor], None]:
    if mixing.overflow_safe:
        return portable.mixer(mixing)
    starts, sources, values = sparse_rows(mixing.weights)
    weights, tile = np.concatenate([values, mixing.divisors]), 8 * _THREADS

    def mix(block: Block, out: torch.Tensor) -> None:
        block = _readable(block)
        tables = to_device(starts, out.device), to_device(weights, out.device)
        fields = block.origin, out, out.stride(0), len(out), *tables
        _launch(
            triton_kernels.mix,
            (len(out) * _count(block.width, tile),),
            block,
            block.index[sources],
            fields,
            TILE=tile,
        )

    return mix


def window(block: Block, span: Window, out: torch.Tensor) -> None:
    n = len(block.index)
    if n > SORTED_ROWS:
        return portable.window(block, span, out)
    # A thread takes as many columns as one 16-byte load brings, or as 64 registers hold.
    size = block.data.element_size()
    tile = _THREADS * max(1, min(16 // size, 256 // (triton.next_power_of_2(n) * max(size, 4))))
    _launch(
        triton_kernels.window,
        (_count(block.width, tile),),
        _readable(block),
        block.index,
        (out,),
        N=n,
        NETWORK=exchanges_for(n, span),
        LOW=span.low,
        HIGH=span.high,
        NEAREST=span.nearest,
        TILE=tile,
    )


def mixed_window(mixing: Mixing, span: Window) -> Callable[[Block, torch.Tensor], None] | None:
    return None


def sketch(block: Block, sketch_map: SketchMap, out: torch.Tensor) -> None:
    n, cells = out.shape
    places, groups = (cells - SEGMENT) // CELL_STEP + 1, _count(n, _GROUP)
    rows = _count(n, groups)
    parts = max(1, min(_PROGRAMS // (places * groups), len(sketch_map.places) // (_LEAST_TILES * places)))
    firsts, order = sketch_map.places[:, 1].int().sort(stable=True)
    edges = torch.arange(0, (places + 1) * CELL_STEP, CELL_STEP, dtype=torch.int32, device=out.device)
    sums = out.new_zeros((parts, groups * rows, places, SEGMENT))
    _launch(
        triton_kernels.sketch,
        (places, parts, groups),
        _readable(block),
        np.resize(block.index, groups * rows),
        (sketch_map.signs, sketch_map.places, order, torch.searchsorted(firsts, edges), sums),
        threads=SEGMENT // 4,
        ROWS=rows,
        SEGMENT=SEGMENT,
    )
    overlapped = torch.nn.functional.fold(sums.sum(0)[:n].mT, (1, cells), (1, SEGMENT), stride=(1, CELL_STEP))
    out += overlapped.view(n, cells)


def summarise(values: torch.Tensor, spans: Spans, bucket_map: BucketMap) -> torch.Tensor:
    most = min(max(triton.next_power_of_2(len(values) // _PROGRAMS), _LEAST_TASK), _LARGEST_TASK)
    tasks = tasks_of(spans, most, values.device)
    results = values.new_empty((len(tasks.table), CELLS + 2), dtype=sum_type(values.dtype))
    aligned = not any(length % CELL_STEP for length in spans.lengths)
    fields = values, spans.pitch, tasks.table, bucket_map.signs, results, *bucket_map.factors
    with _place(values):
        triton_bucket.summarise[(len(results),)](
            *fields, TILE=_SUMMARY_TILE, ALIGNED=aligned, num_warps=_THREADS // _WARP
        )
    sizes, each = results.new_zeros((2, len(spans.lengths)), dtype=torch.float64), results[:, CELLS:].double()
    sizes[0].index_add_(0, tasks.spans, each[:, 0])
    sizes[1].scatter_reduce_(0, tasks.spans, each[:, 1], "amax")
    return torch.cat([results[:, :CELLS].sum(0).double(), sizes.view(-1)])


def scale(values: torch.Tensor, factor: torch.Tensor) -> None:
    with _place(values):
        triton_bucket.scale[(_PROGRAMS,)](values, len(values), factor, TILE=8 * _THREADS)


def reads_in_place(data: torch.Tensor) -> bool:
    # Rows of float64 and too many rows reach portable kernels, which copy what they are given.
    return _adjacent(data) and data.dtype != torch.float64 and len(data) <= SORTED_ROWS


def _launch(
    kernel: Any,
    grid: tuple[int, ...],
    block: Block,
    index: Indices,
    fields: tuple[Any, ...],
    threads: int = _THREADS,
    **constants: Any,
) -> None:
    data = block.data
    rows = to_device(index.astype(np.int64), data.device)
    options = {"num_warps": threads // _WARP, "enable_fp_fusion": True}
    with _place(data):
        kernel[grid](data, data.stride(0), rows, block.width, *fields, **constants, **options)


def _place(data: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are. Its interpreter computes in NumPy."""
    return np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(data.device)


def _adjacent(data: torch.Tensor) -> bool:
    return data.stride(-1) == 1 and not data.is_neg()


def _readable(block: Block) -> Block:
    def plain(data: torch.Tensor) -> torch.Tensor:
        return data if _adjacent(data) else data.resolve_neg().contiguous()

    return Block(plain(block.data), block.index, None if block.origin is None else plain(block.origin))


def _count(items: int, size: int) -> int:
    return -(-items // size)
