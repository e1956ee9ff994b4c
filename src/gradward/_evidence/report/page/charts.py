"""The report's charts: the worker-by-step heat map and the curves, on one shared axis of steps.

The heat map is a small picture with a pixel for each cell. A curve is a path in a box of 1000 by 100, with a
band that shows the extremes which a column's mean would hide.
"""

import base64
import bisect
import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gradward._base.events import Worker
from gradward._evidence.report.columns import SERIES, Column
from gradward._evidence.report.findings import Findings
from gradward._evidence.report.incidents import Incident
from gradward._evidence.report.segments import Segment
from gradward._evidence.report.values import FOREVER, format_number, text

_TICKS = 8
_LEAST_APART = 6.0  # In percent of the width.
Cells = NDArray[np.uint8]

_MOST_ROWS = 512  # More workers share rows, and the worst of them shows.
_LABEL_HEIGHT = 13
_LEAST = np.array([0, 1.25, 1.5, 2, 3, 5, 10])  # The distance at which each shade of blue begins.
_BLUES = ("e3edf7", "c6dbef", "9ecae1", "6baed6", "3182bd", "08519c", "08306b")
# A higher number is worse.
HEAT_KEY = (
    ("ffffff", "no gradient measured"),
    *zip(
        _BLUES,
        (
            "under 1.25 times the typical distance",
            *(f"{low:g} times the typical distance or more" for low in _LEAST[1:]),
        ),
        strict=True,
    ),
    ("f5a623", "suspect"),
    ("b3261e", "named"),
)
_SUSPECT, _NAMED = len(HEAT_KEY) - 2, len(HEAT_KEY) - 1
_WIDE = 30  # Positive values that differ by more than this factor get a logarithmic scale.
_TITLES = {
    "loss": "Training loss",
    "metric": "Validation metric",
    "norm": "Gradient norm",
    "spread": "Spread of the workers' gradients",
    "mean": "Mean of the update's values",
    "variance": "Variance of the update's values",
}


@dataclass(frozen=True)
class Tick:
    """A label on an axis, at a percentage of its length."""

    percent: float
    label: str


def _round_numbers(low: float, high: float, most: int) -> list[float]:
    """At most about `most` multiples of 1, 2 or 5 times a power of ten."""
    rough = (high - low) / most
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * (1 - 1e-9))
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


