"""The engine of one group in a tree. It takes one gradient from each child, and makes the group's own."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from gradward._base.events import Event, Verdict, Worker
from gradward._core import (
    CHECKSUMS,
    TOKENS,
    Detector,
    Engine,
    Flags,
    Floats,
    Roster,
    Rows,
    Settings,
    StepInputs,
    StepMeasurements,
    lower_median,
    measure_with,
    median_window,
    to_device,
)
from gradward._distributed.topology.plans import LEAST_MAJORITY, Group, Members
from gradward._distributed.topology.tolerance import group_tolerance

# A child this many times the usual size has so little noise that it would seem to contribute nothing.
_MOST_SIZE_RATIO = 8
# The columns of a table of scores.
LEFT_OUT, SUSPECT, DISTANCE_RATIO = range(SCORE_COLUMNS := 3)


@dataclass(frozen=True)
class WorkerStatus:
    """What the whole job knows of each worker before the groups aggregate."""

    present: Flags
    usable: Flags  # Its gradient is finite, and not proven false.
    zero: Flags  # Its gradient is all zeros, as when it pads its epoch.
    counted: Flags  # Present and sound, and neither it nor a group of its is named.
    batches: Floats
    verdicts: Mapping[Members, Verdict]
    scale: float
    share: float  # This backward pass's part of an optimizer step.

    def verdict(self, group: Group) -> Verdict | None:
        """The group's own, or one from below if everyone with a gradient in it is named."""
        if group.members in self.verdicts:
            return self.verdicts[group.members]
        live = self.present & self.usable
        below = [self.verdict(child) for child in group.children if live[list(child.members)].any()]
        return below[0] if below and all(below) else None


@dataclass(frozen=True)
class GroupResult:
    """A group's gradient, and how it judged its children."""

    update: torch.Tensor
    scores: Floats  # A line for each child.


class BufferedRoster(Roster):
    """Holds back a group's events, which only its members see, until they are sent to the whole job."""

    def emit(
        self,
        kind: str,
        step: int,
        message: str,
        positions: Iterable[int] = (),
        data: dict[str, Any] | None = None,
    ) -> None:
        self.events.append(Event(kind, step, message, tuple(positions), data or {}))


def name_of(group: Group, workers: tuple[Worker, ...]) -> Worker:
    return workers[group.members[0]] if len(group.members) == 1 else group.label(workers)


