"""What is kept of a stretch's step records."""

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
_LOUD, _LOUD_STEPS, _NEAR_AN_ALARM, _ALARM_STEPS = 10_000, 3, 1000, 20
_GROSS = 1_000_000  # Once is enough.


class Step(NamedTuple):
    number: int
    out: object
    data: Mapping[str, Any]


class Sample(NamedTuple):
    """One worker at one step, in multiples of the typical worker."""

    step: int
    distance: float
    length: float


class Steps:
    def __init__(self, rows: Mapping[Worker, int], grid: Grid, named: Iterable[Worker]) -> None:
        """`named` are those that the guard may have stopped comparing with the others."""
        self.columns = grid.strip()
        self.count, self.last = 0, -1
        self.streak: Counts = np.zeros(len(rows), np.int64)  # The last steps in which each was suspect.
        self.left_out: Counts = np.zeros(len(rows), np.int64)  # Steps to which each sent a row in vain.
        self.suspected: Counts = np.zeros(len(rows), np.int64)
        self.first_suspected: dict[int, int] = {}
        self.farthest: Floats = np.zeros(len(rows))  # In percent of the typical distance.
        self.unjudged = self.first_unjudged = 0  # Updates with a row that was compared with no others.
        self.skipped = 0
        self.first_loss, self.lowest_loss = math.nan, math.inf
        self.last_losses: deque[float] = deque(maxlen=_LAST_LOSSES)
        self.losses, self.last_watched = 0, -1  # How many steps have a loss, and the last of them.
        self.bursts: dict[int, int] = {}  # The step at which each row was first suspect and very far off.
        self._loud = np.zeros((_LOUD_STEPS - 1, len(rows)), bool)
        self._rows, self._grid = rows, grid
        self._named = self._flags([list(named)])[0]
        self._waiting: list[Step] = []
        self._later_passes: list[tuple[int, Step]] = []  # Each with its step's place among the waiting.
        self._recent: deque[Step] = deque(maxlen=_BEFORE)
        self._followed: list[tuple[int, int, list[Sample]]] = []
        # Whose rows counted at each step, exactly. Deflated, that is about a byte a step.
        self._ledger: list[tuple[bytes, bytes]] = []

    @property
    def last_loss(self) -> float | None:
        return self.last_losses[-1] if self.last_losses else None

    def add(self, step: Step) -> None:
        if values.whole(step.data.get("pass")) > 1:
            if self._waiting and len(self._later_passes) < _BATCH + 2 * len(self._rows):
                self._later_passes.append((len(self._waiting) - 1, step))
            return
        if len(self._waiting) + len(self._later_passes) >= _BATCH:
            self._flush()
        self.count, self.last = self.count + 1, step.number
        self._waiting.append(step)
        self._recent.append(step)
        if self._followed:
            for row, _, samples in self._followed:
                samples.append(_sample(step, row))
            self._followed = [followed for followed in self._followed if followed[1] > self.count]

    def close_up(self, row: int) -> list[Sample]:
        """The worker's latest steps. The list goes on to take the next few."""
        if len(self._followed) == _MOST_CLOSE_UPS:
            return []
        samples = [_sample(step, row) for step in self._recent]
        self._followed.append((row, self.count + _AFTER, samples))
        return samples

    def note_alarm(self) -> None:
        """Whoever was suspect and far off just before an alarm may have caused it."""
        recent = list(self._recent)[-_ALARM_STEPS:]
        distance = _matrix([step.data.get("distance") for step in recent], len(self._rows))
        far = self._flags([step.data.get("suspect") for step in recent]) & (distance >= _NEAR_AN_ALARM)
        self._note_bursts(far, [step.number for step in recent])

    def _note_bursts(self, flags: Flags, numbers: Sequence[int]) -> None:
        for row in np.flatnonzero(flags.any(0)).tolist():
            first = numbers[int(flags[:, row].argmax())]
            self.bursts[row] = min(self.bursts.get(row, first), first)

    def rest(self) -> None:
        """Let go of the records, for when a log has no more of this stretch."""
        self._flush()
        self._recent.clear()

    def counted(self, rows: Counts, low: Counts, high: Counts) -> Counts:
        """In how many steps from `low` up to, and not with, `high` each of the `rows` had a part."""
        total = np.zeros(len(rows), np.int64)
        for numbers, bits in self._ledger:
            steps = np.frombuffer(zlib.decompress(numbers), np.int64).cumsum()[:, None]
            packed = np.frombuffer(zlib.decompress(bits), np.uint8).reshape(len(steps), -1)
            total += (np.unpackbits(packed, 1)[:, rows] & (low <= steps) & (steps < high)).sum(0, np.int64)
        return total

    def _flush(self) -> None:
        steps, later, self._waiting, self._later_passes = self._waiting, self._later_passes, [], []
        if not steps:
            return
        numbers = np.array([step.number for step in steps], np.int64)
        out = self._flags([step.out for step in steps])
        suspect = self._flags([step.data.get("suspect") for step in steps])
        excused = self._excused(steps)
        series = [[values.number(step.data.get(name)) for name in SERIES] for step in steps]
        given = np.array([[value is not None for value in row] for row in series])
        distance = self._note_distances(steps, suspect)
        counted, in_vain, unseen = ~(out | excused), out & ~excused, np.isnan(distance)
        for at, again in later:
            flags = self._flags([again.data.get("suspect")])
            distance[at] = np.fmax(distance[at], self._note_distances([again], flags)[0])
            suspect[at] |= flags[0]
            in_vain[at] |= (self._flags([again.out]) & ~self._excused([again]))[0]
            counted[at] |= self._flags([again.data.get("counted")])[0]
        batch = Batch(numbers, distance, suspect, np.array(series, np.float64), given)
        self._grid.add(self.columns, batch)

        loud = np.concatenate([self._loud, suspect & (distance >= _LOUD)])
        self._loud = loud[len(steps) :]
        lasting = np.asarray(sliding_window_view(loud, _LOUD_STEPS, 0).all(2))
        self._note_bursts(lasting, np.maximum(numbers - _LOUD_STEPS + 1, 0).tolist())

        bits = np.packbits(counted, 1)
        self._ledger.append((zlib.compress(np.diff(numbers, prepend=0).data), zlib.compress(bits.tobytes())))
        self.streak = np.where(suspect.all(0), self.streak + len(steps), suspect[::-1].argmin(0))
        if losses := [row[0] for row in series if row[0] is not None]:
            self.first_loss = self.first_loss if self.losses else losses[0]
            self.lowest_loss = min(self.lowest_loss, *losses)
            self.last_losses.extend(losses)
            self.losses, self.last_watched = self.losses + len(losses), int(numbers[given[:, 0]][-1])

        self.left_out += in_vain.sum(0)
        self.suspected += suspect.sum(0)
        for row in np.flatnonzero(suspect.any(0)).tolist():
            self.first_suspected.setdefault(row, int(numbers[suspect[:, row].argmax()]))
        skipped = np.array([step.data.get("skipped") is True for step in steps])
        self.skipped += int(skipped.sum())
        trusted = unseen & ~(out | excused | suspect | self._named)
        if len(unjudged := numbers[(unseen.all(1) | trusted.any(1)) & ~skipped]):
            self.first_unjudged = self.first_unjudged if self.unjudged else int(unjudged[0])
            self.unjudged += len(unjudged)

    def _note_distances(self, steps: Sequence[Step], suspect: Flags) -> Floats:
        distance = _matrix([step.data.get("distance") for step in steps], len(self._rows))
        self.farthest = np.maximum(self.farthest, np.where(np.isfinite(distance), distance, 0).max(0))
        self._note_bursts(suspect & (distance >= _GROSS), [step.number for step in steps])
        return distance

    def _excused(self, steps: Sequence[Step]) -> Flags:
        """Who had no row, and everyone at a step that made no update."""
        excused = self._flags([step.data.get("absent") for step in steps])
        excused[[step.data.get("skipped") is True for step in steps]] = True
        for flags, step in zip(excused, steps, strict=True):  # Those that had not joined yet.
            flags[len(values.sequence(step.data.get("distance"))) or len(flags) :] = True
        return excused

    def _flags(self, lists: Sequence[object]) -> Flags:
        flags = np.zeros((len(lists), len(self._rows)), bool)
        for index, who in enumerate(lists):
            if who and index and who == lists[index - 1]:  # The named are the same from step to step.
                flags[index] = flags[index - 1]
            elif who:
                flags[index, [self._rows[w] for w in values.workers(who) if w in self._rows]] = True
        return flags


def _matrix(lists: Sequence[Any], n: int) -> Floats:
    matrix = np.full((len(lists), n), np.nan)
    for row, percents in zip(matrix, lists, strict=True):
        if isinstance(percents, list) and len(percents) <= n:
            try:
                row[: len(percents)] = percents
            except (TypeError, ValueError, OverflowError):
                row[: len(percents)] = [values.number(percent) for percent in percents]
    return matrix


def _sample(step: Step, row: int) -> Sample:
    def ratio(name: str) -> float:
        percents = values.sequence(step.data.get(name))
        percent = values.number(percents[row]) if row < len(percents) else None
        return math.nan if percent is None else percent / 100

    return Sample(step.number, ratio("distance"), ratio("length"))
