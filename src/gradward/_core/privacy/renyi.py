"""Epsilon by Opacus's Renyi accountant, for the Gaussian mechanism on Poisson samples."""

import bisect
import functools
import math
from collections.abc import Iterable

import numpy as np

from gradward._base.errors import ConfigError
from gradward._core.arrays import Floats
from gradward._core.privacy.ledger import LEAST_NOISE, MOST_NOISE, MOST_STEPS, Run

# Any set of orders gives a true bound. The low ones serve a large epsilon, and the high ones a small one.
_LOW = (1.1, 1.25, 1.5, 1.75, 2, 2.25, 2.5, 2.75, 3, 3.25, 3.5, 3.75, 4, 4.5)
ORDERS = (*_LOW, *range(5, 13), 14, 16, 20, 24, 32, 48, 64, 96, 128, 256, 512)
_PRECISION = 1.001


@functools.lru_cache(256)
def _of_one_step(noise_multiplier: float, sample_rate: float) -> Floats:
    from opacus.accountants.analysis import rdp

    return np.array(rdp.compute_rdp(q=sample_rate, noise_multiplier=noise_multiplier, steps=1, orders=ORDERS))


def epsilon_of(history: Iterable[Run], delta: float) -> float:
    from opacus.accountants.analysis import rdp

    if not (spent := [steps * _of_one_step(noise, rate) for noise, rate, steps in history if steps]):
        return 0.0
    # Opacus warns, at every step, if the best order is the first or the last. These two never are.
    orders, bounds = (1.01, *ORDERS, 1024), np.array([np.inf, *np.sum(spent, 0), np.inf])
    return max(float(rdp.get_privacy_spent(orders=orders, rdp=bounds, delta=delta)[0]), 0.0)


def steps_within(epsilon: float, delta: float, history: list[Run], noise: float, rate: float) -> int:
    """How many more steps can follow `history`."""

    def is_too_many(steps: int) -> bool:
        return not epsilon_of([*history, Run(noise, rate, steps)], delta) <= epsilon

    return bisect.bisect_left(range(1, MOST_STEPS + 1), True, key=is_too_many)


@functools.lru_cache(16)
def noise_for(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """The least noise multiplier under which `steps` stay within the budget."""
    low, high = LEAST_NOISE, MOST_NOISE
    while high > low * _PRECISION:
        middle = math.sqrt(low * high)
        enough = epsilon_of([Run(middle, rate, steps)], delta) <= epsilon
        low, high = (low, middle) if enough else (middle, high)
    if high == MOST_NOISE:
        raise ConfigError(
            f"No noise multiplier up to {MOST_NOISE:,.0f} keeps {steps:,} steps within epsilon {epsilon:g} "
            f"at delta {delta:g}. Raise epsilon, or take fewer steps or smaller batches."
        )
    return high
