"""Tells from replays of a gross outlier what caused it: its data, a passing fault, or a faulty device.

Only the sizes that made it an outlier are compared. Rounding cannot double those, and a fault in one small
tensor, which a distance between whole gradients would miss, shows in them.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch

from gradward._core.arrays import Floats, Indices
from gradward._core.detection.sizes import TENSORS
from gradward._core.guard.step import StepMeasurements
from gradward._core.replay.differences import gradient_norm

Cause = Literal["data", "transient", "device", "unknown"]

# A replay repeats an outlier if it is within the first factor of it. Beyond the second factor of every
# other rank's replay, it is a fault of its own.
_REPEATS, _ANOTHER_FAULT = 2.0, 10.0

EXPLANATIONS: dict[Cause, str] = {
    "data": "other ranks get the same from its batch, so the cause is the data",
    "transient": ("its batch does not repeat that, on its own rank or others, so it was a passing fault"),
    "device": (
        "its own rank gets a bad gradient again from that batch, and the others do not, so its device is "
        "faulty, or its host's copy of the data"
    ),
    "unknown": "the replays of its batch do not show the cause",
}


def faulty_sizes(measured: StepMeasurements, position: int) -> Indices:
    """For an outlier in some tensors only: its places among their lengths and then largest values."""
    if (found := measured.assessment) is None or position not in found.workers:
        return np.arange(0)
    at = np.searchsorted(found.workers, position)
    return np.flatnonzero(found.sizes.faulty[at, TENSORS:] & found.sizes.confined[at])


def sizes_at(gradient: Sequence[torch.Tensor], places: Indices) -> Floats:
    """The gradient's length, and then its `faulty_sizes`. Infinite where a value is not finite."""
    sizes = [gradient_norm(gradient)]
    for largest, tensor in (divmod(place, len(gradient)) for place in places.tolist()):
        part = gradient[tensor]
        sizes.append(float(part.abs().max()) if largest else gradient_norm([part]))
    return np.where(np.isnan(sizes), np.inf, sizes)


def find_cause(sent: Floats, replayed: Floats, suspect: int, majority: int) -> Cause:
    """Each has a line of `sizes_at` from each rank, with NaN from one that has made no replay.

    It takes a majority to rule the data in or out, and the suspect's own replay to blame its device.
    """
    repeats, made = np.all(sent <= _REPEATS * replayed, axis=1), ~np.isnan(replayed[:, 0])
    peers = made & (np.arange(len(made)) != suspect)
    if np.count_nonzero(repeats) >= majority:
        return "data"
    if np.count_nonzero(against := peers & ~repeats) < majority or not made[suspect]:
        return "unknown"
    # The largest, which no minority can bring below an honest rank's.
    faulty = repeats[suspect] or (replayed[suspect] > _ANOTHER_FAULT * replayed[against].max(0)).any()
    return "device" if faulty else "transient"
