"""The Triton source of the kernels that run on a rank's own bucket. `bucket` says what they compute."""

import triton
import triton.language as tl

from gradward._core.aggregation.kernels import block, bucket
from gradward._core.aggregation.kernels.triton_kernels import read, write

CELLS, STEP = tl.constexpr(bucket.CELLS), tl.constexpr(block.CELL_STEP)
SHIFTS, SHIFT_BITS = tl.constexpr(1 << bucket.SHIFT_BITS), tl.constexpr(bucket.SHIFT_BITS)
UNUSED_BITS = tl.constexpr(32 - bucket.SIGN_BITS - bucket.SHIFT_BITS)
TASK_FIELDS = tl.constexpr(bucket.TASK_FIELDS)


@triton.jit(do_not_specialize=["a", "b", "c", "d"])
def summarise(
    values: tl.tensor,
    pitch: tl.tensor,
    tasks: tl.tensor,
    signs: tl.tensor,
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    d: tl.tensor,
    TILE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """A program is one task, and takes `TILE` segments at a time.

    It rotates them as it reads, so that each thread keeps its own cells in registers, and nothing is atomic.
    `ALIGNED` says that every tensor's length is a multiple of `STEP`, which allows loads of 16 bytes.
    """
    task = tasks + tl.program_id(0) * TASK_FIELDS
    start, length, first = tl.load(task), tl.load(task + 1).to(tl.int32), tl.load(task + 3).to(tl.uint32)
    if ALIGNED:
        start, length, pitch = start // STEP * STEP, length // STEP * STEP, pitch // STEP * STEP
    per_row = (length + CELLS - 1) // CELLS
    count, cells = tl.load(task + 2).to(tl.int32) * per_row, tl.arange(0, CELLS)
    sketch = tl.full((TILE, CELLS), 0, out.dtype.element_ty)
    squares, largest = sketch, sketch
    for done in range(0, count, TILE):
        segments = done + tl.arange(0, TILE)
        mixed = (first + segments.to(tl.uint32)) * a.to(tl.uint32) + b.to(tl.uint32)
        mixed = (mixed ^ (mixed >> 16)) * c.to(tl.uint32)
        mixed = (((mixed ^ (mixed >> 15)) * d.to(tl.uint32)) >> UNUSED_BITS).to(tl.int32)
        shifts = mixed % SHIFTS * STEP
        within = (cells[None, :] + CELLS - shifts[:, None]) % CELLS
        within = tl.max_contiguous(tl.multiple_of(within, [1, STEP]), [1, STEP])
        columns = (segments % per_row * CELLS)[:, None] + within
        rows = values + start + (segments // per_row).to(tl.int64) * pitch
        tile = read(rows[:, None] + columns, (segments < count)[:, None] & (columns < length))
        sketch += tile * tl.load(signs + ((mixed >> SHIFT_BITS) * STEP)[:, None] + within)
        squares += tile * tile
        largest = tl.maximum(largest, tl.where(tile == tile, tl.abs(tile), float("inf")))
    out += tl.program_id(0).to(tl.int64) * (CELLS + 2)
    tl.store(out + cells, tl.sum(sketch, 0))
    tl.store(out + CELLS, tl.sum(squares))
    tl.store(out + CELLS + 1, tl.max(largest))


@triton.jit
def scale(values: tl.tensor, count: tl.tensor, factor: tl.tensor, TILE: tl.constexpr) -> None:
    """With a factor of 1, as in a healthy step, it touches no value."""
    by = tl.load(factor)
    if by != 1:
        for start in range(tl.program_id(0).to(tl.int64) * TILE, count, tl.num_programs(0) * TILE):
            places = start + tl.arange(0, TILE)
            scaled = read(values + places, places < count).to(tl.float64) * by
            write(values + places, tl.where(by == 0, 0.0, scaled), places < count)
