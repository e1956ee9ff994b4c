"""A job whose gradients are aggregated group by group, up a tree."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from gradward._base.errors import ArtefactError
from gradward._core import (
    Layout,
    Monitor,
    Outcome,
    Placement,
    Rows,
    StepInputs,
    Summary,
    reading_state,
    restore_state,
    save_state,
    verdict_fields,
    verdict_of,
)
from gradward._distributed.job import Job
from gradward._distributed.modes.base import UNREAD_OPTIMIZER, USUAL_GAPS
from gradward._distributed.modes.plain import BackwardPass, Bucket, PlainMode
from gradward._distributed.modes.tree.group_aggregator import BufferedRoster, GroupAggregator
from gradward._distributed.modes.tree.transport import JobTransport
from gradward._distributed.modes.tree.tree_aggregator import TreeAggregator, length_of
from gradward._distributed.topology.plans import Group
from gradward._distributed.topology.tolerance import TopologySummary, fit, warn_if_unprotected

_STATE_VERSION = 1


class TreeMode(PlainMode):
    """Sends gradients up a tree of groups, and the update down. The whole job sees only their lengths."""

    usual_gaps = (
        *USUAL_GAPS,
        "Weights, buffers and losses go by a majority of all ranks, not of the groups.",
        UNREAD_OPTIMIZER,
    )

    def __init__(self, job: Job) -> None:
        topology, placements, sizes = job.checked.topology, job.handshake.placements, job.model.sizes
        assert topology is not None
        root, settings, self._report = fit(
            topology, [placement.host for placement in placements], job.settings
        )
        engine = TreeAggregator(cast(Group, root), settings, sizes, job.rank, placements)
        super().__init__(job, engine, topology=str(topology))
        warn_if_unprotected(engine, self._report)
        self._sizes = list(sizes.values())
        width, starts = self.columns.width, np.cumsum([0, *self._sizes[:-1]]).tolist()
        runs = tuple((start, 1) for start, size in zip(starts, self._sizes, strict=True) if size)
        self._lengths_layout = Layout(runs, width)
        engine.transport = self._transport = JobTransport(
            self.exchange, engine.root, job.handshake.token, width
        )

    @property
    def engine(self) -> TreeAggregator:
        return cast(TreeAggregator, self.guard.engine)

    def summary(self) -> Summary:
        left = min(self.engine.tolerance_left(), self._report["tolerance"])
        summary = TopologySummary(
            super().summary() | self._report, named=list(self.guard.named), tolerance_left=left
        )
        if not self._report["tolerance"] and self.engine.settings.rule.name != "mean":
            summary["protected_steps"] = 0
        return summary

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "tree": _save(self.engine)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        trial = cast(TreeAggregator, restore_state(self.engine, state_dict).engine)
        _restore(trial, state_dict)  # On a copy, since a refused state must change nothing.
        self.engine.aggregators, self.engine.groups_named = trial.aggregators, trial.groups_named
        super().load_state_dict(state_dict)

    def reduce(self, *, regrouped: bool = True, divides_by_all: bool = True) -> list[torch.Tensor]:
        try:
            return super().reduce(regrouped=regrouped, divides_by_all=divides_by_all)
        finally:
            self._transport.row = torch.empty(0)

    def start_exchange(self, index: int, gradients: torch.Tensor, layout: Layout) -> Bucket:
        """Nothing is sent until the last bucket is in, since the groups deal out the whole gradient."""
        return Bucket(gradients, layout, gradients.new_empty((0, 0)))

    def measure(self, backward: BackwardPass) -> Rows:
        """The length of each rank's gradient, parameter by parameter."""
        buckets = backward.buckets
        dtype = functools.reduce(torch.promote_types, (bucket.gradients.dtype for bucket in buckets))
        row = self._transport.row = buckets[0].gradients.new_empty(self.columns.width, dtype=dtype)
        for bucket in buckets:
            bucket.layout.put(bucket.gradients, row)
        lengths = torch.stack([length_of(part) for part in row.split(self._sizes) if len(part)])
        block = lengths.new_zeros((self.exchange.size, len(lengths)))
        block[self.exchange.rank] = lengths
        return Rows.of([block], self._lengths_layout, self.exchange.total)

    def judge(self, backward: BackwardPass, rows: Rows, inputs: StepInputs) -> Outcome:
        return super().judge(backward, rows, replace(inputs, sketched=True))

    def deliver(self, backward: BackwardPass, outcome: Outcome) -> list[torch.Tensor]:
        if outcome.update is None:
            return super().deliver(backward, outcome)
        present, n = int(outcome.present.sum()), self.engine.n
        for bucket in backward.buckets:
            bucket.gradients.copy_(bucket.layout.take(outcome.update))
            if present < n and backward.divides_by_all:
                bucket.gradients.mul_(present / n)
        return [bucket.gradients for bucket in backward.buckets]


def _save(engine: TreeAggregator) -> dict[str, Any]:
    """What a tree adds to a guard's state: the named groups, and the evidence in this rank's groups."""
    return {
        "version": _STATE_VERSION,
        "named": tuple(
            [list(members), verdict_fields(verdict)] for members, verdict in engine.groups_named.items()
        ),
        "councils": tuple(
            {"children": _children(aggregator), "state": save_state(aggregator)}
            for aggregator in engine.aggregators
        ),
    }


def _restore(engine: TreeAggregator, whole: Mapping[str, Any]) -> None:
    """Fill in a copy that `restore_state` has made. Groups that the state does not know start afresh."""
    saved = whole.get("tree", {"version": _STATE_VERSION, "named": (), "councils": ()})
    with reading_state():
        if saved["version"] != _STATE_VERSION:
            raise ArtefactError(
                f"This state's groups have format version {saved['version']!r}, and this gradward reads "
                f"version {_STATE_VERSION}. Upgrade gradward."
            )
        placements = engine.roster.placements or ()
        before = [Placement(*placement) for placement in whole["seats"] or ()]
        # Verdicts follow the machines, which a restart may have given other ranks.
        groups = {frozenset(placements[at] for at in group.members): group for group in engine.root.walk()}
        engine.groups_named = {}
        for members, verdict in saved["named"]:
            if (group := groups.get(frozenset(before[at] for at in members))) is not None:
                label = group.label(engine.settings.workers)
                engine.groups_named[group.members] = replace(verdict_of(verdict), worker=label)
        known = {each["children"]: each["state"] for each in saved["councils"] if tuple(before) == placements}
        engine.aggregators = [
            _restored_group(engine, each, known.get(_children(each))) for each in engine.aggregators
        ]


def _children(aggregator: GroupAggregator) -> str:
    return repr([aggregator.group.level, *(list(child.members) for child in aggregator.group.children)])


def _restored_group(
    engine: TreeAggregator, old: GroupAggregator, saved: Mapping[str, Any] | None
) -> GroupAggregator:
    if saved is None:
        return GroupAggregator(old.group, engine.settings, engine.parameters, engine.shard)
    # The verdicts are the job's, and reach the group with the next step.
    bare = {**saved, **Monitor().state(), "verdicts": (), "proven": []}
    aggregator = cast(GroupAggregator, restore_state(old, bare).engine)
    aggregator.roster = BufferedRoster(old.roster.workers)
    return aggregator
