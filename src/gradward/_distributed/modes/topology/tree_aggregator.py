"""One step through a tree of groups, from the workers to the root."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch

from gradward._base.errors import WorkerNamedError
from gradward._base.events import Verdict, Worker
from gradward._core.aggregation.rows import Rows
from gradward._core.arrays import Flags, Floats
from gradward._core.guard.engine import Engine
from gradward._core.guard.notices import AFTER_A_PARDON, CONSEQUENCES
from gradward._core.guard.policy import ExclusionPolicy
from gradward._core.guard.roster import Seat, verdict_fields
from gradward._core.guard.settings import Settings
from gradward._core.guard.state import verdict_of
from gradward._core.guard.statistics import as_percentages, short
from gradward._core.guard.step import Outcome, PendingStep, StepInputs, StepMeasurements, UsageQuery
from gradward._distributed.modes.topology.group_aggregator import (
    FARNESS,
    LEFT_OUT,
    MARKS,
    SUSPECT,
    GroupAggregator,
    Standing,
)
from gradward._distributed.modes.topology.plans import Group, Members
from gradward._distributed.modes.topology.tolerance import breaking

_LONGEST = 1e300
Letter = tuple[str, str, list[int], dict[str, Any]]  # An event's kind, message, members and data.


class Carrier(Protocol):
    """Moves rows up the tree."""

    def gather(self, group: Group) -> Rows:
        """The rows of the group's children."""

    def keep(self, group: Group, row: torch.Tensor) -> None:
        """Take what the group made of them."""

    def update(self) -> torch.Tensor:
        """The root's row, whole."""

    def share(self, marks: Floats, letters: list[Letter]) -> tuple[Floats, list[Letter]]:
        """Turn what this rank's groups found into what all did. `marks` has a line for each worker."""


class Local:
    """A carrier for rows that are all in this process."""

    def __init__(self, rows: torch.Tensor) -> None:
        self._rows: dict[Members, torch.Tensor] = {(worker,): row for worker, row in enumerate(rows)}

    def gather(self, group: Group) -> Rows:
        return Rows.of([torch.stack([self._rows[child.members] for child in group.children])])

    def keep(self, group: Group, row: torch.Tensor) -> None:
        self._rows[group.members] = row

    def update(self) -> torch.Tensor:
        return self._rows[max(self._rows, key=len)]

    def share(self, marks: Floats, letters: list[Letter]) -> tuple[Floats, list[Letter]]:
        return marks, letters


@dataclass(frozen=True)
class _Court(ExclusionPolicy):
    """What is withstood depends on where the bad workers sit, not only on their number."""

    engine: "TreeAggregator"

    def need_quorum(self, measured: StepMeasurements) -> None:
        bad = ~(measured.finite | bool(measured.scale)) | self.roster.flags(self.roster.proven)
        # Rows that are not finite are dropped wherever they sit, so a minority of them never stops the job.
        bearable = 2 * bad.sum() < self.n or breaking(self.engine.root, self.settings.rule, bad.nonzero()[0])
        if not bearable or not (~bad & ~self.engine.barred).any():
            super().need_quorum(measured)

    def stop_if_named(self) -> None:
        super().stop_if_named()
        if self.settings.action == "stop" and self.engine.groups_named:
            verdicts = " ".join(map(str, self.engine.groups_named.values()))
            raise WorkerNamedError(f"{verdicts} No update was made. Replace or pardon the group to go on.")

    def note_weakness(self, measured: StepMeasurements, weights: Floats) -> None:
        bad = self.engine.barred.nonzero()[0].tolist()
        if not bad or self.settings.action == "watch":
            return
        facts = {"rule": self.settings.rule.name, "f": self.settings.tolerance}
        if kept := [worker for worker in bad if weights[worker]]:
            self.roster.notice("kept_in", self.step, kept, **facts)
        if not self.engine.tolerance_left():
            self.roster.notice("tolerance_spent", self.step, bad, **facts)


