"""The decisions of a step, on whole gradients or on one rank's share of their columns."""

import contextlib
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gradward._base.events import Verdict, Worker
from gradward._core.aggregation.rows import Layout, Rows, RuleContext
from gradward._core.aggregation.rule import reads_distances, rule_uses
from gradward._core.arrays import Flags, Floats, Indices, lower_median
from gradward._core.detection.adam import WATCHED, chances_of, nominate
from gradward._core.detection.detector import Detector
from gradward._core.detection.directions import DirectionHistory
from gradward._core.detection.own_summary import OwnSummary, read_own_summaries
from gradward._core.detection.sizes import fault_sizes
from gradward._core.detection.summaries import Summariser, column_ranges
from gradward._core.guard import combining, statistics
from gradward._core.guard.admission import Admission
from gradward._core.guard.combining import Momentum
from gradward._core.guard.measuring import CHECKSUMS, measure_step
from gradward._core.guard.policy import ExclusionPolicy
from gradward._core.guard.roster import Placement, Roster
from gradward._core.guard.settings import Settings
from gradward._core.guard.step import (
    Outcome,
    PendingStep,
    Proof,
    StepInputs,
    StepMeasurements,
)
from gradward._core.guard.tally import Overflows, Tally

_TOO_LONG_LOG2 = math.log2(10)


