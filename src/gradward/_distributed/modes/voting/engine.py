"""One step under redundancy: the ranks vote, and then an ordinary engine judges one row for each group."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from gradward._base.errors import ConfigError, QuorumError
from gradward._base.events import Event
from gradward._core.aggregation.rows import Rows
from gradward._core.aggregation.rule import rule_uses
from gradward._core.aggregation.rules.coordinate import median_window
from gradward._core.arrays import Flags, Floats, Indices
from gradward._core.detection.attribution import most_changed_parameters
from gradward._core.detection.detector import Detector
from gradward._core.detection.history import REFILL_STEPS
from gradward._core.guard import state
from gradward._core.guard.engine import Engine, Outcome
from gradward._core.guard.exemptions import Exemptions, RareUsage
from gradward._core.guard.measurements import StepInputs, StepMeasurements
from gradward._core.guard.roster import Seat
from gradward._core.guard.settings import Settings
from gradward._core.replay.differences import format_difference, pairwise_differences
from gradward._distributed.modes.voting.ballot import NOBODY, Ballot, are_misdealt
from gradward._distributed.modes.voting.groups import withstood

# Where rounding might explain one dissent, it takes this many, less a share of the agreements between them.
_DISSENTS, _FORGIVEN = 2.5, 0.02
# The ranks' own engine tells these, each of one rank.
_OF_RANKS = ("named", "pardoned", "not_finite", "outlier", "left_out", "idle")
_SAME_DATA = (
    "All members of a group must get the same batches, as from DistributedSampler(data, "
    "*gradward.voting_group(redundancy)), and the same random numbers outside the model: seed augmentation "
    "and loaders by the group, not by the rank."
)


class GroupEngine(Engine):
    """Its workers are the groups, while its columns are shared among the ranks."""

    @torch.inference_mode(False)
    def __init__(
        self, settings: Settings, parameters: dict[str, int] | None, shard: int, shards: int
    ) -> None:
        super().__init__(settings, parameters, shard)
        self.shards, self.exemptions = shards, Exemptions.blank(self.n, len(parameters or ()))
        self.detector = Detector(self.n, settings.iid, settings.key(shard), shards)
        self.present, self.scale = np.ones(self.n, dtype=bool), 0.0

    def _measure(self, rows: Rows, inputs: StepInputs) -> StepMeasurements:
        products = self.detector.products(rows.device)
        summed = np.empty(len(products))
        rows = rows.sharing_next_total(products, summed)
        rows.distances()
        finite = np.isfinite(rows.norms().value) | ~self.present
        known = self.present, self.scale, summed, False, np.empty(0)
        return StepMeasurements(rows, finite, *known, same_step=inputs.same_step)


class VotingEngine(Engine):
    """`settings` are for the groups. The roster here is of ranks, and so is all that leaves this class."""

    def __init__(
        self,
        settings: Settings,
        workers: tuple[int, ...],
        members: list[Indices],
        parameters: dict[str, int] | None,
        shard: int,
        seats: tuple[Seat, ...],
        arithmetic: Sequence[object],
    ) -> None:
        """Ranks with the same `arithmetic`, if that is not None, differ at most in their last bits."""
        bounds = len(members) >= 3 and settings.rule.name != "mean" and not rule_uses(settings.rule, "dnc")
        bad_groups = settings.tolerance * bounds
        terms = {**settings.checks["redundancy"], "bad_groups": bad_groups}
        most, tolerance = withstood(members, bad_groups), terms["tolerance"]
        own = replace(settings, workers=workers, tolerance=most, checks={"redundancy": terms})
        super().__init__(own, parameters, shard, seats)
        self.members, self._arithmetic, self._tolerance = members, arithmetic, tolerance
        names = tuple(f"group {index}" for index in range(len(members)))
        # Only ranks are stopped for, and they are named once the group's step is over.
        self._terms = replace(
            settings, workers=names, action="watch" if settings.action == "watch" else "exclude"
        )
        self.groups = GroupEngine(self._terms, parameters, shard, self.n)
        self.group_of = np.arange(self.n) % len(members)
        self.exact = False  # Not even in those. The host knows.
        self.drifted: Callable[[], Collection[int]] = tuple  # Asks all ranks whose weights are not the usual.
        self.judged: Outcome | None = None  # The groups' latest step.
        self._dissents, self._agreed = np.zeros(self.n), False

    @property
    def asked(self) -> dict[str, object]:
        return self._terms.describe() | {"action": self.settings.action}

    def restored_groups(self, saved: Mapping[str, Any]) -> GroupEngine:
        """From a guard's state. That of a job with other groups leaves them a clean record."""
        groups = GroupEngine(self._terms, self.parameters, self.shard, self.n)
        if isinstance(own := saved.get("groups"), Mapping) and own.get("workers") == [*self._terms.workers]:
            return cast(GroupEngine, state.restored(groups, {**saved, **own})[0])
        return groups

    def resume(self, groups: GroupEngine) -> None:
        self.groups, self._dissents, self._agreed = groups, np.zeros(self.n), False
        self.lost_sketches |= groups.lost_sketches

    def pardon(self, position: int) -> None:
        super().pardon(position)
        self._dissents[position] = 0
        self._readmit(int(self.group_of[position]))

    @torch.inference_mode(False)
    def step(self, rows: Rows, inputs: StepInputs) -> Outcome:
        measured = self._measure(rows, inputs)
        self.policy(self.steps).stop_if_named()
        self.groups.steps, share = self.steps, self._begin(measured)
        policy = self.policy(self.steps)
        try:
            if not measured.scale and inputs.find_scale and not (measured.finite | self.named).all():
                measured = replace(measured, scale=inputs.find_scale())
            apart = pairwise_differences(measured.rows)
            apart[np.ix_(~measured.finite, ~measured.finite)] = (
                0  # An overflow is the same whatever its values.
            )
            ballot = Ballot.take(self.members, apart, measured.finite, self._tolerance)
            self._need_majorities(ballot, apart)
            judged = self.judged = self._judge_groups(rows, measured, ballot, inputs)
            self._name_groups(ballot)
            self._name_dissenters(measured, ballot, judged, share)
            self._count_faults(measured, ballot, judged)
            policy.stop_if_named()
        finally:
            self.steps += 1
        if self.settings.action == "watch" or judged.skip:
            return Outcome(
                None, np.full(self.n, float(not judged.skip)), measured, judged.skip, judged.refund
            )
        update = judged.measured.rows.average(judged.weights) if judged.update is None else judged.update
        weights = judged.weights[self.group_of] * ballot.backers
        # The vote cannot tell -0 from 0, and adding 0 makes them one.
        return Outcome(update.add_(0.0), weights, measured, False, judged.refund)

    def _need_majorities(self, ballot: Ballot, apart: Floats) -> None:
        step, roster, watching = self.steps, self.roster, self.settings.action == "watch"
        if not self._agreed and are_misdealt(self.members, apart, self._tolerance):
            ballot.speakers[:], ballot.backers[:], ballot.gaps[:] = NOBODY, False, np.nan
        split, count = np.flatnonzero(ballot.speakers == NOBODY), len(self.members)
        if 2 * len(split) < count:
            self._agreed = True
        elif not watching:
            message = (
                f"At step {step}, {len(split)} of {count} groups have no majority for any gradient. "
                f"Nobody is named for that, and no update was made. {_SAME_DATA}"
            )
            raise QuorumError(message) if self._agreed else ConfigError(message)
        if len(split):
            ranks = np.concatenate([self.members[index] for index in split])
            roster.notice("split_vote", step, sorted(ranks.tolist()), advice=_SAME_DATA)

    def _judge_groups(
        self, rows: Rows, measured: StepMeasurements, ballot: Ballot, inputs: StepInputs
    ) -> Outcome:
        groups, speakers = self.groups, ballot.speakers
        if measured.lost_sketches:
            groups.detector.counts.refilling[0], groups.momentum = REFILL_STEPS, None
        for index in list(groups.roster.verdicts):
            if not self.named[self.members[index]].any():  # Its machines have been replaced.
                self._readmit(index)
        groups.previous, groups.roster.listener = self.previous, self._relay
        groups.present, groups.scale = speakers != NOBODY, measured.scale
        self._take_medians(rows, measured, ballot)
        # Measured afresh, so that the figures do not depend on which member's copy stands.
        chosen = replace(rows, index=np.maximum(speakers, 0), n=len(speakers), _measured={})

        def survey(some: Rows, indices: Indices) -> RareUsage:
            seen = inputs.survey(some, speakers[indices])  # type: ignore[misc]
            return RareUsage(self.group_of[seen.workers], seen.parameters)

        try:
            if not groups.present.any():  # Only a guard that watches gets this far.
                return Outcome(None, np.zeros(groups.n), replace(measured, rows=chosen))
            return groups.step(
                chosen, StepInputs(survey=inputs.survey and survey, same_step=measured.same_step)
            )
        finally:
            groups.roster.take_events()

    def _take_medians(self, rows: Rows, measured: StepMeasurements, ballot: Ballot) -> None:
        """Where members agree only within the tolerance, their median takes the place of the row that stands.

        Any one member's row might hold a small change on weights where the optimizer would amplify it.
        """
        for group, speaker in zip(self.members, ballot.speakers, strict=True):
            if not ballot.is_exact(group):
                finite = group[measured.finite[group]]
                for block in rows.blocks:
                    block[speaker] = Rows.of([block]).select(finite).window(median_window(len(finite)))

    def _readmit(self, index: int) -> None:
        if index in self.groups.roster.verdicts:
            self.groups.pardon(index)

    def _relay(self, event: Event) -> None:
        """The groups' notices go on the record under their ranks."""
        if event.kind not in _OF_RANKS and self.roster.listener is not None:
            groups = [self.members[self._terms.workers.index(name)] for name in event.workers]
            self.roster.listener(replace(event, workers=self.roster.names(r for g in groups for r in g)))

    def _name_groups(self, ballot: Ballot) -> None:
        for index, verdict in self.groups.roster.verdicts.items():
            group = self.members[index]
            for rank in (
                group[(ballot.backers & ~self.named)[group]].tolist() if verdict.step == self.steps else ()
            ):
                reason = f"it is in the majority of group {index}, and {verdict.reason}"
                self.policy(self.steps).name(rank, verdict.since, verdict.kind, reason, verdict.parameters)

    def _name_dissenters(
        self, measured: StepMeasurements, ballot: Ballot, judged: Outcome, share: float
    ) -> None:
        policy, self._dissents = self.policy(self.steps), np.maximum(self._dissents - share * _FORGIVEN, 0)
        # Zeros, and values that are not finite without a loss scale, count as they do in any job.
        usual = (measured.rows.norms().value == 0) | ~(measured.finite | bool(measured.scale))
        credible = self._credible(judged)[self.group_of] & ~self.named & ~usual
        for rank in np.flatnonzero(~ballot.backers & (ballot.gaps > 0) & credible).tolist():
            speaker, gap = int(ballot.speakers[self.group_of[rank]]), float(ballot.gaps[rank])
            alike = self._arithmetic[rank] is not None and self._arithmetic[rank] == self._arithmetic[speaker]
            if not (alike and self.exact) and gap <= self._tolerance:
                continue
            self._dissents[rank] += share
            sure = gap > self._tolerance and alike and measured.finite[rank]
            due = sure or self._dissents[rank] >= _DISSENTS
            # Its optimizer may round otherwise, as a compiled one does. It then counts as unlike.
            if due and alike and rank in self.drifted():
                self._dissents[rank] *= gap > self._tolerance
                due = self._dissents[rank] >= _DISSENTS
            if due and policy.has_room_for(rank):
                how = f"{format_difference(gap)} away from" if measured.finite[rank] else "not finite, unlike"
                group = self.members[self.group_of[rank]]
                others = self.roster.spell(group[ballot.backers[group]])
                reason = f"its gradient is {how} the one that ranks {others} computed from the same batch"
                centre = measured.rows.average_of([speaker])
                affected = most_changed_parameters(measured.rows, rank, self.parameters or {}, centre)
                # Its rows never stood, so there is nothing earlier to roll back.
                policy.name(rank, self.steps, "dissent", reason, affected)

    def _count_faults(self, measured: StepMeasurements, ballot: Ballot, judged: Outcome) -> None:
        policy = self.policy(self.steps)
        if not measured.scale:
            policy.note_not_finite(measured, self.tally, False)
        if not judged.skip:
            policy.note_extremes(measured, self.tally)
        if not judged.skip and self.settings.action != "watch":
            agreeing = ballot.gaps <= self._tolerance
            policy.note_left_out(measured, judged.weights[self.group_of] * agreeing, self.tally)

    def _credible(self, judged: Outcome) -> Flags:
        """Where the majority itself looks bad, the dissenter may be the honest one."""
        if not self.groups.present.any():
            return self.groups.present
        credible: Flags = judged.measured.finite & ~self.groups.named
        if (seen := judged.measured.assessment) is not None:
            credible[seen.workers] &= seen.weights > 0
        return credible
