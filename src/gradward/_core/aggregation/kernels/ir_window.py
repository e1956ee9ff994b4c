"""The kernel that sorts down each column, with one column in each vector lane."""

import functools
from collections.abc import Callable

import torch

from gradward._core.aggregation.kernels import ir_mix
from gradward._core.aggregation.kernels.block import Window
from gradward._core.aggregation.kernels.emitter import Accumulator, Average, Emitter, Machine, Operand

FIELDS = ("out", "network")
# Up to this many rows the network is written out, to run in registers. Beyond it that takes too long
# to compile, and a loop reads the network from a table.
UNROLLED_ROWS = 64
_LOOP_BYTES = 256
_PREFETCH_BYTES = 256


@functools.lru_cache(maxsize=64)
def network(n: int, low: int, high: int) -> tuple[tuple[int, int], ...]:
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
    return network(n, span.low, span.high) if span.nearest is None else network(n, 0, n)


def source(machine: Machine, stored: torch.dtype, result: torch.dtype, n: int, span: Window) -> str:
    kind = "double" if stored == torch.float64 else "float"
    # With fewer vectors abreast, each exchange of the table stalls on the stores of the one before.
    size = machine.vector_bytes if n <= UNROLLED_ROWS else _LOOP_BYTES
    code = Emitter(size // (8 if kind == "double" else 4), FIELDS)
    with code.tasks() as task, code.loop(*code.columns_of(task), code.lanes) as wanted:
        column = code.inside(wanted, code.lanes)

        def load(number: Operand) -> str:
            row = code.row(number)
            for line in range(0, code.lanes * stored.itemsize, 64):
                code.prefetch(code.element(stored, row, column), _PREFETCH_BYTES + line)
            return code.load(stored, row, column, kind)

        code.store(result, _window(code, load, kind, result, n, span), code.pointer(code.job["out"]), column)
    return code.source()


def mixed_source(
    machine: Machine, stored: torch.dtype, result: torch.dtype, n: int, span: Window, based: bool
) -> str:
    """The same for `n` mixes of the rows, which then never leave the first-level cache."""
    code = Emitter(machine.vector_bytes // 8, (*FIELDS, *ir_mix.WEIGHTS))
    width = ir_mix.ABREAST * code.lanes
    tile = code.variable("double", n * width)
    with code.tasks() as task, code.loop(*code.columns_of(task), width) as wanted:
        first = code.inside(wanted, width)
        columns = [code.integer("add", first, offset) for offset in range(0, width, code.lanes)]
        for output, values in ir_mix.mixed(code, stored, columns, [], False, based):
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
        careful = result == torch.float64 or span.nearest is not None
        average, one = Average(code, f"{stop - start}.0", careful), code.splat("1.0")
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
    poison = [Accumulator(code, kind=kind) for _ in range(min(n, 2) if unrolled else 1)]

    def fetch(number: Operand) -> None:
        value = load(number)
        poison[int(number) % len(poison) if unrolled else 0].add_product(value, "zeroinitializer")
        code.write(vector, value, values, number)

    repeat(0, n, fetch)
    sort()
    answer = mean(span.low, span.high)
    if span.nearest is not None:
        answer = nearest_mean(answer, span.nearest)
    screened = code.op("fadd", poison[0].get(), poison[-1].get(), kind)
    return code.op("fadd", answer, code.cast("fpext", screened, kind, "double"))
