"""One group's guard. Its rows are its children's, whole or as one member's share of the columns."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from gradward._base.events import Event, Verdict, Worker
from gradward._core.aggregation.rows import Rows
from gradward._core.aggregation.rules.coordinate import median_window
from gradward._core.arrays import Flags, Floats, to_device
from gradward._core.detection.detector import Detector
from gradward._core.detection.history import REFILL_STEPS
from gradward._core.guard.engine import Engine
from gradward._core.guard.roster import Roster
from gradward._core.guard.settings import Settings
from gradward._core.guard.step import StepInputs, StepMeasurements
from gradward._distributed.modes.topology.plans import LEAST_MAJORITY, Group, Members
from gradward._distributed.modes.topology.tolerance import borne

# A child this many times the usual size has so little noise that it would seem to contribute nothing.
_MOST_SIZE_RATIO = 8
LEFT_OUT, SUSPECT, FARNESS = range(MARKS := 3)


@dataclass(frozen=True)
class Standing:
    """What the whole job knows of each worker before a step."""

    present: Flags
    sound: Flags  # Its row is finite, and not proven false.
    zero: Flags  # Its row is all zeros, as when it pads its epoch.
    counted: Flags  # Present and sound, and neither it nor a group of its is named.
    exemptions: Floats
    verdicts: Mapping[Members, Verdict]
    scale: float
    share: float  # This backward pass's part of an optimizer step.

    def verdict(self, group: Group) -> Verdict | None:
        """The group's own, or one from below if everyone with a row in it is named."""
        if group.members in self.verdicts:
            return self.verdicts[group.members]
        live = self.present & self.sound
        below = [self.verdict(child) for child in group.children if live[list(child.members)].any()]
        return below[0] if below and all(below) else None


@dataclass(frozen=True)
class Finding:
    update: torch.Tensor
    marks: Floats  # A line for each child.


