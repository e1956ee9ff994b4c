"""Fills the template. All text is escaped, and the page may load nothing and run only our script."""

import base64
import hashlib
import time
from dataclasses import dataclass
from importlib import resources

import jinja2

from gradward._base.events import severity
from gradward._base.text import plural
from gradward._base.version import __version__
from gradward._evidence.report import values
from gradward._evidence.report.answers import Answer, device_of
from gradward._evidence.report.attestations import attestations
from gradward._evidence.report.findings import ALARMS, Findings
from gradward._evidence.report.incidents import Incident
from gradward._evidence.report.page.charts import HEAT_KEY, Axis, close_up, heat_map, run_curves
from gradward._evidence.report.segments import LoggedEvent, Segment
from gradward._evidence.report.worker_totals import privacy_spent

_MOST_CLOSE_UPS, _MOST_VERDICTS, _MOST_EVENTS = 32, 1000, 300
_ROUTINE_DEPTH = 5
# The more pressing first. Other events are only in the table.
_MARKS = {
    "named": "named",
    **dict.fromkeys((*ALARMS, "lost", "refused", "gap"), "alarm"),
    **dict.fromkeys(("rolled_back", "resumed", "pardoned"), "change"),
    "checkpoint": "checkpoint",
}


@dataclass(frozen=True)
class Mark:
    """An event's marker on the curves."""

    percent: float
    kind: str
    title: str


def render(found: Findings, asked: list[tuple[str, str, Answer]], left_out: str, advice: list[str]) -> str:
    folder = resources.files(__package__)
    script = folder.joinpath("pointer.js").read_text("utf-8")
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: folder.joinpath(name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        each.__name__: each
        for each in (
            values.text,
            values.label,
            values.format_time,
            values.capitalized,
            plural,
            device_of,
            severity,
        )
    }
    environment.filters["number"] = "{:,}".format
    history, axis = found.history, Axis(found.history.segments)
    incidents = found.incidents[:_MOST_VERDICTS]
    events = [(segment, entry) for segment in history.segments for entry in segment.entries]
    return environment.get_template("report.html").render(
        history=history,
        found=found,
        asked=asked,
        left_out=left_out,
        advice=advice,
        axis=axis,
        spans=[[column.first, column.last] for column in axis.columns],
        heat=heat_map(found, axis),
        key=HEAT_KEY,
        curves=run_curves(axis),
        marks=_marks(events, axis),
        verdicts=[
            (incident, _outcome(incident), close_up(incident) if index < _MOST_CLOSE_UPS else None)
            for index, incident in enumerate(incidents)
        ],
        spent=privacy_spent(history),
        attested=attestations(history),
        events=_most_telling(events),
        all_events=len(events),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        now=time.time(),
        version=__version__,
    )


def _marks(events: list[tuple[Segment, LoggedEvent]], axis: Axis) -> list[Mark]:
    """At most one of each look in each half percent of the width, the most pressing drawn last."""
    marks: dict[tuple[str, int], Mark] = {}
    for segment, entry in events:
        if (kind := _MARKS.get(entry.kind)) and (entry.agreed or entry.kind in ("checkpoint", "lost", "gap")):
            percent = axis.percent(segment, entry.step)
            marks.setdefault((kind, round(2 * percent)), Mark(percent, kind, values.text(entry.message, 200)))
    order = list(_MARKS.values())
    return sorted(marks.values(), key=lambda mark: -order.index(mark.kind))


def _most_telling(events: list[tuple[Segment, LoggedEvent]]) -> list[tuple[Segment, LoggedEvent]]:
    """Of a kind that comes too often, the first and the last few."""
    by_kind: dict[str, list[int]] = {}
    for index, (_, entry) in enumerate(events):
        by_kind.setdefault(entry.kind, []).append(index)
    depth = {
        index: min(at, len(indices) - 1 - at)
        for indices in by_kind.values()
        for at, index in enumerate(indices)
    }
    wanted = [at for at in depth if depth[at] < _ROUTINE_DEPTH or severity(events[at][1].kind) != "info"]
    return [events[index] for index in sorted(sorted(wanted, key=depth.__getitem__)[:_MOST_EVENTS])]


def _outcome(incident: Incident) -> str:
    if incident.pardon is not None:
        return f"It was pardoned at step {incident.pardon[1].step:,}."
    if incident.fate == "rolled_back" and incident.rollback is not None:
        return f"The model was rolled back to step {incident.rollback.to_step:,}."
    if incident.fate == "behind":
        return "The job was resumed from before its first suspect step."
    if incident.fate == "earlier":
        return "That was in an earlier attempt, whose guard the latest did not take over."
    if incident.carried:
        return "The verdict came with a checkpoint, and its evidence is in another run's log."
    if not incident.counted:
        return "From its first suspect step on, its gradient never counted."
    how = f"in full: {incident.exposed}" if incident.exposed else "with a bounded pull"
    steps = plural(incident.counted, "step")
    return f"From its first suspect step on, its gradient counted in {steps}, {how}."
