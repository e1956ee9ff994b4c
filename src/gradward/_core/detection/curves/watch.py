"""The watches on the loss and the metric: finding plateaus, and putting rises and plateaus into words."""

import math
from dataclasses import dataclass, field

from gradward._core.detection.curves.baseline import ERROR, FRACTION, LARGEST, LOSS, RAISED, SCORE, FlatState
from gradward._core.detection.curves.rise import Rise, RiseDetector

# A plateau is two stretches in a row, each of at least this many steps.
STRETCH = 90
USUAL_CLASSES = (2, 3, 4, 5, 10, 20, 100, 200, 1000)
_ADVICE_ON_RISE = "Look at the workers flagged near this step, the data and the learning rate."
_ADVICE_ON_PLATEAU = "Look at the learning rate, the labels and the workers flagged, and for dead units."


@dataclass
class Stretch(FlatState):
    """The running mean and variance of consecutive values of a curve."""

    count: int = 0
    first: float = 0.0
    mean: float = 0.0
    squares: float = 0.0
    lr: float = 0.0

    def add(self, step: int, value: float, lr: float) -> None:
        self.count += 1
        if self.count == 1:
            self.first = step
        change = value - self.mean
        self.mean += change / self.count
        self.squares += change * (value - self.mean)
        self.lr += (lr - self.lr) / self.count

    @property
    def deviation(self) -> float:
        return math.sqrt(max(self.squares, 0.0) / max(self.count - 1, 1))

    @property
    def error(self) -> float:
        """The standard error of the mean."""
        return self.deviation / math.sqrt(max(self.count, 1))


@dataclass
class Plateau(FlatState):
    """Finds where a curve stays at chance, by cutting it into stretches and comparing the latest two."""

    told: bool = False  # Whether an alarm was raised for the plateau that the curve is on.
    older: Stretch = field(default_factory=Stretch)
    newer: Stretch = field(default_factory=Stretch)
    growing: Stretch = field(default_factory=Stretch)

    def add(self, step: int, value: float, lr: float, least: int) -> bool:
        """Whether this value completes a pair of stretches."""
        self.growing.add(step, value, lr)
        if self.growing.count < least or step - self.growing.first < STRETCH:
            return False
        self.older, self.newer, self.growing = self.newer, self.growing, Stretch()
        return self.older.count > 0

    def reset_baseline(self) -> None:
        self.told, self.older, self.newer, self.growing = False, Stretch(), Stretch(), Stretch()

    def stuck(self, target: float, tolerance: float) -> bool:
        """Whether both stretches are no better than `target`, with no trend between them."""
        older, newer = self.older, self.newer
        if any(s.mean < target - tolerance - min(2 * s.error, tolerance) for s in (older, newer)):
            return False
        gain, error = older.mean - newer.mean, math.hypot(older.error, newer.error)
        # A blow-up has an error as large as its mean, so a rise is judged by the noise before it.
        return -max(4 * older.error, tolerance / 2) <= gain <= max(2 * error, tolerance / 100)

    def clear_of(self, target: float, tolerance: float) -> bool:
        return all(s.mean + 2 * s.error < target - 3 * tolerance for s in (self.older, self.newer))

    def classes(self, suspect: bool) -> int | None:
        """The k for which both stretches sit at ln(k), the cross-entropy of a uniform guess.

        Any flat loss is near some ln(k), so the match must be close, unless the run is `suspect` already.
        A model that guesses scores every batch alike, which a model that has learnt something does not.
        """
        if not 0.6 < self.newer.mean < 7.5:
            return None
        usual = min(USUAL_CLASSES, key=lambda k: abs(math.log(k) - self.newer.mean))
        if self._sits_at(usual, *((0.01, 0.05, 0.1) if suspect else (0.001, 0.003, 0.03))):
            return usual
        nearest = round(math.exp(self.newer.mean))
        return nearest if nearest <= 100 and self._sits_at(nearest, 0.0001, 0.0005, 0.004) else None

    def _sits_at(self, classes: int, below: float, above: float, noise: float) -> bool:
        level = math.log(classes)
        return all(
            -below * level - s.error <= s.mean - level <= above * level + s.error
            and s.deviation <= noise * level
            for s in (self.older, self.newer)
        )