class TreeAggregator(Engine):
    """The whole job's engine. It reads only the rows' lengths, and leaves the rest to the councils.

    So proof, loss scales and the roster are the job's affair, and suspicion is each group's.
    """

    carrier: Carrier  # The host sets it before each step.

    def __init__(
        self,
        root: Group,
        settings: Settings,
        parameters: dict[str, int] | None = None,
        rank: int | None = None,
        seats: tuple[Seat, ...] | None = None,
    ) -> None:
        super().__init__(settings, parameters, rank or 0, seats)
        mine = [group for group in root.walk() if rank is None or rank in group.members]
        self.root, self.councils = (
            root,
            [GroupAggregator(group, settings, parameters, rank) for group in mine],
        )
        self.groups_named: dict[Members, Verdict] = {}
        self.marks = np.zeros((self.n, MARKS))  # Of the latest step.

    @property
    def barred(self) -> Flags:
        """Who is named, or in a group that is."""
        return self.named | self.roster.flags(member for members in self.groups_named for member in members)

    def tolerance_left(self) -> int:
        return max(len(breaking(self.root, self.settings.rule, set(self.barred.nonzero()[0]))) - 1, 0)

    def policy(self, step: int) -> ExclusionPolicy:
        return _Court(self.settings, self.roster, self.detector, self.parameters, step, self)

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
            self.roster.said -= AFTER_A_PARDON
            self.roster.tell("group_pardoned", self.steps, f"Group {worker!r} is pardoned.", members)
        for council in self.councils:
            council.forget(members)

    def usage_query(self, step: PendingStep) -> UsageQuery | None:
        """About the last step's suspects, since this step's are found only on the way up the tree."""
        measured = step.measured
        workers = np.flatnonzero(measured.finite & measured.present & ~self.barred)
        out = self.detector.counts.left_out[workers] > 0
        if not self.exemptions.need_survey(workers, out, out, self.steps, early=False):
            return None
        return UsageQuery(measured.rows.select(workers), workers)

    def step_data(self, outcome: Outcome) -> dict[str, Any]:
        """The job's own rows are only lengths, so the rest of a step's record comes from the groups."""
        data = super().step_data(outcome)
        for key in "norm", "spread":
            data.pop(key, None)
        if not outcome.skip:
            suspects = self.roster.names(np.flatnonzero(self.marks[:, SUSPECT] * ~self.named))
            data["suspect"] = tuple(dict.fromkeys([*data["suspect"], *suspects]))
            data["distance"] = as_percentages(self.marks[:, FARNESS])
        if outcome.update is not None:
            data["norm"] = short(float(length_of(outcome.update)) / (outcome.scale or 1.0))
        return data

    def rehearse(self, rows: Rows, inputs: StepInputs) -> Outcome:
        measured = self._measure(rows, inputs)
        self.policy(self.steps).need_quorum(measured)
        marks = self._climb(measured, learn=False)
        return Outcome(self.carrier.update(), 1 - marks[:, LEFT_OUT], measured)

    def _assessed(self, measured: StepMeasurements) -> StepMeasurements:
        return measured

    def _outvotes_rare(self) -> bool:
        return False  # The groups' rules might, but the job as a whole cannot tell.

    def _combine(self, measured: StepMeasurements, inputs: StepInputs) -> tuple[Outcome, None]:
        self.marks, letters = self.carrier.share(self._climb(measured, learn=True), self._letters())
        self.detector.counts.left_out[:] = self.marks[:, SUSPECT]
        for letter in letters:
            self._read(*letter)
        self.policy(self.steps).stop_if_named()
        if self.settings.action == "watch":
            return Outcome(None, measured.present.astype(np.float64), measured), None
        return Outcome(self.carrier.update(), 1 - self.marks[:, LEFT_OUT], measured), None

    def _climb(self, measured: StepMeasurements, learn: bool) -> Floats:
        """For each worker, the worst marks that it or a group of its got."""
        verdicts = {(at,): verdict for at, verdict in self.roster.verdicts.items()} | self.groups_named
        sound = measured.finite & ~self.roster.flags(self.roster.proven)
        counted = measured.present & sound & ~self.barred
        zero, exemptions, share = (
            measured.rows.norms().value == 0,
            self.exemptions.steps_left,
            1 / max(self.passes),
        )
        standing = Standing(
            measured.present, sound, zero, counted, exemptions, verdicts, measured.scale, share
        )
        marks = np.full((self.n, MARKS), np.nan)
        doubted: list[Group] = []
        for council in self.councils:
            group = council.group
            finding = council.hear(self.carrier.gather(group), standing, self.steps, learn)
            self.carrier.keep(group, finding.update)
            for child, line in zip(group.children, finding.marks, strict=True):
                # What a suspect group says of its members is not believed: the outlier may be the honest one.
                members = list(child.members)
                out = np.fmax(marks[members, LEFT_OUT], line[LEFT_OUT])
                marks[members] = line if line[SUSPECT] else np.fmax(marks[members], line)
                marks[members, LEFT_OUT] = out
                doubted += child.walk() if line[SUSPECT] and learn else ()
        for council in self.councils:
            if council.group in doubted:
                council.discount()
        return marks

    def _letters(self) -> list[Letter]:
        letters: list[Letter] = []
        for council in self.councils:
            group = council.group
            for event in council.roster.take_events():
                if council.shard == 0:
                    members = [member for at in event.workers for member in group.children[int(at)].members]
                    message = f"Among {group.label(self.settings.workers)}: {event.message}"
                    letters.append((event.kind, message, members, dict(event.data)))
        return letters

    def _read(self, kind: str, message: str, members: list[int], data: dict[str, Any]) -> None:
        roster, consequence = self.roster, CONSEQUENCES[self.settings.action]
        if kind != "named":
            if kind not in roster.said:
                roster.said.add(kind)
                roster.tell(kind, self.steps, message, members)
        elif len(members) == 1:
            if members[0] not in roster.verdicts:
                roster.name(members[0], verdict_of(data), consequence)
        elif tuple(members) not in self.groups_named:
            verdict = verdict_of(data)
            reason = f"{verdict.reason}. It is a group, and not all of its ranks need be at fault"
            verdict = self.groups_named[tuple(members)] = replace(verdict, reason=reason)
            roster.tell(
                "group_named", self.steps, f"{verdict} {consequence}", members, verdict_fields(verdict)
            )


def length_of(values: torch.Tensor) -> torch.Tensor:
    """Finite exactly when all the values are: one that is merely huge is no proof."""
    length: torch.Tensor = torch.linalg.vector_norm(values, dtype=torch.float64)
    if values.dtype == torch.float64:
        return torch.where(values.isfinite().all(), length.clamp(max=_LONGEST), torch.nan)
    return length
