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

from gradward._base.text import listed, plural
from gradward._deploy.checker.context import CheckContext, shortened
from gradward._deploy.checker.findings import Location

DEADLINE = 120
_WHAT = "Known vulnerabilities"
_MOST_NAMED = 5


class _AuditError(Exception):
    """pip-audit gave no answer. The message is a clause that follows "since"."""


def check_advisories(context: CheckContext, offline: bool) -> dict[str, Any]:
    """Look up the pinned releases, and return the report's `advisories` entry."""
    pins: dict[tuple[str, str], Location] = {}
    for dependency in context.dependencies:
        if version := _public(dependency.pin):
            pins.setdefault((dependency.name, version), dependency.location)
    done: set[tuple[str, str]] = set()
    if offline or not pins:
        why = "the check was told to stay offline" if pins else "no requirement is pinned to one version"
        context.skip(_WHAT, why)
        return {"status": "not checked", "pins": 0}
    try:
        if importlib.util.find_spec("pip_audit") is None:
            raise _AuditError("pip-audit is not installed. Install the extra gradward[audit]")
        left, end = list(pins), time.monotonic() + DEADLINE
        while left:
            batch = dict(left)  # It takes one version of a package at a time.
            left = [(name, version) for name, version in left if batch[name] != version]
            answers = _ask(batch, end - time.monotonic())
            for name, version in batch.items():
                if (found := answers.get(name)) is None:
                    context.skip(f"{_WHAT} of {name} {version}", "the service does not know that release")
                else:
                    done.add((name, version))
                    _report(context, f"{name} {version}", found, pins[name, version])
    except _AuditError as why:
        context.skip(_WHAT + " of some pins" * bool(done), str(why))
        location = next(location for pin, location in pins.items() if pin not in done)
        message = f"{plural(len(pins) - len(done), 'pinned release')} could not be looked up: {why}."
        context.add("not-audited", "medium", Location(location.file), message)
    loose = sorted({dependency.name for dependency in context.dependencies} - {name for name, _ in pins})
    if done and loose:
        context.skip(f"{_WHAT} of {shortened(', '.join(loose))}", "no version is pinned")
    if done:
        context.notes.append(
            f"pip-audit looked up {plural(len(done), 'pinned release')}, but not what they pull in."
        )
    gaps = (finding.location.file or "" for finding in context.findings if finding.id == "not-examined")
    unread = not all(file.endswith((".py", ".ipynb")) for file in gaps)  # It may list more requirements.
    whole = len(done) == len(pins) and not loose and not context.dependencies_incomplete and not unread
    return {
        "status": "not checked" if not done else "checked" if whole else "partly checked",
        "pins": len(done),
    }


def _public(pin: str | None) -> str | None:
    """The version without a local label such as `+cpu`, which no index of advisories knows."""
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
            raise _AuditError(f"pip-audit took over {DEADLINE} s") from None
        except (OSError, ValueError, KeyError, TypeError):
            raise _AuditError("pip-audit got no usable answer from its service, as happens offline") from None


def _report(context: CheckContext, release: str, found: list[Any], location: Location) -> None:
    if not found:
        return
    names = sorted({str(each["id"]) for each in found})
    fixes = [min(map(Version, each["fix_versions"])) for each in found if each["fix_versions"]]
    unfixed = f" No release fixes {plural(len(found) - len(fixes), 'other')}." * (len(fixes) < len(found))
    fix = f"Upgrade to {max(fixes)} or later.{unfixed}" if fixes else None
    message = f"{release} is affected by {listed(names, _MOST_NAMED)}."
    context.add("vulnerable-dependency", "high" if fixes else "medium", location, message, fix)
