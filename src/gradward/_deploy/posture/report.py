"""The result: plain values, fit for JSON, that print as text."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gradward._base.text import plural, printable
from gradward._deploy.posture.findings import GAPS, KINDS, SEVERITIES, Finding, Place
from gradward._deploy.posture.suppression import Suppression
from gradward._deploy.posture.survey import Survey

VERSION = 1
_MOST_SHOWN, _MOST_REPEATS, _MOST_PLACES = 200, 5, 20


def described(survey: Survey, finding: Finding, suppression: Suppression | None) -> dict[str, Any]:
    line, cell = _located(survey, finding.place)
    message = f"{cell}: {finding.message}" if cell else finding.message
    found = {"id": finding.id, "severity": finding.severity, "area": KINDS[finding.id].area}
    more = {"reason": suppression.reason, "inline": suppression.files is None} if suppression else {}
    return {**found, "file": finding.place.file, "line": line, "message": message, "fix": finding.fix, **more}


def folded(survey: Survey, findings: Sequence[Finding]) -> Iterator[dict[str, Any]]:
    """In the same order. What is said many times in a file is said once, with the other places as `also`."""

    def key(each: Finding) -> object:
        return each.id, each.severity, each.message, None if each.once else each.place.file

    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(key(finding), []).append(finding)
    for finding in findings:
        group = groups[key(finding)]
        if len(group) <= (1 if finding.once else _MOST_REPEATS):
            yield described(survey, finding, None)
        elif finding is group[0]:
            also = [{"file": each.place.file, "line": _located(survey, each.place)[0]} for each in group[1:]]
            yield described(survey, finding, None) | {"also": also}


def is_gap(finding: Mapping[str, Any]) -> bool:
    """A low one is among the tests, where all that it could hide is low too."""
    return finding["id"] in GAPS and finding["severity"] != "low"


def _located(survey: Survey, place: Place) -> tuple[int | None, str | None]:
    """The line in the file, and in a notebook the cell."""
    cells = survey.cells.get(place.file or "")
    return cells[min(place.line, len(cells)) - 1] if place.line and cells else (place.line, None)


class Report(dict[str, Any]):
    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        findings = self["findings"]
        for finding in findings[:_MOST_SHOWN]:
            yield f"{finding['severity'].upper():<7}{self._where(finding)}  [{finding['id']}]"
            yield f"       {finding['message']}"
            if also := finding.get("also"):
                rest = f" and {len(also) - _MOST_PLACES:,} more, which --json lists" * (
                    len(also) > _MOST_PLACES
                )
                yield f"       Also at {', '.join(map(self._where, also[:_MOST_PLACES]))}{rest}."
            yield f"       Fix: {finding['fix']}"
        yield from _more(findings)
        if self["channels"]:
            yield from _channels(self["channels"])
        if self["topologies"]:
            yield from _topologies(self["topologies"])
        suppressed = [f"{self._where(each)}  [{each['id']}]  {each['reason']}" for each in self["suppressed"]]
        skipped = [f"{each['what']}: not checked, since {each['why']}." for each in self["not_checked"]]
        for title, lines in ("Suppressed", suppressed), ("Not checked", skipped), ("Notes", self["notes"]):
            if lines:
                yield from (f"\n{title}", *(f"  {line}" for line in lines[:_MOST_SHOWN]), *_more(lines))
        counts = Counter(finding["severity"] for finding in findings)
        found = ", ".join(f"{counts[level]:,} {level}" for level in SEVERITIES if counts[level]) or "none"
        gaps = ", and for what it could not check" * any(map(is_gap, findings))
        yield (
            f"\n{'OK' if self['ok'] else 'FAILED'}. Findings in {plural(len(self['examined']), 'file')}: "
            f"{found}. Suppressed: {len(suppressed):,}. Not checked: {len(skipped):,}. "
            f"It fails from {self['fail_on']} up{gaps}."
        )

    def _where(self, finding: Mapping[str, Any]) -> str:
        if finding["file"] is None:
            return "the running job" if self["job"] else "the environment"
        path = printable(os.path.normpath(os.path.join(self["root"], finding["file"])))
        return f"{path}:{finding['line']}" if finding["line"] else path


def _more(items: list[Any]) -> Iterator[str]:
    if len(items) > _MOST_SHOWN:
        yield f"  and {len(items) - _MOST_SHOWN:,} more, which --json lists"


def _channels(rows: list[dict[str, Any]]) -> Iterator[str]:
    yield f"\n{'Channels (* may be in use)':<28}Encrypted  Authenticated  Integrity"
    for row in rows:
        answers = (row[key] for key in ("encrypted", "authenticated", "integrity_checked"))
        marks = "{:<11}{:<15}{:<11}".format(*("yes" if answer else "no" for answer in answers))
        yield f"{' *'[row['used']]} {row['channel']:<26}{marks}{row['note']}"


def _topologies(table: Mapping[str, Any]) -> Iterator[str]:
    size = plural(table["workers"], "worker") + " (assumed: give --workers)" * table["assumed"]
    hosts = f" on {plural(table['hosts'], 'host')}" if table["hosts"] else ""
    yield f"\nTopologies for {size}{hosts} under rule {printable(table['rule'])}, safest first (* in use)"
    for row in table["ranked"]:
        plain, guarded = row["without_gradward"], row["with_gradward"]
        yield (
            f"{' *'[row['used']]} {row['rank']}. {row['topology']}: withstands "
            f"{plural(guarded['withstands'], 'bad worker')} with gradward "
            f"({guarded['hostile_processes']} wholly hostile), and {plain['withstands']} without"
        )
        for label, side in ("With:", guarded), ("Without:", plain):
            yield f"       {label:<9}{side['trust_boundary']} {side['visibility']}"
            yield f"{'':<16}Single points of failure: {side['single_points_of_failure']}"