class Axis:
    """Maps steps to horizontal positions, in units of one column, across all the segments of a run."""

    def __init__(self, segments: list[Segment]) -> None:
        self.columns: list[Column] = []
        self.starts: dict[Segment, int] = {}
        for segment in segments:
            self.starts[segment] = len(self.columns)
            self.columns += segment.steps.columns

    def at(self, segment: Segment, step: float) -> float:
        """Where the step begins. One outside the segment is at its nearer end."""
        columns = segment.steps.columns
        index = bisect.bisect_right(columns, step, key=lambda column: column.first) - 1
        if index < 0:
            return self.starts[segment]
        column = columns[index]
        return (
            self.starts[segment]
            + index
            + min((step - column.first) / max(column.last + 1 - column.first, 1), 1)
        )

    def percent(self, segment: Segment, step: float) -> float:
        return round(100 * self.at(segment, step) / max(len(self.columns), 1), 2)

    def ticks(self) -> list[Tick]:
        ticks: list[Tick] = []
        for segment in (each for each in self.starts if each.steps.columns):
            low, high = segment.steps.columns[0].first, segment.steps.columns[-1].last + 1
            most = max(_TICKS * len(segment.steps.columns) // len(self.columns), 1)
            for step in low, *_round_numbers(low, max(high, low + most), most):
                percent = self.percent(segment, step)
                if step < high and percent < 97 and (not ticks or percent - ticks[-1].percent > _LEAST_APART):
                    ticks.append(Tick(percent, f"{round(step):,}"))
        return ticks


@dataclass(frozen=True)
class HeatMap:
    """The heat map as a data URL, with its height in pixels and the workers' labels."""

    source: str
    height: int
    labels: list[tuple[Tick, bool]]  # Each with whether it is a named worker's.
    rows: list[str]


def heat_map(found: Findings, axis: Axis) -> HeatMap | None:
    workers = list(dict.fromkeys(who for attempt in found.history.attempts for who in attempt.positions))
    if not workers or not axis.columns:
        return None
    rows = {worker: row for row, worker in enumerate(workers)}
    cells = _cells(axis, rows)
    _mark_named(cells, found, axis, rows)
    share = -(-len(workers) // _MOST_ROWS)
    named = (cells == _NAMED).any(1)
    cells = np.maximum.reduceat(cells, range(0, len(workers), share))
    height = len(cells) * min(max(_MOST_ROWS // len(cells), 1), 18)
    groups = [workers[first : first + share] for first in range(0, len(workers), share)]
    names = [" to ".join(text(who, 60) for who in dict.fromkeys((group[0], group[-1]))) for group in groups]
    unpardoned = {incident.who for incident in found.unpardoned}
    rows_shown = _labelled(named.tolist(), len(cells) * share / height)
    labels = [
        (
            Tick(round(100 * (row + 0.5) / len(cells) / share, 2), text(workers[row], 60)),
            workers[row] in unpardoned,
        )
        for row in rows_shown
    ]
    return HeatMap(_png(cells), height, labels, names)


def _cells(axis: Axis, rows: dict[Worker, int]) -> Cells:
    cells = np.zeros((len(rows), len(axis.columns)), np.uint8)
    for segment, start in axis.starts.items():
        places = [rows[worker] for worker in segment.attempt.positions]
        for index, column in enumerate(segment.steps.columns, start):
            shade = np.searchsorted(_LEAST, column.distance / 100, "right") * ~np.isnan(column.distance)
            cells[places, index] = np.where(2 * column.suspect >= column.size, _SUSPECT, shade)
    return cells


def _mark_named(cells: Cells, found: Findings, axis: Axis, rows: dict[Worker, int]) -> None:
    """A verdict holds until its pardon, also in the segments that were resumed from after it."""
    for incident in found.incidents:
        holds = {incident.segment: FOREVER}
        for segment in axis.starts:
            if segment.parent and incident.verdict.step < segment.begins <= holds.get(segment.parent, -1):
                holds[segment] = FOREVER
            if segment in holds and (worker := incident.worker_in(segment)) is not None:
                if incident.pardon and incident.pardon[0] is segment:
                    holds[segment] = incident.pardon[1].step
                first, end = axis.at(segment, incident.verdict.step), axis.at(segment, holds[segment])
                cells[rows[worker], int(first) : int(np.ceil(end))] = _NAMED


def _labelled(named: list[bool], rows_in_a_pixel: float) -> list[int]:
    """As many rows as there is room to label, those of the named first."""
    room, taken = _LABEL_HEIGHT * rows_in_a_pixel, list[int]()
    stride = 1 << int(np.ceil(np.log2(2 * room))) if room > 1 else 1
    for row in (*np.flatnonzero(named).tolist(), *range(0, len(named), stride)):
        if all(abs(row - other) >= room for other in taken):
            taken.append(row)
    return taken


def _png(cells: Cells) -> str:
    picture, file = Image.fromarray(cells), io.BytesIO()
    picture.putpalette(bytes.fromhex("".join(colour for colour, _ in HEAT_KEY)))
    picture.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


class Point(NamedTuple):
    """A column's mean and extremes, at a percentage of the width."""

    percent: float
    low: float
    mean: float
    high: float


@dataclass(frozen=True)
class Curve:
    """One chart, ready for the template: its SVG paths and its vertical axis."""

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
    """The charts of one worker around its verdict, and where on them it became suspect and was named."""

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
        for step in _round_numbers(first, max(last, first + 4), 4)
        if step <= last
    ]
    verdict = incident.verdict
    return CloseUp([*filter(None, curves)], ticks, percent(verdict.since - 0.5), percent(verdict.step))


def _series(axis: Axis, name: str) -> Curve | None:
    index, pieces, broken = SERIES.index(name), [], []
    for segment, start in axis.starts.items():
        pieces.append(points := list[Point]())
        for place, column in enumerate(segment.steps.columns, start):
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
    for segment in axis.starts:
        pairs = [(axis.percent(segment, step), value) for step, value in segment.metric.points]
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
    """Maps values to heights, linearly or, if they span a wide range, logarithmically."""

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
        places = _round_numbers(self._low, self._high, 5)
        if self.logarithmic:
            return [
                Tick(self._from_top(at), format_number(10.0**at)) for at in places if at % 1 == 0 and at < 308
            ]
        return [Tick(self._from_top(at), format_number(at)) for at in places]
