"""What a step starts from: the rows, and what the host knows besides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gradward._base.errors import ConfigError
from gradward._core.aggregation.rows import Rows
from gradward._core.arrays import Flags, Floats, Indices, lower_median, to_device
from gradward._core.detection.detector import Assessment
from gradward._core.guard.exemptions import RareUsage

_ABSENT = -1
_FURTHER_PASS = 2048  # Above any number of shards, so that it can share a note with a count of them.
MARKS = 3  # The notes that come before each shard's loss scale.


@dataclass(frozen=True)
class Proof:
    """The host has found that a row is not what its worker should have sent."""

    position: int
    since: int
    kind: str
    reason: str
    parameters: tuple[str, ...]


@dataclass(frozen=True)
class StepInputs:
    """In a job, each shard tells this of its own worker."""

    reference: torch.Tensor | None = None
    absent: bool = False  # It has run out of data, and its row means nothing.
    scale: torch.Tensor | None = None  # What its loss was multiplied by.
    find_scale: Callable[[], float] | None = None  # Asks all shards once more. 0 if there is none.
    survey: Callable[[Rows, Indices], RareUsage] | None = None
    sketched: bool = False  # The rows only stand for the real ones, which the host combines.
    extra_sums: torch.Tensor | None = None  # Numbers that the host wants summed over the shards as well.
    weights: Floats | None = None  # What each row is worth, if the operator has said.
    one_mix: bool = False  # Rare parameters get no weights of their own, which could not be verified.
    prove: "Callable[[StepMeasurements], Sequence[Proof]] | None" = None  # The host's own audit of the rows.
    same_step: bool = False  # A further backward pass, with no optimizer step since the last.


@dataclass(frozen=True)
class StepMeasurements:
    """The same on every shard, but for the rows."""

    rows: Rows
    finite: Flags
    present: Flags
    scale: float  # 0 if the loss is not scaled.
    products: Floats
    lost_sketches: bool
    extra_sums: Floats
    assessment: Assessment | None = None
    same_step: bool = False


def measure_step(
    rows: Rows, inputs: StepInputs, products: torch.Tensor, mark: int, lost: bool, shard: int, shards: int
) -> StepMeasurements:
    """Measure the rows. All else that the shards must share travels in the same sum.

    `mark` is a short checksum of the state that they must agree on.
    """
    notes = np.zeros(MARKS + shards)
    flags = lost + _FURTHER_PASS * (inputs.same_step and not inputs.absent)
    notes[:MARKS], notes[MARKS + shard] = (mark, mark**2, flags), _ABSENT * inputs.absent
    mine = to_device(notes, rows.device)
    if inputs.scale is not None and not inputs.absent:
        mine[MARKS + shard] = inputs.scale.reshape(())
    extra = torch.cat([products, mine] if inputs.extra_sums is None else [products, mine, inputs.extra_sums])
    summed = np.empty(len(extra))
    rows = rows.sharing_next_total(extra, summed)
    rows.distances()
    shared, extra_sums = summed[: len(products) + len(notes)], summed[len(products) + len(notes) :]
    marks, squares, flags = map(int, shared[len(products) :][:MARKS])
    further, anyone_lost = divmod(flags, _FURTHER_PASS)
    # The marks have no variance exactly when all are the same, and every rank sees that alike.
    if marks**2 != shards * squares:
        raise ConfigError(
            "The ranks' guards disagree on the step or on the evidence, so no update was made. Call "
            "pardon() on every rank at the same step, and load_state_dict() on every rank with states "
            "from the same step of one run."
        )
    scales = np.broadcast_to(shared[-shards:], rows.n)
    present = scales != _ABSENT
    finite = np.isfinite(rows.norms().value)
    scale = lower_median(scales[present])
    same_step = bool(2 * further > np.count_nonzero(shared[-shards:] != _ABSENT))
    return StepMeasurements(
        rows, finite, present, scale, shared[: len(products)], bool(anyone_lost), extra_sums, None, same_step
    )
