"""The guard of a masked job. The rule and the signs see groups, while verdicts and the log are of workers."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gradward._aggregation.rows import Rows
from gradward._events import Worker
from gradward._guard import state, statistics
from gradward._guard.changing import ChangingGuard
from gradward._guard.court import Court
from gradward._guard.engine import Engine, Outcome
from gradward._guard.look import Situation
from gradward._guard.monitor import Monitor
from gradward._guard.notices import NOTICES
from gradward._guard.outputs import Outputs
from gradward._guard.roster import NOT_FINITE
from gradward._guard.settings import Settings
from gradward._masking.dealer import Dealer, Groups
from gradward._masking.ranges import Ranges
from gradward._masking.suspicion import FIRST_STEPS, Record, Suspicion
from gradward._protocol.blueprint import Blueprint
from gradward._protocol.masked.parts import sizes_of

_BLATANT = 12.0**2  # Times the typical squared distance. Even unequal data do not explain that.
_EARLIER = 4
_RELAYED = {"unequal_data"}  # The other notices would be about groups, under the name of workers.


@dataclass(frozen=True)
class Sums:
    """One step's complete groups, each by its place in the deal."""

    matrix: torch.Tensor
    slots: Mapping[int, int]  # The row of `matrix` with its mean.
    losses: Mapping[int, float]
    garbled: Collection[int]  # Those whose masks did not cancel.


class _Court(Court):
    def has_room_for(self, position: int) -> bool:
        """A group is never named, since most of its members may be honest."""
        return False


class _Engine(Engine):
    def court(self, step: int) -> Court:
        return _Court(self.settings, self.roster, self.detector, self.parameters, step)


class _Monitor(Monitor):
    figures: dict[str, Any]

    def _step_data(self, engine: Engine, outcome: Outcome) -> dict[str, Any]:
        return self.figures


