"""Runs the stages of a check in order, for `gradward check` and for `gradward.check`."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gradward._base.errors import ConfigError, unknown
from gradward._base.text import printable
from gradward._data import RejectedManifest, verify_path
from gradward._deploy.checker.advisories import check_advisories
from gradward._deploy.checker.config.launches import read_environment, resolve_launches
from gradward._deploy.checker.config.requirements import check_pins
from gradward._deploy.checker.context import CheckContext, in_tests
from gradward._deploy.checker.dispatch import FileDispatcher
from gradward._deploy.checker.findings import SEVERITIES, Finding, Location, Severity
from gradward._deploy.checker.network import check_channels, check_stores, gloo_has_tls
from gradward._deploy.checker.python.training import ModuleSummary, check_reductions, import_closure
from gradward._deploy.checker.report import VERSION, Report, describe_finding, fold_repeats, is_incomplete
from gradward._deploy.checker.running import read_job
from gradward._deploy.checker.sources import SourceFile, kind_of, related_files, source_of, walk
from gradward._deploy.checker.suppression import apply_suppressions

PathLike = str | os.PathLike[str]
_FILE_KINDS = (
    "Python, notebooks, shell, .env, requirements, Dockerfiles, Compose, Kubernetes, job.toml and keys"
)
_TOOLING = re.compile(r"(^|/)(conftest\.py|test_[^/]*|bench(mark)?s?/.*)$")


def check(
    path: PathLike | None = None,
    *,
    fail_on: Severity = "medium",
    manifest: PathLike | None = None,
    key: PathLike | None = None,
) -> Report:
    """Say where this job is exposed: a dict like that of `gradward check --json`, which prints as text.

    Call it after `protect`, on any rank. It waits for no other rank, and uses no network, so known
    vulnerabilities are not checked. The backend, the store, the number of ranks and the guard are the
    running job's own.

    Args:
        path: A script or a project, which is read and never run. By default, the running script.
        fail_on: The result's `ok` is false if a finding is of this severity or worse, or if a file could
            not be read.
        manifest: A manifest of `path`, from `gradward data sign`.
        key: The public key that signed it.
    """
    if path is None:
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        path = script if script and os.path.isfile(script) and kind_of(Path(script), guess=True) else None
    target, signed = (None if each is None else Path(each) for each in (path, manifest))
    return run_checks(target, fail_on, signed, [Path(key)] if key else [], None, offline=True, running=True)


def run_checks(
    path: Path | None,
    fail_on: str,
    manifest: Path | None,
    keys: Sequence[Path],
    workers: int | None,
    *,
    offline: bool,
    running: bool = False,
    environment: Mapping[str, str] = os.environ,
) -> Report:
    """Check `path`, and with `running` the job that this process is part of. `keys` verify `manifest`."""
    if fail_on not in SEVERITIES:
        raise unknown("severity", fail_on, SEVERITIES)
    if bool(manifest) != bool(keys) or (manifest and path is None):
        raise ConfigError(
            "A manifest needs the path that was signed and the signer's public key. Give all three."
        )
    if path is not None and not os.path.exists(path):
        raise ConfigError(f"There is no {printable(path)}. Give a training script, or a project's folder.")
    folder = Path() if path is None else path if path.is_dir() else path.parent
    context = CheckContext(Path(os.path.abspath(folder)))
    signature = _check_manifest(context, path, manifest, keys) if path and manifest else "not checked"
    if not manifest:
        context.skip("The code's signature", "no manifest and key were given")

    read_environment(context, environment)
    inherited = dict(context.environment)
    summaries = FileDispatcher(context, datetime.now(UTC)).read(_sources(context, path))
    if running:  # The process's real variables count, and not those that files would set.
        context.environment = inherited
    job = read_job(context) if running else None
    if path is None and job is None:
        message = "Nothing was examined: this process runs no script file, and has started no process group."
        context.add(
            "not-examined", "medium", Location(), message, "Give a path, or call check after protect."
        )
    elif path is None:
        context.skip("The code", "this process runs no script file")
    elif not context.examined and not any(finding.location.file for finding in context.findings):
        raise ConfigError(f"{printable(path)} holds nothing that can be checked. That is {_FILE_KINDS}.")
    check_reductions(context, summaries, guarded=bool(job and job["guards"]))
    check_pins(context)
    resolve_launches(context)
    check_stores(context)
    facts: dict[str, Any] = {"channels": [], "gloo_tls": None, "topologies": None}
    if workers or context.launches or context.guards or context.connects:
        from gradward._deploy.checker.topology import check_topologies  # The rules need torch.

        facts = {"channels": check_channels(context), "gloo_tls": gloo_has_tls()}
        facts["topologies"] = check_topologies(context, workers)
    facts |= {"advisories": check_advisories(context, offline), "manifest": signature, "job": job}
    _lower_in_tests(context, summaries)
    return _report(context, folder, SEVERITIES[: SEVERITIES.index(fail_on) + 1], facts)


def _sources(context: CheckContext, path: Path | None) -> list[SourceFile]:
    if path is None or path.is_dir():
        return list(walk(context)) if path else []
    if (source := source_of(context, context.root / path.name, guess=True)) is None:
        return []
    return [source, *related_files(context, source)] if source.kind in ("python", "notebook") else [source]


def _report(context: CheckContext, folder: Path, failing: Sequence[str], facts: Mapping[str, Any]) -> Report:
    ranked = sorted(apply_suppressions(context), key=lambda pair: pair[0].rank)
    findings = list(fold_repeats(context, [finding for finding, reason in ranked if reason is None]))
    return Report(
        version=VERSION,
        ok=not any(finding["severity"] in failing or is_incomplete(finding) for finding in findings),
        fail_on=failing[-1],
        root=str(folder),
        findings=findings,
        suppressed=[describe_finding(context, finding, reason) for finding, reason in ranked if reason],
        not_checked=[{"what": what, "why": why} for what, why in dict.fromkeys(context.not_checked)],
        notes=context.notes,
        **facts,
        examined=sorted(context.examined),
    )


def _lower_in_tests(context: CheckContext, summaries: Mapping[str, ModuleSummary]) -> None:
    """Tests load pickles and keep keys on purpose, and are no part of the job unless it imports them."""
    used = import_closure(
        {name for name in summaries if not in_tests(name) and not _TOOLING.search(name)}, summaries
    )

    def is_lowered(finding: Finding) -> bool:
        file = finding.location.file
        return in_tests(file) and file not in used and finding.id not in ("manifest-mismatch", "not-audited")

    context.findings = [
        replace(each, severity="low") if is_lowered(each) else each for each in context.findings
    ]


def _check_manifest(context: CheckContext, path: Path, manifest: Path, keys: Sequence[Path]) -> str:
    """Compare the code with its signed manifest, and return the report's `manifest` entry."""
    try:
        result = verify_path(path, manifest, keys)
    except RejectedManifest as error:
        fix = "Get the manifest and the public key again from whoever signs the code."
        context.add(
            "manifest-mismatch", "high", Location(context.name_of(manifest.absolute())), str(error), fix
        )
        return error.status
    changes = result.changes
    found = dict.fromkeys(changes.changed, "It differs from the file that was signed.")
    found |= dict.fromkeys(changes.added, "It is not in the signed manifest.")
    found |= dict.fromkeys(changes.removed, "It was signed, and is missing.")
    found |= {new: f"It was signed as {old}." for old, new in changes.moved}
    found |= {
        name: f"It cannot be compared with the manifest: {why}." for name, why in result.problems.items()
    }
    for name, message in found.items():
        context.add("manifest-mismatch", "high", Location(name if path.is_dir() else path.name), message)
    context.notes += result.notes
    return "verified" if result.ok else "differs"
