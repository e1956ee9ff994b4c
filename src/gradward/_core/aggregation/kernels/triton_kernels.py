"""The Triton source of the GPU kernels that rules are made of. `gpu` launches them."""

import triton
import triton.language as tl


@triton.jit
def read(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The values as float32, or as float64 if they are stored so. Those not `inside` are zero."""
    values = tl.load(pointers, mask=inside, other=0.0)
    if values.dtype == tl.bfloat16:
        # By bits, because the interpreter's conversion loses subnormal numbers.
        values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif values.dtype == tl.float16:
        values = values.to(tl.float32)
    return values


@triton.jit
def write(pointers: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    """Store float64 `values`. The 16-bit types are reached by way of float32, as torch does it."""
    if pointers.dtype.element_ty != tl.float64:
        values = values.to(tl.float32)
    if pointers.dtype.element_ty == tl.bfloat16:
        # By bits, because the interpreter's conversion does not round to the nearest even.
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        values = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(pointers, values, mask=inside)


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
    """Sums across columns: lengths, and distances or products of pairs of rows.

    A program takes two groups of rows and every k-th tile of columns. Each of its threads keeps one
    float64 sum for each pair, so threads meet only at the end. It writes to a square of its own, which leaves
    the order of all additions fixed.
    """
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
    """Forms weighted sums of rows. A row that has no weight is never read.

    `starts`, `index` and `weights` are a compressed sparse row matrix. The divisors follow the weights. The
    number of terms is not compiled in, since it changes whenever a worker is left out.
    """
    # The outputs of one tile start together, so that all but the first can read from the cache.
    task = tl.program_id(0)
    output = (task % outputs).to(tl.int64)
    columns = (task // outputs).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = columns < width
    if origin is not None:
        centre = read(origin + columns, inside).to(tl.float64)
    total = tl.full((TILE,), 0, tl.float64)
    for entry in range(tl.load(starts + output), tl.load(starts + output + 1)):
        values = read(data + tl.load(index + entry) * pitch + columns, inside).to(tl.float64)
        total += (values if origin is None else values - centre) * tl.load(weights + entry)
    total *= 1.0 / tl.load(weights + tl.load(starts + outputs) + output)
    write(out + output * out_pitch + columns, total if origin is None else total + centre, inside)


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
    """Sorts down each column. A thread keeps its columns whole, in registers."""
    columns = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = columns < width
    values: tl.tuple = ()
    for row in tl.static_range(N):
        values += (read(data + tl.load(index + row) * pitch + columns, inside),)
    # Minimum and maximum drop a NaN. Zero times a value is NaN unless the value is finite.
    nan_probe = values[0] * 0.0
    for row in tl.static_range(1, N):
        nan_probe += values[row] * 0.0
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
    write(out + columns, answer + nan_probe.to(tl.float64), inside)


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
    """Folds each row into a short sketch. See `SketchMap`.

    Adding segments to their cells as they come would take atomic additions, whose order changes the result.
    Instead a program visits only segments that start at one cell, and sums them in registers.

    The segments `order[bounds[k]:bounds[k + 1]]` start at place k. `out` has the shape (parts, rows, places,
    SEGMENT), and is zero where no segment starts.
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
            columns = segment * SEGMENT + within
            sign = tl.load(signs + tl.load(places + 2 * segment) + within)
            inside = columns < width
            added: tl.tuple = ()
            for row in tl.static_range(ROWS):
                added += (sums[row] + read(starts[row] + columns, inside).to(tl.float64) * sign,)
            sums = added
        line = tl.program_id(1).to(tl.int64) * tl.num_programs(2) * ROWS + top
        for row in tl.static_range(ROWS):
            tl.store(out + ((line + row) * tl.num_programs(0) + place) * SEGMENT + within, sums[row])