class GroupGuard(ChangingGuard):
    def __init__(self, settings: Settings, blueprint: Blueprint, outputs: Outputs, gaps: list[str]) -> None:
        super().__init__(settings, blueprint.sizes, {}, outputs, gaps)
        self._scribe = _Monitor(self._monitor.recorder, self._monitor.tracks)
        self._monitor = self._scribe
        self.dealer, self.suspicion = Dealer(settings.key(-1).hex()), Suspicion()
        self.ranges = Ranges.first(len(sizes_of(blueprint)))
        self.earlier: list[Groups] = []  # The latest deals that had a model first, newest first.
        self._size = settings.checks["secure_groups"]["size"]
        self._judge: Engine | None = None  # It lasts as long as a deal.
        self._findings: dict[int, bool] = {}  # Whether each sound group of the last step looked bad.

    def seat(self, names: Collection[str], absent: Collection[str], new_model: bool) -> Groups:
        """The groups of the next step. They are the last one's if they can be."""
        if {name for group in self.suspicion.groups for name in group} != set(names):
            self._open(self.dealer.deal(names, self._size), absent, random=True)
        if new_model and (groups := self.suspicion.groups) not in self.earlier[:1]:
            self.earlier = [groups, *self.earlier][:_EARLIER]
        return self.suspicion.groups

    def bring_back(self, groups: Groups, absent: Collection[str]) -> Groups:
        if groups != self.suspicion.groups:
            self._open(groups, absent, random=False)
        return groups

    def judge(
        self, seats: Sequence[str], sums: Sums, rate: float | None, reference: torch.Tensor | None
    ) -> torch.Tensor:
        """The update from the groups whose masks cancelled, of which there must be one."""
        engine, groups, scribe = self._for(seats), self.suspicion.groups, self._scribe
        place = {name: at for at in sums.slots for name in groups[at]}
        losses = {name: sums.losses[at] for name, at in place.items() if at in sums.losses}
        self._hear(engine, place, losses, rate)
        sound, view = sorted(sums.slots), self._view_of(sorted(sums.slots))
        index = np.array([sums.slots[at] for at in sound])
        rows = replace(Rows.of([sums.matrix]), index=index, n=len(sound))
        sizes = np.array([len(groups[at]) for at in sound], float)
        errand = scribe.errand(rows.device) if scribe.tracks else None
        worth = sizes if self._settings.rule._takes_weights else None
        outcome = view.step(rows, Situation(reference, errand=errand, weights=worth))
        update = rows.average(outcome.weights * sizes) if outcome.update is None else outcome.update
        if self._judge is not None and view is not self._judge:
            state.carry(view, self._judge)
        engine.roster.said |= view.roster.said & _RELAYED
        engine.steps += 1
        if engine.keeps_previous:
            engine.previous = update.clone()
        grave = [False] * len(sound)
        if (seen := outcome.look.assessment) is not None:
            grave = (
                seen.grave & ((seen.past.seen >= FIRST_STEPS) | (seen.picture.farness >= _BLATANT))
            ).tolist()
        rank = {name: sound.index(at) for name, at in place.items()}
        self._record(view, replace(outcome, update=update), rank, sums.garbled, grave)
        self._findings = dict(zip(sound, grave, strict=True))
        return update

    def pass_over(self, seats: Sequence[str]) -> None:
        """Count a step that makes no update."""
        self._for(seats).steps += 1
        self._findings = {}

    def weigh(
        self, garbled: Collection[int], absent: Collection[str], not_finite: Collection[str]
    ) -> list[tuple[str, ...]]:
        """After each step. Returns the groups that were found spoilt, if that has ended the deal."""
        engine, suspicion, step = self._engine, self.suspicion, self.steps - 1
        court, spoilt = engine.court(step), []
        findings = self._findings | dict.fromkeys(garbled, True)
        if findings and suspicion.note(step, findings):
            spoilt = suspicion.close(absent, self._settings.tolerance)
        charges = {
            name: (record.since, "groups", _reason(record))
            for name, record in suspicion.take_guilty().items()
        }
        charges |= dict.fromkeys(not_finite, (step, NOT_FINITE, "it says that its values are not finite"))
        for name, charge in charges.items():
            position = engine.settings.workers.index(name)
            if name not in self.named and court.has_room_for(position):
                court.name(position, *charge, ())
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
            "earlier": self.earlier,
        }
        return super().state_dict(checkpoint) | {"masking": own | {"size": self._size}}

    def resume(self, saved: Mapping[str, Any] | None, verdicts: Iterable[Mapping[str, Any]]) -> None:
        super().resume(saved, verdicts)
        if own := saved and saved.get("masking"):
            self.dealer, self.ranges = Dealer(**own["dealer"]), Ranges(**own["ranges"])
            records = {name: Record(**fields) for name, fields in own["suspicion"]["records"].items()}
            deal = own["suspicion"] if own["size"] == self._size else {}
            self.suspicion = Suspicion(**deal | {"records": records})
            self.earlier = [tuple(map(tuple, groups)) for groups in own["earlier"] if deal]

    def _open(self, groups: Groups, absent: Collection[str], random: bool) -> None:
        self.suspicion.close(absent, self._settings.tolerance)
        self.suspicion.open(groups, random)
        self._judge = None

    def _for(self, seats: Sequence[str]) -> Engine:
        if len(seats) != self._engine.n:
            self._engine = self._carried(self._engine, tuple(seats))
        return self._engine

    def _view_of(self, sound: list[int]) -> Engine:
        """An engine for those groups alone, so that its majorities are this step's."""
        rule, count = self._settings.rule, len(self.suspicion.groups)
        self._judge = view = self._judge or self._blank(range(count))
        if len(sound) < count:
            state.carry(self._judge, view := self._blank(sound))
        tolerance = (rule._most(view.n) or 0) if rule.f is None else rule.f
        view.settings = replace(view.settings, tolerance=tolerance)
        view.steps, view.previous = self.steps, self._engine.previous
        view.roster.take_events()
        return view

    def _blank(self, groups: Sequence[int]) -> Engine:
        engine, own = _Engine(replace(self._settings, workers=tuple(groups)), self._parameters), self._engine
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
        suspicion, scribe, seats = self.suspicion, self._scribe, list(map(str, self._engine.settings.workers))
        if scribe.recorder.wants_steps:
            figures = scribe.figures = statistics.step_data(outcome, view.roster)
            for key in "distance", "length":
                figures[key] = [figures[key][rank[name]] if name in rank else None for name in seats]
            spoilers = {name for at in garbled for name in suspicion.groups[at]}
            figures["absent"] = [name for name in seats if name not in rank and name not in spoilers]
            spoilers |= {name for name, at in rank.items() if grave[at]}
            figures["suspect"] = sorted(spoilers & suspicion.suspects())
            if not suspicion.age:
                figures["groups"] = suspicion.groups
        weights = np.array([outcome.weights[rank[name]] if name in rank else 0 for name in seats])
        look = replace(outcome.look, present=np.ones(len(seats), bool))
        scribe.after_step(self._engine, replace(outcome, weights=weights, look=look))


def _reason(record: Record) -> str:
    return (
        f"its group's sum was bad in {record.spoilt} of {record.deals} random groupings, where bad mates and "
        f"chance would explain about {record.expected:.0f}"
    )
