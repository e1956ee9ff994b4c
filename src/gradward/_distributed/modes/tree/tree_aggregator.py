"""One step through a tree of groups, from the workers to the root."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch

from gradward._base.errors import WorkerNamedError
from gradward._base.events import Verdict, Worker
from gradward._core import (
    AFTER_A_PARDON,
    CONSEQUENCES,
    Engine,
    ExclusionPolicy,
    Flags,
    Floats,
    Outcome,
    Placement,
    Rows,
    Settings,
    StepInputs,
    StepMeasurements,
    as_percentages,
    short,
    verdict_fields,
    verdict_of,
)
from gradward._distributed.modes.tree.group_aggregator import (
    DISTANCE_RATIO,
    LEFT_OUT,
    SCORE_COLUMNS,
    SUSPECT,
    GroupAggregator,
    WorkerStatus,
)
from gradward._distributed.topology.plans import Group, Members
from gradward._distributed.topology.tolerance import worst_placement

_LONGEST = 1e300
GroupEvent = tuple[str, str, list[int], dict[str, Any]]  # An event's kind, message, members and data.


class Transport(Protocol):
    """Moves gradients up the tree: within one process, or between a job's ranks."""

    def gather(self, group: Group) -> Rows:
        """The gradients of the group's children."""

    def keep(self, group: Group, row: torch.Tensor) -> None:
        """Take the group's own gradient."""

    def update(self) -> torch.Tensor:
        """The root's gradient, whole."""

    def share(self, scores: Floats, events: list[GroupEvent]) -> tuple[Floats, list[GroupEvent]]:
        """Turn what this rank's groups found into what all did. `scores` has a line for each worker."""


class LocalTransport:
    """A transport for gradients that are all in this process."""

    def __init__(self, rows: torch.Tensor) -> None:
        self._rows: dict[Members, torch.Tensor] = {(worker,): row for worker, row in enumerate(rows)}

    def gather(self, group: Group) -> Rows:
        return Rows.of([torch.stack([self._rows[child.members] for child in group.children])])

    def keep(self, group: Group, row: torch.Tensor) -> None:
        self._rows[group.members] = row

    def update(self) -> torch.Tensor:
        return self._rows[max(self._rows, key=len)]

    def share(self, scores: Floats, events: list[GroupEvent]) -> tuple[Floats, list[GroupEvent]]:
        return scores, events


@dataclass(frozen=True)
class _TreePolicy(ExclusionPolicy):
    """A tree's policy: its tolerance depends on where the bad workers are, not only on their number."""

    engine: "TreeAggregator"

    def need_quorum(self, measured: StepMeasurements) -> None:
        bad = ~(measured.finite | bool(measured.scale)) | self.roster.flags(self.roster.proven)
        # Gradients that are not finite are dropped in any group, so a minority of them never stops the job.
        tolerable = 2 * bad.sum() < self.n or worst_placement(
            self.engine.root, self.settings.rule, bad.nonzero()[0]
        )
        if not tolerable or not (~bad & ~self.engine.excluded).any():
            super().need_quorum(measured)

    def stop_if_named(self) -> None:
        super().stop_if_named()
        if self.settings.action == "stop" and self.engine.groups_named:
            verdicts = " ".join(map(str, self.engine.groups_named.values()))
            raise WorkerNamedError(f"{verdicts} No update was made. Replace or pardon the group to go on.")

    def note_weakness(self, measured: StepMeasurements, weights: Floats) -> None:
        bad = self.engine.excluded.nonzero()[0].tolist()
        if not bad or self.settings.action == "watch":
            return
        facts = {"rule": self.settings.rule.name, "f": self.settings.tolerance}
        if kept := [worker for worker in bad if weights[worker]]:
            self.roster.emit_once("kept_in", self.step, kept, **facts)
        if not self.engine.tolerance_left():
            self.roster.emit_once("tolerance_spent", self.step, bad, **facts)


