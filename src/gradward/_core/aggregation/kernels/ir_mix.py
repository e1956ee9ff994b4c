"""The kernel that forms weighted sums of rows. A row that has no weight in any sum is never read."""

from collections.abc import Iterator

import torch

from gradward._core.aggregation.kernels.emitter import Average, Emitter, Machine, Operand

# The weights are a compressed sparse row matrix. If it is `based`, it has one more line than there are
# outputs, the last, whose sum every output starts from.
WEIGHTS = ("outputs", "starts", "sources", "weights", "divisors")
FIELDS = ("out", "out_stride", *WEIGHTS, "origin")
ABREAST = 8
_PREFETCH_BYTES = 512


def source(
    machine: Machine,
    stored: torch.dtype,
    result: torch.dtype,
    origin: torch.dtype | None,
    careful: bool,
    based: bool,
) -> str:
    code = Emitter(machine.vector_bytes // 8, FIELDS)
    abreast = 2 if careful else ABREAST
    out, origins = code.pointer(code.job["out"]), code.pointer(code.job["origin"])
    with code.tasks() as task, code.loop(*code.columns_of(task), abreast * code.lanes) as wanted:
        first = code.inside(wanted, abreast * code.lanes)
        columns = [code.integer("add", first, k * code.lanes) for k in range(abreast)]
        centres = [code.load(origin, origins, column) for column in columns] if origin else []
        for output, values in mixed(code, stored, columns, centres, careful, based):
            target = code.element(result, out, code.integer("mul", output, code.job["out_stride"]))
            for k, value in enumerate(values):
                code.store(
                    result, code.op("fadd", value, centres[k]) if origin else value, target, columns[k]
                )
    return code.source()


def mixed(
    code: Emitter, stored: torch.dtype, columns: list[str], centres: list[str], careful: bool, based: bool
) -> Iterator[tuple[str, list[str]]]:
    """A loop over the outputs. Yields once, inside it, the output's number and its values at `columns`."""
    starts, sources, weights, divisors = (code.pointer(code.job[name]) for name in WEIGHTS[1:])

    def add_up(line: Operand, averages: list[Average], prefetch: bool) -> list[str]:
        stop = code.read("i64", starts, code.integer("add", line, 1))
        with code.loop(code.read("i64", starts, line), stop) as entry:
            row = code.row(code.read("i64", sources, entry))
            weight = code.splat(code.read("double", weights, entry))
            for ahead in range(0, len(columns) * code.lanes * stored.itemsize if prefetch else 0, 64):
                code.prefetch(code.element(stored, row, columns[0]), _PREFETCH_BYTES + ahead)
            for k, column in enumerate(columns):
                value = code.load(stored, row, column)
                averages[k].add(code.op("fsub", value, centres[k]) if centres else value, weight)
        return [average.result() for average in averages]

    bases = ["zeroinitializer"] * len(columns)
    if based:
        bases = add_up(code.job["outputs"], [Average(code, "1.0", careful) for _ in columns], prefetch=True)
    with code.loop(0, code.job["outputs"]) as output:
        divisor = code.read("double", divisors, output)
        yield output, add_up(output, [Average(code, divisor, careful, base) for base in bases], not based)
