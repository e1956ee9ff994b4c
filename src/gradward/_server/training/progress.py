"""Judges whether a job learns: stalls, divergence, and the last step at which the model was healthy."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from statistics import median_low
from typing import Any, NamedTuple, Self

_WINDOW = 5  # A curve's level is the median of this many values.
_BLOW_UP = 10.0
_DIVERGED_LEVEL, _DIVERGED_VALUE, _DIVERGED_LENGTH = 3.0, 100.0, 1e4  # Times the start.
_SLACK = 0.1
_CALM_LENGTH, _CALM_STEPS = 2.0, 100
_DEAD_STEPS = 10
_LOSS_IS_CURRENT = 100  # Steps.
_LEAST_FALL = 1e-4  # Of the validation loss. Less may be rounding.


class Failure(NamedTuple):
    """Why a job's model is of no use."""

    diverged: bool  # Otherwise the weights are sound, but have not improved.
    cause: str

    def __str__(self) -> str:
        return f"The job {'has diverged' if self.diverged else 'made no progress'}: {self.cause}."


@dataclass
class _Curve:
    """A series of values, reduced to its first and latest levels and its extremes."""

    first: list[float] = field(default_factory=list)
    recent: list[float] = field(default_factory=list)
    best: float = math.inf  # Of the levels, as is the peak.
    peak: float = -math.inf
    last_step: int = 0
    good_step: int = 0

    @property
    def start(self) -> float:
        """The first level, unless the curve blew up at once."""
        level = median_low(self.first)
        return self.first[0] if level > _BLOW_UP * abs(self.first[0]) else level

    @property
    def level(self) -> float:
        return median_low(self.recent)

    def add(self, step: int, value: float) -> None:
        value = value if math.isfinite(value) else math.inf
        if len(self.first) < _WINDOW and value < math.inf:
            self.first.append(value)
        self.recent, self.last_step = [*self.recent, value][-_WINDOW:], step
        if self.first and self.level < math.inf:
            self.best, self.peak = min(self.best, self.level), max(self.peak, self.level)
            self._judge(step, value)

    def _judge(self, step: int, value: float) -> None:
        raise NotImplementedError


@dataclass
class _Losses(_Curve):
    """A loss curve, with an estimate of its noise."""

    noise: float = 0.0  # The mean log of the ratio of neighbours. A noisy loss halves and triples by chance.
    pairs: int = 0

    @property
    def has_blown_up(self) -> bool:
        if self.best < 0 or self.start <= 0:  # Such a loss passes through zero, so ratios say little.
            return self.recent[-1] > _DIVERGED_LENGTH * (max(abs(self.start), abs(self.best)) or 1)
        return self.recent[-1] > _DIVERGED_VALUE * self.start

    @property
    def has_diverged(self) -> bool:
        start, level, best, spread = self.start, self.level, self.best, math.exp(self.noise)
        if self.has_blown_up or best < 0 or start <= 0:
            return self.has_blown_up
        # A network whose units have died settles near its first loss.
        has_moved = 2 * best * spread**3 < start or self.peak > _BLOW_UP * start * spread
        is_back = level >= start - _SLACK * (start - best)
        return (has_moved and is_back) or level > _DIVERGED_LEVEL * start * spread

    @property
    def has_fallen(self) -> bool:
        """By more than its noise. The first level may be part of an early blow-up."""
        return self.level * math.exp(self.noise) < min(self.start, self.first[0])

    def add(self, step: int, value: float) -> None:
        if self.recent and all(0 < each < math.inf for each in (value, self.recent[-1])):
            self.pairs += 1
            self.noise += (min(abs(math.log(value) - math.log(self.recent[-1])), 1) - self.noise) / self.pairs
        super().add(step, value)

    def _judge(self, step: int, value: float) -> None:
        limit = self.best + _SLACK * (self.start - self.best + abs(self.best))
        if max(value, self.level) <= limit and not self.has_diverged:
            self.good_step = step


@dataclass
class _Lengths(_Curve):
    """The norms of the updates. They show a blow-up but no recovery, since dead units have small ones too."""

    usual: float = 0.0
    blown_up_at: int | None = None
    good_before: int | None = None  # The good step before the latest blow-up that came after a long calm.

    @property
    def has_diverged(self) -> bool:
        return max(self.peak, self.recent[-1]) > _DIVERGED_LENGTH * self.start

    def add(self, step: int, value: float) -> None:
        if self.usual and not value <= _BLOW_UP * self.usual:
            if self.blown_up_at is None or self.good_step > self.blown_up_at + _CALM_STEPS:
                self.good_before = self.good_step
            self.blown_up_at = step
        super().add(step, value)

    def _judge(self, step: int, value: float) -> None:
        if value < math.inf:
            usual = self.usual or value
            if value <= _CALM_LENGTH * usual:
                self.good_step = step
            self.usual = usual * (value / usual) ** (0.01 if value > usual else 0.1)