class TreeAggregator(Engine):
    """The engine of a whole tree, which reads only the gradients' lengths and leaves the rest to its groups.

    It handles proofs, loss scales and verdicts. Each group's `GroupAggregator` finds the suspects among its
    own children.
    """

    summarises = False
    transport: Transport  # The host sets it before each step.

    def __init__(
        self,
        root: Group,
        settings: Settings,
        parameters: dict[str, int] | None = None,
        rank: int | None = None,
        placements: tuple[Placement, ...] | None = None,
    ) -> None:
        super().__init__(settings, parameters, rank or 0, placements)
        mine = [group for group in root.walk() if rank is None or rank in group.members]
        self.root = root
        self.aggregators = [GroupAggregator(group, settings, parameters, rank) for group in mine]
        self.groups_named: dict[Members, Verdict] = {}
        self.scores = np.zeros((self.n, SCORE_COLUMNS))  # Of the latest step.

    @property
    def excluded(self) -> Flags:
        """Who is named, or in a group that is."""
        return self.named | self.roster.flags(member for members in self.groups_named for member in members)

    def tolerance_left(self) -> int:
        return max(
            len(worst_placement(self.root, self.settings.rule, set(self.excluded.nonzero()[0]))) - 1, 0
        )

    def policy(self, step: int) -> ExclusionPolicy:
        return _TreePolicy(self.settings, self.roster, self.detector, self.parameters, step, self)

    def verdicts(self) -> dict[Worker, Verdict]:
        """Ranks, and under labels such as `host b` the groups in which no rank can be singled out."""
        return super().verdicts() | {verdict.worker: verdict for verdict in self.groups_named.values()}

    def pardon(self, worker: Worker) -> None:
        members = next(
            (each for each, verdict in self.groups_named.items() if verdict.worker == worker), None
        )
        if members is None:
            super().pardon(worker)
            members = (self.settings.workers.index(worker),)
        else:
            del self.groups_named[members]
            self.roster.emitted_once -= AFTER_A_PARDON
            self.roster.emit("group_pardoned", self.steps, f"Group {worker!r} is pardoned.", members)
        for aggregator in self.aggregators:
            aggregator.forget(members)

    def step_data(self, outcome: Outcome) -> dict[str, Any]:
        """This engine measures only lengths, so the rest of a step's record comes from the groups."""
        data = super().step_data(outcome)
        for key in "norm", "spread":
            data.pop(key, None)
        if not outcome.skip:
            suspects = self.roster.names(np.flatnonzero(self.scores[:, SUSPECT] * ~self.named))
            data["suspect"] = tuple(dict.fromkeys([*data["suspect"], *suspects]))
            data["distance"] = as_percentages(self.scores[:, DISTANCE_RATIO])
        if outcome.update is not None:
            data["norm"] = short(float(length_of(outcome.update)) / (outcome.scale or 1.0))
        return data

    def rehearse(self, rows: Rows, inputs: StepInputs) -> Outcome:
        measured = self._measure(rows, inputs)
        self.policy(self.steps).need_quorum(measured)
        scores = self._aggregate_levels(measured, learn=False)
        return Outcome(self.transport.update(), 1 - scores[:, LEFT_OUT], measured)

    def _needs_distances(self) -> bool:
        return False

    def _combine(self, measured: StepMeasurements, inputs: StepInputs) -> tuple[Outcome, None]:
        self.scores, events = self.transport.share(
            self._aggregate_levels(measured, learn=True), self._take_group_events()
        )
        for event in events:
            self._emit_group_event(*event)
        self.policy(self.steps).stop_if_named()
        if self.settings.action == "watch":
            return Outcome(None, measured.present.astype(np.float64), measured), None
        return Outcome(self.transport.update(), 1 - self.scores[:, LEFT_OUT], measured), None

    def _aggregate_levels(self, measured: StepMeasurements, learn: bool) -> Floats:
        """Aggregate level by level. Returns the worst scores that each worker or its groups got."""
        verdicts = {(at,): verdict for at, verdict in self.roster.verdicts.items()} | self.groups_named
        usable = measured.finite & ~self.roster.flags(self.roster.proven)
        counted = measured.present & usable & ~self.excluded
        zero = measured.rows.norms().value == 0
        share = 1 / max(self.passes)
        status = WorkerStatus(
            measured.present, usable, zero, counted, measured.batches, verdicts, measured.scale, share
        )
        scores = np.full((self.n, SCORE_COLUMNS), np.nan)
        suspect_groups: list[Group] = []
        for aggregator in self.aggregators:
            group = aggregator.group
            result = aggregator.aggregate(self.transport.gather(group), status, self.steps, learn)
            self.transport.keep(group, result.update)
            for child, line in zip(group.children, result.scores, strict=True):
                # A suspect group's scores for its members do not count: its outlier may be the honest one.
                members = list(child.members)
                out = np.fmax(scores[members, LEFT_OUT], line[LEFT_OUT])
                scores[members] = line if line[SUSPECT] else np.fmax(scores[members], line)
                scores[members, LEFT_OUT] = out
                suspect_groups += child.walk() if line[SUSPECT] and learn else ()
        for aggregator in self.aggregators:
            if aggregator.group in suspect_groups:
                aggregator.dismiss_evidence()
        return scores

    def _take_group_events(self) -> list[GroupEvent]:
        """Take the events of this rank's groups. Each group's first member reports them."""
        events: list[GroupEvent] = []
        for aggregator in self.aggregators:
            group = aggregator.group
            for event in aggregator.roster.take_events():
                if aggregator.shard == 0:
                    members = [member for at in event.workers for member in group.children[int(at)].members]
                    message = f"Among {group.label(self.settings.workers)}: {event.message}"
                    events.append((event.kind, message, members, dict(event.data)))
        return events

    def _emit_group_event(self, kind: str, message: str, members: list[int], data: dict[str, Any]) -> None:
        """Emit one group's event for the whole job, unless it is known already."""
        roster, consequence = self.roster, CONSEQUENCES[self.settings.action]
        if kind != "named":
            if kind not in roster.emitted_once:
                roster.emitted_once.add(kind)
                roster.emit(kind, self.steps, message, members)
        elif len(members) == 1:
            if members[0] not in roster.verdicts:
                roster.name(members[0], verdict_of(data), consequence)
        elif tuple(members) not in self.groups_named:
            verdict = verdict_of(data)
            reason = f"{verdict.reason}. It is a group, and not all of its ranks need be at fault"
            verdict = self.groups_named[tuple(members)] = replace(verdict, reason=reason)
            roster.emit(
                "group_named", self.steps, f"{verdict} {consequence}", members, verdict_fields(verdict)
            )


def length_of(values: torch.Tensor) -> torch.Tensor:
    """The Euclidean length, finite exactly when all the values are, even if it would overflow."""
    length: torch.Tensor = torch.linalg.vector_norm(values, dtype=torch.float64)
    if values.dtype == torch.float64:
        return torch.where(values.isfinite().all(), length.clamp(max=_LONGEST), torch.nan)
    return length
