"""Turns one step's evidence into verdicts, notices and refusals."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress

import numpy as np

from gradward._base.errors import QuorumError, WorkerNamedError
from gradward._base.events import Verdict
from gradward._base.text import listed
from gradward._core.aggregation.rows import Rows
from gradward._core.arrays import Flags, Floats, Indices
from gradward._core.detection.assessment import Assessment
from gradward._core.detection.attribution import (
    most_changed_parameters,
    most_changed_tensors,
    non_finite_parameters,
    non_finite_tensors,
    tensor_ratios,
)
from gradward._core.detection.detector import Accusation, Detector
from gradward._core.detection.sizes import TENSORS
from gradward._core.detection.summaries import column_ranges
from gradward._core.guard import combining
from gradward._core.guard.notices import CONSEQUENCES, REPORTS
from gradward._core.guard.roster import NOT_FINITE, OVERFLOW, Roster
from gradward._core.guard.settings import Settings
from gradward._core.guard.step import Outcome, Proof, StepMeasurements
from gradward._core.guard.tally import NEVER_SENT, WINDOW, OverflowDecision, Overflows, Tally, is_due

_COPIED_FOR = 20
_LONG_SUSPECT = 300


@dataclass(frozen=True)
class ExclusionPolicy:
    """Decides, for one step, which workers are named, which warnings are due, and whether to refuse it."""

    settings: Settings
    roster: Roster
    detector: Detector
    parameters: dict[str, int] | None
    step: int

    @property
    def n(self) -> int:
        return len(self.settings.workers)

    def need_quorum(self, measured: StepMeasurements) -> None:
        """Raises `QuorumError` if more gradients are unusable than the rule withstands."""
        settings, roster = self.settings, self.roster
        finite = measured.finite | bool(measured.scale)  # Overflows are judged separately.
        bad = np.flatnonzero(~finite | roster.flags(roster.proven))
        unnamed = measured.present & ~roster.flags(roster.verdicts)
        usable = (finite & unnamed).any() or not (unnamed.any() or measured.present.all())
        if settings.action == "watch" or (len(bad) <= settings.tolerance and usable):
            return
        if not (finite & measured.present).any():
            advice = "Look for the cause in the model, the loss, its scale or the learning rate."
        elif roster.verdicts:
            advice = f"Already named: {roster.format_names(roster.verdicts)}. Repair, then pardon them."
        else:
            advice = "Repair or replace them, or use enough workers to withstand that many."
        or_false = " or failed an audit" * ("replay" in settings.checks)
        raise QuorumError(
            f"At step {self.step}, {len(bad)} of {self.n} workers (namely {roster.format_names(bad)}) have "
            f"sent values that are not finite{or_false}, and rule {settings.rule.name} withstands "
            f"{settings.tolerance}. No update was made. {advice}"
        )

    def stop_if_named(self) -> None:
        if self.settings.action == "stop" and self.roster.verdicts:
            verdicts = " ".join(map(str, self.roster.verdicts.values()))
            raise WorkerNamedError(f"{verdicts} No update was made. Replace or pardon the worker to go on.")

    def note_not_finite(self, measured: StepMeasurements, tally: Tally, sketched: bool) -> None:
        """One such gradient may come from a bad sample. Only a worker that keeps sending them is named."""
        roster, senders = self.roster, ~measured.finite & measured.present
        if 2 * senders.sum() >= measured.present.sum():  # Then it is the model that has diverged.
            roster.emit_once("diverged", self.step, np.flatnonzero(senders).tolist())
            return
        excused = measured.excused
        new = tally.count_not_finite(senders & ~roster.flags(roster.verdicts), self.step, excused)
        for position in np.flatnonzero(new).tolist():
            count = int(tally.not_finite[position])
            if position not in excused and tally.repeats_faults(position) and self.can_name(position):
                reason, affected = self._not_finite(measured, position, sketched)
                first = int(tally.fault_since[position])
                since = min(first, self.detector.standing.suspect_since(position, self.step))
                reason, sizes = (
                    f"{reason}, as on {count - 1} steps before",
                    tensor_ratios(measured.summaries, position),
                )
                self.name(position, since, NOT_FINITE, reason, affected, sizes)
            elif is_due(count):
                self._report(NOT_FINITE, position, count=count)

    def name_proven(self, proofs: Iterable[Proof]) -> None:
        """Name the proven. Verdicts on suspicion may be wrong, so they do not count towards this limit."""
        roster = self.roster
        for proof in proofs:
            if (position := proof.position) in roster.proven:
                continue
            if 2 * (len(roster.proven) + 1) >= self.n:
                roster.emit_once("too_many_suspects", self.step, [position])
                continue
            since = min(proof.since, self.detector.standing.suspect_since(position, self.step))
            if (earlier := roster.verdicts.get(position)) is not None:
                since = min(since, earlier.since)
            roster.proven.add(position)
            self.name(position, since, proof.kind, proof.reason, proof.parameters)

    def judge_overflows(
        self, measured: StepMeasurements, overflows: Overflows, sketched: bool, share: float
    ) -> OverflowDecision:
        """Under loss scaling: decide whether the step is skipped, and name those that keep overflowing."""
        roster = self.roster
        counted = measured.present & ~roster.flags(roster.verdicts)
        lost = roster.flags(roster.proven) | (~measured.finite & ~counted)
        spare = self.settings.tolerance - int(lost.sum())
        decision = overflows.record(measured, counted, spare, self.settings.iid, self.step, share)
        for position in map(int, decision.offenders):
            if self.can_name(position):
                reason, affected = self._not_finite(measured, position, sketched)
                reason = f"it keeps overflowing where most others do not, and now {reason}"
                self.name(position, int(overflows.since[position]), OVERFLOW, reason, affected)
        dropped = np.flatnonzero(counted & ~measured.finite)
        if len(dropped) and not decision.skip and self.settings.action != "watch":
            roster.emit_once("overflow_dropped", self.step, dropped)
        self.need_quorum(measured)
        self.stop_if_named()
        return decision

    def update_evidence(self, measured: StepMeasurements) -> None:
        """Add this step to the detector's evidence, and name those that it then accuses."""
        roster, detector = self.roster, self.detector
        if (found := measured.assessment) is None:
            return
        # Among the few that still have data, the bad may be the majority.
        most_bad = (self.n - 1) // 2 - len(roster.proven)
        if not (measured.present & measured.finite).all() and np.count_nonzero(found.weights) <= most_bad:
            return
        named, width = roster.flags(roster.verdicts), measured.rows.layout.whole_width
        with _unchanged(detector, list(measured.excused)):
            spared = named | roster.flags(measured.excused)
            findings = detector.learn(found, measured.nominations, spared, self.step, width)
        self._note_likeness(found, findings.different[~named[findings.different]])
        for accusation in findings.accusations:
            if self.can_name(accusation.worker):
                self._name_accused(measured, found, accusation)

    def note_outvoted(self, measured: StepMeasurements) -> None:
        """Warn if the rule could freeze tensors that only some workers train."""
        rule, found = self.settings.rule.name, measured.assessment
        if (
            found is None
            or rule in ("auto", "mean")
            or self.settings.action == "watch"
            or not self.parameters
        ):
            return
        if rare := list(compress(self.parameters, found.sizes.rare.sum(0))):
            self.roster.emit_once("outvoted", self.step, parameters=listed(list(map(repr, rare))), rule=rule)

    def note_extremes(self, measured: StepMeasurements, tally: Tally) -> None:
        """Gradients that are far too long, and those that are zero."""
        roster, step = self.roster, self.step
        for position, (times, size) in tally.count_outliers(measured, step).items():
            if position not in roster.verdicts and is_due(count := int(tally.outliers[position])):
                self._report("outlier", position, times=float(f"{times:.3g}"), size=size, count=count)
        for position in np.flatnonzero(tally.count_zeros(measured, step)).tolist():
            if position in roster.verdicts:
                continue
            run = int(tally.zero_run[position])
            if run >= NEVER_SENT and not tally.sent[position] and self.can_name(position):
                reason = f"it contributes nothing: all {run} of its gradients so far are zero"
                self.name(position, step - run + 1, "free_riding", reason, ())
            elif run % WINDOW == 0 and is_due(run // WINDOW):
                self._report("idle", position, steps=run)

    def note_left_out(self, measured: StepMeasurements, out: Flags, tally: Tally) -> None:
        for position in np.flatnonzero(tally.count_left_out(measured.present & out, self.step)).tolist():
            if position not in self.roster.verdicts and is_due(tally.spells[position]):
                steps, of = int(tally.window[position].sum()), min(WINDOW, self.step + 1)
                self._report("left_out", position, steps=steps, of=of, count=int(tally.left_out[position]))

        long_ago = self.detector.standing.since <= self.step - _LONG_SUSPECT
        mostly = (2 * tally.window.sum(1) > WINDOW) & (self.detector.standing.left_out > 0)
        if len(suspects := np.flatnonzero(long_ago & mostly & ~self.roster.flags(self.roster.verdicts))):
            self.roster.emit_once("long_suspect", self.step, suspects, steps=_LONG_SUSPECT)

    def note_dropped(self, outcome: Outcome) -> None:
        if outcome.leaking is not None and len(leaking := np.flatnonzero(outcome.leaking)):
            message = REPORTS["dropped"].format(step=self.step, who=self.roster.format_names(leaking))
            self.roster.emit("dropped", self.step, message, leaking)

    def note_weakness(self, measured: StepMeasurements, weights: Floats) -> None:
        """Warn if absences or verdicts have used up the rule's tolerance."""
        settings, roster = self.settings, self.roster
        if settings.action == "watch":
            return
        details = {"rule": settings.rule.name, "f": settings.tolerance}
        count = int(measured.present.sum())
        if count < self.n and count < settings.rule.needs(settings.tolerance):
            rule = settings.rule if settings.rule.needs(0) <= count else combining.MEDIAN
            roster.emit_once("few_present", self.step, count=count, rule=rule.name, f=settings.tolerance)
        if kept := [position for position in sorted(roster.verdicts) if weights[position]]:
            roster.emit_once("kept_in", self.step, kept, **details)
        if roster.verdicts and len(roster.verdicts) >= settings.tolerance:
            roster.emit_once("tolerance_spent", self.step, list(roster.verdicts), **details)

    def can_name(self, position: int) -> bool:
        """Whether the named would still be a minority with this worker. Warns if not."""
        if not (room := 2 * (len(self.roster.verdicts) + 1) < self.n):
            self.roster.emit_once("too_many_suspects", self.step, [position])
        return room

    def name(
        self,
        position: int,
        since: int,
        kind: str,
        reason: str,
        affected: tuple[str, ...],
        sizes: Floats | None = None,
    ) -> None:
        verdict = Verdict(self.settings.workers[position], since, self.step, kind, reason, affected)
        self.roster.name(position, verdict, CONSEQUENCES[self.settings.action], sizes)

    def _report(self, kind: str, position: int, **data: object) -> None:
        message = REPORTS[kind].format(step=self.step, who=self.roster.format_names([position]), **data)
        self.roster.emit(kind, self.step, message, [position], data)

    def _note_likeness(self, found: Assessment, different: Indices) -> None:
        """Report data that are unequal, and gradients that are the same."""
        roster, directions = self.roster, found.directions
        if len(different) and "differs" not in roster.emitted_once:  # A host may have silenced it.
            message = REPORTS["differs"].format(who=roster.format_names(different))
            roster.emit("differs", self.step, message, different)
        if directions is None:
            return
        if found.unequal and self.settings.iid is not False:
            roster.emit_once("unequal_data", self.step, ratio=directions.inequality**0.5)
        if directions.step.identical:
            roster.emit_once("identical", self.step)
        # Copies that are suspects as well get a verdict of their own soon enough.
        copying = (directions.history.copy_streak >= _COPIED_FOR) & (found.weights[found.placed] > 0)
        if copies := [at for at in found.workers[found.placed][copying] if at not in roster.verdicts]:
            roster.emit_once("copying", self.step, copies)

    def _name_accused(self, measured: StepMeasurements, found: Assessment, accusation: Accusation) -> None:
        reason, affected, rows = accusation.reason, accusation.tensors, measured.rows
        if len(accusation.partners):
            reason += f", in step with {self.roster.format_names(accusation.partners)}"
        if not affected and measured.by_summaries:
            now = found.sizes.ratios[np.searchsorted(found.workers, accusation.worker)]
            ratios = (now + self.detector.sizes.recent[accusation.worker]) / 2
            affected = most_changed_tensors(ratios[TENSORS:][: len(found.sizes.tensors)], found.sizes.tensors)
        elif not affected:
            centre = rows.select(found.workers).average(found.weights)
            affected = most_changed_parameters(rows, accusation.worker, self._parameters(rows), centre)
        sizes = tensor_ratios(measured.summaries, accusation.worker) if accusation.tensors else None
        self.name(accusation.worker, accusation.since, accusation.kind, reason, affected, sizes)

    def _not_finite(
        self, measured: StepMeasurements, position: int, sketched: bool
    ) -> tuple[str, tuple[str, ...]]:
        rows, count = measured.rows, None
        if measured.by_summaries and measured.summaries is not None:
            affected = non_finite_tensors(measured.summaries, position, self._parameters(rows))
        else:
            count, affected = non_finite_parameters(rows, position, self._parameters(rows))
        share = f"{'some' if sketched or count is None else count} of the {rows.layout.whole_width}"
        return f"{share} values in its gradient are not finite", affected

    def _parameters(self, rows: Rows) -> dict[str, int]:
        return self.parameters or column_ranges(rows.layout.whole_width)


@contextlib.contextmanager
def _unchanged(detector: Detector, workers: list[int]) -> Iterator[None]:
    """Keeps the evidence towards a verdict on these workers as it is: their faults, and their trials."""
    trials = {at: detector.trials.open.pop(at) for at in workers if at in detector.trials.open}
    faults = detector.standing.faults[workers]
    yield
    detector.standing.faults[workers] = faults
    detector.trials.open |= trials
