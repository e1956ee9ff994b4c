"""The values that pass through one step: what the host gives, what is measured, and what comes out.

The *host* is whatever holds the guard and brings the gradients: a job, the server, or the user's own code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gradward._base.events import Event
from gradward._core.aggregation.rows import Rows
from gradward._core.arrays import Flags, Floats
from gradward._core.detection.adam import NOMINATION_FIELDS, Moments
from gradward._core.detection.assessment import Assessment
from gradward._core.detection.own_summary import OwnSummary
from gradward._core.detection.summaries import BATCH_FIELDS, Summaries


@dataclass(frozen=True)
class Proof:
    """The host has found that a gradient is not what its worker should have sent."""

    position: int
    since: int
    kind: str
    reason: str
    parameters: tuple[str, ...]


@dataclass(frozen=True)
class OwnGradient:
    """A rank's part in a step where the framework reduces the gradients, and only summaries travel."""

    summary: OwnSummary
    gather: Callable[[torch.Tensor], torch.Tensor]  # Stacks every rank's vector.
    extra: torch.Tensor  # The host's own numbers, to be gathered in the same exchange.
    # If the worker spans several ranks: stacks their vectors. Their `extra` are then added up.
    gather_parts: Callable[[torch.Tensor], torch.Tensor] | None = None


@dataclass(frozen=True)
class Entry:
    """What has gone into an update that was reduced before it was judged."""

    weights: Floats  # Each worker's, from earlier steps.
    gated: Flags  # Whether the gate has stopped some of its tensors,
    passed: Flags  # and for each of them, whether it went in.
    spoiled: bool  # The reduction itself has gone wrong.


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
    watched: torch.Tensor | None = None  # From `values_at`, if the rows are sketches.
    own: OwnGradient | None = None  # With it, the rows have no columns.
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
    extra: Floats | None = None  # Every rank's `OwnGradient.extra`. The rows are then mere sketches.
    same_step: bool = False
    summaries: Summaries | None = None
    assessment: Assessment | None = None
    excused: tuple[int, ...] = ()  # The workers whose data, as replays show, explain their outliers.

    @property
    def by_summaries(self) -> bool:
        return self.extra is not None


@dataclass(frozen=True)
class Outcome:
    """A step's update, and each worker's weight in it."""

    update: torch.Tensor | None  # None stands for the weighted mean, which a job leaves to its framework.
    weights: Floats  # Zero for the workers that had no part in it.
    measured: StepMeasurements
    skip: bool = False  # The loss scale is too high, and there is no update.
    refund: int = 0  # The doublings that the loss scale is owed.
    clips: Floats | None = None  # What that mean's gradients are first multiplied by, if any is too long.
    leaking: Flags | None = None  # If the update is dropped: who got into it, and should not have,
    bystanders: Flags | None = None  # and who else would have had a part in it.

    @property
    def dropped(self) -> bool:
        """Whether the gradients are set to zero, with those of the step's earlier backward passes."""
        return self.leaking is not None

    @property
    def excluded(self) -> Flags:
        """Who had no part in the update. A dropped one counts against none of its bystanders."""
        out: Flags = self.weights == 0
        return out if self.bystanders is None else out & ~self.bystanders

    @property
    def pulls(self) -> Floats:
        """What each gradient is multiplied by, before their sum is divided by that of the weights."""
        return self.weights if self.clips is None else self.weights * self.clips

    @property
    def present(self) -> Flags:
        return self.measured.present

    @property
    def scale(self) -> float:
        return self.measured.scale

    def vector(self) -> torch.Tensor:
        """The update, computed here if it was left to the framework."""
        return self.measured.rows.average(self.weights) if self.update is None else self.update


@dataclass
class PendingStep:
    """A step that is measured and not yet decided. The host passes it from one phase to the next."""

    inputs: StepInputs
    measured: StepMeasurements
    share: float  # This backward pass's part of an optimizer step.
    wealth: dict[int, Floats] = field(default_factory=dict)  # Of the open trials, before this step's bets.
    screened: bool = False
    refund: int = 0
    entry: Entry | None = None  # From a host that cannot reduce the gradients again.
    outcome: Outcome | None = None
    record: dict[str, Any] | None = None  # The step's figures for the log, if the host has its own.
    events: tuple[Event, ...] = ()  # All since the last step, once this one is over.
