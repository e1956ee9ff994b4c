"""The guard of a masked job. The rule and the detector see groups, but verdicts and the log name workers."""

import hashlib
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from gradward._base.text import listed
from gradward._core import (
    NOT_FINITE,
    NOTICES,
    Assessment,
    Engine,
    ExclusionPolicy,
    Floats,
    Indices,
    Outcome,
    Outputs,
    PendingStep,
    Rows,
    Settings,
    StepInputs,
    Summary,
    Tally,
    copy_evidence,
    is_due,
    max_tolerance,
    takes_weights,
)
from gradward._server.membership import Membership, by_worker, select_rows
from gradward._server.protocol.job_spec import COMPARABLE_GROUPS
from gradward._server.secure_aggregation.fixed_point import Ranges, sizes_of
from gradward._server.secure_aggregation.grouping import (
    FIRST_STEPS,
    Evidence,
    Group,
    GroupAssigner,
    Groups,
    Suspicion,
)
from gradward._server.training.learner import Learner

_LEFT_OUT = {
    "outlier": "was {size}",
    "left_out": "has been left out of {steps} of the last {of} steps",
}
_DIFFERS = (
    "The mean gradient of the group {} differs steadily from the others'. Unlike data would explain that, "
    "and so would poison, so it stays in with a bounded weight. If all workers should be alike, set "
    "iid=true to have the cause left out and named. If their data differ on purpose, set iid=false."
)
_FAR_OFF = 12.0**2  # Times the typical squared distance. Even unequal data do not explain that.
_RELAYED = {"unequal_data"}  # The other notices would be about groups, under the name of workers.


@dataclass(frozen=True)
class _GroupPolicy(ExclusionPolicy):
    """Reports a group's bad mean as the event `bad_group`."""

    groups: Groups

    def can_name(self, position: int) -> bool:
        """A group is never named, since most of its members may be honest."""
        return False

    def _note_likeness(self, found: Assessment, different: Indices) -> None:
        super()._note_likeness(found, different[:0])
        for group in (self.groups[position] for position in different):
            message = _DIFFERS.format(listed(list(map(repr, group))))
            self.roster.emit("differs", self.step, message, (), {"group": group})

    def _report(self, kind: str, position: int, **data: object) -> None:
        if kind in _LEFT_OUT:
            group = self.groups[position]
            message = (
                f"At step {self.step}, the mean gradient of the group {listed(list(map(repr, group)))} "
                f"{_LEFT_OUT[kind].format(**data)}. Masks hide which member is the cause."
            )
            self.roster.emit("bad_group", self.step, message, (), {"group": group, "sign": kind, **data})


class _WorkerPolicy(ExclusionPolicy):
    """Also names workers that keep withholding a gradient because it is not finite."""

    def note_withheld(self, names: Collection[str], tally: Tally) -> None:
        """Count the workers that say that their values are not finite. Once may be a bad sample."""
        senders = self.roster.flags(map(self.settings.workers.index, names))
        new = tally.count_not_finite(senders & ~self.roster.flags(self.roster.verdicts), self.step)
        for position in np.flatnonzero(new).tolist():
            count = int(tally.not_finite[position])
            if tally.repeats_faults(position) and self.can_name(position):
                reason = f"it says that its values are not finite, as on {count - 1} steps before"
                self.name(position, int(tally.fault_since[position]), NOT_FINITE, reason, ())
            elif is_due(count):
                self._report(NOT_FINITE, position, count=count)


class _GroupEngine(Engine):
    """An engine whose workers are groups. It can leave a group out of a step, but never names one."""

    groups: Groups

    def policy(self, step: int) -> ExclusionPolicy:
        return _GroupPolicy(self.settings, self.roster, self.detector, self.parameters, step, self.groups)


class _WorkerEngine(Engine):
    """The engine of the workers, which never sees their gradients. Its steps are those of `group_engine`."""

    group_engine: _GroupEngine

    def policy(self, step: int) -> _WorkerPolicy:
        return _WorkerPolicy(self.settings, self.roster, self.detector, None, step)

    def begin(self, rows: Rows, inputs: StepInputs) -> PendingStep:
        self.tally.begin_step()
        return self.group_engine.begin(rows, inputs)


@dataclass(frozen=True)
class GroupMeans:
    """One step's complete groups, each by its index in the grouping."""

    matrix: torch.Tensor
    slots: Mapping[int, int]  # The row of `matrix` with its mean.
    losses: Mapping[int, float]
    garbled: Collection[int]  # Those whose masks did not cancel.


