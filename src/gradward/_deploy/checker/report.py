"""The result of a check, as plain values that fit JSON, as text, and as SARIF 2.1.0."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gradward._base.text import plural, printable
from gradward._base.version import __version__
from gradward._deploy.checker.context import CheckContext
from gradward._deploy.checker.findings import INCOMPLETE, KINDS, SEVERITIES, Finding, Location
from gradward._deploy.checker.suppression import Suppression

VERSION = 1
_MOST_SHOWN, _MOST_REPEATS, _MOST_LOCATIONS = 200, 5, 20

_SARIF_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_SARIF_LEVELS = {"high": "error", "medium": "warning", "low": "note"}


def describe_finding(
    context: CheckContext, finding: Finding, suppression: Suppression | None
) -> dict[str, Any]:
    line, cell = _line_and_cell(context, finding.location)
    message = f"{cell}: {finding.message}" if cell else finding.message
    found = {"id": finding.id, "severity": finding.severity, "area": KINDS[finding.id].area}
    more = {"reason": suppression.reason, "inline": suppression.files is None} if suppression else {}
    return {
        **found,
        "file": finding.location.file,
        "line": line,
        "message": message,
        "fix": finding.fix,
        **more,
    }


def fold_repeats(context: CheckContext, findings: Sequence[Finding]) -> Iterator[dict[str, Any]]:
    """Describe the findings in order. One that is frequent in a file lists the rest as `also`."""

    def key(each: Finding) -> object:
        return each.id, each.severity, each.message, None if each.once else each.location.file

    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(key(finding), []).append(finding)
    for finding in findings:
        group = groups[key(finding)]
        if len(group) <= (1 if finding.once else _MOST_REPEATS):
            yield describe_finding(context, finding, None)
        elif finding is group[0]:
            also = [
                {"file": each.location.file, "line": _line_and_cell(context, each.location)[0]}
                for each in group[1:]
            ]
            yield describe_finding(context, finding, None) | {"also": also}


def is_incomplete(finding: Mapping[str, Any]) -> bool:
    """Whether it says that something could not be checked. Low ones are in tests, and do not count."""
    return finding["id"] in INCOMPLETE and finding["severity"] != "low"


def _line_and_cell(context: CheckContext, location: Location) -> tuple[int | None, str | None]:
    """The line in the file, and in a notebook the cell."""
    cells = context.cells.get(location.file or "")
    return cells[min(location.line, len(cells)) - 1] if location.line and cells else (location.line, None)


class Report(dict[str, Any]):
    """The result of a check: the dict that `gradward check --json` prints, whose `str` is the text report."""

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        findings = self["findings"]
        for finding in findings[:_MOST_SHOWN]:
            yield f"{finding['severity'].upper():<7}{self._where(finding)}  [{finding['id']}]"
            yield f"       {finding['message']}"
            if also := finding.get("also"):
                left = len(also) - _MOST_LOCATIONS
                rest = f" and {left:,} more, which --json lists" if left > 0 else ""
                yield f"       Also at {', '.join(map(self._where, also[:_MOST_LOCATIONS]))}{rest}."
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
        gaps = ", and for what it could not check" * any(map(is_incomplete, findings))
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


def as_sarif(report: Mapping[str, Any]) -> dict[str, Any]:
    """The report as a SARIF 2.1.0 log, for code scanning services."""
    rules = [
        {
            "id": name,
            "shortDescription": {"text": kind.title},
            "help": {"text": kind.fix},
            "properties": {"tags": ["security", kind.area]},
        }
        for name, kind in KINDS.items()
    ]
    notes = [
        {"level": "warning", "message": _sarif_message(f"{each['what']}: not checked, since {each['why']}.")}
        for each in report["not_checked"]
    ]
    run = {
        "tool": {"driver": {"name": "gradward", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notes}],
        # GitHub does not read a result's `suppressions`, and would show a suppressed finding as open.
        "results": [_sarif_result(report, finding) for finding in report["findings"]],
        "properties": {key: report[key] for key in ("channels", "topologies", "advisories", "manifest")},
    }
    return {"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}


def _sarif_message(text: str) -> dict[str, str]:
    """In SARIF, braces mark placeholders and brackets mark links."""
    return {"text": text.translate({ord("{"): "{{", ord("}"): "}}", ord("["): "\\[", ord("]"): "\\]"})}


def _sarif_result(report: Mapping[str, Any], finding: Mapping[str, Any]) -> dict[str, Any]:
    result = {
        "ruleId": finding["id"],
        "ruleIndex": list(KINDS).index(finding["id"]),
        "level": _SARIF_LEVELS[finding["severity"]],
        "message": _sarif_message(f"{finding['message']} Fix: {finding['fix']}"),
        "locations": [_sarif_location(report, finding)],
    }
    if also := finding.get("also"):
        result["relatedLocations"] = [
            {"id": n, **_sarif_location(report, each)} for n, each in enumerate(also, 1)
        ]
    return result


def _sarif_location(report: Mapping[str, Any], location: Mapping[str, Any]) -> dict[str, Any]:
    # Code scanning refuses a result with no location, and wants paths from where it was started.
    path = Path(os.path.abspath(os.path.join(report["root"], location["file"] or "")))
    inside = path.is_relative_to(Path.cwd())
    uri = quote(os.fsencode(path.relative_to(Path.cwd()).as_posix())) if inside else path.as_uri()
    region = {"region": {"startLine": location["line"]}} if location["line"] else {}
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, **region}}
