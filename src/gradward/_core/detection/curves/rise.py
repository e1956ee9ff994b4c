"""Finds where a curve gets worse: at once, for good, or steadily."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from gradward._core.detection.curves.lane import RAISED, Five, Lane
from gradward._core.detection.curves.margin import Temper, added_noise, least_share, scaled_noise
from gradward._core.detection.curves.record import Record

# For this many steps after the learning rate was raised, only a blow-up counts.
GRACE = 100
# An episode is over after this many steps back at the old level, or at a new one.
RECOVERED, SETTLED = 15, 80
# No cross-entropy starts above this: it is the logarithm of 500 million classes.
HIGHEST_ENTROPY = 20


class Rise(NamedTuple):
    shape: str  # "jump", "lasting", "steady" or "broken"
    value: float
    expected: float


@dataclass
class Episode(Record):
    """The time after an alarm, in which nothing is learnt and no other alarm is raised."""

    open: bool = False
    line: float = 0.0
    peak: float = 0.0
    peak_step: float = 0.0
    since_peak: int = 0
    bad_step: float = 0.0
    since_bad: int = 0

    def follow(self, step: int, value: float) -> None:
        self.since_peak += 1
        self.since_bad += 1
        if not value <= self.line:
            self.bad_step, self.since_bad = step, 0
        if not value <= self.peak + 0.25 * (self.peak - self.line):
            self.peak_step, self.since_peak = step, 0
            self.peak = value if math.isfinite(value) else self.peak

    def recovered(self, step: int) -> bool:
        return self.since_bad >= 3 and step - self.bad_step >= RECOVERED

    def settled(self, step: int) -> bool:
        return self.since_peak >= 4 and step - self.peak_step >= SETTLED


@dataclass
class Rises(Record):
    """Judges each value, each median of 5 and each median of 5 such medians against its own past."""

    seen: int = 0
    start: float = 0.0
    mean: float = 0.0
    record: float = 0.0  # the best level ever
    best: float = 0.0  # the best level since it was last taken anew
    best_lr: float = 0.0
    signed: bool = False
    hurt: bool = False
    climbing: bool = False
    summit: float = 0.0
    since_summit: int = 0
    grace_until: float = 0.0
    warned: bool = False  # whether the last value was over `bar`
    bar: float = 0.0
    before: float = 0.0  # the level that `bar` was set from
    quick: Lane = field(default_factory=Lane)
    middle: Lane = field(default_factory=Lane)
    slow: Lane = field(default_factory=Lane)
    values: Five = field(default_factory=Five)
    medians: Five = field(default_factory=Five)
    episode: Episode = field(default_factory=Episode)

    def observe(self, step: int, value: float, lr: float | None, temper: Temper) -> Rise | None:
        """`value` is NaN where the curve's was not finite."""
        if lr is not None and self.quick.count and lr > RAISED * self.quick.lr:
            self.grace_until = step + GRACE
        if self.episode.open:
            self._wait(step, value)
            return None
        if math.isnan(value):
            rise: Rise | None = Rise("broken", value, self.quick.level if self.seen else math.nan)
        else:
            rise = self._judge(step, value, lr, temper)
        if rise:
            self.report(step, rise, temper)
        return rise

    def reset_baseline(self) -> None:
        self._take_anew()
        self.climbing, self.grace_until = False, 0.0

    @property
    def progress(self) -> float:
        return max(self.start - self.record, 0.0)

    def size(self, level: float, temper: Temper) -> float:
        """What a change is measured against: the way that the curve has come, or else its level."""
        if self.signed:
            # Zero means nothing to such a curve, and those of games and policies wander far.
            return max(self.progress, 0.1 * abs(level), 100 * self.quick.noise)
        # An unscaled regression may start a million times above the level at which it calmly settles.
        steep = self.start > HIGHEST_ENTROPY and self.quick.wild < 0.1
        return max(min(self.progress, 10 * level) if steep else self.progress, abs(level), temper.least_size)

    def report(self, step: int, rise: Rise, temper: Temper) -> None:
        """Open an episode, which ends once the curve is back near the level before `rise`."""
        before = rise.expected if self.seen else 0.0
        line = before + max(temper.shares[1] * self.size(before, temper) / 2, 3 * self.quick.noise)
        if rise.shape != "broken":
            line = min(line, (rise.value + before) / 2)
        self.hurt, self.warned = True, False
        self.episode = Episode(True, line, rise.value if rise.value > line else line, step, 0, step, 0)

    def _take_anew(self) -> None:
        self.quick.count = self.middle.count = self.slow.count = self.values.held = self.medians.held = 0
        self.episode.open = self.warned = False

    def _wait(self, step: int, value: float) -> None:
        self.episode.follow(step, value)
        if self.episode.recovered(step):
            self.episode.open = False
            self.values.held = self.medians.held = 0
        elif self.episode.settled(step):
            self._take_anew()
            self.climbing, self.summit, self.since_summit = True, self.episode.line, 0

    def _judge(self, step: int, value: float, lr: float | None, temper: Temper) -> Rise | None:
        if self._stands_out(0, self.quick, step, value, lr, temper):
            return Rise("jump", value, self.quick.level)
        if self.warned and value > self.bar:
            return Rise("lasting", value, self.before)
        self._set_bar(step, value, lr, temper)
        self._learn(value, lr or 0.0, temper)
        if (median := self.values.add(value)) is None:
            return None
        self._limit_noise(temper)
        if self._stands_out(1, self.middle, step, median, lr, temper):
            return Rise("lasting", median, self.middle.level)
        self.middle.learn(median, lr or 0.0, 0.2)
        if (broad := self.medians.add(median)) is not None:
            if self._stands_out(2, self.slow, step, broad, lr, temper):
                return Rise("lasting", broad, self.slow.level)
            self.slow.learn(broad, lr or 0.0, 0.3)
        return self._climb(lr, temper) if temper.steady else None

    def _set_bar(self, step: int, value: float, lr: float | None, temper: Temper) -> None:
        """Two high values in a row are rarer than one, and the first must not pass for noise meanwhile."""
        quick = self.quick
        self.warned = quick.count >= 10 and value > quick.level + 1.5 * quick.tail
        if self.warned:
            self.before, self.bar = quick.level, quick.level + 0.8 * self._margin(1, quick, step, lr, temper)
            self.warned = value > self.bar

    def _learn(self, value: float, lr: float, temper: Temper) -> None:
        self.quick.learn(value, lr, temper.pace)
        self.seen += 1
        if self.seen == 1:
            self.start = self.record = value
        self.mean += (value - self.mean) / self.seen
        if self.quick.count >= 3:
            self.record = min(self.record, self.quick.level)
        self.signed = self.signed or value * self.start < 0 or (temper.steady and value < 0)

    def _limit_noise(self, temper: Temper) -> None:
        """The noise of a blow-up would otherwise hide all else for thousands of values after it."""
        size = self.size(self.quick.level, temper)
        for lane in (self.quick, self.middle, self.slow):
            lane.noise, lane.tail = min(lane.noise, 2 * size), min(lane.tail, 10 * size)

    def _stands_out(
        self, depth: int, lane: Lane, step: int, value: float, lr: float | None, temper: Temper
    ) -> bool:
        excess = value - lane.level
        if min(lane.count, self.quick.count) < (8 if self.signed else 2) or excess <= 2 * lane.tail:
            return False
        return excess > self._margin(depth, lane, step, lr, temper)

    def _margin(self, depth: int, lane: Lane, step: int, lr: float | None, temper: Temper) -> float:
        raised = lr is not None and (step < self.grace_until or lr > RAISED * lane.lr)
        size, quick = self.size(lane.level, temper), self.quick
        share = least_share(depth, lane, 0.0 if self.signed else quick.wild, temper)
        floor = size * (max(share, temper.share_raised) if raised else share)
        if lr is None and (progress := min(self.progress, size)):
            # A restart that we were not told of takes a curve back to about its average.
            learnt = progress / (progress + (0.0 if self.signed else abs(lane.level)))
            floor += learnt**2 * min(max(self.mean - lane.level, 0.0), 0.15 * progress)
        scaled = 0.0 if self.signed else scaled_noise(depth, lane, quick, temper)
        return max(floor, added_noise(depth, lane, quick, temper), scaled)

    def _follow_climb(self, lane: Lane) -> None:
        """A climb that was reported goes on until the level has come halfway down, or has long been flat."""
        self.since_summit += 1
        if lane.level > self.summit:
            self.summit, self.since_summit = lane.level, 0
        self.climbing = self.since_summit < 60 and lane.level > (self.summit + self.record) / 2

    def _climb(self, lr: float | None, temper: Temper) -> Rise | None:
        lane = self.middle
        size = self.size(self.best, temper)
        if self.climbing:
            self._follow_climb(lane)
        if lane.count <= 2 or self.climbing or lane.level < self.best:
            self.best, self.best_lr = lane.level, lane.lr
            return None
        share = 0.8 if lr is not None and lane.lr > RAISED * self.best_lr else 0.5
        share *= 1 if self.signed else 1 + 8 * self.quick.wild * self.quick.wild
        # A critic's loss falls below zero and then climbs back as its generator learns.
        base = max(self.best, self.start) if self.signed else self.best
        noise = max(3 * self.slow.noise, (3 + 30 / lane.count) * lane.noise)
        if min(lane.level, lane.last) - base <= max(share * size, noise):
            return None
        self.climbing, self.summit, self.since_summit = True, lane.level, 0
        return Rise("steady", lane.last, self.best)
