"""The values that pass through one step: what the host gives, what is measured, and what comes out.

The *host* is whatever holds the guard and brings the gradients: a job, the server, or the user's own code.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gradward._base.errors import ConfigError
from gradward._base.events import Event
from gradward._core.aggregation.rows import Rows
from gradward._core.arrays import Flags, Floats, lower_median, to_device
from gradward._core.detection.adam import NOMINATION_FIELDS, Moments
from gradward._core.detection.assessment import Assessment
from gradward._core.detection.summaries import BATCH_FIELDS, Summaries

_ABSENT = -1
# Above any number of shards, so that one sum holds both this flag's count and another's.
_FURTHER_PASS = 1 << 15
HEADER_FIELDS = 3  # The checksum, its square and the flags.
CHECKSUMS = 1 << 18  # Few enough that the sum of all shards' squares is exact.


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
    batches: torch.Tensor | None = None  # What workers say of their batches: a line for each, or zeros.
    moments: Sequence[Moments] | None = None  # The optimizer's state on this shard, if the host can read it.
    watched: torch.Tensor | None = (
        None  # From `values_at`, if the rows do not hold the gradients' own values.
    )
    same_step: bool = False  # A further backward pass, with no optimizer step since the last.


@dataclass(frozen=True, kw_only=True)
class StepMeasurements:
    """What the step's one exchange has shown. All but `rows` is the same on every rank."""

    rows: Rows
    finite: Flags
    present: Flags
    scale: float = 0.0  # 0 if the loss is not scaled.
    batches: Floats = field(default_factory=lambda: np.zeros((0, BATCH_FIELDS)))
    nominations: Floats = field(default_factory=lambda: np.zeros((0, NOMINATION_FIELDS)))
    lost_sketches: bool = False
    extra_sums: Floats = field(default_factory=lambda: np.zeros(0))
    same_step: bool = False
    summaries: Summaries | None = None
    assessment: Assessment | None = None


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


def measure_with(rows: Rows, parts: Sequence[torch.Tensor], distances: bool) -> tuple[Rows, list[Floats]]:
    """The rows with their lengths or `distances` measured, and `parts` summed in that same exchange."""
    if rows.is_whole and rows.device.type == "cpu":  # There is nothing to sum, and no device to wait for.
        (rows.distances if distances else rows.norms)()
        return rows, [part.cpu().numpy() for part in parts]
    extra = torch.cat([part.flatten() for part in parts])
    rows = rows.sharing_next_total(extra, summed := np.empty(len(extra)))
    (rows.distances if distances else rows.norms)()
    pieces = np.split(summed, np.cumsum([part.numel() for part in parts[:-1]]))
    return rows, [piece.reshape(part.shape) for piece, part in zip(pieces, parts, strict=True)]


def measure_step(
    rows: Rows,
    inputs: StepInputs,
    summaries: torch.Tensor,
    nominations: torch.Tensor,
    *,
    distances: bool,
    checksum: int,
    lost: bool,
    shard: int,
    shards: int,
) -> tuple[StepMeasurements, Floats]:
    """Measure the gradients, and sum the shards' parts of the `summaries`. All else travels in the same sum.

    `checksum` is a short one of the state that the shards must agree on.
    """
    header = np.zeros(HEADER_FIELDS + shards)
    flags = lost + _FURTHER_PASS * (inputs.same_step and not inputs.absent)
    header[:HEADER_FIELDS] = checksum, checksum**2, flags
    header[HEADER_FIELDS + shard] = _ABSENT * inputs.absent
    mine = to_device(header, rows.device)
    if inputs.scale is not None and not inputs.absent:
        mine[HEADER_FIELDS + shard] = inputs.scale.reshape(())
    said = mine.new_zeros((rows.n, BATCH_FIELDS)) if inputs.batches is None else inputs.batches
    parts = summaries, mine, said, nominations, mine[:0] if inputs.extra_sums is None else inputs.extra_sums
    rows, (table, shared, batches, nominated, extra_sums) = measure_with(rows, parts, distances)
    checksums, squares, flags = map(int, shared[:HEADER_FIELDS])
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
    measured = StepMeasurements(
        rows=rows,
        finite=np.isfinite(rows.norms().value),
        present=present,
        scale=lower_median(scales[present]),
        batches=np.nan_to_num(batches, posinf=0).clip(0),
        nominations=nominated,
        lost_sketches=bool(anyone_lost),
        extra_sums=extra_sums,
        same_step=bool(2 * further > np.count_nonzero(shared[-shards:] != _ABSENT)),
    )
    return measured, table