class GroupGuard:
    """Aggregates the groups' mean gradients, and names a worker whose groups keep being bad."""

    def __init__(self, settings: Settings, learner: Learner, outputs: Outputs, gaps: list[str]) -> None:
        self.membership = Membership(_WorkerEngine(settings, learner.schema.sizes), outputs, "server", gaps)
        self.membership.guard.monitor.close_with(self)
        self.assigner, self.suspicion = GroupAssigner(settings.key(-1).hex()), Suspicion()
        self.ranges = Ranges.first(len(sizes_of(learner.schema)))
        self.job = secrets.token_hex(16)  # Unlike a run's id, it lasts through restarts.
        self._unjudged = 0  # Updates from too few groups to see a bad one.
        self._size = settings.checks["secure_groups"]["size"]
        self._group_engine: _GroupEngine | None = None  # It lasts as long as its groups,
        self._engine_groups: Groups = ()  # which are these.
        self._logged: Groups = ()
        self._findings: dict[int, bool] = {}  # Whether each decoded group of the last step looked bad.

    def assign(self, names: Collection[str], absent: Collection[str]) -> Groups:
        """The groups of the next step. They are the last one's if they can be."""
        if {name for group in self.suspicion.groups for name in group} != set(names):
            self._open(self.assigner.assign(names, self._size), absent, random=True)
        return self.suspicion.groups

    def keep(self, groups: Groups, absent: Collection[str]) -> None:
        """Go on with groups from before. If they are part of the present grouping, it lasts."""
        if not {*groups} <= {*self.suspicion.groups}:
            same = {*groups} <= {*self._engine_groups}
            self._open(self._engine_groups if same else groups, absent, random=False)

    def aggregate(
        self, joined: Sequence[str], means: GroupMeans, rate: float | None, reference: torch.Tensor | None
    ) -> torch.Tensor:
        """The update from the groups whose masks cancelled, of which there must be one."""
        membership, groups, sound = self.membership, self.suspicion.groups, sorted(means.slots)
        engine = membership.admit(joined)
        places = {name: place for place, at in enumerate(sound) for name in groups[at]}
        losses = {name: loss for at, loss in means.losses.items() for name in groups[at]}
        membership.hear_losses(engine, places, losses, rate)
        view = self._engine.group_engine = self._view_of(sound)
        rows = select_rows(means.matrix, [means.slots[at] for at in sound])
        sizes = self._weights_of([groups[at] for at in sound])
        shares = sizes if takes_weights(engine.settings.rule) else None
        with membership.guard.stepping(rows, StepInputs(reference=reference, weights=shares)) as step:
            outcome = view.decide(step)
            update = rows.average(outcome.weights * sizes) if outcome.update is None else outcome.update
            outcome = replace(outcome, update=update, weights=outcome.weights * (sizes > 0))
            self._findings = dict(zip(sound, _looks_bad(outcome, view.detector.sizes.steps), strict=True))
            if membership.guard.monitor.recorder.wants_steps:
                step.record = self._figures(by_worker(view.step_data(outcome), joined, places), joined, means)
            # Each worker gets its group's weight.
            weights = np.array([outcome.weights[places[name]] if name in places else 0 for name in joined])
            sent = np.array([name in places for name in joined])
            engine.tally.count_left_out(sent & (weights == 0), engine.steps)
            measured = replace(outcome.measured, present=np.ones(len(joined), bool))
            step.outcome = replace(outcome, weights=weights, measured=measured)
        self._unjudged += len(sound) < COMPARABLE_GROUPS
        if self._group_engine is not None and view is not self._group_engine:
            copy_evidence(view, self._group_engine)
        engine.roster.emitted_once |= view.roster.emitted_once & _RELAYED
        return update

    def skip_step(self, joined: Sequence[str], updated: bool) -> None:
        """Count a step in which no groups are compared."""
        self.membership.admit(joined).tally.begin_step()
        self.membership.skip_step()
        self._findings, self._unjudged = {}, self._unjudged + updated

    def update_evidence(
        self, garbled: Collection[int], absent: Collection[str], not_finite: Collection[str]
    ) -> list[Group]:
        """Call it after each step. Returns the groups that were found bad, if that has ended the grouping."""
        engine, suspicion, step = self._engine, self.suspicion, self.membership.steps - 1
        policy, bad_groups = engine.policy(step), []
        # A named member explains a bad sum, so its group is no reason for regrouping, which leaks.
        findings = {
            at: bad and not self._has_named(suspicion.groups[at])
            for at, bad in (self._findings | dict.fromkeys(garbled, True)).items()
        }
        if findings and suspicion.note(step, findings):
            bad_groups = suspicion.close(absent, self.membership.settings.tolerance)
        for name, record in suspicion.take_named().items():
            position = engine.settings.workers.index(name)
            if name not in self.membership.named and policy.can_name(position):
                policy.name(position, record.since, "groups", _reason(record), ())
        policy.note_withheld(not_finite, engine.tally)
        engine.roster.take_events()
        return bad_groups

    def summary(self) -> Summary:
        summary = self.membership.summary()
        summary["secure_groups"] = summary["secure_groups"] | {"unjudged_steps": self._unjudged}
        return summary

    def pardon(self, worker: str) -> None:
        self.membership.pardon(worker)
        self.suspicion.records.pop(worker, None)
        self.assigner.dropouts.pop(worker, None)

    def state_dict(self, checkpoint: Path | None = None) -> dict[str, Any]:
        own = {
            "dealer": asdict(self.assigner),
            "suspicion": asdict(self.suspicion),
            "ranges": asdict(self.ranges),
            "job": self.job,
            "unjudged": self._unjudged,
        }
        return self.membership.state_dict(checkpoint) | {"masking": own | {"size": self._size}}

    def resume(self, saved: Mapping[str, Any] | None, verdicts: Iterable[Mapping[str, Any]]) -> None:
        self.membership.resume(saved, verdicts)
        if own := saved and saved.get("masking"):
            self.assigner, self.ranges = GroupAssigner(**own["dealer"]), Ranges(**own["ranges"])
            records = {name: Evidence(**fields) for name, fields in own["suspicion"]["records"].items()}
            grouping = own["suspicion"] if own["size"] == self._size else {}
            self.suspicion = Suspicion(**grouping | {"records": records})
            self.suspicion.groups = self._engine_groups = tuple(map(tuple, self.suspicion.groups))
            self._logged = self._engine_groups if self.suspicion.age else ()
            # Version 1 has neither. Its job must be the same however often that state is loaded.
            self.job = own.get("job") or hashlib.sha256(self.assigner.secret.encode()).hexdigest()[:32]
            self._unjudged = own.get("unjudged", 0)

    def close(self) -> None:
        self.membership.guard.end(self.summary())

    @property
    def _engine(self) -> _WorkerEngine:
        return cast(_WorkerEngine, self.membership.guard.engine)

    def _has_named(self, group: Group) -> bool:
        return not self.membership.named.keys().isdisjoint(group)

    def _weights_of(self, groups: Sequence[Group]) -> Floats:
        """A group's size, or 0 if it has a named member. It is still compared with the others."""
        settings, sizes = self.membership.settings, np.array(list(map(len, groups)), float)
        tainted = np.array(list(map(self._has_named, groups)))
        excludes = settings.action == "exclude" and settings.rule.name in ("auto", "mean")
        return sizes * ~tainted if excludes and 2 * tainted.sum() < len(groups) else sizes

    def _open(self, groups: Groups, absent: Collection[str], random: bool) -> None:
        self.suspicion.close(absent, self.membership.settings.tolerance)
        self.suspicion.open(groups, random)
        if random or groups != self._engine_groups:
            self._group_engine, self._engine_groups = None, groups

    def _view_of(self, sound: list[int]) -> _GroupEngine:
        """An engine for those groups alone, so that its majorities are this step's."""
        rule, count = self.membership.settings.rule, len(self.suspicion.groups)
        self._group_engine = view = self._group_engine or self._blank(range(count))
        if len(sound) < count:
            copy_evidence(self._group_engine, view := self._blank(sound))
        tolerance = max_tolerance(rule, view.n) if rule.f is None else rule.f
        view.settings = replace(view.settings, tolerance=tolerance)
        view.steps, view.previous = self.membership.steps, self._engine.previous
        view.roster.take_events()
        return view

    def _blank(self, groups: Sequence[int]) -> _GroupEngine:
        own = self._engine
        engine = _GroupEngine(replace(self.membership.settings, workers=tuple(groups)), own.parameters)
        engine.groups = tuple(self.suspicion.groups[at] for at in groups)
        engine.summariser, engine.roster.listener = own.summariser, own.roster.listener
        engine.roster.emitted_once = (NOTICES.keys() - _RELAYED) | own.roster.emitted_once
        return engine

    def _figures(self, figures: dict[str, Any], joined: Sequence[str], means: GroupMeans) -> dict[str, Any]:
        """Each worker has its group's `figures`, but is a suspect only on evidence of its own."""
        groups = self.suspicion.groups
        sent = {name for at in (*means.slots, *means.garbled) for name in groups[at]}
        bad = {*means.garbled, *(at for at, is_bad in self._findings.items() if is_bad)}
        figures["absent"] = [name for name in joined if name not in sent]
        figures["suspect"] = sorted({name for at in bad for name in groups[at]} & self.suspicion.suspects())
        figures["compared"] = len(means.slots)
        if groups != self._logged:
            figures["groups"] = self._logged = groups
        return figures


def _looks_bad(outcome: Outcome, steps: Floats) -> list[bool]:
    """For each group. In a grouping's first steps it must be far off, since its data may merely differ."""
    if (seen := outcome.measured.assessment) is None:
        return [False] * len(outcome.weights)
    is_clear = (steps[seen.workers] > FIRST_STEPS) | (seen.distance_ratios >= _FAR_OFF)
    return list(map(bool, seen.severe & is_clear))


def _reason(record: Evidence) -> str:
    return (
        f"its group's sum was bad in {record.spoilt} of {record.deals} random groupings, where chance and "
        f"other bad members would explain about {record.expected:.0f}"
    )
