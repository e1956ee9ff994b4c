"""The decisions of a step, on whole gradients or on one rank's share of their columns."""

import contextlib
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import torch

from gradward._base.events import Verdict, Worker
from gradward._base.text import listed
from gradward._core.aggregation.rows import Layout, Rows, RuleContext
from gradward._core.aggregation.rule import rule_uses
from gradward._core.arrays import Flags, Floats, lower_median
from gradward._core.detection.detector import Detector
from gradward._core.detection.history import REFILL_STEPS
from gradward._core.guard import combining, statistics
from gradward._core.guard.combining import Momentum
from gradward._core.guard.exemptions import Exemptions, RareUsage
from gradward._core.guard.policy import ExclusionPolicy
from gradward._core.guard.roster import Placement, Roster
from gradward._core.guard.settings import Settings
from gradward._core.guard.step import (
    Outcome,
    PendingStep,
    Proof,
    StepInputs,
    StepMeasurements,
    UsageQuery,
    measure_step,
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
                if query := engine.usage_query(step):
                    engine.exempt(step, usage)
            outcome = engine.decide(step)

    Only `decide` is needed.
    """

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
        self.detector = Detector(self.n, settings.iid, settings.key(shard), self.shards)
        self.overflows = Overflows.blank(self.n)
        self.exemptions = Exemptions.blank(self.n, len(parameters) if parameters and placements else 0)
        self.tally = Tally.blank(self.n)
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
        self.width = rows.layout.whole_width
        return PendingStep(inputs, measured, self._count_pass(measured))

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

    def apply_proofs(self, step: PendingStep, proofs: Sequence[Proof]) -> None:
        """A gradient that is proven false counts as little as one that is not finite."""
        if proofs:
            self.policy(self.steps).name_proven(proofs)
            sound = step.measured.finite & ~self.roster.flags(proof.position for proof in proofs)
            step.measured = self._assessed(replace(step.measured, finite=sound, assessment=None))

    def usage_query(self, step: PendingStep) -> UsageQuery | None:
        """Before anyone is left out: the question whether they only train other parts of the model."""
        if (assessment := step.measured.assessment) is None or assessment.geometry.idle:
            return None
        was_out = self.detector.counts.left_out[assessment.workers] > 0
        out = (assessment.weights == 0) & ~self.named[assessment.workers]
        if not self.exemptions.need_survey(
            assessment.workers, out, was_out, self.steps, self._outvotes_rare()
        ):
            return None
        return UsageQuery(step.measured.rows.select(assessment.workers), assessment.workers)

    def exempt(self, step: PendingStep, usage: RareUsage) -> None:
        """Take the answer to `usage_query`."""
        names = listed(list(map(repr, compress(self.parameters or (), usage.parameters))))
        if names and self._outvotes_rare():
            self.roster.emit_once("outvoted", self.steps, parameters=names, rule=self.settings.rule.name)
        if len(usage.workers):
            self.roster.emit_once("rare_parameters", self.steps, usage.workers, parameters=names)
            self.exemptions.grant(usage)
            step.measured = self._assessed(step.measured)

    def decide(self, step: PendingStep) -> Outcome:
        """Weigh the evidence, and make the update. A second call gives the same outcome."""
        if not step.screened:
            self.screen(step)
        step.outcome = step.outcome or self._decide(step)
        return step.outcome

    def end(self) -> None:
        self.steps += 1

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
        if self.momentum is not None:
            self.momentum.averages[position] = 0

    def _decide(self, step: PendingStep) -> Outcome:
        policy, measured = self.policy(self.steps), step.measured
        policy.note_extremes(measured, self.tally)
        policy.update_evidence(measured, step.share)
        policy.stop_if_named()
        outcome, momentum = self._combine(measured, step.inputs)
        self.momentum = momentum or self.momentum
        self.exemptions.age()
        policy.note_left_out(measured, outcome.weights, self.tally)
        policy.note_weakness(measured, outcome.weights)
        return replace(outcome, refund=step.refund)

    def _outvotes_rare(self) -> bool:
        """Whether the rule could freeze weights that only some workers train."""
        return self.settings.rule.name not in ("auto", "mean") and self.settings.action != "watch"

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
        counts, roster = self.detector.counts, self.roster
        others = self.overflows.counts, self.tally.faults, self.tally.zero_run, self.exemptions.steps_left
        records = np.concatenate([counts.strikes, counts.left_out, *others])
        state = self.steps, sorted(roster.verdicts), sorted(roster.proven)
        checksum = zlib.crc32(repr(state).encode() + records.tobytes()) % 2**20
        products = self.detector.products(rows.device)
        measured = measure_step(rows, inputs, products, checksum, self.lost_sketches, self.shard, self.shards)
        if measured.lost_sketches:
            self._refill_sketches()
        return measured

    def _refill_sketches(self) -> None:
        """Some shard has lost its sketches and its momentum, so all shards start theirs again."""
        self.detector.counts.refilling[0], self.lost_sketches, self.momentum = REFILL_STEPS, False, None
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
        usable, history = self._usable(measured), self.detector.history
        named, lengths = usable & self.named, measured.rows.norms().log2()
        if not named.any() or not (unnamed := usable & ~named).any():
            return usable
        peak = history.peak[history.steps_seen > 0].max(initial=-np.inf) / math.log(4)
        too_long = lengths > max(peak, lower_median(lengths[unnamed])) + _TOO_LONG_LOG2
        majority: Flags = usable & ~(named & (too_long | np.isneginf(lengths)))
        return majority

    def _assessed(self, measured: StepMeasurements) -> StepMeasurements:
        if len(workers := np.flatnonzero(self._majority(measured))) < 3:
            workers = np.flatnonzero(self._usable(measured))
        if len(workers) < 3:
            return measured
        rows, exempt = measured.rows.select(workers), self.exemptions.of(workers)
        return replace(measured, assessment=self.detector.assess(rows, workers, measured.products, exempt))

    def _suspects(self, measured: StepMeasurements) -> Flags:
        if (assessment := measured.assessment) is None:
            return self.detector.counts.recent_suspects(self.steps)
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
        if rule.name == "mean" and np.array_equal(counted, measured.present) and not settings.momentum:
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
            cap = combining.length_cap(measured, self._usable(measured), f, self.detector.history)
        if rule.name == "auto":
            weights = counted * (np.ones(self.n) if inputs.weights is None else inputs.weights)
            rare_weights = weights.copy()
            if (assessment := measured.assessment) is not None:
                weights[assessment.workers] *= assessment.weights
                rare_weights[assessment.workers] *= assessment.rare_weights
            if not weights.any():  # The majority that stayed in are all named.
                return outcome(rows.empty_vector().zero_(), weights), None
            sizes = list((self.parameters or {}).values())
            rare_weights = weights if inputs.single_weighting else rare_weights
            rows = rows if cap is None else combining.clipped(rows, counted, cap)
            update = combining.weighted_mean(rows, weights, rare_weights, sizes, self.exemptions.rare)
            return outcome(update, weights), None
        choice = combining.choose_rule(settings, measured.present, usable, named, f)
        previous = None if self.previous is None else self.previous.to(rows.device)
        senders = np.flatnonzero(choice.counted)
        sender_weights = None if inputs.weights is None else inputs.weights[senders]
        context = RuleContext(choice.f, senders, self.steps, previous, inputs.reference, sender_weights)
        update, momentum = combining.apply_rule(
            choice.rule, measured, context, settings.momentum, self.momentum, cap
        )
        return outcome(update, choice.counted), momentum
