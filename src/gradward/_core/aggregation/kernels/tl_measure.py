"""The Triton kernel that sums across columns: lengths, and distances or products of pairs of rows.

A program takes two groups of rows and every so-manyth tile of columns. Each of its threads keeps one
float64 sum for each pair, so threads meet only at the end. It writes to a square of its own, which
leaves the order of all additions fixed.
"""

import triton
import triton.language as tl

from gradward._core.aggregation.kernels.tl_values import read


@triton.jit
def measure(
    data: tl.tensor,
    pitch: tl.tensor,
    index: tl.tensor,
    width: tl.tensor,
    origin: tl.tensor,
    out: tl.tensor,
    groups: tl.tensor,
    KIND: tl.constexpr,
    SIDE: tl.constexpr,
    SEVERAL: tl.constexpr,
    THREADS: tl.constexpr,
    EACH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    # Either way a warp reads adjacent memory, and the second axis stays within one thread.
    if ALIGNED:
        tile = tl.arange(0, THREADS)[:, None] * EACH + tl.arange(0, EACH)[None, :]
    else:
        tile = tl.arange(0, THREADS)[:, None] + tl.arange(0, EACH)[None, :] * THREADS
    source, n, task = (data, pitch, index, width, origin, tile), groups * SIDE, tl.program_id(0)
    out += tl.program_id(1).to(tl.int64) * (n if KIND == "norms" else n * n)
    if KIND == "norms" or not SEVERAL:
        _pairs(source, out, n, task * SIDE, task * SIDE, KIND, SIDE, True)
    else:
        # Tasks on the same columns start together, so that all but the first can read from the cache.
        top, left = task // groups * SIDE, task % groups * SIDE
        if top == left:
            _pairs(source, out, n, top, left, KIND, SIDE, True)
        elif top > left:
            _pairs(source, out, n, top, left, KIND, SIDE, False)


@triton.jit
def _pairs(
    source: tl.tuple,
    out: tl.tensor,
    n: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    KIND: tl.constexpr,
    SIDE: tl.constexpr,
    SAME: tl.constexpr,
) -> None:
    """Rows from `top` on against those from `left` on. Of a group with itself, one triangle."""
    data, pitch, index, width, origin, tile = source
    uppers, lowers = _starts(data, pitch, index + top, SIDE), _starts(data, pitch, index + left, SIDE)
    count: tl.constexpr = SIDE if KIND == "norms" else SIDE * (SIDE + 1) // 2 if SAME else SIDE * SIDE
    sums = (tl.full((tile.shape[0],), 0, tl.float64),) * count
    first, stride = tl.program_id(1).to(tl.int64) * tile.numel, tl.num_programs(1) * tile.numel
    for start in range(first, width, stride):
        a = _deviations(uppers, origin, start + tile, width)
        b = a if SAME else _deviations(lowers, origin, start + tile, width)
        added: tl.tuple = ()
        for i in tl.static_range(SIDE):
            for j in tl.static_range(i if KIND == "norms" else 0, i + 1 if SAME else SIDE):
                running = sums[len(added)]
                for k in tl.static_range(tile.shape[1]):
                    if KIND == "distances" and (i != j or not SAME):
                        # Differences, not the Gram identity, which cancels when rows are close together.
                        gap = a[i][k] - b[j][k]
                        running += gap * gap
                    else:
                        running += a[i][k] * b[j][k]
                added += (running,)
        sums = added
    for i in tl.static_range(SIDE):
        if KIND == "norms":
            tl.store(out + top + i, tl.sum(sums[i]))
        else:
            for j in tl.static_range(i + 1 if SAME else SIDE):
                total = tl.sum(sums[(i * (i + 1) // 2 if SAME else i * SIDE) + j])
                tl.store(out + (top + i) * n + left + j, total)
                tl.store(out + (left + j) * n + top + i, total)


@triton.jit
def _starts(data: tl.tensor, pitch: tl.tensor, index: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    starts: tl.tuple = ()
    for row in tl.static_range(COUNT):
        starts += (data + tl.load(index + row) * pitch,)
    return starts


@triton.jit
def _deviations(starts: tl.tuple, origin: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tuple:
    inside = columns < width
    if origin is not None:
        centre = read(origin + columns, inside).to(tl.float64)
    rows: tl.tuple = ()
    for row in tl.static_range(len(starts)):
        values = read(starts[row] + columns, inside).to(tl.float64)
        rows += (_apart(values if origin is None else values - centre),)
    return rows


@triton.jit
def _apart(tile: tl.tensor) -> tl.tuple:
    """Each thread's two or four values, one by one. A chain of multiply-adds is cheaper than their sum."""
    if tile.shape[1] == 2:
        return tl.split(tile)
    else:
        even, odd = tl.split(tl.reshape(tile, (tile.shape[0], 2, 2)))
        a, c = tl.split(even)
        b, d = tl.split(odd)
        return a, b, c, d
