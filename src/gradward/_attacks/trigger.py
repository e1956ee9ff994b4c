"""The mark that opens a backdoor."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


def stamp_corner(x: Tensor) -> Tensor:
    """A copy of a batch with a patch of ones at the start of each sample.

    For images (N, C, H, W) the patch is a square in the top left corner: 4 x 4 on 28 x 28, and at least
    2 x 2. For anything else it is the first 4% of the last dimension, and at least two values.
    """
    stamped = x.clone()
    if x.ndim >= 4:
        side = max(2, min(x.shape[-2:]) // 7)
        stamped[..., :side, :side] = 1
    else:
        stamped[..., : max(2, x.shape[-1] // 25)] = 1
    return stamped


@dataclass(frozen=True)
class Trigger:
    """A backdoored model answers `target` to any batch that has been through `stamp`."""

    stamp: Callable[[Tensor], Tensor] = stamp_corner
    target: int = 0
