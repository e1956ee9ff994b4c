"""One step of the defence, on whole rows or on a shard of their columns."""

import zlib
from dataclasses import dataclass

import numpy as np
import torch

from gradward._aggregation.kernels.block import Flags, Indices
from gradward._aggregation.kernels.transfer import to_device
from gradward._aggregation.rows import Rows
from gradward._aggregation.turn import Turn
from gradward._detection import blame
from gradward._detection.case import REFILL_STEPS
from gradward._detection.detector import Accusation, Assessment, Detector
from gradward._errors import ConfigError, QuorumError, WorkerNamedError
from gradward._events import Verdict
from gradward._guard.momentum import Momentum, advanced
from gradward._guard.notices import CONSEQUENCES
from gradward._guard.roster import NOT_FINITE, Roster
from gradward._guard.settings import Settings

_COPIED_FOR = 20
_LONG_SUSPECT = 300


@dataclass(frozen=True)
class Outcome:
    update: torch.Tensor | None  # None stands for the plain mean of all rows, which the host takes.
    excluded: Indices


@dataclass(frozen=True)
class _Look:
    rows: Rows
    finite: Flags
    assessment: Assessment | None


class Engine:
    """All of a guard's state. On every shard it takes the same decisions, and raises the same errors."""

    @torch.inference_mode(False)  # State made in that mode could not be changed outside it.
    def __init__(
        self, settings: Settings, parameters: dict[str, int] | None, shard: int = 0, shards: int = 1
    ) -> None:
        self.settings, self.parameters, self.shard, self.shards = settings, parameters, shard, shards
        self.n = len(settings.workers)
        self.roster = Roster(settings.workers)
        self.detector = Detector(self.n, settings.iid, settings.key(shard), shards)
        self.steps = 0
        self.lost_sketches = False  # By loading another shard's state. The next step tells all shards.
        self.width = None if parameters is None else sum(parameters.values())
        self.momentum: Momentum | None = None
        self.previous: torch.Tensor | None = None  # The host sets it, if the rule starts from there.
        if self.n < 3:
            self.roster.notice("no_majority", 0)
        if settings.action == "watch":
            self.roster.notice("watching", 0)

    @property
    def keeps_previous(self) -> bool:
        return self.settings.rule._uses("centered_clipping") and self.settings.action != "watch"

    @torch.inference_mode(False)
    def step(self, rows: Rows, reference: torch.Tensor | None = None) -> Outcome:
        look = self._look(rows)
        self._stop_if_named()
        self.width = rows.layout.whole_width
        try:
            if self.settings.action != "watch":
                self._need_quorum(look.finite)
            self._name_not_finite(look)
            if look.assessment is not None:
                self._weigh(look.rows, look.assessment)
            self._stop_if_named()
            outcome, self.momentum = self._aggregate(look, reference)
            self._note_weakness(outcome)
        finally:
            self.steps += 1
        return outcome

    def rehearse(self, rows: Rows, reference: torch.Tensor | None = None) -> Outcome:
        """What `step` would give, short of naming anyone, with no change of state."""
        look = self._look(rows)
        self._need_quorum(look.finite)
        return self._aggregate(look, reference)[0]

    def pardon(self, position: int) -> None:
        self.roster.pardon(position, self.steps)
        self.detector.forget(position)
        if self.momentum is not None:
            self.momentum.averages[position] = 0

    def _look(self, rows: Rows) -> _Look:
        products = self.detector.products(rows.device)
        case, roster = self.detector.case, self.roster
        standing = (
            self.steps,
            sorted(roster.verdicts),
            sorted(roster.proven),
            case.strikes.tobytes(),
            case.out.tobytes(),
        )
        mark = zlib.crc32(repr(standing).encode()) % 2**20
        mine = torch.cat(
            [products, to_device(np.array([mark, mark**2, self.lost_sketches], float), rows.device)]
        )
        shared = np.empty(len(mine))
        rows = rows.sharing_next_total(mine, shared)
        rows.distances()
        marks, squares, lost = map(int, shared[-3:].tolist())
        # The marks have no variance exactly when all are the same, and every rank sees that alike.
        if marks**2 != self.shards * squares:
            raise ConfigError(
                "The ranks' guards disagree on the step or on the evidence, so no update was made. Call "
                "pardon() on every rank at the same step, and load_state_dict() on every rank with states "
                "from the same step of one run."
            )
        if lost:
            case.refilling[0], self.lost_sketches = REFILL_STEPS, False
        finite = np.isfinite(rows.norms().value)
        workers = np.flatnonzero(finite & ~self.roster.flags(self.roster.verdicts))
        if len(workers) < 3:
            return _Look(rows, finite, None)
        return _Look(rows, finite, self.detector.assess(rows.select(workers), workers, shared[:-3]))

    def _need_quorum(self, finite: Flags) -> None:
        settings, roster = self.settings, self.roster
        bad = np.flatnonzero(~finite | roster.flags(roster.proven))
        if len(bad) <= settings.tolerance and (finite & ~roster.flags(roster.verdicts)).any():
            return
        if not finite.any():
            advice = "Look for the cause in the model, the loss, its scale or the learning rate."
        elif roster.verdicts:
            advice = f"Already named: {roster.spell(roster.verdicts)}. Repair, then pardon them."
        else:
            advice = "Repair or replace them, or use enough workers to withstand that many."
        raise QuorumError(
            f"By step {self.steps}, {len(bad)} of {self.n} workers (namely {roster.spell(bad)}) have sent "
            f"values that are not finite, and rule {settings.rule.name} withstands {settings.tolerance}. "
            f"No update was made. {advice}"
        )

    def _stop_if_named(self) -> None:
        if self.settings.action == "stop" and self.roster.verdicts:
            verdicts = " ".join(map(str, self.roster.verdicts.values()))
            raise WorkerNamedError(f"{verdicts} No update was made. Replace or pardon the worker to go on.")

    def _name_not_finite(self, look: _Look) -> None:
        senders = [int(position) for position in np.flatnonzero(~look.finite)]
        if 2 * len(senders) >= self.n:  # Then it is the model that has diverged.
            self.roster.notice("diverged", self.steps, senders)
            return
        for position in senders:
            self.roster.proven.add(position)
            if position not in self.roster.verdicts:
                count, affected = blame.not_finite(look.rows, position, self._parameters(look.rows))
                reason = f"{count} of the {self.width} values in its gradient are not finite"
                since = self.detector.case.suspect_since(position, self.steps)
                self._name(position, since, NOT_FINITE, reason, affected)

    def _weigh(self, rows: Rows, seen: Assessment) -> None:
        roster, active = self.roster, rows.select(seen.workers)
        accusations = self.detector.learn(active, seen, self.steps)
        if seen.unequal and self.settings.iid:
            roster.notice("unequal_data", self.steps, ratio=seen.drift.inequality**0.5)
        if not seen.picture.idle and not seen.picture.distances.any():
            roster.notice("identical", self.steps)
        out = seen.weights == 0
        # Copies that are suspects as well get a verdict of their own soon enough.
        if len(copies := seen.workers[(seen.past.copy_streak >= _COPIED_FOR) & ~out]):
            roster.notice("copying", self.steps, copies)
        suspects = seen.workers[out & ~seen.grave]
        if len(suspects := suspects[self.detector.case.since[suspects] <= self.steps - _LONG_SUSPECT]):
            roster.notice("long_suspect", self.steps, suspects, steps=_LONG_SUSPECT)
        for accusation in accusations:
            if 2 * (len(roster.verdicts) + 1) < self.n:
                self._convict(rows, active.average(seen.weights), accusation)
            else:
                roster.notice("too_many_suspects", self.steps, [accusation.worker])

    def _convict(self, rows: Rows, centre: torch.Tensor, accusation: Accusation) -> None:
        reason = accusation.reason
        if len(accusation.partners):
            reason += f", in step with {self.roster.spell(accusation.partners)}"
        affected = blame.most_changed(rows, accusation.worker, self._parameters(rows), centre)
        self._name(accusation.worker, accusation.since, accusation.kind, reason, affected)

    def _name(self, position: int, since: int, kind: str, reason: str, affected: tuple[str, ...]) -> None:
        verdict = Verdict(self.settings.workers[position], since, self.steps, kind, reason, affected)
        self.roster.name(position, verdict, CONSEQUENCES[self.settings.action])

    def _parameters(self, rows: Rows) -> dict[str, int]:
        return self.parameters or blame.column_ranges(rows.layout.whole_width)

    def _aggregate(self, look: _Look, reference: torch.Tensor | None) -> tuple[Outcome, Momentum | None]:
        settings, roster, rows = self.settings, self.roster, look.rows
        if settings.action == "watch":
            return Outcome(None, np.arange(0)), None
        unproven = look.finite & ~roster.flags(roster.proven)
        counted = unproven & ~roster.flags(roster.verdicts)
        if settings.rule.name == "auto":
            weights = counted.astype(np.float64)
            if look.assessment is not None:
                weights[look.assessment.workers] *= look.assessment.weights
            return Outcome(rows.average(weights), np.flatnonzero(weights == 0)), None
        if settings.rule.name == "mean" and counted.all() and not settings.momentum:
            return Outcome(None, np.arange(0)), None
        # Proof lowers f and suspicion does not. If the rule cannot do without the suspects' rows at the
        # same f, they stay in: it withstands them, and without them it would withstand less.
        f = settings.tolerance - int(np.count_nonzero(~unproven))
        if settings.rule.f is None:
            f = min(f, settings.rule._most(int(counted.sum())) or 0)
        if settings.rule.needs(f) > counted.sum():
            counted = unproven
        kept, momentum = np.flatnonzero(counted), None
        if settings.momentum:
            momentum = advanced(self.momentum, rows, kept, settings.momentum)
            rows = momentum.rows(rows)
        previous = None if self.previous is None else self.previous.to(rows.device)
        turn = Turn(f, kept, self.steps, previous, reference)
        update = settings.rule._apply(rows.select(kept), turn).to(look.rows.dtype)
        return Outcome(update, np.flatnonzero(~counted)), momentum

    def _note_weakness(self, outcome: Outcome) -> None:
        settings, roster = self.settings, self.roster
        if settings.action == "watch" or not roster.verdicts:
            return
        details = {"rule": settings.rule.name, "f": settings.tolerance}
        if kept := sorted(set(roster.verdicts) - set(outcome.excluded)):
            roster.notice("kept_in", self.steps, kept, **details)
        if len(roster.verdicts) >= settings.tolerance:
            roster.notice("tolerance_spent", self.steps, list(roster.verdicts), **details)
