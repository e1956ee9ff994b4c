"""One step of the defence, on whole rows or on a shard of their columns."""

import math
import zlib
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import torch

from gradward._aggregation.aggregate import listed
from gradward._aggregation.kernels.block import Flags, Floats
from gradward._aggregation.rows import Rows
from gradward._aggregation.rules.instant import lower_median
from gradward._aggregation.turn import Turn
from gradward._detection.case import REFILL_STEPS
from gradward._detection.detector import Detector
from gradward._guard import combining
from gradward._guard.court import Court
from gradward._guard.excuses import Excuses
from gradward._guard.look import Look, Situation, take_look
from gradward._guard.momentum import Momentum
from gradward._guard.overflow import Overflows
from gradward._guard.roster import Roster, Seat
from gradward._guard.settings import Settings
from gradward._guard.tally import Tally

_LOUD_LOG2 = math.log2(10)


@dataclass(frozen=True)
class Outcome:
    update: torch.Tensor | None  # None stands for the plain mean of all rows, which the host takes.
    weights: Floats  # Zero for the rows that had no part in it.
    look: Look
    skip: bool = False  # The loss scale is too high, and there is no update.
    refund: int = 0  # The doublings that the loss scale is owed.

    @property
    def present(self) -> Flags:
        return self.look.present

    @property
    def scale(self) -> float:
        return self.look.scale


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
        self.excuses = Excuses.blank(self.n, len(parameters) if parameters and seats else 0)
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
        return self.settings.rule._uses("centered_clipping") and self.settings.action != "watch"

    @property
    def named(self) -> Flags:
        return self.roster.flags(self.roster.verdicts)

    @property
    def tolerance(self) -> int:
        """How many of the workers that are not proven bad may be so."""
        return max(self.settings.tolerance - len(self.roster.proven), 0)

    def court(self, step: int) -> Court:
        return Court(self.settings, self.roster, self.detector, self.parameters, step)

    @torch.inference_mode(False)
    def step(self, rows: Rows, situation: Situation) -> Outcome:
        look = self._look(rows, situation)
        self.court(self.steps).stop_if_named()
        self.width, share = rows.layout.whole_width, self._begin(look)
        court = self.court(self.steps)
        try:
            refund, look = 0, self._assessed(look)
            if not look.scale and situation.find_scale and not (look.finite | self.named).all():
                look = replace(look, scale=situation.find_scale())
            if look.scale:
                ruling = court.rule_on_overflow(look, self.overflows, situation.sketched, share)
                refund = ruling.refund
                if ruling.skip:
                    return Outcome(None, np.zeros(self.n), look, True, refund)
            else:
                court.need_quorum(look)
                court.note_not_finite(look, self.tally, situation.sketched)
            look = self._surveyed(self._audited(look, situation, court), situation)
            court.note_extremes(look, self.tally)
            court.weigh(look, share)
            court.stop_if_named()
            outcome, momentum = self._combine(look, situation)
            self.momentum = momentum or self.momentum
            self.excuses.age()
            court.note_left_out(look, outcome.weights, self.tally)
            court.note_weakness(look, outcome.weights)
        finally:
            self.steps += 1
        return replace(outcome, refund=refund)

    def rehearse(self, rows: Rows, situation: Situation) -> Outcome:
        """What `step` would give, short of naming anyone, with no change of state."""
        look = self._look(rows, situation)
        self.court(self.steps).need_quorum(look)
        return self._combine(self._assessed(look), situation)[0]

    def pardon(self, position: int) -> None:
        self.roster.pardon(position, self.steps)
        self.detector.forget(position)
        self.overflows.forget(position)
        self.tally.forget(position)
        if self.momentum is not None:
            self.momentum.averages[position] = 0

    def _begin(self, look: Look) -> float:
        """Steps are the optimizer's. Returns the part of one that this backward pass counts for."""
        now, before = self.passes
        if look.same_step and self.steps:
            self.steps, self.passes = self.steps - 1, (now + 1, before)
        else:
            self.passes = 1, now
            self.tally.begin_step()
        return 1 / max(self.passes)

    def _look(self, rows: Rows, situation: Situation) -> Look:
        case, roster = self.detector.case, self.roster
        counts = self.overflows.counts, self.tally.faults, self.tally.zero_run, self.excuses.steps_left
        records = np.concatenate([case.strikes, case.out, *counts])
        standing = self.steps, sorted(roster.verdicts), sorted(roster.proven)
        mark = zlib.crc32(repr(standing).encode() + records.tobytes()) % 2**20
        products = self.detector.products(rows.device)
        look = take_look(rows, situation, products, mark, self.lost_sketches, self.shard, self.shards)
        if look.lost_sketches:
            case.refilling[0], self.lost_sketches, self.momentum = REFILL_STEPS, False, None
            if self.settings.momentum:
                roster.notice("momentum_reset", self.steps)
        return look

    def _usable(self, look: Look) -> Flags:
        usable: Flags = look.finite & look.present & ~self.roster.flags(self.roster.proven)
        return usable

    def _witnesses(self, look: Look) -> Flags:
        """The rows that make up this step's majority.

        A verdict may be wrong, so the named stay among them: otherwise a minority could get honest workers
        named until it was the majority. Only a named row that is zero or very long is of no use for that.
        """
        usable, history = self._usable(look), self.detector.history
        named, lengths = usable & self.named, look.rows.norms().log2()
        if not named.any() or not (unnamed := usable & ~named).any():
            return usable
        peak = history.peak[history.seen > 0].max(initial=-np.inf) / math.log(4)
        loud = lengths > max(peak, lower_median(lengths[unnamed])) + _LOUD_LOG2
        witnesses: Flags = usable & ~(named & (loud | np.isneginf(lengths)))
        return witnesses

    def _assessed(self, look: Look) -> Look:
        if len(workers := np.flatnonzero(self._witnesses(look))) < 3:
            workers = np.flatnonzero(self._usable(look))
        if len(workers) < 3:
            return look
        rows, excused = look.rows.select(workers), self.excuses.of(workers)
        return replace(look, assessment=self.detector.assess(rows, workers, look.products, excused))

    def _audited(self, look: Look, situation: Situation, court: Court) -> Look:
        """A row that is proven false counts as little as one that is not finite."""
        if situation.prove is None or not (proofs := situation.prove(look)):
            return look
        court.name_proven(proofs)
        sound = look.finite & ~self.roster.flags(proof.position for proof in proofs)
        return self._assessed(replace(look, finite=sound, assessment=None))

    def _surveyed(self, look: Look, situation: Situation) -> Look:
        """Before anyone is left out, ask whether they only train other parts of the model."""
        seen, settings = look.assessment, self.settings
        if seen is None or situation.survey is None or seen.picture.idle:
            return look
        outvotes = settings.rule.name not in ("auto", "mean") and settings.action != "watch"
        was_out = self.detector.case.out[seen.workers] > 0
        out = (seen.weights == 0) & ~self.named[seen.workers]
        if not self.excuses.need_survey(seen.workers, out, was_out, self.steps, outvotes):
            return look
        sighting = situation.survey(look.rows.select(seen.workers), seen.workers)
        names = listed(list(map(repr, compress(self.parameters or (), sighting.parameters))))
        if names and outvotes:
            self.roster.notice("outvoted", self.steps, parameters=names, rule=settings.rule.name)
        if not len(sighting.workers):
            return look
        self.roster.notice("rare_parameters", self.steps, sighting.workers, parameters=names)
        self.excuses.grant(sighting)
        return self._assessed(look)

    def _suspects(self, look: Look) -> Flags:
        if (seen := look.assessment) is None:
            return self.detector.case.recent_suspects(self.steps)
        return self.roster.flags(seen.workers[seen.weights == 0])

    def _combine(self, look: Look, situation: Situation) -> tuple[Outcome, Momentum | None]:
        settings, rule, rows, named = self.settings, self.settings.rule, look.rows, self.named

        def outcome(update: torch.Tensor | None, weights: Floats | Flags) -> Outcome:
            return Outcome(update, weights.astype(np.float64), look)

        if settings.action == "watch":
            return outcome(None, look.present), None
        usable, witnesses, f = self._usable(look), self._witnesses(look), self.tolerance
        counted = usable & ~named
        if rule.f is None and not situation.sketched:  # No f was promised, so the named stay out.
            usable = counted
        elif settings.planned:
            usable = witnesses
        if not counted.any():  # Only named ranks have data left.
            return outcome(rows.empty_vector().zero_(), counted), None
        if rule.name == "mean" and np.array_equal(counted, look.present) and not settings.momentum:
            return outcome(None, counted), None
        # With f bad rows among these, the honest may be too few to outvote them. Then suspects stay out under
        # a static rule too, and no row may be long.
        enough = witnesses.sum() > 2 * f if rule.name == "auto" else usable.sum() >= rule.needs(f)
        if rule.name != "auto" and situation.weights is not None:  # A minority is then one by weight.
            enough &= usable.all() and not named.any()
        cap = None
        if not enough and rule.name != "mean":
            suspects = self._suspects(look)
            if (counted & ~suspects).any():
                usable, counted = usable & ~suspects, counted & ~suspects
            cap = combining.length_cap(look, self._usable(look), f, self.detector.history)
        if rule.name == "auto":
            weights = counted * (np.ones(self.n) if situation.weights is None else situation.weights)
            rare_weights = weights.copy()
            if (seen := look.assessment) is not None:
                weights[seen.workers] *= seen.weights
                rare_weights[seen.workers] *= seen.rare_weights
            if not weights.any():  # The majority that stayed in are all named.
                return outcome(rows.empty_vector().zero_(), weights), None
            sizes = list((self.parameters or {}).values())
            rare_weights = weights if situation.one_mix else rare_weights
            rows = rows if cap is None else combining.clipped(rows, counted, cap)
            update = combining.weighted_mean(rows, weights, rare_weights, sizes, self.excuses.rare)
            return outcome(update, weights), None
        choice = combining.choose(settings, look.present, usable, named, f)
        previous = None if self.previous is None else self.previous.to(rows.device)
        senders = np.flatnonzero(choice.counted)
        worth = None if situation.weights is None else situation.weights[senders]
        turn = Turn(choice.f, senders, self.steps, previous, situation.reference, worth)
        update, momentum = combining.apply_rule(
            choice.rule, look, turn, settings.momentum, self.momentum, cap
        )
        return outcome(update, choice.counted), momentum
