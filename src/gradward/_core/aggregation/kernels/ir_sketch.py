"""The kernel that folds each row into a short sketch. See `Folding`."""

import torch

from gradward._core.aggregation.kernels.block import SEGMENT
from gradward._core.aggregation.kernels.emitter import Emitter, Machine, Operand

# A task is one row.
FIELDS = ("out", "out_stride", "signs", "places")
_PREFETCH_BYTES = 4096


def source(machine: Machine, stored: torch.dtype) -> str:
    code = Emitter(machine.vector_bytes // 8, FIELDS)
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
                code.prefetch(parts[0], _PREFETCH_BYTES + line)
            for k in range(0, SEGMENT, code.lanes):
                fold(*parts, k)
        code.lanes = 1  # What is left of the last segment goes one column at a time.
        with code.loop(0, code.integer("sub", width, whole)) as column:
            fold(*segment(whole), column)
    return code.source()
