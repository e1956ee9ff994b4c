"""The kernel that forms weighted sums of rows. A row of weight zero is never read."""

import torch

from gradward._aggregation.kernels.emitter import Average, Emitter, Machine

# The weights are a compressed sparse row matrix: `starts`, `sources` and `weights`.
FIELDS = ("out", "out_stride", "outputs", "starts", "sources", "weights", "divisors", "origin")
_PREFETCH_BYTES = 512


def source(
    machine: Machine, stored: torch.dtype, result: torch.dtype, origin: torch.dtype | None, careful: bool
) -> str:
    code = Emitter(machine.vector_bytes // 8, FIELDS)
    abreast = 2 if careful else 8
    out, starts, sources, weights, divisors, origins = (
        code.pointer(code.job[name]) for name in ("out", "starts", "sources", "weights", "divisors", "origin")
    )
    with code.tasks() as task, code.loop(*code.columns_of(task), abreast * code.lanes) as wanted:
        first = code.inside(wanted, abreast * code.lanes)
        columns = [code.integer("add", first, k * code.lanes) for k in range(abreast)]
        centres = [code.load(origin, origins, column) for column in columns] if origin else []
        with code.loop(0, code.job["outputs"]) as output:
            divisor = code.read("double", divisors, output)
            averages = [Average(code, divisor, careful) for _ in columns]
            stop = code.read("i64", starts, code.integer("add", output, 1))
            with code.loop(code.read("i64", starts, output), stop) as entry:
                row = code.row(code.read("i64", sources, entry))
                weight = code.splat(code.read("double", weights, entry))
                for line in range(0, abreast * code.lanes * stored.itemsize, 64):
                    code.prefetch(code.element(stored, row, first), _PREFETCH_BYTES + line)
                for k, column in enumerate(columns):
                    value = code.load(stored, row, column)
                    averages[k].add(code.op("fsub", value, centres[k]) if origin else value, weight)
            target = code.element(result, out, code.integer("mul", output, code.job["out_stride"]))
            for k, column in enumerate(columns):
                value = averages[k].result()
                code.store(result, code.op("fadd", value, centres[k]) if origin else value, target, column)
    return code.source()
