"""The passes over rows that every rule is made of, in three backends.

`compiled` generates machine code for the CPU, `portable` uses plain torch operations on any device, and `gpu`
launches Triton kernels on request.
"""

import functools
import logging
import os
from collections.abc import Callable
from typing import Protocol

import torch

from gradward._base.errors import ConfigError, unknown
from gradward._core.aggregation.kernels import portable
from gradward._core.aggregation.kernels.block import Block, Measure, Mixing, SketchMap, Window
from gradward._core.aggregation.kernels.bucket import BucketMap, Spans

VARIABLE = "GRADWARD_KERNELS"


class Kernels(Protocol):
    """What each backend's module provides.

    A value that is not finite in any row that a kernel reads makes its result not finite.
    """

    def measure(self, block: Block, kind: Measure) -> torch.Tensor:
        """Sums across the columns, in float64."""

    def mixer(self, mixing: Mixing) -> Callable[[Block, torch.Tensor], None]:
        """A function that writes the mixed rows of a block to a matrix."""

    def window(self, block: Block, span: Window, out: torch.Tensor) -> None:
        """Write one order statistic for each column to `out`."""

    def mixed_window(self, mixing: Mixing, span: Window) -> Callable[[Block, torch.Tensor], None] | None:
        """A function that does `mixer` and then `window` in one pass, if there is a kernel for that."""

    def sketch(self, block: Block, sketch_map: SketchMap, out: torch.Tensor) -> None:
        """Add each row's sketch to the float64 matrix `out`."""

    def summarise(self, values: torch.Tensor, spans: Spans, bucket_map: BucketMap) -> torch.Tensor:
        """In float64, end to end: a bucket's sketch, its tensors' sums of squares, and their largest values.

        The sums are made in `sum_type`, and may overflow. A largest value is infinite if any is not finite.
        """

    def scale(self, values: torch.Tensor, factor: torch.Tensor) -> None:
        """Multiply in place, by one float64 on the device. 0 also clears what is not finite."""

    def reads_in_place(self, data: torch.Tensor) -> bool:
        """Whether a pass over `data` needs no memory in proportion to it."""


def kernels_for(device: torch.device) -> Kernels:
    """The default for the device, unless the environment names others. Those run, or it is an error."""
    choice = os.environ.get(VARIABLE)
    if not choice:
        return _for_cpu() if device.type == "cpu" else portable
    if choice == "portable":
        return portable
    if choice == "triton":
        return _in_triton(device)
    raise unknown(f"value of {VARIABLE}:", choice, ("portable", "triton"))


def bucket_kernels_for(device: torch.device) -> Kernels:
    """As `kernels_for`, for `summarise` and `scale`. On CUDA they are Triton's unless those fail."""
    return (
        _tried_triton(device)
        if device.type == "cuda" and not os.environ.get(VARIABLE)
        else kernels_for(device)
    )


@functools.cache
def _tried_triton(device: torch.device) -> Kernels:
    spans, bucket_map = Spans((0, 1), (2048, 520), rows=2), BucketMap.drawn(b"", device)
    values = torch.arange(spans.rows * spans.pitch, dtype=torch.float32, device=device).sin_()
    try:
        gpu, wanted = _in_triton(device), portable.summarise(values / 2, spans, bucket_map)
        gpu.scale(values, wanted.new_full((), 0.5))
        torch.testing.assert_close(gpu.summarise(values, spans, bucket_map), wanted, rtol=1e-4, atol=1e-4)
    except (
        Exception
    ) as error:  # Triton needs a C compiler and a recent card, and has no error type for either.
        logging.getLogger("gradward").warning(
            "gradward cannot run its Triton kernels here (%s). It gets the same results through plain torch "
            "operations, several times slower.",
            error,
        )
        return portable
    return gpu


def _in_triton(device: torch.device) -> Kernels:
    try:
        from gradward._core.aggregation.kernels import gpu
    except ImportError as error:
        raise ConfigError(
            f"{VARIABLE}=triton needs Triton, which cannot be imported ({error}). "
            f"Unset {VARIABLE}, or on Linux: pip install 'gradward[triton]'"
        ) from error
    if device.type != "cuda" and not gpu.INTERPRETED:
        raise ConfigError(
            f"{VARIABLE}=triton needs rows on a CUDA device, and these are on {device}. Move them, unset "
            f"{VARIABLE}, or start Python with TRITON_INTERPRET=1 to try the kernels slowly on the CPU."
        )
    return gpu


@functools.cache
def _for_cpu() -> Kernels:
    try:
        import llvmlite.binding

        from gradward._core.aggregation.kernels import compiled

        llvmlite.binding.check_jit_execution()
    except (ImportError, OSError) as error:
        logging.getLogger("gradward").warning(
            "gradward cannot run compiled kernels here (%s). The rules give the same results through "
            "plain torch operations, many times slower.",
            error,
        )
        return portable
    return compiled
