"""Curves as paths in a box of 1000 by 100. A band shows the extremes that a column's mean would hide."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradward._evidence.report.columns import SERIES
from gradward._evidence.report.incidents import Incident
from gradward._evidence.report.page.axis import Axis, Tick, round_numbers
from gradward._evidence.report.values import figure

_WIDE = 30  # Positive values that differ by more than this factor get a logarithmic scale.
_TITLES = {
    "loss": "Training loss",
    "metric": "Validation metric",
    "norm": "Gradient norm",
    "spread": "Spread of the workers' gradients",
    "mean": "Mean of the update's values",
    "variance": "Variance of the update's values",
}


class Point(NamedTuple):
    percent: float
    low: float
    mean: float
    high: float


@dataclass(frozen=True)
class Curve:
    name: str
    title: str
    line: str
    band: str
    ticks: list[Tick]  # From the top.
    logarithmic: bool
    broken: list[float]  # Where values were not finite, in percent.
    dots: bool


@dataclass(frozen=True)
class CloseUp:
    curves: list[Curve]
    ticks: list[Tick]
    since: float
    named: float


def run_curves(axis: Axis) -> list[Curve]:
    curves = (_metric(axis) if name == "metric" else _series(axis, name) for name in _TITLES)
    return [curve for curve in curves if curve is not None]


def close_up(incident: Incident) -> CloseUp | None:
    if not (samples := incident.close_up):
        return None
    first, last = samples[0].step, max(samples[-1].step, incident.verdict.step)

    def percent(step: float) -> float:
        return round(100 * min(max(step - first + 0.5, 0) / max(last - first + 1, 1), 1), 2)

    curves = []
    for name, title in ("distance", "Distance from the others"), ("length", "Length"):
        pairs = [(percent(sample.step), getattr(sample, name)) for sample in samples]
        points = [Point(at, value, value, value) for at, value in pairs if math.isfinite(value)]
        curves.append(_curve(name, f"{title}, in multiples of the typical", [points], [], also=[1.0]))
    ticks = [
        Tick(percent(step), f"{round(step):,}")
        for step in round_numbers(first, max(last, first + 4), 4)
        if step <= last
    ]
    verdict = incident.verdict
    return CloseUp([*filter(None, curves)], ticks, percent(verdict.since - 0.5), percent(verdict.step))


def _series(axis: Axis, name: str) -> Curve | None:
    index, pieces, broken = SERIES.index(name), [], []
    for stretch, start in axis.starts.items():
        pieces.append(points := list[Point]())
        for place, column in enumerate(stretch.steps.columns, start):
            percent = round(100 * (place + 0.5) / len(axis.columns), 2)
            if column.finite[index]:
                low, high = float(column.low[index]), float(column.high[index])
                mean = min(max(float(column.total[index] / column.finite[index]), low), high)
                points.append(Point(percent, low, mean, high))
            if column.broken[index]:
                broken.append(percent)
    return _curve(name, _TITLES[name], pieces, broken)


def _metric(axis: Axis) -> Curve | None:
    pieces, broken = [], []
    for stretch in axis.starts:
        pairs = [(axis.percent(stretch, step), value) for step, value in stretch.metric.points]
        pieces.append([Point(at, value, value, value) for at, value in pairs if math.isfinite(value)])
        broken += [at for at, value in pairs if not math.isfinite(value)]
    return _curve("metric", _TITLES["metric"], pieces, broken)


def _curve(
    name: str, title: str, pieces: Sequence[list[Point]], broken: list[float], also: Sequence[float] = ()
) -> Curve | None:
    extremes = [value for points in pieces for point in points for value in (point.low, point.high)]
    if not extremes and not broken:
        return None
    scale = _Scale([*extremes, *also] or [0.0])

    def path(points: Iterable[tuple[float, float]]) -> str:
        return "M" + " ".join(f"{10 * at:.1f},{scale.percent(value):.1f}" for at, value in points)

    pieces = [points for points in pieces if points]
    line = "".join(path((point.percent, point.mean) for point in (points[0], *points)) for points in pieces)
    band = "".join(
        path([*((p.percent, p.high) for p in points), *((p.percent, p.low) for p in reversed(points))]) + "Z"
        for points in pieces
        if any(point.low < point.high for point in points)
    )
    return Curve(name, title, line, band, scale.ticks(), scale.logarithmic, broken, len(extremes) <= 100)


class _Scale:
    def __init__(self, values: Sequence[float]) -> None:
        low, high = min(values), max(values)
        self.logarithmic = low > 0 and high > _WIDE * low
        low, high = self._place(low), self._place(high)
        margin = max((high - low) / 16, abs(high) * 1e-4, 1e-300) if high > low else max(abs(high) / 10, 1e-9)
        self._low, self._high = low - margin, high + margin

    def _place(self, value: float) -> float:
        return math.log10(value) if self.logarithmic else value

    def percent(self, value: float) -> float:
        return self._from_top(self._place(value))

    def _from_top(self, place: float) -> float:
        return 100 * ((self._high - place) / (self._high - self._low))

    def ticks(self) -> list[Tick]:
        places = round_numbers(self._low, self._high, 5)
        if self.logarithmic:
            return [Tick(self._from_top(at), figure(10.0**at)) for at in places if at % 1 == 0 and at < 308]
        return [Tick(self._from_top(at), figure(at)) for at in places]
