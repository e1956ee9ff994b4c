"""The Triton kernel that sorts down each column. A thread keeps its columns whole, in registers."""

import triton
import triton.language as tl

from gradward._core.aggregation.kernels.tl_values import read, write


@triton.jit
def window(
    data: tl.tensor,
    pitch: tl.tensor,
    index: tl.tensor,
    width: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    NETWORK: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    NEAREST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = columns < width
    values: tl.tuple = ()
    for row in tl.static_range(N):
        values += (read(data + tl.load(index + row) * pitch + columns, inside),)
    # Minimum and maximum drop a NaN. Zero times a value is NaN unless the value is finite.
    poison = values[0] * 0.0
    for row in tl.static_range(1, N):
        poison += values[row] * 0.0
    for k in tl.static_range(len(NETWORK)):
        lesser = tl.minimum(values[NETWORK[k][0]], values[NETWORK[k][1]])
        greater = tl.maximum(values[NETWORK[k][0]], values[NETWORK[k][1]])
        values = (
            values[: NETWORK[k][0]]
            + (lesser,)
            + values[NETWORK[k][0] + 1 : NETWORK[k][1]]
            + (greater,)
            + values[NETWORK[k][1] + 1 :]
        )
    # The centre of `nearest` decides ties, so it has to be exactly rounded.
    answer = _mean(values[LOW:HIGH], NEAREST is not None or out.dtype.element_ty == tl.float64)
    if NEAREST is not None:
        answer = _mean(_nearest(values, answer, NEAREST), True)
    write(out + columns, answer + poison.to(tl.float64), inside)


@triton.jit
def _nearest(ordered: tl.tuple, centre: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """A run of the sorted values. Each slide swaps the run's lowest value for the one past its top."""
    run = ordered[:COUNT]
    for past in tl.static_range(COUNT, len(ordered)):
        slides = centre - run[0].to(tl.float64) > ordered[past].to(tl.float64) - centre
        run = run[1:] + (tl.where(slides, ordered[past], run[0]),)
    return run


@triton.jit
def _mean(values: tl.tuple, EXACT: tl.constexpr) -> tl.tensor:
    count = tl.full((), len(values), tl.float64)
    total = values[0].to(tl.float64)
    for k in tl.static_range(1, len(values)):
        total += values[k].to(tl.float64)
    mean = total / count if EXACT else total * (1.0 / count)
    if values[0].dtype == tl.float64:
        # No wider type hides an overflow of the sum, or a rounding out of the range of the values.
        divided, least, most = values[0] * (1.0 / count), values[0], values[0]
        for k in tl.static_range(1, len(values)):
            divided += values[k] * (1.0 / count)
            least, most = tl.minimum(least, values[k]), tl.maximum(most, values[k])
        mean = tl.maximum(tl.minimum(tl.where(mean - mean == 0, mean, divided), most), least)
    return mean