class QuietRoster(Roster):
    """Only the group's members hear this one, so its events wait to be told to the whole job."""

    def tell(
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
    def __init__(
        self, group: Group, job: Settings, parameters: dict[str, int] | None, rank: int | None
    ) -> None:
        """With a `rank`, this is that member's shard."""
        names = tuple(name_of(child, job.workers) for child in group.children)
        sizes = np.array([len(child.members) for child in group.children])
        settings = replace(
            job,
            workers=names,
            tolerance=borne(job.rule, len(names)),
            action="exclude",
            iid=job.iid and bool(sizes.max() <= _MOST_SIZE_RATIO * _usual(sizes)),
            momentum=job.momentum if group.level == 1 else 0.0,
        )
        super().__init__(settings, parameters, 0 if rank is None else group.members.index(rank))
        self._on_top = len(group.members) == len(job.workers)
        self.group, self.shards = group, 1 if rank is None else len(group.members)
        self.roster, self.detector = QuietRoster(names), self._new_detector()

    @torch.inference_mode(False)
    def hear(self, rows: Rows, standing: Standing, step: int, learn: bool) -> Finding:
        self.steps, self.width = step, rows.layout.whole_width
        present, sound, sizes, zeros = self._attendance(standing)
        name = self.settings.rule.name
        by_size = name in ("auto", "mean")
        evened = self._evened(rows, sizes, zeros, by_size)
        measured = self._assessed(self._seen(evened, present, sound, standing.scale))
        if learn:
            self.policy(step).weigh(measured, standing.share)
        # By size, so that with no suspect the job gets the plain mean. In any vote a child counts once.
        weights = np.maximum(sizes, 1.0) if by_size else None
        measured = measured if evened is rows else replace(measured, rows=rows)
        # Most of a group may be named, and wrongly. As for sketched rows, a static rule then keeps the named
        # in wherever it could not withstand the group's f without them.
        outcome, momentum = self._combine(measured, StepInputs(weights=weights, sketched=True))
        update = rows.average(outcome.weights * sizes) if outcome.update is None else outcome.update
        if learn:
            self.momentum = momentum or self.momentum
            if self.keeps_previous:
                self.previous = update.new_zeros(self.width)
                rows.layout.put(update / (standing.scale or 1), self.previous)
        suspect, farness = self.named, np.full(self.n, np.nan)
        if (seen := measured.assessment) is not None:
            suspect[seen.workers] |= seen.weights == 0
            farness[seen.workers] = seen.geometry.distance_ratio
        return Finding(update, np.stack([outcome.weights == 0, suspect, farness], 1))

    def discount(self) -> None:
        """The group itself is suspect. Its majority may be the bad ones, and must not get anyone named."""
        self.detector.counts.strikes[:] = self.detector.counts.bursts[:] = 0

    def forget(self, members: Members) -> None:
        """Give a clean record to the children that are among these pardoned workers."""
        for position, child in enumerate(self.group.children):
            if set(child.members) <= set(members):
                self.detector.forget(position)
                if self.momentum is not None:
                    self.momentum.averages[position] = 0

    def _new_detector(self) -> Detector:
        return Detector(self.n, self.settings.iid, self.settings.key(self.shard), self.shards)

    def _attendance(self, standing: Standing) -> tuple[Flags, Flags, Floats, Floats]:
        """Take over the job's verdicts.

        Returns who has a row, whose is sound, the workers in each, and how many of those sent zeros.
        """
        self.roster.verdicts = {}
        present, sound = np.zeros(self.n, bool), np.zeros(self.n, bool)
        sizes, zeros = np.zeros(self.n), np.zeros(self.n)
        for position, child in enumerate(self.group.children):
            members = list(child.members)
            if (verdict := standing.verdict(child)) is not None:
                self.roster.verdicts[position] = verdict
            live, counted = (standing.present & standing.sound)[members], standing.counted[members]
            inside = counted if counted.any() else live
            present[position], sound[position] = standing.present[members].any(), live.any()
            sizes[position], zeros[position] = inside.sum(), (inside & standing.zero[members]).sum()
            self.exemptions.steps_left[position] = standing.exemptions[members].max()
        # A verdict may be wrong. So a group in which all are named still makes a row, which has no weight in
        # the level above but counts in its majority.
        if not self._on_top and self.named[sound].all():
            self.roster.verdicts = {}
        return present, sound | ~present, sizes, zeros

    def _evened(self, rows: Rows, sizes: Floats, zeros: Floats, diluted: bool) -> Rows:
        """The rows to judge, without what a child differs by through no fault.

        Members that sent zeros shorten a `diluted` row. A small child is noisier, and is drawn inward.
        """
        busy = sizes - zeros
        live = np.flatnonzero(busy)
        if not len(live):
            return rows
        usual = _usual(busy[live])
        short = live[zeros[live] > 0] if diluted else live[:0]
        small = live[busy[live] < usual] if len(live) >= LEAST_MAJORITY else live[:0]
        if not len(short) and not len(small):
            return rows
        block = rows.blocks[0].clone()
        evened = Rows.of([block], rows.layout, rows.total)
        for position in short:
            block[position].mul_(float(sizes[position] / busy[position]))
        if len(small):
            centre = evened.select(live).window(median_window(len(live)))
            for position in small:
                share = float(busy[position] / usual) ** 0.5
                block[position].mul_(share).add_(centre, alpha=1 - share)
        return evened

    def _seen(self, rows: Rows, present: Flags, sound: Flags, scale: float) -> StepMeasurements:
        case = self.detector.counts
        mark = zlib.crc32(
            np.concatenate([case.strikes, case.left_out, self.detector.history.steps_seen]).tobytes()
        )
        mark %= 2**20
        notes = to_device(np.array([mark, mark**2, self.lost_sketches], dtype=np.float64), rows.device)
        extra = torch.cat([self.detector.products(rows.device), notes])
        summed = np.empty(len(extra))
        shared = Rows.of(rows.blocks, rows.layout, rows.total).sharing_next_total(extra, summed)
        shared.distances()
        marks, squares, lost = map(int, summed[-3:])
        if marks**2 != self.shards * squares:  # Members that loaded different ranks' states would part ways.
            self.detector, self.lost_sketches = self._new_detector(), True
            return self._seen(rows, present, sound, scale)
        if lost:
            case.refilling[0], self.lost_sketches, self.momentum = REFILL_STEPS, False, None
            if self.settings.momentum:
                self.roster.notice("momentum_reset", self.steps)
        finite = np.isfinite(shared.norms().value) & sound
        return StepMeasurements(shared, finite, present, scale, summed[:-3], bool(lost), summed[:0])


def _usual(sizes: Floats) -> float:
    """The size that a majority reaches."""
    return float(np.sort(sizes)[(len(sizes) - 1) // 2])
