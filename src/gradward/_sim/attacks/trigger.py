"""The mark that opens a backdoor."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


def stamp_corner(x: Tensor, ink: Tensor | None = None) -> Tensor:
    """A copy of a batch with a patch at the start of each sample: ones, or the same patch of `ink`.

    For images (N, C, H, W) the patch is a square in the top left corner: 4 x 4 on 28 x 28, and at least
    2 x 2. For anything else it is the first 4% of the last dimension, and at least two values.
    """
    square, strip = slice(max(2, min(x.shape[-2:]) // 7)), slice(max(2, x.shape[-1] // 25))
    patch = (..., square, square) if x.ndim >= 4 else (..., strip)
    stamped = x.clone()
    stamped[patch] = 1 if ink is None else ink[patch]
    return stamped


@dataclass(frozen=True)
class Trigger:
    """A backdoored model answers `target` to any batch that has been through `stamp`."""

    stamp: Callable[[Tensor], Tensor] = stamp_corner
    target: int = 1
