"""The worker-by-step heat map, as one small picture with a pixel for each cell."""

import base64
import struct
import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gradward._base.events import Worker
from gradward._evidence.report.findings import Findings
from gradward._evidence.report.page.axis import Axis, Tick
from gradward._evidence.report.values import FOREVER, text

Cells = NDArray[np.uint8]

_MOST_ROWS = 512  # More workers share rows, and the worst of them shows.
_LABEL_HEIGHT = 13
_LEAST = np.array([0, 1.25, 1.5, 2, 3, 5, 10])  # The distance at which each shade of blue begins.
_BLUES = ("e3edf7", "c6dbef", "9ecae1", "6baed6", "3182bd", "08519c", "08306b")
# A higher number is worse.
KEY = (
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
_SUSPECT, _NAMED = len(KEY) - 2, len(KEY) - 1


@dataclass(frozen=True)
class HeatMap:
    source: str
    height: int
    labels: list[tuple[Tick, bool]]  # Each with whether it is a named worker's.
    rows: list[str]


def heat_map(found: Findings, axis: Axis) -> HeatMap | None:
    workers = list(dict.fromkeys(who for attempt in found.history.attempts for who in attempt.rows))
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
    standing = {incident.who for incident in found.standing}
    rows_shown = _labelled(named.tolist(), len(cells) * share / height)
    labels = [
        (
            Tick(round(100 * (row + 0.5) / len(cells) / share, 2), text(workers[row], 60)),
            workers[row] in standing,
        )
        for row in rows_shown
    ]
    return HeatMap(_png(cells), height, labels, names)


def _cells(axis: Axis, rows: dict[Worker, int]) -> Cells:
    cells = np.zeros((len(rows), len(axis.columns)), np.uint8)
    for stretch, start in axis.starts.items():
        places = [rows[worker] for worker in stretch.attempt.rows]
        for index, column in enumerate(stretch.steps.columns, start):
            shade = np.searchsorted(_LEAST, column.distance / 100, "right") * ~np.isnan(column.distance)
            cells[places, index] = np.where(2 * column.suspect >= column.size, _SUSPECT, shade)
    return cells


def _mark_named(cells: Cells, found: Findings, axis: Axis, rows: dict[Worker, int]) -> None:
    """A verdict holds until its pardon, also in the stretches that were resumed from after it."""
    for incident in found.incidents:
        holds = {incident.stretch: FOREVER}
        for stretch in axis.starts:
            if stretch.parent and incident.verdict.step < stretch.begins <= holds.get(stretch.parent, -1):
                holds[stretch] = FOREVER
            if stretch in holds and (worker := incident.worker_in(stretch)) is not None:
                if incident.pardon and incident.pardon[0] is stretch:
                    holds[stretch] = incident.pardon[1].step
                first, end = axis.at(stretch, incident.verdict.step), axis.at(stretch, holds[stretch])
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
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    unfiltered = np.pad(cells, ((0, 0), (1, 0))).tobytes()
    picture = (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">2I5B", cells.shape[1], cells.shape[0], 8, 3, 0, 0, 0))
        + chunk(b"PLTE", bytes.fromhex("".join(colour for colour, _ in KEY)))
        + chunk(b"IDAT", zlib.compress(unfiltered))
        + chunk(b"IEND", b"")
    )
    return "data:image/png;base64," + base64.b64encode(picture).decode()
