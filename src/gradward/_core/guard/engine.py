"""One step of the defence, on whole rows or on a shard of their columns."""

import math
import zlib
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import torch

from gradward._base.text import listed
from gradward._core.aggregation.rows import Rows, RuleContext
from gradward._core.aggregation.rule import rule_uses
from gradward._core.arrays import Flags, Floats, lower_median
from gradward._core.detection.detector import Detector
from gradward._core.detection.history import REFILL_STEPS
from gradward._core.guard import combining
from gradward._core.guard.exemptions import Exemptions
from gradward._core.guard.measurements import StepInputs, StepMeasurements, measure_step
from gradward._core.guard.momentum import Momentum
from gradward._core.guard.overflow import Overflows
from gradward._core.guard.policy import ExclusionPolicy
from gradward._core.guard.roster import Roster, Seat
from gradward._core.guard.settings import Settings
from gradward._core.guard.tally import Tally

_LOUD_LOG2 = math.log2(10)


@dataclass(frozen=True)
class Outcome:
    update: torch.Tensor | None  # None stands for the plain mean of all rows, which the host takes.
    weights: Floats  # Zero for the rows that had no part in it.
    measured: StepMeasurements
    skip: bool = False  # The loss scale is too high, and there is no update.
    refund: int = 0  # The doublings that the loss scale is owed.

    @property
    def present(self) -> Flags:
        return self.measured.present

    @property
    def scale(self) -> float:
        return self.measured.scale


