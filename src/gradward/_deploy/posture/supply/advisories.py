"""Asks pip-audit about exact pins. It is given names and versions only, so it installs and builds nothing."""

import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from gradward._base.text import plural
from gradward._deploy.posture.findings import Place
from gradward._deploy.posture.survey import Survey, quoted

DEADLINE = 120
_WHAT = "Known vulnerabilities"
_MOST_NAMED = 5


class _NoAnswer(Exception):
    """Its text completes "since "."""


def check_advisories(survey: Survey, offline: bool) -> dict[str, Any]:
    """What the report says of this check."""
    pins: dict[tuple[str, str], Place] = {}
    for need in survey.needs:
        if version := _public(need.pin):
            pins.setdefault((need.name, version), need.place)
    done: set[tuple[str, str]] = set()
    if offline or not pins:
        why = "the check was told to stay offline" if pins else "no requirement is pinned to one version"
        survey.skip(_WHAT, why)
        return {"status": "not checked", "pins": 0}
    try:
        if importlib.util.find_spec("pip_audit") is None:
            raise _NoAnswer("pip-audit is not installed. Install the extra gradward[audit]")
        left, end = list(pins), time.monotonic() + DEADLINE
        while left:
            batch = dict(left)  # It takes one version of a package at a time.
            left = [(name, version) for name, version in left if batch[name] != version]
            answers = _ask(batch, end - time.monotonic())
            for name, version in batch.items():
                if (found := answers.get(name)) is None:
                    survey.skip(f"{_WHAT} of {name} {version}", "the service does not know that release")
                else:
                    done.add((name, version))
                    _report(survey, f"{name} {version}", found, pins[name, version])
    except _NoAnswer as why:
        survey.skip(_WHAT + " of some pins" * bool(done), str(why))
        place = next(place for pin, place in pins.items() if pin not in done)
        message = f"{plural(len(pins) - len(done), 'pinned release')} could not be looked up: {why}."
        survey.add("not-audited", "medium", Place(place.file), message)
    loose = sorted({need.name for need in survey.needs} - {name for name, _ in pins})
    if done and loose:
        survey.skip(f"{_WHAT} of {quoted(', '.join(loose))}", "no version is pinned")
    if done:
        survey.notes.append(
            f"pip-audit looked up {plural(len(done), 'pinned release')}, but not what they pull in."
        )
    gaps = (finding.place.file or "" for finding in survey.findings if finding.id == "not-examined")
    unread = not all(file.endswith((".py", ".ipynb")) for file in gaps)  # It may list more requirements.
    whole = len(done) == len(pins) and not loose and not survey.unlisted and not unread
    return {
        "status": "not checked" if not done else "checked" if whole else "partly checked",
        "pins": len(done),
    }


def _public(pin: str | None) -> str | None:
    """Without a build's label such as `+cpu`, which no index of advisories knows."""
    try:
        return Version(pin or "").public
    except InvalidVersion:
        return None


def _ask(pins: dict[str, str], seconds: float) -> dict[str, list[Any] | None]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pins.txt").write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))
        command = [sys.executable, "-P", "-m", "pip_audit", "-r", "pins.txt", "--no-deps", "--disable-pip"]
        command += ["--format=json", "--output=found.json", "--desc=off", "--progress-spinner=off"]
        command += ["--timeout=10", "--cache-dir=cache"]
        try:
            subprocess.run(
                command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
            )
            answers = json.loads(Path(folder, "found.json").read_bytes())["dependencies"]
            return {canonicalize_name(each["name"]): each.get("vulns") for each in answers}
        except subprocess.TimeoutExpired:
            raise _NoAnswer(f"pip-audit took over {DEADLINE} s") from None
        except (OSError, ValueError, KeyError, TypeError):
            raise _NoAnswer("pip-audit got no usable answer from its service, as happens offline") from None


def _report(survey: Survey, release: str, found: list[Any], place: Place) -> None:
    if not found:
        return
    names = sorted({str(each["id"]) for each in found})
    more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    fixes = [min(map(Version, each["fix_versions"])) for each in found if each["fix_versions"]]
    unfixed = f" No release fixes {plural(len(found) - len(fixes), 'other')}." * (len(fixes) < len(found))
    fix = f"Upgrade to {max(fixes)} or later.{unfixed}" if fixes else None
    message = f"{release} is affected by {', '.join(names[:_MOST_NAMED])}{more}."
    survey.add("vulnerable-dependency", "high" if fixes else "medium", place, message, fix)