@dataclass(frozen=True)
class Alarm:
    """A warning about the loss or the metric.

    `kind` is loss_spike, loss_plateau, metric_drop or metric_plateau. `expected` is the level before a spike
    or drop (NaN if there was none yet), or the level of guessing.
    """

    kind: str
    message: str
    value: float
    expected: float


@dataclass
class _Watch(FlatState):
    """What the watches on the loss and on the metric share."""

    step: float = 0.0
    rises: RiseDetector = field(default_factory=RiseDetector)
    plateau: Plateau = field(default_factory=Plateau)

    def reset_baseline(self) -> None:
        """Take the level anew without an alarm, because the model was rolled back or resumed."""
        self.rises.reset_baseline()
        self.plateau.reset_baseline()

    def _advance(self, step: int) -> None:
        if step < self.step:
            self.reset_baseline()
        self.step = step

    def _fallback(self) -> tuple[float, float] | None:
        """Where the curve started, and how near counts as back there, if it has been far better since."""
        rises = self.rises
        noise = max(self.plateau.older.deviation, self.plateau.newer.deviation)
        if not rises.had_alarm:
            noise = max(noise, 2 * rises.quick.noise)
        if rises.progress <= max(0.4 * abs(rises.start), 0.4 * abs(rises.best_ever), 4 * noise):
            return None
        return rises.start, 0.1 * rises.progress

    def _stuck(self, target: float, tolerance: float) -> bool:
        """Whether a plateau at `target` has just been found."""
        plateau = self.plateau
        if plateau.told:
            plateau.told = not plateau.clear_of(target, tolerance)
            return False
        warming_up = plateau.newer.lr > RAISED * plateau.older.lr and not self.rises.had_alarm
        plateau.told = not warming_up and plateau.stuck(target, tolerance)
        return plateau.told


@dataclass
class LossWatch(_Watch):
    """Raises an alarm when the training loss spikes, rises for good, diverges, or stays at chance."""

    chance_level: float = 0.0
    blown_up_steps: int = 0

    def observe(
        self, step: int, loss: float, lr: float | None = None, chance: float | None = None
    ) -> Alarm | None:
        self._advance(step)
        value, lr, chance = _clamped(loss), _known(lr), _known(chance)
        rise = self.rises.observe(step, value, lr, LOSS) or self._early_blow_up(step, value)
        paired = abs(value) < LARGEST and self.plateau.add(step, value, lr or 0.0, 4)
        if rise:
            shown = loss if rise.shape in ("jump", "broken") else rise.value
            message = _worsened("training loss", step, rise._replace(value=shown), "rose")
            return Alarm("loss_spike", message, shown, rise.expected)
        return self._plateau(step, chance) if paired else None

    def _early_blow_up(self, step: int, value: float) -> Rise | None:
        """A blow-up before there is any noise to judge by, of a loss that began as a classifier's does."""
        rises = self.rises
        if rises.seen > 12 or rises.had_alarm:
            return None
        self.blown_up_steps = self.blown_up_steps + 1 if value > max(4 * rises.start, 10) else 0
        if self.blown_up_steps < 3 or not any(0.97 < rises.start / math.log(k) < 1.1 for k in USUAL_CLASSES):
            return None
        rise = Rise("jump", value, rises.start)
        rises.report(step, rise, LOSS)
        return rise

    def _plateau(self, step: int, chance: float | None) -> Alarm | None:
        if (found := self._chance_loss(chance)) is None:
            return None
        target, tolerance, meaning = found
        if not self._stuck(target, tolerance):
            return None
        self.chance_level, mean = target, self.plateau.newer.mean
        message = _stayed("training loss", int(self.plateau.older.first), step, mean, target, meaning)
        return Alarm("loss_plateau", message, mean, target)

    def _chance_loss(self, chance: float | None) -> tuple[float, float, str] | None:
        """The loss of a model that knows nothing, how near counts as there, and how we know."""
        if chance is not None:
            return chance, 0.02 * abs(chance), "chance"
        if self.plateau.told:
            return self.chance_level, 0.05 * abs(self.chance_level), ""
        rises, mean = self.rises, self.plateau.newer.mean
        suspect = rises.had_alarm or rises.best_ever < 0.6 * mean
        if (rises.best_ever < 0.6 * mean or rises.start < 1.25 * mean) and (
            k := self.plateau.classes(suspect)
        ):
            return math.log(k), 0.02 * math.log(k), f"a guess among {k} classes"
        if back := self._fallback():
            return (*back, "at its start") if rises.had_alarm else None
        if rises.had_alarm and self.blown_up_steps >= 3:
            return rises.start, 0.02 * rises.start, "at its start"
        return None


