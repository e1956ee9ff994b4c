"""The LLVM IR of the CPU kernels that reduce each column: weighted sums and order statistics."""

import functools
from collections.abc import Callable, Iterator

import torch

from gradward._core.aggregation.kernels.block import Window
from gradward._core.aggregation.kernels.emitter import Accumulator, Average, Emitter, Machine, Operand

# The weights are a compressed sparse row matrix. If it is `has_base`, it has one more line than there are
# outputs, the last, whose sum every output starts from.
_WEIGHT_FIELDS = ("outputs", "starts", "sources", "weights", "divisors")
_MIX_FIELDS = ("out", "out_stride", *_WEIGHT_FIELDS, "origin")
UNROLL = 8
_MIX_PREFETCH_BYTES = 512
_WINDOW_FIELDS = ("out", "network")
# Up to this many rows the network is written out, to run in registers. Beyond it that takes too long
# to compile, and a loop reads the network from a table.
UNROLLED_ROWS = 64
_LOOP_BYTES = 256
_WINDOW_PREFETCH_BYTES = 256


def mix_source(
    machine: Machine,
    stored: torch.dtype,
    result: torch.dtype,
    origin: torch.dtype | None,
    overflow_safe: bool,
    has_base: bool,
) -> str:
    """Forms weighted sums of rows. A row that has no weight in any sum is never read."""
    code = Emitter(machine.vector_bytes // 8, _MIX_FIELDS)
    unroll = 2 if overflow_safe else UNROLL
    out, origins = code.pointer(code.job["out"]), code.pointer(code.job["origin"])
    with code.tasks() as task, code.loop(*code.columns_of(task), unroll * code.lanes) as wanted:
        first = code.inside(wanted, unroll * code.lanes)
        columns = [code.integer("add", first, k * code.lanes) for k in range(unroll)]
        centres = [code.load(origin, origins, column) for column in columns] if origin else []
        for output, values in _weighted_sums(code, stored, columns, centres, overflow_safe, has_base):
            target = code.element(result, out, code.integer("mul", output, code.job["out_stride"]))
            for k, value in enumerate(values):
                code.store(
                    result, code.op("fadd", value, centres[k]) if origin else value, target, columns[k]
                )
    return code.source()


def _weighted_sums(
    code: Emitter,
    stored: torch.dtype,
    columns: list[str],
    centres: list[str],
    overflow_safe: bool,
    has_base: bool,
) -> Iterator[tuple[str, list[str]]]:
    """A loop over the outputs. Yields once, inside it, the output's number and its values at `columns`."""
    starts, sources, weights, divisors = (code.pointer(code.job[name]) for name in _WEIGHT_FIELDS[1:])

    def add_up(line: Operand, averages: list[Average], prefetch: bool) -> list[str]:
        stop = code.read("i64", starts, code.integer("add", line, 1))
        with code.loop(code.read("i64", starts, line), stop) as entry:
            row = code.row(code.read("i64", sources, entry))
            weight = code.splat(code.read("double", weights, entry))
            for ahead in range(0, len(columns) * code.lanes * stored.itemsize if prefetch else 0, 64):
                code.prefetch(code.element(stored, row, columns[0]), _MIX_PREFETCH_BYTES + ahead)
            for k, column in enumerate(columns):
                value = code.load(stored, row, column)
                averages[k].add(code.op("fsub", value, centres[k]) if centres else value, weight)
        return [average.result() for average in averages]

    bases = ["zeroinitializer"] * len(columns)
    if has_base:
        bases = add_up(
            code.job["outputs"], [Average(code, "1.0", overflow_safe) for _ in columns], prefetch=True
        )
    with code.loop(0, code.job["outputs"]) as output:
        divisor = code.read("double", divisors, output)
        yield (
            output,
            add_up(output, [Average(code, divisor, overflow_safe, base) for base in bases], not has_base),
        )


@functools.lru_cache(maxsize=64)
def sorting_network(n: int, low: int, high: int) -> tuple[tuple[int, int], ...]:
    """Exchanges that bring the values of rank `low` to `high - 1` to those places, in any order.

    This is Batcher's merge exchange, less the exchanges that cannot affect that outcome.
    """
    exchanges: list[tuple[int, int]] = []
    top = 1 << max((n - 1).bit_length() - 1, 0)
    bit = top
    while bit:
        reach, match, gap = top, 0, bit
        while gap > 0:
            exchanges += [(i, i + gap) for i in range(n - gap) if i & bit == match]
            reach, match, gap = reach // 2, bit, reach - bit
        bit //= 2
    if (low, high) == (0, n):
        return tuple(exchanges)
    zone = [(i >= low) + (i >= high) for i in range(n)]
    touched: set[int] = set()
    kept = []
    for a, b in reversed(exchanges):
        if zone[a] != zone[b] or a in touched or b in touched:
            touched.update((a, b))
            kept.append((a, b))
    return tuple(reversed(kept))


def exchanges_for(n: int, span: Window) -> tuple[tuple[int, int], ...]:
    return sorting_network(n, span.low, span.high) if span.nearest is None else sorting_network(n, 0, n)


def window_source(machine: Machine, stored: torch.dtype, result: torch.dtype, n: int, span: Window) -> str:
    """Sorts down each column and averages a `Window` of it, with one column in each vector lane."""
    kind = "double" if stored == torch.float64 else "float"
    # With fewer vectors at once, each exchange of the table stalls on the stores of the one before.
    size = machine.vector_bytes if n <= UNROLLED_ROWS else _LOOP_BYTES
    code = Emitter(size // (8 if kind == "double" else 4), _WINDOW_FIELDS)
    with code.tasks() as task, code.loop(*code.columns_of(task), code.lanes) as wanted:
        column = code.inside(wanted, code.lanes)

        def load(number: Operand) -> str:
            row = code.row(number)
            for line in range(0, code.lanes * stored.itemsize, 64):
                code.prefetch(code.element(stored, row, column), _WINDOW_PREFETCH_BYTES + line)
            return code.load(stored, row, column, kind)

        code.store(result, _window(code, load, kind, result, n, span), code.pointer(code.job["out"]), column)
    return code.source()


def mixed_window_source(
    machine: Machine, stored: torch.dtype, result: torch.dtype, n: int, span: Window, has_base: bool
) -> str:
    """The window over `n` weighted sums of the rows, which then never leave the first-level cache."""
    code = Emitter(machine.vector_bytes // 8, (*_WINDOW_FIELDS, *_WEIGHT_FIELDS))
    width = UNROLL * code.lanes
    tile = code.variable("double", n * width)
    with code.tasks() as task, code.loop(*code.columns_of(task), width) as wanted:
        first = code.inside(wanted, width)
        columns = [code.integer("add", first, offset) for offset in range(0, width, code.lanes)]
        for output, values in _weighted_sums(code, stored, columns, [], False, has_base):
            line = code.at("double", tile, code.integer("mul", output, width))
            for k, value in enumerate(values):
                code.store(torch.float64, value, line, k * code.lanes)
        with code.loop(0, width, code.lanes) as offset:
            top = code.at("double", tile, offset)

            def load(number: Operand) -> str:
                return code.load(torch.float64, top, code.integer("mul", number, width))

            answer = _window(code, load, "double", result, n, span)
            code.store(result, answer, code.pointer(code.job["out"]), code.integer("add", first, offset))
    return code.source()


def _window(
    code: Emitter, load: Callable[[Operand], str], kind: str, result: torch.dtype, n: int, span: Window
) -> str:
    unrolled = n <= UNROLLED_ROWS
    vector = code.vector(kind)
    values = code.variable(vector, n)

    def repeat(start: int, stop: int, body: Callable[[Operand], None]) -> None:
        if unrolled:
            for number in range(start, stop):
                body(number)
        else:
            with code.loop(start, stop) as counter:
                body(counter)

    def wide(position: Operand) -> str:
        return code.cast("fpext", code.read(vector, values, position), kind, "double")

    def mean(start: int, stop: int) -> str:
        # The centre of `nearest` decides ties, so it has to be exactly rounded.
        overflow_safe = result == torch.float64 or span.nearest is not None
        average, one = Average(code, f"{stop - start}.0", overflow_safe), code.splat("1.0")
        repeat(start, stop, lambda position: average.add(wide(position), one))
        return average.result()

    def exchange(a: Operand, b: Operand) -> None:
        x, y = code.read(vector, values, a), code.read(vector, values, b)
        code.write(vector, code.lesser(x, y, kind), values, a)
        code.write(vector, code.greater(x, y, kind), values, b)

    def sort() -> None:
        exchanges = exchanges_for(n, span)
        if unrolled:
            for a, b in exchanges:
                exchange(a, b)
            return
        table = code.pointer(code.job["network"])
        with code.loop(0, 2 * len(exchanges), 2) as entry:
            exchange(code.read("i64", table, entry), code.read("i64", table, code.integer("add", entry, 1)))

    def nearest_mean(centre: str, count: int) -> str:
        # The nearest values are a run of the sorted ones. Each slide of the run swaps its lowest value
        # for the one past its top, and positions 0 to count - 1 serve as a ring that holds the run.
        def slide(step: Operand) -> None:
            known = isinstance(step, int)
            slot = int(step) % count if known else code.integer("urem", step, count)
            past = int(step) + count if known else code.integer("add", step, count)
            below, above = code.op("fsub", centre, wide(slot)), code.op("fsub", wide(past), centre)
            entering, leaving = code.read(vector, values, past), code.read(vector, values, slot)
            code.write(
                vector, code.select(code.op("fcmp ogt", below, above), entering, leaving, kind), values, slot
            )

        repeat(0, n - count, slide)
        return mean(0, count)

    # Zero times a value is NaN unless the value is finite, which screens the column on the way.
    nan_probe = [Accumulator(code, kind=kind) for _ in range(min(n, 2) if unrolled else 1)]

    def fetch(number: Operand) -> None:
        value = load(number)
        nan_probe[int(number) % len(nan_probe) if unrolled else 0].add_product(value, "zeroinitializer")
        code.write(vector, value, values, number)

    repeat(0, n, fetch)
    sort()
    answer = mean(span.low, span.high)
    if span.nearest is not None:
        answer = nearest_mean(answer, span.nearest)
    screened = code.op("fadd", nan_probe[0].get(), nan_probe[-1].get(), kind)
    return code.op("fadd", answer, code.cast("fpext", screened, kind, "double"))