class GroupAggregator(Engine):
    """Aggregates and judges the gradients of one group's children, whole or as one member's shard."""

    def __init__(
        self, group: Group, job_settings: Settings, parameters: dict[str, int] | None, rank: int | None
    ) -> None:
        """With a `rank`, this is that member's shard."""
        names = tuple(name_of(child, job_settings.workers) for child in group.children)
        sizes = np.array([len(child.members) for child in group.children])
        settings = replace(
            job_settings,
            workers=names,
            tolerance=group_tolerance(job_settings.rule, len(names)),
            action="exclude",
            iid=job_settings.iid if sizes.max() <= _MOST_SIZE_RATIO * lower_median(sizes) else False,
            momentum=job_settings.momentum if group.level == 1 else 0.0,
        )
        super().__init__(settings, parameters, 0 if rank is None else group.members.index(rank))
        self._on_top = len(group.members) == len(job_settings.workers)
        self.group, self.shards = group, 1 if rank is None else len(group.members)
        self.roster = BufferedRoster(names)

    @torch.inference_mode(False)
    def aggregate(self, rows: Rows, status: WorkerStatus, step: int, learn: bool) -> GroupResult:
        """One step. Without `learn` it changes no evidence."""
        self.steps, self.width = step, rows.layout.whole_width
        present, usable, sizes, zeros = self._children_status(status)
        name = self.settings.rule.name
        by_size = name in ("auto", "mean")
        corrected = self._size_corrected(rows, sizes, zeros, by_size)
        measured = self._measure_children(corrected, present, usable, status)
        if learn and measured.summaries is not None:
            self.detector.bet(measured.summaries, present & usable, status.share)
        measured = self._assessed(measured)
        if learn:
            self.policy(step).update_evidence(measured)
        # By size, so that with no suspect the job gets the plain mean. In any vote a child counts once.
        weights = np.maximum(sizes, 1.0) if by_size else None
        measured = measured if corrected is rows else replace(measured, rows=rows)
        # Most of a group may be named, and wrongly. As for sketched rows, a static rule then keeps the named
        # in wherever it could not withstand the group's f without them.
        outcome, momentum = self._combine(measured, StepInputs(weights=weights, sketched=True))
        update = rows.average(outcome.weights * sizes) if outcome.update is None else outcome.update
        if learn:
            self.momentum = momentum or self.momentum
            if self.keeps_previous:
                self.previous = update.new_zeros(self.width)
                rows.layout.put(update / (status.scale or 1), self.previous)
        suspect, distance_ratios = self.named, np.full(self.n, np.nan)
        if (assessment := measured.assessment) is not None:
            suspect[assessment.workers] |= assessment.weights == 0
            distance_ratios[assessment.workers] = assessment.distance_ratios
        return GroupResult(update, np.stack([outcome.weights == 0, suspect, distance_ratios], 1))

    def dismiss_evidence(self) -> None:
        """The group itself is suspect. Its majority may be the bad ones, and must not get anyone named."""
        self.detector.dismiss(np.ones(self.n, dtype=bool))

    def forget(self, members: Members) -> None:
        """Give a clean record to the children that are among these pardoned workers."""
        for position, child in enumerate(self.group.children):
            if set(child.members) <= set(members):
                self.detector.forget(position)
                if self.momentum is not None:
                    self.momentum.averages[position] = 0

    def _children_status(self, status: WorkerStatus) -> tuple[Flags, Flags, Floats, Floats]:
        """Take over the job's verdicts.

        Returns which children have a gradient, which a usable one, the workers in each, and how many of those
        sent zeros.
        """
        self.roster.verdicts = {}
        present, usable = np.zeros(self.n, bool), np.zeros(self.n, bool)
        sizes, zeros = np.zeros(self.n), np.zeros(self.n)
        for position, child in enumerate(self.group.children):
            members = list(child.members)
            if (verdict := status.verdict(child)) is not None:
                self.roster.verdicts[position] = verdict
            live, counted = (status.present & status.usable)[members], status.counted[members]
            inside = counted if counted.any() else live
            present[position], usable[position] = status.present[members].any(), live.any()
            sizes[position], zeros[position] = inside.sum(), (inside & status.zero[members]).sum()
        # A verdict may be wrong. So a group in which all are named still makes a row, which has no weight in
        # the level above but counts in its majority.
        if not self._on_top and self.named[usable].all():
            self.roster.verdicts = {}
        return present, usable | ~present, sizes, zeros

    def _size_corrected(self, rows: Rows, sizes: Floats, zeros: Floats, diluted: bool) -> Rows:
        """The gradients to judge, corrected for the differences that come from a child's size.

        Members that sent zeros shorten a `diluted` gradient. A small child's is noisier, and is drawn towards
        the median.
        """
        busy = sizes - zeros
        live = np.flatnonzero(busy)
        if not len(live):
            return rows
        usual = lower_median(busy[live])
        short = live[zeros[live] > 0] if diluted else live[:0]
        small = live[busy[live] < usual] if len(live) >= LEAST_MAJORITY else live[:0]
        if not len(short) and not len(small):
            return rows
        block = rows.blocks[0].clone()
        corrected = Rows.of([block], rows.layout, rows.total)
        for position in short:
            block[position].mul_(float(sizes[position] / busy[position]))
        if len(small):
            centre = corrected.select(live).window(median_window(len(live)))
            for position in small:
                share = float(busy[position] / usual) ** 0.5
                block[position].mul_(share).add_(centre, alpha=1 - share)
        return corrected

    def _measure_children(
        self, rows: Rows, present: Flags, usable: Flags, status: WorkerStatus
    ) -> StepMeasurements:
        """Measure the gradients, and check that the group's members hold the same evidence."""
        standing = self.detector.standing
        records = np.concatenate([standing.stakes, standing.left_out, self.detector.sizes.steps])
        checksum = zlib.crc32(records.tobytes()) % CHECKSUMS
        header = to_device(
            np.array([checksum, checksum**2, self.lost_sketches], dtype=np.float64), rows.device
        )
        fresh = Rows.of(rows.blocks, rows.layout, rows.total)
        parts = self._summarise(fresh, StepInputs()), header
        shared, (table, summed) = measure_with(fresh, parts, self._needs_distances())
        total, squares, lost = map(int, summed)
        # Members that loaded different ranks' states would decide differently.
        if total**2 != self.shards * squares:
            self.detector, self.lost_sketches = Detector(self.n, self.settings.iid), True
            return self._measure_children(rows, present, usable, status)
        if lost:
            self._restart_sketches()
        # A child's batch is its members' together. Where they differ, the larger number stands.
        members = [status.batches[list(child.members)] for child in self.group.children]
        batches = np.stack([each.max(0) for each in members])
        batches[:, TOKENS] = [each[:, TOKENS].mean() for each in members]
        finite = np.isfinite(shared.norms().value) & usable
        measured = StepMeasurements(
            rows=shared, finite=finite, present=present, scale=status.scale, batches=batches
        )
        return self._with_summaries(measured, table)