@dataclass
class MetricWatch(_Watch):
    """Raises an alarm when a validation metric gets worse all at once, or stays at chance."""

    lower_is_better: bool = False

    def observe(
        self,
        step: int,
        value: float,
        lower_is_better: bool = False,
        chance: float | None = None,
        lr: float | None = None,
    ) -> Alarm | None:
        if lower_is_better != self.lower_is_better:
            self.lower_is_better, self.rises, self.plateau = lower_is_better, RiseDetector(), Plateau()
        self._advance(step)
        sign = 1.0 if lower_is_better else -1.0
        badness, lr, chance = sign * _clamped(value), _known(lr), _known(chance)
        sensitivity = ERROR if lower_is_better else FRACTION if 0.001 < -self.rises.best_ever <= 1 else SCORE
        rise = self.rises.observe(step, badness, lr, sensitivity)
        paired = abs(badness) < LARGEST and self.plateau.add(step, badness, lr or 0.0, 2)
        if rise:
            shown = value if rise.shape in ("jump", "broken") else sign * rise.value
            rise = Rise(rise.shape, shown, sign * rise.expected)
            message = _worsened("validation metric", step, rise, "rose" if lower_is_better else "fell")
            return Alarm("metric_drop", message, rise.value, rise.expected)
        return self._plateau(step, sign, chance) if paired else None

    def _plateau(self, step: int, sign: float, chance: float | None) -> Alarm | None:
        if chance is not None:
            target, tolerance, meaning = sign * chance, self._near(chance), "chance"
        # Overfitting takes a validation loss slowly back to its start, and beyond.
        elif (self.rises.had_alarm or not self.lower_is_better) and (back := self._fallback()):
            target, tolerance, meaning = *back, "at its start"
        else:
            return None
        if not self._stuck(target, tolerance):
            return None
        mean, target = sign * self.plateau.newer.mean, sign * target
        message = _stayed("validation metric", int(self.plateau.older.first), step, mean, target, meaning)
        return Alarm("metric_plateau", message, mean, target)

    def _near(self, chance: float) -> float:
        if self.lower_is_better or not 0 <= chance < 100:
            return 0.02 * abs(chance)
        # Always answering the commonest class beats 1/k by a little.
        perfect = 1 if chance < 1 else 100
        return min(0.25 * chance, 0.05 * (perfect - chance)) or 0.01


def _clamped(value: float) -> float:
    return max(-LARGEST, min(float(value), LARGEST)) if math.isfinite(value) else math.nan


def _known(value: float | None) -> float | None:
    return _clamped(value) if value is not None and math.isfinite(value) else None


def _worsened(name: str, step: int, rise: Rise, verb: str) -> str:
    if rise.shape == "broken":
        return f"The {name} is {rise.value} at step {step}. {_ADVICE_ON_RISE}"
    change = f"from about {rise.expected:.4g} to {rise.value:.4g}"
    when = {"jump": "at", "lasting": "shortly before", "steady": "little by little, up to"}[rise.shape]
    return f"The {name} {verb} {change} {when} step {step}. {_ADVICE_ON_RISE}"


def _stayed(name: str, first: int, step: int, mean: float, target: float, meaning: str) -> str:
    return (
        f"The {name} has stayed near {mean:.4g} from step {first} to step {step}, "
        f"no better than {meaning} ({target:.4g}). {_ADVICE_ON_PLATEAU}"
    )
