"""The report as SARIF 2.1.0, for code scanning."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gradward._base.version import __version__
from gradward._deploy.posture.findings import KINDS

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_LEVELS = {"high": "error", "medium": "warning", "low": "note"}


def as_sarif(report: Mapping[str, Any]) -> dict[str, Any]:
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
        {"level": "warning", "message": _message(f"{each['what']}: not checked, since {each['why']}.")}
        for each in report["not_checked"]
    ]
    run = {
        "tool": {"driver": {"name": "gradward", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notes}],
        # GitHub does not read a result's `suppressions`, and would show a suppressed finding as open.
        "results": [_result(report, finding) for finding in report["findings"]],
        "properties": {key: report[key] for key in ("channels", "topologies", "advisories", "manifest")},
    }
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _message(text: str) -> dict[str, str]:
    """In SARIF, braces mark placeholders and brackets mark links."""
    return {"text": text.translate({ord("{"): "{{", ord("}"): "}}", ord("["): "\\[", ord("]"): "\\]"})}


def _result(report: Mapping[str, Any], finding: Mapping[str, Any]) -> dict[str, Any]:
    result = {
        "ruleId": finding["id"],
        "ruleIndex": list(KINDS).index(finding["id"]),
        "level": _LEVELS[finding["severity"]],
        "message": _message(f"{finding['message']} Fix: {finding['fix']}"),
        "locations": [_location(report, finding)],
    }
    if also := finding.get("also"):
        result["relatedLocations"] = [{"id": n, **_location(report, each)} for n, each in enumerate(also, 1)]
    return result


def _location(report: Mapping[str, Any], place: Mapping[str, Any]) -> dict[str, Any]:
    # Code scanning refuses a result with no location, and wants paths from where it was started.
    path = Path(os.path.abspath(os.path.join(report["root"], place["file"] or "")))
    inside = path.is_relative_to(Path.cwd())
    uri = quote(os.fsencode(path.relative_to(Path.cwd()).as_posix())) if inside else path.as_uri()
    region = {"region": {"startLine": place["line"]}} if place["line"] else {}
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, **region}}