@dataclass
class Progress:
    """A job's course, by the validation loss, else the workers' median loss, else the updates' norms."""

    first_weights: str  # Their digest.
    first_step: int
    step: int = 0
    updates: int = 0
    stalled: int = 0  # The latest steps in a row that made no update.
    not_finite: int = 0  # The same, whose gradients were not finite.
    reach: int = 0  # The most weights that have been in tensors with any gradient.
    dead: int = 0  # The latest steps in a row whose gradient reached under half as many.
    died: bool = False  # Such steps have begun soon after a blow-up. Otherwise workers have frozen layers.
    validation: _Losses = field(default_factory=_Losses)
    training: _Losses = field(default_factory=_Losses)
    lengths: _Lengths = field(default_factory=_Lengths)

    def __post_init__(self) -> None:
        self.step = max(self.step, self.first_step)

    def state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> Self:
        kinds = {"validation": _Losses, "training": _Losses, "lengths": _Lengths}
        return cls(**{**state, **{name: kind(**state[name]) for name, kind in kinds.items()}})

    def note_validation(self, loss: float | None) -> None:
        """Of the model as it is now."""
        if loss is None:
            self.validation = _Losses()
        else:  # It has no noise to smooth.
            self.validation.first = (self.validation.first or [loss])[:1] * _WINDOW
            self.validation.recent = []
            self.validation.add(self.step, loss)

    def note_reach(self, weights: int) -> None:
        """`weights` is the size of the tensors for which this step's gradient is not all zeros."""
        if weights:
            self.reach = max(self.reach, weights)
            self.dead = self.dead + 1 if 2 * weights < self.reach else 0
            if self.dead == 1 and (at := self.lengths.blown_up_at) is not None:
                self.died |= self.step <= at + _CALM_STEPS

    def note_step(self, updated: bool, length: float | None, loss: float | None) -> None:
        """The length of the workers' combined gradient, and their loss, are of the model before the step."""
        if loss is not None:
            self.training.add(self.step, loss)
        if length:
            self.lengths.add(self.step, length)
        if length is not None:
            self.not_finite = 0 if math.isfinite(length) else self.not_finite + 1
        self.step, self.updates = self.step + 1, self.updates + updated
        self.stalled = 0 if updated else self.stalled + 1

    @property
    def good_steps(self) -> list[int]:
        """The last step at which the model was seen to be healthy, and any other that may prove to be it."""
        curve = self._evidence[0]
        steps = [curve.good_step, None if curve is self.validation else self.lengths.good_before]
        if curve is self.lengths or self._is_dying:
            steps.reverse()
        return [max(step, self.first_step) for step in steps if step is not None]

    def divergence(self) -> Failure | None:
        curve, name = self._evidence
        if self.not_finite and curve is not self.validation:
            return Failure(
                True, f"from step {self.step - self.not_finite:,} on, its gradients were not finite"
            )
        if not curve.first or not curve.has_diverged:
            return self._death()
        unstable = self.lengths.blown_up_at is not None or (
            self.training.first and self.training.has_diverged
        )
        if curve is self.validation and not (unstable or self.validation.has_blown_up):
            return None  # Overfitting takes that loss back to its start too.
        worst = max(curve.recent[-1], curve.peak if curve is self.lengths else curve.level)
        best = f" by way of {curve.best:.4g}" * (curve is not self.lengths and 2 * curve.best < curve.start)
        return Failure(True, f"its {name} went from {curve.start:.4g}{best} to {worst:.4g}")

    def standstill(self, weights: str, at_chance: bool) -> Failure | None:
        """For a job that has made all its steps. `at_chance` is the guard's view of the workers' loss."""
        steps, curve = self.step - self.first_step, self._evidence[0]
        if not steps:
            return None
        if 4 * self.updates <= steps or 2 * self.stalled >= steps:
            return Failure(False, f"{steps - self.updates:,} of its {steps:,} steps made no update")
        if weights == self.first_weights:
            return Failure(False, "its weights are as they began")
        is_level = curve is self.validation and curve.level >= curve.start - _LEAST_FALL * abs(curve.start)
        if is_level or (curve is self.training and at_chance):
            return Failure(False, self._course() + ", no better than guessing" * (curve is self.training))
        return None

    def describe(self) -> str:
        """What is known of whether the job has learnt, for its last message."""
        steps = self.step - self.first_step
        idle = f" {steps - self.updates:,} of the steps made no update." * (self.updates < steps)
        curve = self._evidence[0]
        if curve is self.lengths:
            doubt = "there is no validation function, and no loss from link.observe()"
            if (at := self.lengths.blown_up_at) is not None:
                doubt += f". At step {at:,} its gradient was over ten times as long as usual"
        elif curve is self.training and not self.training.has_fallen:
            doubt = f"{self._course()}, which is no clear fall"
        else:
            return f"{self._course().capitalize()}.{idle}"
        return f"Whether the model has learnt is not known: {doubt}.{idle}"

    @property
    def _is_dying(self) -> bool:
        """Dead units leave a loss at chance, which may well be below that of the first weights."""
        return bool(self.dead and self.died and not self.validation.first)

    def _death(self) -> Failure | None:
        if not self._is_dying or self.dead < _DEAD_STEPS:
            return None
        return Failure(
            True,
            f"its gradient blew up, and in the last {self.dead:,} steps most of its weights got none, as "
            "when its units have died",
        )

    def _course(self) -> str:
        curve, name = self._evidence
        has_risen = curve is self.validation and 0 < 2 * curve.best < min(curve.start, curve.level)
        best = f" by way of {curve.best:.4g}" * has_risen
        return f"its {name} went from {curve.start:.4g}{best} to {curve.level:.4g}"

    @property
    def _evidence(self) -> tuple[_Losses | _Lengths, str]:
        if self.validation.first:
            return self.validation, "validation loss"
        if self.training.first and self.training.last_step + _LOSS_IS_CURRENT >= self.step:
            return self.training, "training loss"
        return self.lengths, "gradient's length"