class Engine:
    """Holds the evidence on each worker, and turns each step's gradients into an update and verdicts.

    On every rank it takes the same decisions, and raises the same errors. It calls nothing of the host's.
    A step has phases, and between them the host may supply what only it can find out:

        with engine.stepping(rows, inputs) as step:
            if engine.lacks_scale(step):
                engine.set_scale(step, scale)
            if engine.screen(step):
                engine.apply_proofs(step, proofs)
            outcome = engine.decide(step)

    Only `decide` is needed.
    """

    summarises = True  # False for one that leaves the detection to engines of groups.
    shares_key = (
        False  # Whether all ranks sketch under one key, as they must if each sketches its own gradient.
    )

    @torch.inference_mode(False)  # State made in that mode could not be changed outside it.
    def __init__(
        self,
        settings: Settings,
        parameters: dict[str, int] | None,
        shard: int = 0,
        placements: tuple[Placement, ...] | None = None,
    ) -> None:
        """With `placements` this is one rank of a job, where each worker owns a shard."""
        self.settings, self.parameters, self.shard = settings, parameters, shard
        self.n, self.shards = len(settings.workers), len(placements) if placements else 1
        self.roster = Roster(settings.workers, placements)
        self.detector, self.summariser = Detector(self.n, settings.iid), Summariser(settings.key(shard))
        self.overflows = Overflows.blank(self.n)
        self.tally, self.admission = Tally.blank(self.n), Admission.blank(self.n)
        self.steps = 0
        self.passes = 1, 1  # Backward passes in this optimizer step, and in the one before.
        self.lost_sketches = False  # By loading another shard's state. The next step tells all shards.
        self.width = None if parameters is None else sum(parameters.values())
        self.momentum: Momentum | None = None
        self.previous: torch.Tensor | None = None  # The last update, if the rule starts from there.

    def warn_if_unprotected(self) -> None:
        """Warn at the start if these settings protect nothing."""
        if (self.settings.planned or self.n) < 3:
            self.roster.emit_once("no_majority", 0, n=self.settings.planned or self.n)
        if self.settings.action == "watch":
            self.roster.emit_once("watching", 0)

    @property
    def keeps_previous(self) -> bool:
        return rule_uses(self.settings.rule, "centered_clipping") and self.settings.action != "watch"

    @property
    def named(self) -> Flags:
        return self.roster.flags(self.roster.verdicts)

    @property
    def tolerance(self) -> int:
        """How many of the workers that are not proven bad may be so."""
        return max(self.settings.tolerance - len(self.roster.proven), 0)

    def tensors(self, rows: Rows) -> dict[str, int]:
        """The sizes of the gradient's tensors, or of ranges of columns if the guard was told of none."""
        return self.parameters or column_ranges(rows.layout.whole_width)

    @torch.inference_mode(False)
    def own_summary(self, device: torch.device) -> OwnSummary:
        """A blank one, for this rank's next gradient."""
        sizes = (self.parameters or {}).values()
        self.detector.fit(len(sizes), WATCHED)
        return OwnSummary(self.summariser.sketcher.key, sizes, self.watched_columns(), device)

    def fault_sizes(self) -> Floats:
        """For a gate on the tensors of this rank's next gradient."""
        own_tails = bool(self.admission.own_tails[self.shard])
        return fault_sizes(self.detector.sizes, self.shard, self.parameters or {}, own_tails)

    def watched_columns(self) -> Indices:
        """The weights at which the next step will read the gradients, if the host can read the optimizer."""
        columns = self.detector.watch_list.watched_columns
        return columns if len(columns) else np.full(WATCHED, -1)

    def policy(self, step: int) -> ExclusionPolicy:
        return ExclusionPolicy(self.settings, self.roster, self.detector, self.parameters, step)

    def verdicts(self) -> dict[Worker, Verdict]:
        return {verdict.worker: verdict for verdict in self.roster.verdicts.values()}

    def step(self, rows: Rows, inputs: StepInputs) -> Outcome:
        """A whole step, for a host that has nothing to add."""
        with self.stepping(rows, inputs) as step:
            return self.decide(step)

    @contextlib.contextmanager
    def stepping(self, rows: Rows, inputs: StepInputs) -> Iterator[PendingStep]:
        """Measure the gradients. From then on the step counts, even if it is refused."""
        with torch.inference_mode(False):
            step = self.begin(rows, inputs)
            try:
                yield step
            finally:
                self.end()

    def begin(self, rows: Rows, inputs: StepInputs) -> PendingStep:
        measured = self._measure(rows, inputs)
        self.policy(self.steps).stop_if_named()
        self.width, share = rows.layout.whole_width, self._count_pass(measured)
        trials = self.detector.trials.open if "replay" in self.settings.checks else {}
        wealth = {position: trial.wealth.copy() for position, trial in trials.items()}
        if measured.summaries is not None:
            self.detector.bet(measured.summaries, measured.present, share)
        return PendingStep(inputs, measured, share, wealth)

    def lacks_scale(self, step: PendingStep) -> bool:
        """Whether a loss scale that the host has not seen yet could explain values that are not finite."""
        return not step.measured.scale and not (step.measured.finite | self.named).all()

    def set_scale(self, step: PendingStep, scale: float) -> None:
        step.measured = replace(step.measured, scale=scale)

    def screen(self, step: PendingStep) -> bool:
        """Deal with gradients that are not finite, and assess the rest. False if the step is skipped."""
        policy, sketched, step.screened = self.policy(self.steps), step.inputs.sketched, True
        measured = step.measured = self._assessed(step.measured)
        if measured.scale:
            decision = policy.judge_overflows(measured, self.overflows, sketched, step.share)
            step.refund = decision.refund
            if decision.skip:
                step.outcome = Outcome(None, np.zeros(self.n), measured, True, step.refund)
        else:
            policy.need_quorum(measured)
            policy.note_not_finite(measured, self.tally, sketched)
        return step.outcome is None

    def excuse(self, step: PendingStep, position: int) -> None:
        """The worker's data explain its gradient. That is left out as usual, but is no evidence against it.

        Earlier evidence stands. For a gradient that is not finite, call this before `screen`.
        """
        step.measured = replace(step.measured, excused=(*step.measured.excused, position))
        if position in step.wealth:
            self.detector.trials.open[position].wealth = step.wealth[position]

    def apply_proofs(self, step: PendingStep, proofs: Sequence[Proof]) -> None:
        """A gradient that is proven false counts as little as one that is not finite."""
        if proofs:
            self.policy(self.steps).name_proven(proofs)
            sound = step.measured.finite & ~self.roster.flags(proof.position for proof in proofs)
            step.measured = self._assessed(replace(step.measured, finite=sound, assessment=None))

    def decide(self, step: PendingStep) -> Outcome:
        """Weigh the evidence, and make the update. A second call gives the same outcome."""
        if not step.screened:
            self.screen(step)
        step.outcome = step.outcome or self._decide(step)
        return step.outcome

    def end(self) -> None:
        self.steps += 1
        self.roster.remarks.clear()

    def rehearse(self, rows: Rows, inputs: StepInputs) -> Outcome:
        """What a step would give, short of naming anyone, with no change of state."""
        measured = self._measure(rows, inputs)
        self.policy(self.steps).need_quorum(measured)
        return self._combine(self._assessed(measured), inputs)[0]

    def step_data(self, outcome: Outcome) -> dict[str, Any]:
        """The step's figures, for the audit log and the listeners."""
        return statistics.step_data(outcome, self.roster)

    def keep_update(self, layout: Layout, values: torch.Tensor, scale: float) -> None:
        """For a rule that starts from the last update: store those of its columns that `layout` lists."""
        if self.keeps_previous:
            if self.previous is None:
                self.previous = values.new_zeros(layout.whole_width)
            layout.put(values / (scale or 1), self.previous)

    def pardon(self, worker: Worker) -> None:
        position = self.settings.workers.index(worker)
        self.roster.pardon(position, self.steps)
        self.detector.forget(position)
        self.overflows.forget(position)
        self.tally.forget(position)
        self.admission.forget(position)
        if self.momentum is not None:
            self.momentum.averages[position] = 0

    def _decide(self, step: PendingStep) -> Outcome:
        policy, measured = self.policy(self.steps), step.measured
        policy.note_extremes(measured, self.tally)
        policy.update_evidence(measured)
        policy.note_outvoted(measured)
        policy.stop_if_named()
        outcome, momentum = self._combine(measured, step.inputs)
        self.momentum = momentum or self.momentum
        if step.entry is not None:
            peak = combining.peak_length(measured, self.detector.sizes)
            outcome = self.admission.settle(outcome, step.entry, peak, step.share)
            policy.note_dropped(outcome)
        policy.note_left_out(measured, outcome.excluded, self.tally)
        policy.note_weakness(measured, outcome.weights)
        return replace(outcome, refund=step.refund)

    def _count_pass(self, measured: StepMeasurements) -> float:
        """Steps are the optimizer's. Returns the part of one that this backward pass counts for."""
        now, before = self.passes
        if measured.same_step and self.steps:
            self.steps, self.passes = self.steps - 1, (now + 1, before)
        else:
            self.passes = 1, now
            self.tally.begin_step()
        return 1 / max(self.passes)

    def _measure(self, rows: Rows, inputs: StepInputs) -> StepMeasurements:
        part = self._summarise(rows, inputs)
        measured, table = measure_step(
            rows,
            inputs,
            part,
            self._nominate(rows, inputs),
            distances=self._needs_distances(),
            checksum=self._checksum(),
            lost=self.lost_sketches,
            shard=self.shard,
            shards=self.shards,
        )
        if measured.lost_sketches:
            self._restart_sketches()
        return self._with_summaries(measured, table)

    def _needs_distances(self) -> bool:
        """Whether to measure them in the step's first exchange, which saves another."""
        return self.summariser.needs_distances or (
            self.settings.rule.name != "auto" and reads_distances(self.settings.rule)
        )

    def _summarise(self, rows: Rows, inputs: StepInputs) -> torch.Tensor:
        """This shard's part of the workers' summaries."""
        if not self.summarises or inputs.own is not None:
            return torch.empty(0, dtype=torch.float64, device=rows.device)
        tensors = self.tensors(rows)
        self.detector.fit(len(tensors), 0 if inputs.moments is None else WATCHED)
        columns = self.detector.watch_list.watched_columns
        return self.summariser.part(rows, tensors, columns if inputs.watched is None else inputs.watched)

    def _nominate(self, rows: Rows, inputs: StepInputs) -> torch.Tensor:
        """This shard's part of the weights that are to be watched next."""
        moments, detector, tensors = inputs.moments or (), self.detector, self.tensors(rows)
        chances = np.ones(len(moments))
        if moments and self.summarises:
            chances = chances_of(moments, tensors, detector.sizes.recent)
        known = detector.watch_list.leads, self.summariser.sketcher.key
        return nominate(moments, chances, *known, self.steps, self.shard, self.shards, rows.device)

    def _with_summaries(self, measured: StepMeasurements, table: Floats) -> StepMeasurements:
        """`table` is the sum of all shards' parts."""
        if not self.summarises:
            return measured
        if measured.by_summaries:
            summaries = read_own_summaries(
                table, measured.rows.norms(), measured.scale or 1.0, measured.batches
            )
            return replace(measured, summaries=summaries)
        known = measured.rows, self.detector.sizes.tensors, measured.scale or 1.0, measured.batches
        return replace(measured, summaries=self.summariser.read(table, *known))

    def _checksum(self) -> int:
        """Of the decisions so far. Numbers that depend on a processor's rounding are not among them."""
        standing, roster = self.detector.standing, self.roster
        records = standing.left_out, standing.stakes, self.detector.sizes.steps, self.overflows.counts
        numbers = np.concatenate([*records, self.tally.faults, self.tally.zero_run])
        state = self.steps, sorted(roster.verdicts), sorted(roster.proven)
        key = self.summariser.sketcher.key * self.shares_key
        return zlib.crc32(repr(state).encode() + numbers.tobytes() + key) % CHECKSUMS

    def _restart_sketches(self) -> None:
        """Some shard has lost its key and its momentum, so all shards start their averages again."""
        self.detector.directions, self.lost_sketches = DirectionHistory.blank(self.n), False
        self.momentum = None
        if self.settings.momentum:
            self.roster.emit_once("momentum_reset", self.steps)

    def _usable(self, measured: StepMeasurements) -> Flags:
        usable: Flags = measured.finite & measured.present & ~self.roster.flags(self.roster.proven)
        return usable

    def _majority(self, measured: StepMeasurements) -> Flags:
        """The workers among whom this step's majority is found.

        A verdict may be wrong, so the named stay among them: otherwise a minority could get honest workers
        named until it was the majority. Only a named worker's gradient that is zero or very long is left out.
        """
        usable = self._usable(measured)
        named, lengths = usable & self.named, measured.rows.norms().log2()
        if not named.any() or not (unnamed := usable & ~named).any():
            return usable
        peak = combining.peak_length(measured, self.detector.sizes)
        too_long = lengths > max(peak, lower_median(lengths[unnamed])) + _TOO_LONG_LOG2
        majority: Flags = usable & ~(named & (too_long | np.isneginf(lengths)))
        return majority

    def _assessed(self, measured: StepMeasurements) -> StepMeasurements:
        if len(workers := np.flatnonzero(self._majority(measured))) < 3:
            workers = np.flatnonzero(self._usable(measured))
        if len(workers) < 3 or measured.summaries is None:
            return measured
        found = self.detector.assess(measured.summaries, workers, self.tensors(measured.rows))
        return replace(measured, assessment=found)

    def _suspects(self, measured: StepMeasurements) -> Flags:
        if (assessment := measured.assessment) is None:
            return self.detector.standing.recent_suspects(self.steps)
        return self.roster.flags(assessment.workers[assessment.weights == 0])

    def _combine(self, measured: StepMeasurements, inputs: StepInputs) -> tuple[Outcome, Momentum | None]:
        settings, rule, rows, named = self.settings, self.settings.rule, measured.rows, self.named

        def outcome(update: torch.Tensor | None, weights: Floats | Flags) -> Outcome:
            return Outcome(update, weights.astype(np.float64), measured)

        if settings.action == "watch":
            return outcome(None, measured.present), None
        usable, majority, f = self._usable(measured), self._majority(measured), self.tolerance
        counted = usable & ~named
        if rule.f is None and not inputs.sketched:  # No f was promised, so the named stay out.
            usable = counted
        elif settings.planned:
            usable = majority
        if not counted.any():  # Only named ranks have data left.
            return outcome(rows.empty_vector().zero_(), counted), None
        everyone = np.array_equal(counted, measured.present)
        if rule.name == "mean" and (everyone or measured.by_summaries) and not settings.momentum:
            return outcome(None, counted), None
        # With f bad gradients among these, the honest may be too few to outvote them. Then suspects stay out
        # under a static rule too, and long gradients are clipped.
        enough = majority.sum() > 2 * f if rule.name == "auto" else usable.sum() >= rule.needs(f)
        if rule.name != "auto" and inputs.weights is not None:  # A minority is then one by weight.
            enough &= usable.all() and not named.any()
        cap = None
        if not enough and rule.name != "mean":
            suspects = self._suspects(measured)
            if (counted & ~suspects).any():
                usable, counted = usable & ~suspects, counted & ~suspects
            cap = combining.length_cap(measured, self._usable(measured), f, self.detector.sizes)
        if rule.name == "auto":
            weights = counted * (np.ones(self.n) if inputs.weights is None else inputs.weights)
            if (assessment := measured.assessment) is not None:
                weights[assessment.workers] *= assessment.weights
            if not weights.any():  # The majority that stayed in are all named.
                return outcome(rows.empty_vector().zero_(), weights), None
            clips = None if cap is None else combining.clip_factors(rows, counted, cap)
            if measured.by_summaries:
                return Outcome(None, weights, measured, clips=clips), None
            if clips is not None and clips[counted].min() < 1:
                return outcome(rows.weighted_sum(weights * clips / weights.sum()), weights), None
            return outcome(rows.average(weights), weights), None
        choice = combining.choose_rule(settings, measured.present, usable, named, f)
        previous = None if self.previous is None else self.previous.to(rows.device)
        senders = np.flatnonzero(choice.counted)
        sender_weights = None if inputs.weights is None else inputs.weights[senders]
        context = RuleContext(choice.f, senders, self.steps, previous, inputs.reference, sender_weights)
        update, momentum = combining.apply_rule(
            choice.rule, measured, context, settings.momentum, self.momentum, cap
        )
        return outcome(update, choice.counted), momentum
