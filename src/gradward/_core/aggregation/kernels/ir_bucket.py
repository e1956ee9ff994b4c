"""The LLVM IR of the CPU kernels that summarise a bucket. `bucket` says what they compute."""

import functools
from collections.abc import Callable

import torch

from gradward._core.aggregation.kernels.block import CELL_STEP
from gradward._core.aggregation.kernels.bucket import CELLS, SHIFT_BITS, SIGN_BITS, TASK_FIELDS, WORD
from gradward._core.aggregation.kernels.emitter import STORED, Accumulator, Emitter, Machine, Operand

# In the header, `width` is the bucket's pitch, and `rows` the table of tasks.
_FIELDS = ("values", "out", "signs", "a", "b", "c", "d")
_CHAINS = 4  # Sums that are kept apart, so that one addition need not wait for the last.
_PREFETCH_BYTES = 4096


def summarise_source(machine: Machine, stored: torch.dtype) -> str:
    kind, bits, size = ("double", "i64", 8) if stored == torch.float64 else ("float", "i32", 4)
    code = Emitter(machine.vector_bytes // size, _FIELDS)
    vector, signs = code.vector(kind), code.pointer(code.job["signs"])
    cells = code.variable(kind, 2 * CELLS)  # The second half takes what wraps around.
    padded = code.variable(STORED[stored], CELLS)
    # Without their signs, floats are ordered as their bits are, and NaN comes last.
    magnitude, larger = code.splat(2 ** (8 * size - 1) - 1, bits), f"llvm.umax.v{code.lanes}{bits}"

    def umax(one: str, other: str) -> str:
        return code.call(larger, code.vector(bits), (code.vector(bits), one), (code.vector(bits), other))

    with code.tasks() as task:
        line = code.at("i64", code.pointer(code.job["rows"]), code.integer("mul", task, TASK_FIELDS))
        start, length, rows, first = (code.read("i64", line, field) for field in range(TASK_FIELDS))
        segments = code.integer("udiv", code.integer("add", length, CELLS - 1), CELLS)
        squares = [Accumulator(code, kind=kind) for _ in range(_CHAINS)]
        largest = Accumulator(code, kind=bits)
        with code.loop(0, 2 * CELLS, code.lanes) as cell:
            code.write(vector, "zeroinitializer", code.at(kind, cells, cell))

        with code.loop(0, rows) as row, code.loop(0, segments) as segment:
            column = code.integer("mul", segment, CELLS)
            offset = code.integer("add", code.integer("mul", row, code.job["width"]), column)
            values = code.element(
                stored, code.pointer(code.job["values"]), code.integer("add", start, offset)
            )
            values = _whole_segment(code, stored, values, code.integer("sub", length, column), padded)
            number = code.integer(
                "add", code.integer("add", first, code.integer("mul", row, segments)), segment
            )
            first_sign, first_cell = _places(code, number)
            sign, target = code.at("float", signs, first_sign), code.at(kind, cells, first_cell)
            for k in range(0, CELLS, code.lanes):
                if k * stored.itemsize % 64 == 0:
                    code.prefetch(values, _PREFETCH_BYTES + k * stored.itemsize)
                value, cell = code.load(stored, values, k, kind), code.at(kind, target, k)
                signed = code.fma(
                    value, code.load(torch.float32, sign, k, kind), code.read(vector, cell), kind
                )
                code.write(vector, signed, cell)
                squares[k // code.lanes % _CHAINS].add_product(value, value)
                size_bits = code.op("and", code.cast("bitcast", value, kind, bits), magnitude, bits)
                largest.set(umax(largest.get(), size_bits))

        out = code.at(kind, code.pointer(code.job["out"]), code.integer("mul", task, CELLS + 2))
        with code.loop(0, CELLS, code.lanes) as cell:
            halves = (code.at(kind, code.at(kind, cells, half), cell) for half in (0, CELLS))
            low, high = (code.read(vector, half) for half in halves)
            code.write(vector, code.op("fadd", low, high, kind), code.at(kind, out, cell))
        total = squares[0].get()
        for chain in squares[1:]:
            total = code.op("fadd", total, chain.get(), kind)
        code.write(kind, code.sum_lanes(total, kind), out, CELLS)
        most = code.call(
            f"llvm.vector.reduce.umax.v{code.lanes}{bits}", bits, (code.vector(bits), largest.get())
        )
        infinity = code.value(f"bitcast {kind} 0x7FF0000000000000 to {bits}")
        code.write(bits, code.call(f"llvm.umin.{bits}", bits, (bits, most), (bits, infinity)), out, CELLS + 1)
    return code.source()


def merge_source(machine: Machine, stored: torch.dtype) -> str:
    """Adds the tasks' lines to the summary, on one thread. `rows` has each one's span, of `width` in all."""
    code = Emitter(machine.vector_bytes // 8, ("results", "out"))
    out = code.pointer(code.job["out"])
    with code.tasks() as task:
        line = code.element(stored, code.pointer(code.job["results"]), code.integer("mul", task, CELLS + 2))

        def merge(source: Operand, target: Operand, how: Callable[[str, str], str]) -> None:
            merged = how(code.load(stored, line, source), code.load(torch.float64, out, target))
            code.store(torch.float64, merged, out, target)

        add = functools.partial(code.op, "fadd")
        with code.loop(0, CELLS, code.lanes) as cell:
            merge(cell, cell, add)
        code.lanes = 1
        place = code.integer("add", code.read("i64", code.pointer(code.job["rows"]), task), CELLS)
        merge(CELLS, place, add)
        merge(CELLS + 1, code.integer("add", place, code.job["width"]), code.greater)
    return code.source()


def _whole_segment(code: Emitter, stored: torch.dtype, values: str, left: str, padded: str) -> str:
    """`values`, or if fewer than a segment's are `left`, a copy of them that ends in zeros."""
    short, element = code.integer("icmp slt", left, CELLS), STORED[stored]
    # Not by `select`, which LLVM would repeat for every address in the segment.
    code.write("ptr", values, chosen := code.variable("ptr"))
    with code.loop(0, code.value(f"select i1 {short}, i64 {CELLS}, i64 0"), code.lanes) as column:
        code.write("ptr", padded, chosen)
        code.write(code.vector(element), "zeroinitializer", code.at(element, padded, column))
    with code.loop(0, code.value(f"select i1 {short}, i64 {left}, i64 0")) as column:
        code.write(element, code.read(element, values, column), padded, column)
    return code.read("ptr", chosen)


def _places(code: Emitter, number: str) -> tuple[str, str]:
    """As `BucketMap.places`, in values."""
    mixed = code.integer("add", code.integer("mul", number, code.job["a"]), code.job["b"])
    for shift, factor in (16, "c"), (15, "d"):
        mixed = code.integer("and", mixed, WORD)
        mixed = code.integer("xor", mixed, code.integer("lshr", mixed, shift))
        mixed = code.integer("mul", mixed, code.job[factor])
    mixed = code.integer("lshr", code.integer("and", mixed, WORD), 32 - SIGN_BITS - SHIFT_BITS)
    sign, cell = code.integer("lshr", mixed, SHIFT_BITS), code.integer("and", mixed, (1 << SHIFT_BITS) - 1)
    return code.integer("mul", sign, CELL_STEP), code.integer("mul", cell, CELL_STEP)
