"""Finds where a curve gets worse: at once, for good, or steadily."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from gradward._core.detection.curves.baseline import (
    RAISED,
    Baseline,
    FlatState,
    MedianOfFive,
    Sensitivity,
    added_noise,
    least_share,
    scaled_noise,
)

# For this many steps after the learning rate was raised, only a blow-up counts.
GRACE = 100
# An episode is over after this many steps back at the old level, or at a new one.
RECOVERED, SETTLED = 15, 80
# No cross-entropy starts above this: it is the logarithm of 500 million classes.
HIGHEST_ENTROPY = 20


class Rise(NamedTuple):
    """A worsening that was found: its shape, the value, and the level before it."""

    shape: str  # "jump", "lasting", "steady" or "broken"
    value: float
    expected: float


@dataclass
class Episode(FlatState):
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
class RiseDetector(FlatState):
    """Finds rises by comparing values, medians of 5 and medians of 5 medians, each with their own past."""

    seen: int = 0
    start: float = 0.0
    mean: float = 0.0
    best_ever: float = 0.0
    best: float = 0.0  # the best level since the baseline was last reset
    best_lr: float = 0.0
    signed: bool = False  # whether the curve can be negative, so that ratios to its level mean nothing
    had_alarm: bool = False
    climbing: bool = False
    climb_peak: float = 0.0
    since_climb_peak: int = 0
    grace_until: float = 0.0
    warned: bool = False  # whether the last value was over `warning_level`
    warning_level: float = 0.0
    before: float = 0.0  # the level that `warning_level` was set from
    quick: Baseline = field(default_factory=Baseline)
    middle: Baseline = field(default_factory=Baseline)
    slow: Baseline = field(default_factory=Baseline)
    values: MedianOfFive = field(default_factory=MedianOfFive)
    medians: MedianOfFive = field(default_factory=MedianOfFive)
    episode: Episode = field(default_factory=Episode)

    def observe(self, step: int, value: float, lr: float | None, sensitivity: Sensitivity) -> Rise | None:
        """`value` is NaN where the curve's was not finite."""
        if lr is not None and self.quick.count and lr > RAISED * self.quick.lr:
            self.grace_until = step + GRACE
        if self.episode.open:
            self._wait(step, value)
            return None
        if math.isnan(value):
            rise: Rise | None = Rise("broken", value, self.quick.level if self.seen else math.nan)
        else:
            rise = self._check(step, value, lr, sensitivity)
        if rise:
            self.report(step, rise, sensitivity)
        return rise

    def reset_baseline(self) -> None:
        self._restart()
        self.climbing, self.grace_until = False, 0.0

    @property
    def progress(self) -> float:
        return max(self.start - self.best_ever, 0.0)

    def size(self, level: float, sensitivity: Sensitivity) -> float:
        """What a change is measured against: how much the curve has improved, or else its level."""
        if self.signed:
            # Zero means nothing to such a curve, and those of games and policies wander far.
            return max(self.progress, 0.1 * abs(level), 100 * self.quick.noise)
        # An unscaled regression may start a million times above the level at which it calmly settles.
        steep = self.start > HIGHEST_ENTROPY and self.quick.volatility < 0.1
        progress = min(self.progress, 10 * level) if steep else self.progress
        return max(progress, abs(level), sensitivity.least_size)

    def report(self, step: int, rise: Rise, sensitivity: Sensitivity) -> None:
        """Open an episode, which ends once the curve is back near the level before `rise`."""
        before = rise.expected if self.seen else 0.0
        line = before + max(sensitivity.shares[1] * self.size(before, sensitivity) / 2, 3 * self.quick.noise)
        if rise.shape != "broken":
            line = min(line, (rise.value + before) / 2)
        self.had_alarm, self.warned = True, False
        self.episode = Episode(True, line, rise.value if rise.value > line else line, step, 0, step, 0)

    def _restart(self) -> None:
        self.quick.count = self.middle.count = self.slow.count = self.values.held = self.medians.held = 0
        self.episode.open = self.warned = False

    def _wait(self, step: int, value: float) -> None:
        self.episode.follow(step, value)
        if self.episode.recovered(step):
            self.episode.open = False
            self.values.held = self.medians.held = 0
        elif self.episode.settled(step):
            self._restart()
            self.climbing, self.climb_peak, self.since_climb_peak = True, self.episode.line, 0

    def _check(self, step: int, value: float, lr: float | None, sensitivity: Sensitivity) -> Rise | None:
        if self._stands_out(0, self.quick, step, value, lr, sensitivity):
            return Rise("jump", value, self.quick.level)
        if self.warned and value > self.warning_level:
            return Rise("lasting", value, self.before)
        self._set_warning_level(step, value, lr, sensitivity)
        self._learn(value, lr or 0.0, sensitivity)
        if (median := self.values.add(value)) is None:
            return None
        self._limit_noise(sensitivity)
        if self._stands_out(1, self.middle, step, median, lr, sensitivity):
            return Rise("lasting", median, self.middle.level)
        self.middle.learn(median, lr or 0.0, 0.2)
        if (broad := self.medians.add(median)) is not None:
            if self._stands_out(2, self.slow, step, broad, lr, sensitivity):
                return Rise("lasting", broad, self.slow.level)
            self.slow.learn(broad, lr or 0.0, 0.3)
        return self._climb(lr, sensitivity) if sensitivity.steady else None

    def _set_warning_level(self, step: int, value: float, lr: float | None, sensitivity: Sensitivity) -> None:
        """Two high values in a row are rarer than one, and the first must not pass for noise meanwhile."""
        quick = self.quick
        self.warned = quick.count >= 10 and value > quick.level + 1.5 * quick.tail
        if self.warned:
            self.before = quick.level
            self.warning_level = quick.level + 0.8 * self._margin(1, quick, step, lr, sensitivity)
            self.warned = value > self.warning_level

    def _learn(self, value: float, lr: float, sensitivity: Sensitivity) -> None:
        self.quick.learn(value, lr, sensitivity.pace)
        self.seen += 1
        if self.seen == 1:
            self.start = self.best_ever = value
        self.mean += (value - self.mean) / self.seen
        if self.quick.count >= 3:
            self.best_ever = min(self.best_ever, self.quick.level)
        self.signed = self.signed or value * self.start < 0 or (sensitivity.steady and value < 0)

    def _limit_noise(self, sensitivity: Sensitivity) -> None:
        """The noise of a blow-up would otherwise hide all else for thousands of values after it."""
        size = self.size(self.quick.level, sensitivity)
        for baseline in (self.quick, self.middle, self.slow):
            baseline.noise, baseline.tail = min(baseline.noise, 2 * size), min(baseline.tail, 10 * size)

    def _stands_out(
        self,
        depth: int,
        baseline: Baseline,
        step: int,
        value: float,
        lr: float | None,
        sensitivity: Sensitivity,
    ) -> bool:
        excess = value - baseline.level
        if min(baseline.count, self.quick.count) < (8 if self.signed else 2) or excess <= 2 * baseline.tail:
            return False
        return excess > self._margin(depth, baseline, step, lr, sensitivity)

    def _margin(
        self, depth: int, baseline: Baseline, step: int, lr: float | None, sensitivity: Sensitivity
    ) -> float:
        raised = lr is not None and (step < self.grace_until or lr > RAISED * baseline.lr)
        size, quick = self.size(baseline.level, sensitivity), self.quick
        share = least_share(depth, baseline, 0.0 if self.signed else quick.volatility, sensitivity)
        floor = size * (max(share, sensitivity.share_raised) if raised else share)
        if lr is None and (progress := min(self.progress, size)):
            # A restart that we were not told of takes a curve back to about its average.
            learnt = progress / (progress + (0.0 if self.signed else abs(baseline.level)))
            floor += learnt**2 * min(max(self.mean - baseline.level, 0.0), 0.15 * progress)
        scaled = 0.0 if self.signed else scaled_noise(depth, baseline, quick, sensitivity)
        return max(floor, added_noise(depth, baseline, quick, sensitivity), scaled)

    def _follow_climb(self, baseline: Baseline) -> None:
        """A climb that was reported goes on until the level has come halfway down, or has long been flat."""
        self.since_climb_peak += 1
        if baseline.level > self.climb_peak:
            self.climb_peak, self.since_climb_peak = baseline.level, 0
        self.climbing = self.since_climb_peak < 60 and baseline.level > (self.climb_peak + self.best_ever) / 2

    def _climb(self, lr: float | None, sensitivity: Sensitivity) -> Rise | None:
        baseline = self.middle
        size = self.size(self.best, sensitivity)
        if self.climbing:
            self._follow_climb(baseline)
        if baseline.count <= 2 or self.climbing or baseline.level < self.best:
            self.best, self.best_lr = baseline.level, baseline.lr
            return None
        share = 0.8 if lr is not None and baseline.lr > RAISED * self.best_lr else 0.5
        share *= 1 if self.signed else 1 + 8 * self.quick.volatility * self.quick.volatility
        # A critic's loss falls below zero and then climbs back as its generator learns.
        base = max(self.best, self.start) if self.signed else self.best
        noise = max(3 * self.slow.noise, (3 + 30 / baseline.count) * baseline.noise)
        if min(baseline.level, baseline.last) - base <= max(share * size, noise):
            return None
        self.climbing, self.climb_peak, self.since_climb_peak = True, baseline.level, 0
        return Rise("steady", baseline.last, self.best)
