"""One step under redundancy: the ranks vote, and an ordinary engine judges each group's winning gradient."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import torch

from gradward._base.errors import ConfigError, QuorumError
from gradward._base.events import Event, Worker
from gradward._core import (
    Engine,
    Flags,
    Floats,
    Indices,
    Outcome,
    PendingStep,
    Placement,
    Rows,
    Settings,
    StepInputs,
    StepMeasurements,
    format_difference,
    measure_with,
    median_window,
    most_changed_parameters,
    pairwise_differences,
    restore_state,
    rule_uses,
)
from gradward._distributed.topology.voting_groups import members_of, voting_tolerance

NOBODY = -1

# Where rounding might explain a dissent, naming takes this many. Each step forgives a little of the count.
_DISSENTS, _FORGIVEN = 2.5, 0.02
# The engine of the ranks emits these itself, so the groups' are not passed on.
_OF_RANKS = ("named", "pardoned", "not_finite", "outlier", "left_out", "idle")
_SAME_DATA = (
    "All members of a group must get the same batches, as from DistributedSampler(data, "
    "*gradward.voting_group(redundancy)), and the same random numbers outside the model: seed augmentation "
    "and loaders by the group, not by the rank."
)


@dataclass(frozen=True)
class Ballot:
    """The result of one step's vote: each group's majority, found from the differences between gradients."""

    winners: Indices  # For each group, a rank whose gradient won, or NOBODY.
    in_majority: Flags  # The ranks that are in their group's majority.
    gaps: Floats  # Each rank's difference from its group's winning gradient. NaN if there is none.

    @classmethod
    def take(cls, members: Sequence[Indices], gaps: Floats, finite: Flags, tolerance: float) -> Self:
        """A majority with equal values comes first, so that nothing within the tolerance can move a bit.

        Named ranks vote too: a verdict may be wrong, and must not leave a bad member in the majority.
        """
        n = len(finite)
        ballot = cls(np.full(len(members), NOBODY), np.zeros(n, dtype=bool), np.full(n, np.nan))
        for index, group in enumerate(members):
            for limit in 0, tolerance:
                agree = gaps[np.ix_(group, group)] <= limit
                # Half will do if the other half is not finite.
                votes = agree.sum(1) + 0.5 * (agree == finite[group]).all(1)
                if 2 * votes.max() > len(group):
                    best = votes.argmax()
                    ballot.winners[index], ballot.in_majority[group[agree[best]]] = group[best], True
                    ballot.gaps[group] = gaps[group[best], group]
                    break
        return ballot

    def is_exact(self, group: Indices) -> bool:
        """Whether the group's majority, if it has one, holds the very same values."""
        return not self.gaps[group[self.in_majority[group]]].any()


def batches_cross_groups(members: Sequence[Indices], gaps: Floats, tolerance: float) -> bool:
    """Whether the ranks share batches in as many sets as they should, but in other sets than the groups."""
    agree = gaps <= tolerance
    broken = any(not agree[np.ix_(group, group)].all() for group in members)
    return broken and agree.sum(1).min() >= min(map(len, members))


class GroupEngine(Engine):
    """Judges one gradient for each group. Its workers are the groups, and the ranks share its columns."""

    @torch.inference_mode(False)
    def __init__(
        self, settings: Settings, parameters: dict[str, int] | None, shard: int, shards: int
    ) -> None:
        super().__init__(settings, parameters, shard)
        self.shards, self.present = shards, np.ones(self.n, dtype=bool)

    def follow(self, ranks: StepMeasurements, winners: Indices) -> None:
        """Take over what the ranks' exchange has shown, for the groups' next step."""
        self.present, self._ranks, self._winners = winners != NOBODY, ranks, np.maximum(winners, 0)
        if ranks.lost_sketches:
            self._restart_sketches()

    def _measure(self, rows: Rows, inputs: StepInputs) -> StepMeasurements:
        rows, (table,) = measure_with(rows, [self._summarise(rows, inputs)], self._needs_distances())
        finite, batches = np.isfinite(rows.norms().value) | ~self.present, self._ranks.batches[self._winners]
        measured = replace(self._ranks, rows=rows, finite=finite, present=self.present, batches=batches)
        return self._with_summaries(measured, table)


@dataclass
class _Vote:
    """A step's vote, and the groups' step that follows it."""

    ballot: Ballot
    rows: Rows  # The gradient that stands for each group.
    step: PendingStep | None = None  # None if no group has a majority, which only `watch` lets pass.


