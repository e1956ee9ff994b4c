"""The two watches, and what their alarms say."""

import math
from dataclasses import dataclass, field

from gradward._core.detection.curves.lane import RAISED
from gradward._core.detection.curves.margin import ERROR, FRACTION, LOSS, SCORE
from gradward._core.detection.curves.plateau import USUAL_CLASSES, Plateau
from gradward._core.detection.curves.record import LARGEST, Record
from gradward._core.detection.curves.rise import Rise, Rises

_SUSPECTS = "Look at the workers flagged near this step, the data and the learning rate."
_STUCK = "Look at the learning rate, the labels and the workers flagged, and for dead units."


@dataclass(frozen=True)
class Alarm:
    """`kind` is loss_spike, loss_plateau, metric_drop or metric_plateau.

    `expected` is the level before a spike or drop (NaN if there was none yet), or the level of guessing.
    """

    kind: str
    message: str
    value: float
    expected: float


@dataclass
class _Watch(Record):
    step: float = 0.0
    rises: Rises = field(default_factory=Rises)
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
        if not rises.hurt:
            noise = max(noise, 2 * rises.quick.noise)
        if rises.progress <= max(0.4 * abs(rises.start), 0.4 * abs(rises.record), 4 * noise):
            return None
        return rises.start, 0.1 * rises.progress

    def _stuck(self, target: float, tolerance: float) -> bool:
        """Whether a plateau at `target` has just been found."""
        plateau = self.plateau
        if plateau.told:
            plateau.told = not plateau.clear_of(target, tolerance)
            return False
        warming_up = plateau.newer.lr > RAISED * plateau.older.lr and not self.rises.hurt
        plateau.told = not warming_up and plateau.stuck(target, tolerance)
        return plateau.told


@dataclass
class LossWatch(_Watch):
    """Raises an alarm when the training loss spikes, rises for good, diverges, or stays at chance."""

    guess: float = 0.0
    soaring: int = 0

    def observe(
        self, step: int, loss: float, lr: float | None = None, chance: float | None = None
    ) -> Alarm | None:
        self._advance(step)
        value, lr, chance = _cut(loss), _known(lr), _known(chance)
        rise = self.rises.observe(step, value, lr, LOSS) or self._false_start(step, value)
        paired = abs(value) < LARGEST and self.plateau.add(step, value, lr or 0.0, 4)
        if rise:
            shown = loss if rise.shape in ("jump", "broken") else rise.value
            message = _worsened("training loss", step, rise._replace(value=shown), "rose")
            return Alarm("loss_spike", message, shown, rise.expected)
        return self._plateau(step, chance) if paired else None

    def _false_start(self, step: int, value: float) -> Rise | None:
        """A blow-up before there is any noise to judge by, of a loss that began as a classifier's does."""
        rises = self.rises
        if rises.seen > 12 or rises.hurt:
            return None
        self.soaring = self.soaring + 1 if value > max(4 * rises.start, 10) else 0
        if self.soaring < 3 or not any(0.97 < rises.start / math.log(k) < 1.1 for k in USUAL_CLASSES):
            return None
        rise = Rise("jump", value, rises.start)
        rises.report(step, rise, LOSS)
        return rise

    def _plateau(self, step: int, chance: float | None) -> Alarm | None:
        if (found := self._guessing(chance)) is None:
            return None
        target, tolerance, meaning = found
        if not self._stuck(target, tolerance):
            return None
        self.guess, mean = target, self.plateau.newer.mean
        message = _stayed("training loss", int(self.plateau.older.first), step, mean, target, meaning)
        return Alarm("loss_plateau", message, mean, target)

    def _guessing(self, chance: float | None) -> tuple[float, float, str] | None:
        """The loss of a model that knows nothing, how near counts as there, and how we know."""
        if chance is not None:
            return chance, 0.02 * abs(chance), "chance"
        if self.plateau.told:
            return self.guess, 0.05 * abs(self.guess), ""
        rises, mean = self.rises, self.plateau.newer.mean
        suspect = rises.hurt or rises.record < 0.6 * mean
        if (rises.record < 0.6 * mean or rises.start < 1.25 * mean) and (k := self.plateau.classes(suspect)):
            return math.log(k), 0.02 * math.log(k), f"a guess among {k} classes"
        if back := self._fallback():
            return (*back, "at its start") if rises.hurt else None
        if rises.hurt and self.soaring >= 3:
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
            self.lower_is_better, self.rises, self.plateau = lower_is_better, Rises(), Plateau()
        self._advance(step)
        sign = 1.0 if lower_is_better else -1.0
        badness, lr, chance = sign * _cut(value), _known(lr), _known(chance)
        temper = ERROR if lower_is_better else FRACTION if 0.001 < -self.rises.record <= 1 else SCORE
        rise = self.rises.observe(step, badness, lr, temper)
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
        elif (self.rises.hurt or not self.lower_is_better) and (back := self._fallback()):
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


def _cut(value: float) -> float:
    return max(-LARGEST, min(float(value), LARGEST)) if math.isfinite(value) else math.nan


def _known(value: float | None) -> float | None:
    return _cut(value) if value is not None and math.isfinite(value) else None


def _worsened(name: str, step: int, rise: Rise, verb: str) -> str:
    if rise.shape == "broken":
        return f"The {name} is {rise.value} at step {step}. {_SUSPECTS}"
    change = f"from about {rise.expected:.4g} to {rise.value:.4g}"
    when = {"jump": "at", "lasting": "shortly before", "steady": "little by little, up to"}[rise.shape]
    return f"The {name} {verb} {change} {when} step {step}. {_SUSPECTS}"


def _stayed(name: str, first: int, step: int, mean: float, target: float, meaning: str) -> str:
    return (
        f"The {name} has stayed near {mean:.4g} from step {first} to step {step}, "
        f"no better than {meaning} ({target:.4g}). {_STUCK}"
    )
