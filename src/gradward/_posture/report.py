"""The result: plain values, fit for JSON, that print as text."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from gradward._posture.findings import KINDS, SEVERITIES, Finding
from gradward._posture.suppression import Suppression
from gradward._posture.survey import Survey
from gradward._text import plural, printable

VERSION = 1
_MOST_SHOWN = 200


def described(survey: Survey, finding: Finding, suppression: Suppression | None) -> dict[str, Any]:
    file, line, message = finding.place.file, finding.place.line, finding.message
    if line and (cells := survey.cells.get(file or "")):
        line, cell = cells[min(line, len(cells)) - 1]
        message = f"{cell}: {message}"
    found = {"id": finding.id, "severity": finding.severity, "area": KINDS[finding.id].area}
    more = {"reason": suppression.reason, "inline": suppression.files is None} if suppression else {}
    return {**found, "file": file, "line": line, "message": message, "fix": finding.fix, **more}


class Report(dict[str, Any]):
    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        findings = self["findings"]
        for finding in findings[:_MOST_SHOWN]:
            yield f"{finding['severity'].upper():<7}{self._where(finding)}  [{finding['id']}]"
            yield f"       {finding['message']}"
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
        yield (
            f"\n{'OK' if self['ok'] else 'FAILED'}. Findings in {plural(len(self['examined']), 'file')}: "
            f"{found}. Suppressed: {len(suppressed):,}. Not checked: {len(skipped):,}. "
            f"It fails from {self['fail_on']} up."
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