class VotingEngine(Engine):
    """Holds each group's vote, and has a `GroupEngine` judge the gradients that won.

    `settings` are for the groups. The roster here is of ranks, and so is all that leaves this class.
    """

    summarises = False

    def __init__(
        self,
        settings: Settings,
        workers: tuple[int, ...],
        parameters: dict[str, int] | None,
        shard: int,
        placements: tuple[Placement, ...],
        arithmetic: Sequence[object],
    ) -> None:
        """Ranks with the same `arithmetic`, if that is not None, differ at most in their last bits."""
        members = members_of(len(workers), len(settings.workers))
        bounds = len(members) >= 3 and settings.rule.name != "mean" and not rule_uses(settings.rule, "dnc")
        bad_groups = settings.tolerance * bounds
        terms = {**settings.checks["redundancy"], "bad_groups": bad_groups}
        most, tolerance = voting_tolerance(members, bad_groups), terms["tolerance"]
        own = replace(settings, workers=workers, tolerance=most, checks={"redundancy": terms})
        super().__init__(own, parameters, shard, placements)
        self.members, self._arithmetic, self._tolerance = members, arithmetic, tolerance
        names = tuple(f"group {index}" for index in range(len(members)))
        # Only ranks are stopped for, and they are named once the group's step is over.
        self._group_settings = replace(
            settings, workers=names, action="watch" if settings.action == "watch" else "exclude"
        )
        self.groups = GroupEngine(self._group_settings, parameters, shard, self.n)
        self.group_of = np.arange(self.n) % len(members)
        self.exact = False  # Whether even their last bits must agree. The host sets this and `drifted`.
        self.drifted: Callable[[], Collection[int]] = tuple  # Asks all ranks whose weights are not the usual.
        self.judged: Outcome | None = None  # The groups' latest step.
        self._dissents, self._agreed = np.zeros(self.n), False
        self._vote: _Vote | None = None  # While a step is under way.

    def restored_groups(self, saved: Mapping[str, Any]) -> GroupEngine:
        """From a guard's state. That of a job with other groups leaves them a clean record."""
        groups = GroupEngine(self._group_settings, self.parameters, self.shard, self.n)
        if isinstance(own := saved.get("groups"), Mapping) and own.get("workers") == [
            *self._group_settings.workers
        ]:
            return cast(GroupEngine, restore_state(groups, {**saved, **own}).engine)
        return groups

    def resume(self, groups: GroupEngine) -> None:
        self.groups, self._dissents, self._agreed = groups, np.zeros(self.n), False
        self.lost_sketches |= groups.lost_sketches

    def pardon(self, worker: Worker) -> None:
        super().pardon(worker)
        position = self.settings.workers.index(worker)
        self._dissents[position] = 0
        self._readmit(int(self.group_of[position]))

    def begin(self, rows: Rows, inputs: StepInputs) -> PendingStep:
        self.groups.steps = self.steps
        return super().begin(rows, inputs)

    def screen(self, step: PendingStep) -> bool:
        """Hold the vote, and screen the gradients that won it."""
        measured, groups, step.screened = step.measured, self.groups, True
        differences = pairwise_differences(measured.rows)
        differences[np.ix_(~measured.finite, ~measured.finite)] = (
            0  # An overflow is the same whatever its values.
        )
        ballot = Ballot.take(self.members, differences, measured.finite, self._tolerance)
        self._need_majorities(ballot, differences)
        vote = self._vote = _Vote(ballot, self._winning_gradients(measured, ballot))
        if groups.present.any():
            vote.step = groups.begin(vote.rows, StepInputs(moments=step.inputs.moments))
        return vote.step is not None and groups.screen(vote.step)

    def end(self) -> None:
        if self._vote is not None and self._vote.step is not None:
            self.groups.end()
        self._vote = None
        self.groups.roster.take_events()  # They have been forwarded.
        super().end()

    def step_data(self, outcome: Outcome) -> dict[str, Any]:
        """Each rank gets its group's distance from the other groups."""
        data = super().step_data(outcome)
        if self.judged is not None and not outcome.skip:
            if self.judged.measured.assessment is not None:
                distances = self.groups.step_data(self.judged)["distance"]
                data["distance"] = [distances[group] for group in self.group_of]
            data["suspect"] = self.roster.names(np.flatnonzero((outcome.weights == 0) & ~self.named))
        return data

    def _needs_distances(self) -> bool:
        return True

    def _decide(self, step: PendingStep) -> Outcome:
        assert self._vote is not None
        measured, vote, ballot = step.measured, self._vote, self._vote.ballot
        if vote.step is None:
            judged = Outcome(None, np.zeros(self.groups.n), replace(measured, rows=vote.rows))
        else:
            judged = self.groups.decide(vote.step)
        self.judged = judged
        self._name_groups(ballot)
        self._name_dissenters(measured, ballot, judged, step.share)
        self._count_faults(measured, ballot, judged)
        self.policy(self.steps).stop_if_named()
        if self.settings.action == "watch" or judged.skip:
            return Outcome(
                None, np.full(self.n, float(not judged.skip)), measured, judged.skip, judged.refund
            )
        weights = judged.weights[self.group_of] * ballot.in_majority
        # The vote cannot tell -0 from 0, and adding 0 makes them one.
        return Outcome(judged.vector().add_(0.0), weights, measured, False, judged.refund)

    def _need_majorities(self, ballot: Ballot, differences: Floats) -> None:
        step, roster, watching = self.steps, self.roster, self.settings.action == "watch"
        if not self._agreed and batches_cross_groups(self.members, differences, self._tolerance):
            ballot.winners[:], ballot.in_majority[:], ballot.gaps[:] = NOBODY, False, np.nan
        split, count = np.flatnonzero(ballot.winners == NOBODY), len(self.members)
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
            roster.emit_once("split_vote", step, sorted(ranks.tolist()), advice=_SAME_DATA)

    def _winning_gradients(self, measured: StepMeasurements, ballot: Ballot) -> Rows:
        """Brings the groups' engine up to date, and returns the gradient that stands for each group."""
        groups, winners = self.groups, ballot.winners
        for index in list(groups.roster.verdicts):
            if not self.named[self.members[index]].any():  # Its machines have been replaced.
                self._readmit(index)
        groups.previous, groups.roster.listener = self.previous, self._forward_event
        groups.follow(measured, winners)
        self._take_medians(measured.rows, measured, ballot)
        # Measured afresh, so that the figures do not depend on which member's copy stands.
        return replace(measured.rows, index=np.maximum(winners, 0), n=len(winners), _measured={})

    def _take_medians(self, rows: Rows, measured: StepMeasurements, ballot: Ballot) -> None:
        """Where members agree only within the tolerance, their median replaces the winning gradient.

        Any one member's gradient might hold a small change on weights where the optimizer would amplify it.
        """
        for group, winner in zip(self.members, ballot.winners, strict=True):
            if not ballot.is_exact(group):
                finite = group[measured.finite[group]]
                for block in rows.blocks:
                    block[winner] = Rows.of([block]).select(finite).window(median_window(len(finite)))

    def _readmit(self, index: int) -> None:
        if index in self.groups.roster.verdicts:
            self.groups.pardon(self._group_settings.workers[index])

    def _forward_event(self, event: Event) -> None:
        """The groups' notices go on the record under their ranks."""
        if event.kind not in _OF_RANKS and self.roster.listener is not None:
            groups = [self.members[self._group_settings.workers.index(name)] for name in event.workers]
            self.roster.listener(replace(event, workers=self.roster.names(r for g in groups for r in g)))

    def _name_groups(self, ballot: Ballot) -> None:
        for index, verdict in self.groups.roster.verdicts.items():
            group = self.members[index]
            for rank in (
                group[(ballot.in_majority & ~self.named)[group]].tolist()
                if verdict.step == self.steps
                else ()
            ):
                reason = f"it is in the majority of group {index}, and {verdict.reason}"
                self.policy(self.steps).name(rank, verdict.since, verdict.kind, reason, verdict.parameters)

    def _name_dissenters(
        self, measured: StepMeasurements, ballot: Ballot, judged: Outcome, share: float
    ) -> None:
        policy, self._dissents = self.policy(self.steps), np.maximum(self._dissents - share * _FORGIVEN, 0)
        # Zeros, and values that are not finite without a loss scale, count as they do in any job.
        usual = (measured.rows.norms().value == 0) | ~(measured.finite | bool(measured.scale))
        nameable = self._unsuspected_groups(judged)[self.group_of] & ~self.named & ~usual
        for rank in np.flatnonzero(~ballot.in_majority & (ballot.gaps > 0) & nameable).tolist():
            winner, gap = int(ballot.winners[self.group_of[rank]]), float(ballot.gaps[rank])
            alike = self._arithmetic[rank] is not None and self._arithmetic[rank] == self._arithmetic[winner]
            if not (alike and self.exact) and gap <= self._tolerance:
                continue
            self._dissents[rank] += share
            sure = gap > self._tolerance and alike and measured.finite[rank]
            due = sure or self._dissents[rank] >= _DISSENTS
            # Its optimizer may round otherwise, as a compiled one does. It then counts as unlike.
            if due and alike and rank in self.drifted():
                self._dissents[rank] *= gap > self._tolerance
                due = self._dissents[rank] >= _DISSENTS
            if due and policy.can_name(rank):
                how = f"{format_difference(gap)} away from" if measured.finite[rank] else "not finite, unlike"
                group = self.members[self.group_of[rank]]
                others = self.roster.format_names(group[ballot.in_majority[group]])
                reason = f"its gradient is {how} the one that ranks {others} computed from the same batch"
                centre = measured.rows.average_of([winner])
                affected = most_changed_parameters(measured.rows, rank, self.parameters or {}, centre)
                # Its gradients never won a vote, so there is nothing earlier to roll back.
                policy.name(rank, self.steps, "dissent", reason, affected)

    def _count_faults(self, measured: StepMeasurements, ballot: Ballot, judged: Outcome) -> None:
        policy = self.policy(self.steps)
        if not measured.scale:
            policy.note_not_finite(measured, self.tally, False)
        if not judged.skip:
            policy.note_extremes(measured, self.tally)
        if not judged.skip and self.settings.action != "watch":
            agreeing = ballot.gaps <= self._tolerance
            policy.note_left_out(measured, judged.excluded[self.group_of] | ~agreeing, self.tally)

    def _unsuspected_groups(self, judged: Outcome) -> Flags:
        """The groups whose majority looks honest. In any other, the dissenter may be the honest one."""
        if not self.groups.present.any():
            return self.groups.present
        nameable: Flags = judged.measured.finite & ~self.groups.named
        if (assessment := judged.measured.assessment) is not None:
            nameable[assessment.workers] &= assessment.weights > 0
        return nameable
