"""The values that pass through one step: what the host gives, what is measured, and what comes out.

The *host* is whatever holds the guard and brings the gradients: a job, the server, or the user's own code.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from gradward._base.errors import ConfigError
from gradward._base.events import Event
from gradward._core.aggregation.rows import Rows
from gradward._core.arrays import Flags, Floats, Indices, lower_median, to_device
from gradward._core.detection.detector import Assessment

_ABSENT = -1
# Above any number of shards, so that one sum holds both this flag's count and another's.
_FURTHER_PASS = 2048
HEADER_FIELDS = 3  # The checksum, its square and the flags, which come before each shard's loss scale.


@dataclass(frozen=True)
class Proof:
    """The host has found that a gradient is not what its worker should have sent."""

    position: int
    since: int
    kind: str
    reason: str
    parameters: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class StepInputs:
    """What the host knows besides the gradients. In a job, each rank tells this of itself."""

    reference: torch.Tensor | None = None  # The trusted gradient of `fltrust`.
    absent: bool = False  # It has run out of data, and its gradient means nothing.
    scale: torch.Tensor | None = None  # What its loss was multiplied by.
    sketched: bool = False  # The rows are sketches of the gradients, which the host combines itself.
    extra_sums: torch.Tensor | None = None  # Numbers to be summed over the ranks in the same exchange.
    weights: Floats | None = None  # Each worker's weight in the mean, if the operator has given any.
    single_weighting: bool = False  # Rare parameters get no weights of their own: none could verify them.
    same_step: bool = False  # A further backward pass, with no optimizer step since the last.


@dataclass(frozen=True)
class StepMeasurements:
    """What the step's one exchange has shown. All but `rows` is the same on every rank."""

    rows: Rows
    finite: Flags
    present: Flags
    scale: float  # 0 if the loss is not scaled.
    products: Floats
    lost_sketches: bool
    extra_sums: Floats
    assessment: Assessment | None = None
    same_step: bool = False


@dataclass(frozen=True)
class Outcome:
    """A step's update, and each worker's weight in it."""

    update: torch.Tensor | None  # None stands for the plain mean, which a job leaves to its framework.
    weights: Floats  # Zero for the workers that had no part in it.
    measured: StepMeasurements
    skip: bool = False  # The loss scale is too high, and there is no update.
    refund: int = 0  # The doublings that the loss scale is owed.

    @property
    def present(self) -> Flags:
        return self.measured.present

    @property
    def scale(self) -> float:
        return self.measured.scale

    def vector(self) -> torch.Tensor:
        """The update, computed here if it is the plain mean."""
        return self.measured.rows.average(self.weights) if self.update is None else self.update


class UsageQuery(NamedTuple):
    """Asks the host which parts of the model these workers train. `rows` are their gradients."""

    rows: Rows
    workers: Indices


@dataclass
class PendingStep:
    """A step that is measured and not yet decided. The host passes it from one phase to the next."""

    inputs: StepInputs
    measured: StepMeasurements
    share: float  # This backward pass's part of an optimizer step.
    screened: bool = False
    refund: int = 0
    outcome: Outcome | None = None
    record: dict[str, Any] | None = None  # The step's figures for the log, if the host has its own.
    events: tuple[Event, ...] = ()  # All since the last step, once this one is over.


def measure_distances(rows: Rows, extra: torch.Tensor) -> tuple[Rows, Floats]:
    """The rows with their distances measured, and `extra` summed over the shards in that same exchange."""
    summed = np.empty(len(extra))
    rows = rows.sharing_next_total(extra, summed)
    rows.distances()
    return rows, summed


def measure_step(
    rows: Rows, inputs: StepInputs, products: torch.Tensor, checksum: int, lost: bool, shard: int, shards: int
) -> StepMeasurements:
    """Measure the gradients. All else that the shards must share travels in the same sum.

    `checksum` is a short one of the state that they must agree on.
    """
    header = np.zeros(HEADER_FIELDS + shards)
    flags = lost + _FURTHER_PASS * (inputs.same_step and not inputs.absent)
    header[:HEADER_FIELDS] = checksum, checksum**2, flags
    header[HEADER_FIELDS + shard] = _ABSENT * inputs.absent
    mine = to_device(header, rows.device)
    if inputs.scale is not None and not inputs.absent:
        mine[HEADER_FIELDS + shard] = inputs.scale.reshape(())
    extra = torch.cat([products, mine] if inputs.extra_sums is None else [products, mine, inputs.extra_sums])
    rows, summed = measure_distances(rows, extra)
    shared, extra_sums = summed[: len(products) + len(header)], summed[len(products) + len(header) :]
    checksums, squares, flags = map(int, shared[len(products) :][:HEADER_FIELDS])
    further, anyone_lost = divmod(flags, _FURTHER_PASS)
    # The checksums have no variance exactly when all are the same, and every rank sees that alike.
    if checksums**2 != shards * squares:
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
