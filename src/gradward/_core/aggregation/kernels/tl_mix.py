"""The Triton kernel that forms weighted sums of rows. A row that has no weight is never read."""

import triton
import triton.language as tl

from gradward._core.aggregation.kernels.tl_values import read, write


@triton.jit
def mix(
    data: tl.tensor,
    pitch: tl.tensor,
    index: tl.tensor,
    width: tl.tensor,
    origin: tl.tensor,
    out: tl.tensor,
    out_pitch: tl.tensor,
    outputs: tl.tensor,
    starts: tl.tensor,
    weights: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """`starts`, `index` and `weights` are a compressed sparse row matrix. The divisors follow the weights.

    The number of terms is not compiled in, since it changes whenever a worker is left out.
    """
    # The outputs of one tile start together, so that all but the first can read from the cache.
    task = tl.program_id(0)
    output, columns = (
        (task % outputs).to(tl.int64),
        (task // outputs).to(tl.int64) * TILE + tl.arange(0, TILE),
    )
    inside = columns < width
    if origin is not None:
        centre = read(origin + columns, inside).to(tl.float64)
    total = tl.full((TILE,), 0, tl.float64)
    for entry in range(tl.load(starts + output), tl.load(starts + output + 1)):
        values = read(data + tl.load(index + entry) * pitch + columns, inside).to(tl.float64)
        total += (values if origin is None else values - centre) * tl.load(weights + entry)
    total *= 1.0 / tl.load(weights + tl.load(starts + outputs) + output)
    write(out + output * out_pitch + columns, total if origin is None else total + centre, inside)
