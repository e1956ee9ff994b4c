"""The LLVM IR of the CPU kernels that reduce each row, or pair of rows, to a few numbers."""

import torch

from gradward._core.aggregation.kernels.block import SEGMENT, Measure
from gradward._core.aggregation.kernels.emitter import Accumulator, Emitter, Machine, Operand

# A task is one part of the columns and one stripe of the rows. `out` holds a padded square for each
# part, of which the lower triangle is filled, and `norms` a line for each task.
_MEASURE_FIELDS = ("n", "padded", "stripes", "out", "norms", "scratch", "origin")
FEW = 8  # Up to this many rows are read side by side, with no copy.
TILE = 512
PITCH = TILE + 8  # Keeps the rows of a tile from sharing cache sets.
_SKETCH_FIELDS = ("out", "out_stride", "signs", "places")
_SKETCH_PREFETCH_BYTES = 4096


def side(machine: Machine) -> int:
    """The side of the square of pairs whose sums fit in the registers."""
    return 4 if machine.registers >= 32 else 3


def measure_source(
    machine: Machine, stored: torch.dtype, origin: torch.dtype | None, kind: Measure, few: int | None
) -> str:
    """Sums across columns: the squared lengths of rows, and the distances or products of pairs.

    All of it is in double precision and distances come from differences, so nothing cancels, and no float32
    value overflows or underflows. With `few`, the kernel is for exactly that many rows, and one stripe.
    """
    code = Emitter(machine.vector_bytes // 8, _MEASURE_FIELDS)
    job = code.job
    slot = code.integer("mul", code.take("next_slot"), code.integer("mul", job["padded"], PITCH))
    scratch = code.at("double", code.pointer(job["scratch"]), slot)
    with code.tasks() as task:
        part, stripe = code.integer("udiv", task, job["stripes"]), code.integer("urem", task, job["stripes"])
        norms = code.at("double", code.pointer(job["norms"]), code.integer("mul", task, job["n"]))
        square = code.integer("mul", job["padded"], job["padded"])
        out = code.at("double", code.pointer(job["out"]), code.integer("mul", part, square))
        start, stop = code.columns_of(part)
        with code.loop(start, stop, TILE) as tile:
            count = code.integer("smin", code.integer("sub", stop, tile), TILE)
            if few:
                _all_at_once(code, stored, origin, kind, few, tile, count, norms, out)
            else:
                _pack(code, stored, origin, tile, count, norms, None if kind == "norms" else scratch)
                if kind != "norms":
                    _pairs(code, kind, side(machine), stripe, count, scratch, out)
    return code.source()


def _add(code: Emitter, sums: str, target: str, offset: str) -> None:
    total = code.value(f"fadd double {code.read('double', target, offset)}, {code.sum_lanes(sums)}")
    code.write("double", total, target, offset)


def _widened(
    code: Emitter, stored: torch.dtype, origin: torch.dtype | None, row: str, wanted: str, last: bool
) -> str:
    column = code.inside(wanted, code.lanes) if last else wanted
    value = code.load(stored, row, column)
    if origin:
        value = code.op("fsub", value, code.load(origin, code.pointer(code.job["origin"]), column))
    if not last:
        return value
    # Lanes that overlap the vector before must not count twice.
    lane_numbers = "<" + ", ".join(f"i64 {lane}" for lane in range(code.lanes)) + ">"
    overlap = code.splat(code.integer("sub", wanted, column), "i64")
    return code.select(code.op("icmp sge", lane_numbers, overlap, "i64"), value, "zeroinitializer")


def _all_at_once(
    code: Emitter,
    stored: torch.dtype,
    origin: torch.dtype | None,
    kind: Measure,
    n: int,
    tile: str,
    count: str,
    norms: str,
    out: str,
) -> None:
    rows = [code.row(number) for number in range(n)]
    sums = {(i, j): Accumulator(code) for i in range(n) for j in range(i + 1)}

    def add_up(offset: str, last: bool) -> None:
        column = code.integer("add", tile, offset)
        values = [_widened(code, stored, origin, row, column, last) for row in rows]
        for (i, j), into in sums.items():
            a, b = values[i], values[j]
            if kind == "distances" and i != j:
                a = b = code.op("fsub", a, b)
            into.add_product(a, b)

    whole = code.integer("and", count, -code.lanes)
    with code.loop(0, whole, code.lanes) as offset:
        add_up(offset, last=False)
    with code.loop(whole, count, code.lanes) as offset:
        add_up(offset, last=True)
    for (i, j), into in sums.items():
        cell = code.integer("add", code.integer("mul", code.job["padded"], i), j)
        _add(code, into.get(), *((norms, str(i)) if i == j else (out, cell)))


def _pack(
    code: Emitter,
    stored: torch.dtype,
    origin: torch.dtype | None,
    tile: str,
    count: str,
    norms: str,
    scratch: str | None,
) -> None:
    """Widen a tile of every row into `scratch`, and add up the squared lengths on the way."""
    pace = 4 * code.lanes
    whole = code.integer("and", count, -pace)
    with code.loop(0, code.job["n"]) as number:
        row = code.row(number)
        sums = [Accumulator(code) for _ in range(4)]

        def copy(offset: str, into: Accumulator, last: bool) -> None:
            value = _widened(code, stored, origin, row, code.integer("add", tile, offset), last)
            into.add_product(value, value)
            if scratch:
                place = code.integer("add", code.integer("mul", number, PITCH), offset)
                code.store(torch.float64, value, scratch, place)

        with code.loop(0, whole, pace) as offset:
            for line in range(0, pace * stored.itemsize, 64):
                here = code.element(stored, row, code.integer("add", tile, offset))
                code.prefetch(here, TILE * stored.itemsize + line)
            for k, into in enumerate(sums):
                copy(code.integer("add", offset, k * code.lanes), into, last=False)
        with code.loop(whole, count, code.lanes) as offset:
            copy(offset, sums[0], last=True)
        a, b, c, d = (into.get() for into in sums)
        _add(code, code.op("fadd", code.op("fadd", a, b), code.op("fadd", c, d)), norms, number)


def _pairs(code: Emitter, kind: Measure, size: int, stripe: str, count: str, scratch: str, out: str) -> None:
    padded = code.job["padded"]

    def square(top: str, left: str, cells: list[tuple[int, int]]) -> None:
        down = [code.integer("add", top, k) for k in range(size)]
        across = [code.integer("add", left, k) for k in range(size)]
        lines = [code.at("double", scratch, code.integer("mul", row, PITCH)) for row in down + across]
        sums = [Accumulator(code) for _ in cells]
        with code.loop(0, count, code.lanes) as column:
            values = [code.load(torch.float64, line, column) for line in lines]
            for (i, j), into in zip(cells, sums, strict=True):
                a, b = values[i], values[j if top == left else size + j]
                if kind == "distances":
                    a = b = code.op("fsub", a, b)
                into.add_product(a, b)
        for (i, j), into in zip(cells, sums, strict=True):
            _add(code, into.get(), out, code.integer("add", code.integer("mul", down[i], padded), across[j]))

    stride = code.integer("mul", code.job["stripes"], size)
    with code.loop(code.integer("mul", stripe, size), padded, stride) as top:
        with code.loop(0, top, size) as left:
            square(top, left, [(i, j) for i in range(size) for j in range(size)])
        square(top, top, [(i, j) for i in range(size) for j in range(i)])


def sketch_source(machine: Machine, stored: torch.dtype) -> str:
    """Folds each row into a short sketch, as `SketchMap` describes. A task is one row."""
    code = Emitter(machine.vector_bytes // 8, _SKETCH_FIELDS)
    signs, places = code.pointer(code.job["signs"]), code.pointer(code.job["places"])
    with code.tasks() as task:
        row, width = code.row(task), code.job["width"]
        out = code.at(
            "double", code.pointer(code.job["out"]), code.integer("mul", task, code.job["out_stride"])
        )

        def segment(first: str) -> tuple[str, str, str]:
            entry = code.integer("udiv", first, SEGMENT // 2)
            sign = code.at("double", signs, code.read("i64", places, entry))
            cell = code.at("double", out, code.read("i64", places, code.integer("add", entry, 1)))
            return code.element(stored, row, first), sign, cell

        def fold(values: str, sign: str, cell: str, k: Operand) -> None:
            value, before = code.load(stored, values, k), code.load(torch.float64, cell, k)
            code.store(torch.float64, code.fma(value, code.load(torch.float64, sign, k), before), cell, k)

        whole = code.integer("and", width, -SEGMENT)
        with code.loop(0, whole, SEGMENT) as first:
            parts = segment(first)
            for line in range(0, SEGMENT * stored.itemsize, 64):
                code.prefetch(parts[0], _SKETCH_PREFETCH_BYTES + line)
            for k in range(0, SEGMENT, code.lanes):
                fold(*parts, k)
        code.lanes = 1  # What is left of the last segment goes one column at a time.
        with code.loop(0, code.integer("sub", width, whole)) as column:
            fold(*segment(whole), column)
    return code.source()
