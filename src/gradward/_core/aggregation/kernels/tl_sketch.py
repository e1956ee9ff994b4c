"""The Triton kernel that folds each row into a short sketch. See `Folding`.

Adding segments to their cells as they come would take atomic additions, whose order changes the
result. Instead a program visits only segments that start at one cell, and sums them in registers.
"""

import triton
import triton.language as tl

from gradward._core.aggregation.kernels.tl_values import read


@triton.jit
def sketch(
    data: tl.tensor,
    pitch: tl.tensor,
    index: tl.tensor,
    width: tl.tensor,
    signs: tl.tensor,
    places: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    """The segments `order[bounds[k]:bounds[k + 1]]` start at place k.

    `out` has the shape (parts, rows, places, SEGMENT), and is zero where no segment starts.
    """
    place = tl.program_id(0)
    first, stop = tl.load(bounds + place) + tl.program_id(1), tl.load(bounds + place + 1)
    if first < stop:
        top, within = tl.program_id(2) * ROWS, tl.arange(0, SEGMENT)
        starts: tl.tuple = ()
        for row in tl.static_range(ROWS):
            starts += (data + tl.load(index + top + row) * pitch,)
        sums = (tl.full((SEGMENT,), 0, tl.float64),) * ROWS
        for entry in range(first, stop, tl.num_programs(1)):
            segment = tl.load(order + entry)
            columns, sign = (
                segment * SEGMENT + within,
                tl.load(signs + tl.load(places + 2 * segment) + within),
            )
            inside = columns < width
            added: tl.tuple = ()
            for row in tl.static_range(ROWS):
                added += (sums[row] + read(starts[row] + columns, inside).to(tl.float64) * sign,)
            sums = added
        line = tl.program_id(1).to(tl.int64) * tl.num_programs(2) * ROWS + top
        for row in tl.static_range(ROWS):
            tl.store(out + ((line + row) * tl.num_programs(0) + place) * SEGMENT + within, sums[row])
