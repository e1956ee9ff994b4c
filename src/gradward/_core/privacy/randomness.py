"""Noise and batches from the operating system's generator.

No seed stands behind them. Ranks often share `torch.manual_seed`, and equal noise cancels by subtraction.
"""

import math
import os
import secrets
from collections.abc import Iterable

import numpy as np
import torch

_BITS = 52
_AT_ONCE = 1 << 20
_TWISTER = slice(24, 24 + 624 * 8)  # Its words, in the bytes of a CPU generator's state.


def uniform(count: int) -> torch.Tensor:
    """Float64, symmetric about a half, and never 0 or 1."""
    cells = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(64 - _BITS)
    return torch.from_numpy((cells + 0.5) * 2.0**-_BITS)


def add_noise(values: torch.Tensor, deviation: float) -> None:
    """Add Gaussian noise in place, to contiguous float64 values."""
    for part in values.view(-1).split(_AT_ONCE):
        part.add_(torch.special.ndtri(uniform(len(part))).to(part.device), alpha=deviation)


def seed_secretly(devices: Iterable[torch.device]) -> list[tuple[torch.Generator, torch.Tensor]]:
    """Give torch's own generators a seed that nobody knows. Returns each with the state to put back.

    Under a known seed, one more sample in a batch would change the dropout of all samples after it, in a way
    that others could compute, and so move the gradient by more than the clip.
    """
    gpus = {device.index for device in devices if device.type == "cuda"}
    generators = [torch.default_generator, *(torch.cuda.default_generators[at] for at in gpus)]
    saved = [(each, each.get_state()) for each in generators]
    for each in generators:
        each.manual_seed(secrets.randbits(63))
    # The CPU's generator uses only 32 bits of a seed, and those could all be tried.
    state = torch.get_rng_state()
    state[_TWISTER] = torch.frombuffer(bytearray(os.urandom(len(state[_TWISTER]))), dtype=torch.uint8)
    torch.set_rng_state(state)
    return saved


def poisson_sample(count: int, rate: float) -> torch.Tensor:
    """Positions below `count`, each there with probability `rate`, whatever the others are."""
    if rate >= 1:
        return torch.arange(count)
    # The gaps between them are geometric, so the cost follows the batch and not the data set.
    found, last = [], -1.0
    while last < count:
        gaps = (uniform(math.ceil(count * rate) + 16).log() / math.log1p(-rate)).floor() + 1
        places = last + gaps.cumsum(0)
        found.append(places[places < count])
        last = float(places[-1])
    return torch.cat(found).long()