class Engine:
    """All of a guard's state. On every shard it takes the same decisions, and raises the same errors."""

    @torch.inference_mode(False)  # State made in that mode could not be changed outside it.
    def __init__(
        self,
        settings: Settings,
        parameters: dict[str, int] | None,
        shard: int = 0,
        seats: tuple[Seat, ...] | None = None,
    ) -> None:
        """With `seats` this is one rank of a job, where each worker owns a shard."""
        self.settings, self.parameters, self.shard = settings, parameters, shard
        self.n, self.shards = len(settings.workers), len(seats) if seats else 1
        self.roster = Roster(settings.workers, seats)
        self.detector = Detector(self.n, settings.iid, settings.key(shard), self.shards)
        self.overflows = Overflows.blank(self.n)
        self.exemptions = Exemptions.blank(self.n, len(parameters) if parameters and seats else 0)
        self.tally = Tally.blank(self.n)
        self.steps = 0
        self.passes = 1, 1  # Backward passes in this optimizer step, and in the one before.
        self.lost_sketches = False  # By loading another shard's state. The next step tells all shards.
        self.width = None if parameters is None else sum(parameters.values())
        self.momentum: Momentum | None = None
        self.previous: torch.Tensor | None = None  # The host sets it, if the rule starts from there.

    def introduce(self) -> None:
        if (self.settings.planned or self.n) < 3:
            self.roster.notice("no_majority", 0, n=self.settings.planned or self.n)
        if self.settings.action == "watch":
            self.roster.notice("watching", 0)

    @property
    def asked(self) -> dict[str, object]:
        """The settings as the user gave them."""
        return self.settings.describe()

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

    @torch.inference_mode(False)
    def step(self, rows: Rows, inputs: StepInputs) -> Outcome:
        measured = self._measure(rows, inputs)
        self.policy(self.steps).stop_if_named()
        self.width, share = rows.layout.whole_width, self._begin(measured)
        policy = self.policy(self.steps)
        try:
            refund, measured = 0, self._assessed(measured)
            if not measured.scale and inputs.find_scale and not (measured.finite | self.named).all():
                measured = replace(measured, scale=inputs.find_scale())
            if measured.scale:
                ruling = policy.rule_on_overflow(measured, self.overflows, inputs.sketched, share)
                refund = ruling.refund
                if ruling.skip:
                    return Outcome(None, np.zeros(self.n), measured, True, refund)
            else:
                policy.need_quorum(measured)
                policy.note_not_finite(measured, self.tally, inputs.sketched)
            measured = self._surveyed(self._audited(measured, inputs, policy), inputs)
            policy.note_extremes(measured, self.tally)
            policy.weigh(measured, share)
            policy.stop_if_named()
            outcome, momentum = self._combine(measured, inputs)
            self.momentum = momentum or self.momentum
            self.exemptions.age()
            policy.note_left_out(measured, outcome.weights, self.tally)
            policy.note_weakness(measured, outcome.weights)
        finally:
            self.steps += 1
        return replace(outcome, refund=refund)

    def rehearse(self, rows: Rows, inputs: StepInputs) -> Outcome:
        """What `step` would give, short of naming anyone, with no change of state."""
        measured = self._measure(rows, inputs)
        self.policy(self.steps).need_quorum(measured)
        return self._combine(self._assessed(measured), inputs)[0]

    def pardon(self, position: int) -> None:
        self.roster.pardon(position, self.steps)
        self.detector.forget(position)
        self.overflows.forget(position)
        self.tally.forget(position)
        if self.momentum is not None:
            self.momentum.averages[position] = 0

    def _begin(self, measured: StepMeasurements) -> float:
        """Steps are the optimizer's. Returns the part of one that this backward pass counts for."""
        now, before = self.passes
        if measured.same_step and self.steps:
            self.steps, self.passes = self.steps - 1, (now + 1, before)
        else:
            self.passes = 1, now
            self.tally.begin_step()
        return 1 / max(self.passes)

    def _measure(self, rows: Rows, inputs: StepInputs) -> StepMeasurements:
        case, roster = self.detector.counts, self.roster
        counts = self.overflows.counts, self.tally.faults, self.tally.zero_run, self.exemptions.steps_left
        records = np.concatenate([case.strikes, case.left_out, *counts])
        standing = self.steps, sorted(roster.verdicts), sorted(roster.proven)
        mark = zlib.crc32(repr(standing).encode() + records.tobytes()) % 2**20
        products = self.detector.products(rows.device)
        measured = measure_step(rows, inputs, products, mark, self.lost_sketches, self.shard, self.shards)
        if measured.lost_sketches:
            case.refilling[0], self.lost_sketches, self.momentum = REFILL_STEPS, False, None
            if self.settings.momentum:
                roster.notice("momentum_reset", self.steps)
        return measured

    def _usable(self, measured: StepMeasurements) -> Flags:
        usable: Flags = measured.finite & measured.present & ~self.roster.flags(self.roster.proven)
        return usable

    def _witnesses(self, measured: StepMeasurements) -> Flags:
        """The rows that make up this step's majority.

        A verdict may be wrong, so the named stay among them: otherwise a minority could get honest workers
        named until it was the majority. Only a named row that is zero or very long is of no use for that.
        """
        usable, history = self._usable(measured), self.detector.history
        named, lengths = usable & self.named, measured.rows.norms().log2()
        if not named.any() or not (unnamed := usable & ~named).any():
            return usable
        peak = history.peak[history.steps_seen > 0].max(initial=-np.inf) / math.log(4)
        loud = lengths > max(peak, lower_median(lengths[unnamed])) + _LOUD_LOG2
        witnesses: Flags = usable & ~(named & (loud | np.isneginf(lengths)))
        return witnesses

    def _assessed(self, measured: StepMeasurements) -> StepMeasurements:
        if len(workers := np.flatnonzero(self._witnesses(measured))) < 3:
            workers = np.flatnonzero(self._usable(measured))
        if len(workers) < 3:
            return measured
        rows, excused = measured.rows.select(workers), self.exemptions.of(workers)
        return replace(measured, assessment=self.detector.assess(rows, workers, measured.products, excused))

    def _audited(
        self, measured: StepMeasurements, inputs: StepInputs, policy: ExclusionPolicy
    ) -> StepMeasurements:
        """A row that is proven false counts as little as one that is not finite."""
        if inputs.prove is None or not (proofs := inputs.prove(measured)):
            return measured
        policy.name_proven(proofs)
        sound = measured.finite & ~self.roster.flags(proof.position for proof in proofs)
        return self._assessed(replace(measured, finite=sound, assessment=None))

    def _surveyed(self, measured: StepMeasurements, inputs: StepInputs) -> StepMeasurements:
        """Before anyone is left out, ask whether they only train other parts of the model."""
        seen, settings = measured.assessment, self.settings
        if seen is None or inputs.survey is None or seen.geometry.idle:
            return measured
        outvotes = settings.rule.name not in ("auto", "mean") and settings.action != "watch"
        was_out = self.detector.counts.left_out[seen.workers] > 0
        out = (seen.weights == 0) & ~self.named[seen.workers]
        if not self.exemptions.need_survey(seen.workers, out, was_out, self.steps, outvotes):
            return measured
        rare_usage = inputs.survey(measured.rows.select(seen.workers), seen.workers)
        names = listed(list(map(repr, compress(self.parameters or (), rare_usage.parameters))))
        if names and outvotes:
            self.roster.notice("outvoted", self.steps, parameters=names, rule=settings.rule.name)
        if not len(rare_usage.workers):
            return measured
        self.roster.notice("rare_parameters", self.steps, rare_usage.workers, parameters=names)
        self.exemptions.grant(rare_usage)
        return self._assessed(measured)

    def _suspects(self, measured: StepMeasurements) -> Flags:
        if (seen := measured.assessment) is None:
            return self.detector.counts.recent_suspects(self.steps)
        return self.roster.flags(seen.workers[seen.weights == 0])

    def _combine(self, measured: StepMeasurements, inputs: StepInputs) -> tuple[Outcome, Momentum | None]:
        settings, rule, rows, named = self.settings, self.settings.rule, measured.rows, self.named

        def outcome(update: torch.Tensor | None, weights: Floats | Flags) -> Outcome:
            return Outcome(update, weights.astype(np.float64), measured)

        if settings.action == "watch":
            return outcome(None, measured.present), None
        usable, witnesses, f = self._usable(measured), self._witnesses(measured), self.tolerance
        counted = usable & ~named
        if rule.f is None and not inputs.sketched:  # No f was promised, so the named stay out.
            usable = counted
        elif settings.planned:
            usable = witnesses
        if not counted.any():  # Only named ranks have data left.
            return outcome(rows.empty_vector().zero_(), counted), None
        if rule.name == "mean" and np.array_equal(counted, measured.present) and not settings.momentum:
            return outcome(None, counted), None
        # With f bad rows among these, the honest may be too few to outvote them. Then suspects stay out under
        # a static rule too, and no row may be long.
        enough = witnesses.sum() > 2 * f if rule.name == "auto" else usable.sum() >= rule.needs(f)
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
            if (seen := measured.assessment) is not None:
                weights[seen.workers] *= seen.weights
                rare_weights[seen.workers] *= seen.rare_weights
            if not weights.any():  # The majority that stayed in are all named.
                return outcome(rows.empty_vector().zero_(), weights), None
            sizes = list((self.parameters or {}).values())
            rare_weights = weights if inputs.one_mix else rare_weights
            rows = rows if cap is None else combining.clipped(rows, counted, cap)
            update = combining.weighted_mean(rows, weights, rare_weights, sizes, self.exemptions.rare)
            return outcome(update, weights), None
        choice = combining.choose(settings, measured.present, usable, named, f)
        previous = None if self.previous is None else self.previous.to(rows.device)
        senders = np.flatnonzero(choice.counted)
        worth = None if inputs.weights is None else inputs.weights[senders]
        turn = RuleContext(choice.f, senders, self.steps, previous, inputs.reference, worth)
        update, momentum = combining.apply_rule(
            choice.rule, measured, turn, settings.momentum, self.momentum, cap
        )
        return outcome(update, choice.counted), momentum
