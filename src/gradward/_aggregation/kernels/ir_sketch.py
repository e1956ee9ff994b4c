"""The kernel that folds each row into a short sketch. See `Folding`."""

import torch

from gradward._aggregation.kernels.block import SEGMENT
from gradward._aggregation.kernels.emitter import Emitter, Machine

# A task is one row, and `width` is a whole number of segments.
FIELDS = ("out", "out_stride", "signs", "places")
_PREFETCH_BYTES = 2048


def source(machine: Machine, stored: torch.dtype) -> str:
    code = Emitter(machine.vector_bytes // 8, FIELDS)
    signs, places = code.pointer(code.job["signs"]), code.pointer(code.job["places"])
    with code.tasks() as task:
        row = code.row(task)
        out = code.at(
            "double", code.pointer(code.job["out"]), code.integer("mul", task, code.job["out_stride"])
        )
        with code.loop(0, code.job["width"], SEGMENT) as first:
            entry = code.integer("udiv", first, SEGMENT // 2)
            sign = code.at("double", signs, code.read("i64", places, entry))
            cell = code.at("double", out, code.read("i64", places, code.integer("add", entry, 1)))
            values = code.element(stored, row, first)
            for line in range(0, SEGMENT * stored.itemsize, 64):
                code.prefetch(values, _PREFETCH_BYTES + line)
            for k in range(0, SEGMENT, code.lanes):
                value, before = code.load(stored, values, k), code.load(torch.float64, cell, k)
                code.store(torch.float64, code.fma(value, code.load(torch.float64, sign, k), before), cell, k)
    return code.source()
