"""Summarizes a segment's step records in bounded memory."""

import math
import zlib
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gradward._base.events import Worker
from gradward._evidence.report import values
from gradward._evidence.report.columns import SERIES, Batch, Counts, Flags, Floats, Grid

_BATCH = 256
_BEFORE, _AFTER = 120, 30  # The steps around a verdict that are kept one by one.
_MOST_CLOSE_UPS = 256
_LAST_LOSSES = 3
# In percent of the typical distance. Late in training, one hard batch can take an honest worker far.
_FAR, _FAR_STEPS, _NEAR_AN_ALARM, _ALARM_STEPS = 10_000, 3, 1000, 20
_GROSS = 1_000_000  # Once is enough.


class Step(NamedTuple):
    """A step record: its number, the workers that it left out, and its data, none of it checked yet."""

    number: int
    out: object
    data: Mapping[str, Any]


class Sample(NamedTuple):
    """One worker at one step, in multiples of the typical worker."""

    step: int
    distance: float
    length: float


class StepStats:
    """Running statistics of a segment's steps, by worker. `positions` maps a worker to its index in them."""

    def __init__(self, positions: Mapping[Worker, int], grid: Grid, named: Iterable[Worker]) -> None:
        """`named` are those that the guard may have stopped comparing with the others."""
        self.columns = grid.strip()
        self.count, self.last = 0, -1
        self.streak: Counts = np.zeros(len(positions), np.int64)  # The last steps in which each was suspect.
        self.left_out: Counts = np.zeros(len(positions), np.int64)  # Steps that excluded its gradient.
        self.suspected: Counts = np.zeros(len(positions), np.int64)
        self.first_suspected: dict[int, int] = {}
        self.farthest: Floats = np.zeros(len(positions))  # In percent of the typical distance.
        self.unjudged = self.first_unjudged = 0  # Updates with a gradient compared with no others.
        self.skipped = 0
        self.first_loss, self.lowest_loss = math.nan, math.inf
        self.last_losses: deque[float] = deque(maxlen=_LAST_LOSSES)
        self.losses, self.last_watched = 0, -1  # How many steps have a loss, and the last of them.
        self.bursts: dict[int, int] = {}  # The step at which each worker was first suspect and very far off.
        self._far = np.zeros((_FAR_STEPS - 1, len(positions)), bool)
        self._positions, self._grid = positions, grid
        self._named = self._flags([list(named)])[0]
        self._waiting: list[Step] = []
        self._later_passes: list[tuple[int, Step]] = []  # Each with its step's place among the waiting.
        self._recent: deque[Step] = deque(maxlen=_BEFORE)
        self._followed: list[tuple[int, int, list[Sample]]] = []
        # Whose gradients counted at each step, exactly. Deflated, that is about a byte a step.
        self._counted_log: list[tuple[bytes, bytes]] = []

    @property
    def last_loss(self) -> float | None:
        return self.last_losses[-1] if self.last_losses else None

    def add(self, step: Step) -> None:
        if values.whole(step.data.get("pass")) > 1:
            if self._waiting and len(self._later_passes) < _BATCH + 2 * len(self._positions):
                self._later_passes.append((len(self._waiting) - 1, step))
            return
        if len(self._waiting) + len(self._later_passes) >= _BATCH:
            self._flush()
        self.count, self.last = self.count + 1, step.number
        self._waiting.append(step)
        self._recent.append(step)
        if self._followed:
            for position, _, samples in self._followed:
                samples.append(_sample(step, position))
            self._followed = [followed for followed in self._followed if followed[1] > self.count]

    def close_up(self, position: int) -> list[Sample]:
        """The worker's latest steps. The list goes on to take the next few."""
        if len(self._followed) == _MOST_CLOSE_UPS:
            return []
        samples = [_sample(step, position) for step in self._recent]
        self._followed.append((position, self.count + _AFTER, samples))
        return samples

    def note_alarm(self) -> None:
        """Whoever was suspect and far off just before an alarm may have caused it."""
        recent = list(self._recent)[-_ALARM_STEPS:]
        distance = _matrix([step.data.get("distance") for step in recent], len(self._positions))
        far = self._flags([step.data.get("suspect") for step in recent]) & (distance >= _NEAR_AN_ALARM)
        self._note_bursts(far, [step.number for step in recent])

    def _note_bursts(self, flags: Flags, numbers: Sequence[int]) -> None:
        for position in np.flatnonzero(flags.any(0)).tolist():
            first = numbers[int(flags[:, position].argmax())]
            self.bursts[position] = min(self.bursts.get(position, first), first)

    def finish(self) -> None:
        """Let go of the records, for when a log has no more of this segment."""
        self._flush()
        self._recent.clear()

    def counted(self, positions: Counts, low: Counts, high: Counts) -> Counts:
        """In how many steps from `low` up to, and not with, `high` each worker in `positions` had a part."""
        total = np.zeros(len(positions), np.int64)
        for numbers, bits in self._counted_log:
            steps = np.frombuffer(zlib.decompress(numbers), np.int64).cumsum()[:, None]
            packed = np.frombuffer(zlib.decompress(bits), np.uint8).reshape(len(steps), -1)
            counted = np.unpackbits(packed, 1)[:, positions] & (low <= steps) & (steps < high)
            total += counted.sum(0, np.int64)
        return total

    def _flush(self) -> None:
        steps, later, self._waiting, self._later_passes = self._waiting, self._later_passes, [], []
        if not steps:
            return
        numbers = np.array([step.number for step in steps], np.int64)
        out = self._flags([step.out for step in steps])
        suspect = self._flags([step.data.get("suspect") for step in steps])
        absent = self._absent(steps)
        series = [[values.number(step.data.get(name)) for name in SERIES] for step in steps]
        given = np.array([[value is not None for value in entry] for entry in series])
        distance = self._note_distances(steps, suspect)
        counted, excluded, unseen = ~(out | absent), out & ~absent, np.isnan(distance)
        counted[[step.data.get("dropped") is True for step in steps]] = False
        for at, again in later:
            flags = self._flags([again.data.get("suspect")])
            distance[at] = np.fmax(distance[at], self._note_distances([again], flags)[0])
            suspect[at] |= flags[0]
            excluded[at] |= (self._flags([again.out]) & ~self._absent([again]))[0]
            counted[at] &= again.data.get("dropped") is not True
            counted[at] |= self._flags([again.data.get("counted")])[0]
        batch = Batch(numbers, distance, suspect, np.array(series, np.float64), given)
        self._grid.add(self.columns, batch)

        far = np.concatenate([self._far, suspect & (distance >= _FAR)])
        self._far = far[len(steps) :]
        lasting = np.asarray(sliding_window_view(far, _FAR_STEPS, 0).all(2))
        self._note_bursts(lasting, np.maximum(numbers - _FAR_STEPS + 1, 0).tolist())

        bits = np.packbits(counted, 1)
        self._counted_log.append(
            (zlib.compress(np.diff(numbers, prepend=0).data), zlib.compress(bits.tobytes()))
        )
        self.streak = np.where(suspect.all(0), self.streak + len(steps), suspect[::-1].argmin(0))
        if losses := [entry[0] for entry in series if entry[0] is not None]:
            self.first_loss = self.first_loss if self.losses else losses[0]
            self.lowest_loss = min(self.lowest_loss, *losses)
            self.last_losses.extend(losses)
            self.losses, self.last_watched = self.losses + len(losses), int(numbers[given[:, 0]][-1])

        self.left_out += excluded.sum(0)
        self.suspected += suspect.sum(0)
        for position in np.flatnonzero(suspect.any(0)).tolist():
            self.first_suspected.setdefault(position, int(numbers[suspect[:, position].argmax()]))
        skipped = np.array([step.data.get("skipped") is True for step in steps])
        self.skipped += int(skipped.sum())
        trusted = unseen & ~(out | absent | suspect | self._named)
        if len(unjudged := numbers[(unseen.all(1) | trusted.any(1)) & ~skipped]):
            self.first_unjudged = self.first_unjudged if self.unjudged else int(unjudged[0])
            self.unjudged += len(unjudged)

    def _note_distances(self, steps: Sequence[Step], suspect: Flags) -> Floats:
        distance = _matrix([step.data.get("distance") for step in steps], len(self._positions))
        self.farthest = np.maximum(self.farthest, np.where(np.isfinite(distance), distance, 0).max(0))
        self._note_bursts(suspect & (distance >= _GROSS), [step.number for step in steps])
        return distance

    def _absent(self, steps: Sequence[Step]) -> Flags:
        """Who sent no gradient, and everyone at a step that made no update."""
        absent = self._flags([step.data.get("absent") for step in steps])
        absent[[step.data.get("skipped") is True for step in steps]] = True
        for flags, step in zip(absent, steps, strict=True):  # Those that had not joined yet.
            flags[len(values.sequence(step.data.get("distance"))) or len(flags) :] = True
        return absent

    def _flags(self, lists: Sequence[object]) -> Flags:
        flags = np.zeros((len(lists), len(self._positions)), bool)
        for index, who in enumerate(lists):
            if who and index and who == lists[index - 1]:  # The named are the same from step to step.
                flags[index] = flags[index - 1]
            elif who:
                flags[index, [self._positions[w] for w in values.workers(who) if w in self._positions]] = True
        return flags


def _matrix(lists: Sequence[Any], n: int) -> Floats:
    matrix = np.full((len(lists), n), np.nan)
    for line, percents in zip(matrix, lists, strict=True):
        if isinstance(percents, list) and len(percents) <= n:
            try:
                line[: len(percents)] = percents
            except (TypeError, ValueError, OverflowError):
                line[: len(percents)] = [values.number(percent) for percent in percents]
    return matrix


def _sample(step: Step, position: int) -> Sample:
    def ratio(name: str) -> float:
        percents = values.sequence(step.data.get(name))
        percent = values.number(percents[position]) if position < len(percents) else None
        return math.nan if percent is None else percent / 100

    return Sample(step.number, ratio("distance"), ratio("length"))
