"""How the Triton kernels read and write values."""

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
