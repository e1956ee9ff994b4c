"""The whole check, for the command and for a running job."""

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
from gradward._deploy.posture.channel import check_channels, gloo_has_tls
from gradward._deploy.posture.code.reductions import Outline, check_sites, reach
from gradward._deploy.posture.files import Reader
from gradward._deploy.posture.findings import SEVERITIES, Finding, Place, Severity
from gradward._deploy.posture.launch.variables import read_environment
from gradward._deploy.posture.report import VERSION, Report, described, folded, is_gap
from gradward._deploy.posture.running import read_job
from gradward._deploy.posture.stores import check_stores, settle_launches
from gradward._deploy.posture.supply.advisories import check_advisories
from gradward._deploy.posture.supply.manifest import check_manifest
from gradward._deploy.posture.supply.requirements import check_pins
from gradward._deploy.posture.suppression import sift
from gradward._deploy.posture.survey import Survey, in_tests
from gradward._deploy.posture.walk import Source, companions, kind_of, source_of, walk

PathLike = str | os.PathLike[str]
_KINDS = "Python, notebooks, shell, .env, requirements, Dockerfiles, Compose, Kubernetes, job.toml and keys"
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
    return examine(target, fail_on, signed, [Path(key)] if key else [], None, offline=True, running=True)


def examine(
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
    if fail_on not in SEVERITIES:
        raise unknown("severity", fail_on, SEVERITIES)
    if bool(manifest) != bool(keys) or (manifest and path is None):
        raise ConfigError(
            "A manifest needs the path that was signed and the signer's public key. Give all three."
        )
    if path is not None and not os.path.exists(path):
        raise ConfigError(f"There is no {printable(path)}. Give a training script, or a project's folder.")
    folder = Path() if path is None else path if path.is_dir() else path.parent
    survey = Survey(Path(os.path.abspath(folder)))
    signature = check_manifest(survey, path, manifest, keys) if path and manifest else "not checked"
    if not manifest:
        survey.skip("The code's signature", "no manifest and key were given")

    read_environment(survey, environment)
    inherited, reader = dict(survey.environment), Reader(survey, datetime.now(UTC))
    project = reader.read(_sources(survey, path))
    if running:
        survey.environment = inherited
    job = read_job(survey) if running else None
    if path is None and job is None:
        message = "Nothing was examined: this process runs no script file, and has started no process group."
        survey.add("not-examined", "medium", Place(), message, "Give a path, or call check after protect.")
    elif path is None:
        survey.skip("The code", "this process runs no script file")
    elif not survey.examined and not any(finding.place.file for finding in survey.findings):
        raise ConfigError(f"{printable(path)} holds nothing that can be checked. That is {_KINDS}.")
    check_sites(survey, project.outlines, guarded=bool(job and job["guards"]))
    check_pins(survey)
    settle_launches(survey)
    check_stores(survey)
    facts: dict[str, Any] = {"channels": [], "gloo_tls": None, "topologies": None}
    if workers or survey.launches or survey.defences or survey.connects:
        from gradward._deploy.posture.topology import check_topologies  # The rules need torch.

        facts = {"channels": check_channels(survey), "gloo_tls": gloo_has_tls()}
        facts["topologies"] = check_topologies(survey, workers)
    facts |= {"advisories": check_advisories(survey, offline), "manifest": signature, "job": job}
    _lower_in_tests(survey, project.outlines)
    return _report(survey, folder, SEVERITIES[: SEVERITIES.index(fail_on) + 1], facts)


def _sources(survey: Survey, path: Path | None) -> list[Source]:
    if path is None or path.is_dir():
        return list(walk(survey)) if path else []
    if (source := source_of(survey, survey.root / path.name, guess=True)) is None:
        return []
    return [source, *companions(survey, source)] if source.kind in ("python", "notebook") else [source]


def _report(survey: Survey, folder: Path, failing: Sequence[str], facts: Mapping[str, Any]) -> Report:
    sifted = sorted(sift(survey), key=lambda pair: pair[0].rank)
    findings = list(folded(survey, [finding for finding, reason in sifted if reason is None]))
    return Report(
        version=VERSION,
        ok=not any(finding["severity"] in failing or is_gap(finding) for finding in findings),
        fail_on=failing[-1],
        root=str(folder),
        findings=findings,
        suppressed=[described(survey, finding, reason) for finding, reason in sifted if reason],
        not_checked=[{"what": what, "why": why} for what, why in dict.fromkeys(survey.not_checked)],
        notes=survey.notes,
        **facts,
        examined=sorted(survey.examined),
    )


def _lower_in_tests(survey: Survey, outlines: Mapping[str, Outline]) -> None:
    """Tests load pickles and keep keys on purpose, and are no part of the job unless it imports them."""
    used = reach({name for name in outlines if not in_tests(name) and not _TOOLING.search(name)}, outlines)

    def is_lowered(finding: Finding) -> bool:
        file = finding.place.file
        return in_tests(file) and file not in used and finding.id not in ("manifest-mismatch", "not-audited")

    survey.findings = [
        replace(each, severity="low") if is_lowered(each) else each for each in survey.findings
    ]
