"""What a step starts from: the rows, and what the host knows besides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gradward._aggregation.kernels.block import Flags, Floats, Indices
from gradward._aggregation.kernels.transfer import to_device
from gradward._aggregation.rows import Rows
from gradward._aggregation.rules.instant import lower_median
from gradward._detection.detector import Assessment
from gradward._errors import ConfigError
from gradward._guard.excuses import Sighting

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
class Situation:
    """In a job, each shard tells this of its own worker."""

    reference: torch.Tensor | None = None
    absent: bool = False  # It has run out of data, and its row means nothing.
    scale: torch.Tensor | None = None  # What its loss was multiplied by.
    find_scale: Callable[[], float] | None = None  # Asks all shards once more. 0 if there is none.
    survey: Callable[[Rows, Indices], Sighting] | None = None
    sketched: bool = False  # The rows only stand for the real ones, which the host combines.
    errand: torch.Tensor | None = None  # Numbers that the host wants summed over the shards as well.
    weights: Floats | None = None  # What each row is worth, if the operator has said.
    one_mix: bool = False  # Rare parameters get no weights of their own, which could not be verified.
    prove: "Callable[[Look], Sequence[Proof]] | None" = None  # The host's own audit of the rows.
    same_step: bool = False  # A further backward pass, with no optimizer step since the last.


@dataclass(frozen=True)
class Look:
    """The same on every shard, but for the rows."""

    rows: Rows
    finite: Flags
    present: Flags
    scale: float  # 0 if the loss is not scaled.
    products: Floats
    lost_sketches: bool
    errand: Floats
    assessment: Assessment | None = None
    same_step: bool = False


def take_look(
    rows: Rows, situation: Situation, products: torch.Tensor, mark: int, lost: bool, shard: int, shards: int
) -> Look:
    """Measure the rows. All else that the shards must share travels in the same sum.

    `mark` is a short checksum of the state that they must agree on.
    """
    notes = np.zeros(MARKS + shards)
    flags = lost + _FURTHER_PASS * (situation.same_step and not situation.absent)
    notes[:MARKS], notes[MARKS + shard] = (mark, mark**2, flags), _ABSENT * situation.absent
    mine = to_device(notes, rows.device)
    if situation.scale is not None and not situation.absent:
        mine[MARKS + shard] = situation.scale.reshape(())
    extra = torch.cat([products, mine] if situation.errand is None else [products, mine, situation.errand])
    summed = np.empty(len(extra))
    rows = rows.sharing_next_total(extra, summed)
    rows.distances()
    shared, errand = summed[: len(products) + len(notes)], summed[len(products) + len(notes) :]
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
    return Look(
        rows, finite, present, scale, shared[: len(products)], bool(anyone_lost), errand, None, same_step
    )
