"""The guard of a masked job. The rule and the signs see groups, while verdicts and the log are of workers."""

import hashlib
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gradward._base.events import Worker
from gradward._base.text import listed
from gradward._core.aggregation.rows import Rows
from gradward._core.aggregation.rule import max_tolerance, takes_weights
from gradward._core.guard import state, statistics
from gradward._core.guard.changing import ChangingGuard
from gradward._core.guard.engine import Engine
from gradward._core.guard.notices import NOTICES
from gradward._core.guard.policy import ExclusionPolicy
from gradward._core.guard.recorder import Outputs
from gradward._core.guard.roster import NOT_FINITE
from gradward._core.guard.settings import Settings
from gradward._core.guard.step import Outcome, StepInputs
from gradward._core.guard.summary import Summary
from gradward._core.guard.tally import Tally, is_due
from gradward._server.masking.dealer import Dealer, Group, Groups
from gradward._server.masking.ranges import Ranges
from gradward._server.masking.suspicion import FIRST_STEPS, Record, Suspicion
from gradward._server.protocol.blueprint import ModelSchema
from gradward._server.protocol.masked.parts import sizes_of

_BLATANT = 12.0**2  # Times the typical squared distance. Even unequal data do not explain that.
COMPARABLE = 3  # The fewest groups among which a bad one stands out.
_RELAYED = {"unequal_data"}  # The other notices would be about groups, under the name of workers.


@dataclass(frozen=True)
class Sums:
    """One step's complete groups, each by its place in the deal."""

    matrix: torch.Tensor
    slots: Mapping[int, int]  # The row of `matrix` with its mean.
    losses: Mapping[int, float]
    garbled: Collection[int]  # Those whose masks did not cancel.


_LEFT_OUT = {
    "outlier": "was {times:g} times as long as is typical",
    "left_out": "has been left out of {steps} of the last {of} steps",
}


@dataclass(frozen=True)
class _GroupCourt(ExclusionPolicy):
    groups: Groups

    def has_room_for(self, position: int) -> bool:
        """A group is never named, since most of its members may be honest."""
        return False

    def _report(self, kind: str, position: int, **data: object) -> None:
        if kind in _LEFT_OUT:
            group = self.groups[position]
            message = (
                f"At step {self.step}, the mean gradient of the group {listed(list(map(repr, group)))} "
                f"{_LEFT_OUT[kind].format(**data)}. Masks hide which member is the cause."
            )
            self.roster.tell("bad_group", self.step, message, (), {"group": group, "sign": kind, **data})


class _WorkerCourt(ExclusionPolicy):
    def note_withheld(self, names: Collection[str], tally: Tally) -> None:
        """Of workers that say that their values are not finite. Once may be a bad sample."""
        senders = self.roster.flags(map(self.settings.workers.index, names))
        new = tally.count_not_finite(senders & ~self.roster.flags(self.roster.verdicts), self.step)
        for position in np.flatnonzero(new).tolist():
            count = int(tally.not_finite[position])
            if tally.repeats_faults(position) and self.has_room_for(position):
                reason = f"it says that its values are not finite, as on {count - 1} steps before"
                self.name(position, int(tally.fault_since[position]), NOT_FINITE, reason, ())
            elif is_due(count):
                self._report(NOT_FINITE, position, count=count)


class _Engine(Engine):
    groups: Groups

    def policy(self, step: int) -> ExclusionPolicy:
        return _GroupCourt(self.settings, self.roster, self.detector, self.parameters, step, self.groups)


class GroupGuard(ChangingGuard):
    def __init__(self, settings: Settings, blueprint: ModelSchema, outputs: Outputs, gaps: list[str]) -> None:
        super().__init__(settings, blueprint.sizes, {}, outputs, gaps)
        self.dealer, self.suspicion = Dealer(settings.key(-1).hex()), Suspicion()
        self.ranges = Ranges.first(len(sizes_of(blueprint)))
        self.job = secrets.token_hex(16)  # Unlike a run, it lasts through restarts.
        self._unjudged = 0  # Updates from too few groups to see a bad one.
        self._size = settings.checks["secure_groups"]["size"]
        self._judge: Engine | None = None  # It lasts as long as its groups,
        self._judged: Groups = ()  # which are these.
        self._logged: Groups = ()
        self._findings: dict[int, bool] = {}  # Whether each sound group of the last step looked bad.

    def seat(self, names: Collection[str], absent: Collection[str]) -> Groups:
        """The groups of the next step. They are the last one's if they can be."""
        if {name for group in self.suspicion.groups for name in group} != set(names):
            self._open(self.dealer.deal(names, self._size), absent, random=True)
        return self.suspicion.groups

    def keep(self, groups: Groups, absent: Collection[str]) -> None:
        """Go on with groups that were dealt before. If they are of the present deal, it lasts."""
        if not {*groups} <= {*self.suspicion.groups}:
            same = {*groups} <= {*self._judged}
            self._open(self._judged if same else groups, absent, random=False)

    def summary(self) -> Summary:
        summary = super().summary()
        summary["secure_groups"] = summary["secure_groups"] | {"unjudged_steps": self._unjudged}
        return summary

    def judge(
        self, seats: Sequence[str], sums: Sums, rate: float | None, reference: torch.Tensor | None
    ) -> torch.Tensor:
        """The update from the groups whose masks cancelled, of which there must be one."""
        engine, groups, scribe = self._for(seats), self.suspicion.groups, self.monitor
        place = {name: at for at in sums.slots for name in groups[at]}
        losses = {name: sums.losses[at] for name, at in place.items() if at in sums.losses}
        self._hear(engine, place, losses, rate)
        engine.tally.begin_step()
        sound, view = sorted(sums.slots), self._view_of(sorted(sums.slots))
        index = np.array([sums.slots[at] for at in sound])
        rows = replace(Rows.of([sums.matrix]), index=index, n=len(sound))
        sizes = np.array([len(groups[at]) for at in sound], float)
        tainted = np.array([self._has_named(groups[at]) for at in sound])
        if self._settings.action == "exclude" and self._settings.rule.name in ("auto", "mean"):
            # Such a group is still one of those that the others are compared with.
            sizes *= ~tainted if 2 * tainted.sum() < len(sound) else 1
        extra_sums = scribe.extra_sums(rows.device) if scribe.tracks else None
        worth = sizes if takes_weights(self._settings.rule) else None
        outcome = view.step(rows, StepInputs(reference=reference, extra_sums=extra_sums, weights=worth))
        update = rows.average(outcome.weights * sizes) if outcome.update is None else outcome.update
        self._unjudged += len(sound) < COMPARABLE
        if self._judge is not None and view is not self._judge:
            state.carry(view, self._judge)
        engine.roster.said |= view.roster.said & _RELAYED
        engine.steps += 1
        if engine.keeps_previous:
            engine.previous = update.clone()
        grave = [False] * len(sound)
        if (seen := outcome.measured.assessment) is not None:
            grave = (
                seen.severe
                & ((seen.history.steps_seen >= FIRST_STEPS) | (seen.geometry.distance_ratio >= _BLATANT))
            ).tolist()
        rank = {name: sound.index(at) for name, at in place.items()}
        self._record(
            view,
            replace(outcome, update=update, weights=outcome.weights * (sizes > 0)),
            rank,
            sums.garbled,
            grave,
        )
        self._findings = dict(zip(sound, grave, strict=True))
        return update

    def pass_over(self, seats: Sequence[str], updated: bool) -> None:
        """Count a step in which no groups are compared."""
        engine = self._for(seats)
        engine.tally.begin_step()
        engine.steps, self._unjudged = engine.steps + 1, self._unjudged + updated
        self._findings, self.loss = {}, None

    def weigh(
        self, garbled: Collection[int], absent: Collection[str], not_finite: Collection[str]
    ) -> list[Group]:
        """After each step. Returns the groups that were found spoilt, if that has ended the deal."""
        engine, suspicion, step = self.engine, self.suspicion, self.steps - 1
        policy, spoilt = _WorkerCourt(engine.settings, engine.roster, engine.detector, None, step), []
        # A named member explains a bad sum, so its group is no reason for a new deal, which leaks.
        findings = {
            at: bad and not self._has_named(suspicion.groups[at])
            for at, bad in (self._findings | dict.fromkeys(garbled, True)).items()
        }
        if findings and suspicion.note(step, findings):
            spoilt = suspicion.close(absent, self._settings.tolerance)
        for name, record in suspicion.take_guilty().items():
            position = engine.settings.workers.index(name)
            if name not in self.named and policy.has_room_for(position):
                policy.name(position, record.since, "groups", _reason(record), ())
        policy.note_withheld(not_finite, engine.tally)
        engine.roster.take_events()
        return spoilt

    def pardon(self, worker: Worker) -> None:
        super().pardon(worker)
        self.suspicion.records.pop(str(worker), None)
        self.dealer.dropouts.pop(str(worker), None)

    def state_dict(self, checkpoint: Path | None = None) -> dict[str, Any]:
        own = {
            "dealer": asdict(self.dealer),
            "suspicion": asdict(self.suspicion),
            "ranges": asdict(self.ranges),
            "job": self.job,
            "unjudged": self._unjudged,
        }
        return super().state_dict(checkpoint) | {"masking": own | {"size": self._size}}

    def resume(self, saved: Mapping[str, Any] | None, verdicts: Iterable[Mapping[str, Any]]) -> None:  # type: ignore[override]
        super().resume(saved, verdicts)
        if own := saved and saved.get("masking"):
            self.dealer, self.ranges = Dealer(**own["dealer"]), Ranges(**own["ranges"])
            records = {name: Record(**fields) for name, fields in own["suspicion"]["records"].items()}
            deal = own["suspicion"] if own["size"] == self._size else {}
            self.suspicion = Suspicion(**deal | {"records": records})
            self.suspicion.groups = self._judged = tuple(map(tuple, self.suspicion.groups))
            self._logged = self._judged if self.suspicion.age else ()
            # Version 1 has neither. Its job must be the same however often that state is loaded.
            self.job = own.get("job") or hashlib.sha256(self.dealer.secret.encode()).hexdigest()[:32]
            self._unjudged = own.get("unjudged", 0)

    def _has_named(self, group: Group) -> bool:
        return not self.named.keys().isdisjoint(group)

    def _open(self, groups: Groups, absent: Collection[str], random: bool) -> None:
        self.suspicion.close(absent, self._settings.tolerance)
        self.suspicion.open(groups, random)
        if random or groups != self._judged:
            self._judge, self._judged = None, groups

    def _for(self, seats: Sequence[str]) -> Engine:
        if len(seats) != self.engine.n:
            self.engine = self._carried(self.engine, tuple(seats))
        return self.engine

    def _view_of(self, sound: list[int]) -> Engine:
        """An engine for those groups alone, so that its majorities are this step's."""
        rule, count = self._settings.rule, len(self.suspicion.groups)
        self._judge = view = self._judge or self._blank(range(count))
        if len(sound) < count:
            state.carry(self._judge, view := self._blank(sound))
        tolerance = max_tolerance(rule, view.n) if rule.f is None else rule.f
        view.settings = replace(view.settings, tolerance=tolerance)
        view.steps, view.previous = self.steps, self.engine.previous
        view.roster.take_events()
        return view

    def _blank(self, groups: Sequence[int]) -> Engine:
        engine, own = _Engine(replace(self._settings, workers=tuple(groups)), self._parameters), self.engine
        engine.groups = tuple(self.suspicion.groups[at] for at in groups)
        engine.detector.sketcher, engine.roster.listener = own.detector.sketcher, own.roster.listener
        engine.roster.said = (NOTICES.keys() - _RELAYED) | own.roster.said
        return engine

    def _record(
        self,
        view: Engine,
        outcome: Outcome,
        rank: Mapping[str, int],
        garbled: Collection[int],
        grave: list[bool],
    ) -> None:
        """Each worker gets its group's figures, but is a suspect only on evidence of its own."""
        suspicion, scribe, seats = self.suspicion, self.monitor, list(map(str, self.engine.settings.workers))
        figures = None
        if scribe.recorder.wants_steps:
            figures = statistics.step_data(outcome, view.roster)
            for key in "distance", "length":
                figures[key] = [figures[key][rank[name]] if name in rank else None for name in seats]
            spoilers = {name for at in garbled for name in suspicion.groups[at]}
            figures["absent"] = [name for name in seats if name not in rank and name not in spoilers]
            spoilers |= {name for name, at in rank.items() if grave[at]}
            figures["suspect"] = sorted(spoilers & suspicion.suspects())
            figures["compared"] = view.n
            if suspicion.groups != self._logged:
                figures["groups"] = self._logged = suspicion.groups
        weights = np.array([outcome.weights[rank[name]] if name in rank else 0 for name in seats])
        sent = np.array([name in rank for name in seats])
        self.engine.tally.count_left_out(sent & (weights == 0), self.steps - 1)
        measured = replace(outcome.measured, present=np.ones(len(seats), bool))
        scribe.after_step(self.engine, replace(outcome, weights=weights, measured=measured), record=figures)


def _reason(record: Record) -> str:
    return (
        f"its group's sum was bad in {record.spoilt} of {record.deals} random groupings, where bad mates and "
        f"chance would explain about {record.expected:.0f}"
    )
