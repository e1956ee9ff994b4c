"""Verifying a run folder: each log alone, then against the others and the kept heads."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from gradward._base.errors import ConfigError
from gradward._base.signing import fingerprint, load_public
from gradward._base.text import matches, plural, printable
from gradward._evidence.audit import files, locks
from gradward._evidence.audit.attempts import CheckedLog
from gradward._evidence.audit.chain import OnRecord, check_chain
from gradward._evidence.audit.comparison import compare_logs, missing_logs
from gradward._evidence.audit.external_heads import check_heads, head_sources
from gradward._evidence.audit.lines import KEY
from gradward._evidence.audit.results import UNCHECKED, LogResult, Problem, Status, Verification, problem
from gradward._evidence.audit.snapshot import LogSnapshot, take_snapshots

_Path = str | os.PathLike[str]
_ALLOW = "To check the rest alone, pass --allow-missing."
_INSIDE = "inside the run's folder, where a forger could replace it too"


def verify(
    folder: _Path,
    keys: Iterable[_Path] = (),
    heads: Iterable[_Path] = (),
    allow_missing: bool = False,
    each: OnRecord | None = None,
) -> Verification:
    """Check every audit log in `folder`. Memory grows with the number of restarts, not of records.

    `keys` are public key files, or `Signer.public` values. `each(log, record)` is called as soon as a
    record's hash is checked. Its signature comes later, so trust only the first `LogResult.records`.
    """
    run, keys = Path(folder), list(keys)
    trusted = {str(key) if matches(KEY, key) else load_public(key) for key in keys}
    sources = head_sources(heads)
    snapshots = take_snapshots(run)
    if not snapshots and not sources:
        raise ConfigError(f"There is no audit log in {printable(run)}. Give the run_dir of a guarded job.")
    logs = {snapshot.path.name: check_chain(snapshot, trusted, each) for snapshot in snapshots}
    agreeing = compare_logs(logs, any(snapshot.running for snapshot in snapshots))
    absent, notes = missing_logs(logs, agreeing, allow_missing)
    outside = check_heads(run, logs, sources)
    lost = {name: list(_lost(run, log)) for name, log in logs.items()}
    absent += [*outside.absent, *(one for some in lost.values() for one in some)]
    if allow_missing:
        notes += [one.message for one in absent]
    unchecked = [replace(one, message=f"{one.message} {_ALLOW}") for one in absent if not allow_missing]

    found = [one for log in logs.values() for one in sorted(log.problems, key=_by_record)]
    problems = sorted([*found, *unchecked, *outside.problems], key=lambda one: one.kind in UNCHECKED)
    results = [
        _result(logs[snapshot.path.name], snapshot, problems, not lost[snapshot.path.name])
        for snapshot in snapshots
    ]
    status = _failure(problems) or _overall(results, logs)
    notes = [*(note for log in logs.values() for note in log.notes), *map(printable, notes), *outside.notes]
    tokens = {token for log in logs.values() for token in log.attempts}
    exposed = [key for key in keys if not matches(KEY, key) and files.is_within(key, run)]
    confirmed = (bool(trusted) and not exposed) or (bool(tokens) and tokens <= outside.from_outside)
    exposed += [source.path for source in sources if files.is_within(source.path, run)]
    if exposed and not confirmed:
        notes.append(f"{printable(exposed[0])} is {_INSIDE}. Give a copy that was kept elsewhere.")
    result = Verification(
        status,
        bool(trusted),
        "",
        tuple(results),
        tuple(problems),
        tuple(notes),
        outside.checked,
        authenticated=confirmed and status != "tampered",
        whole=not absent and status != "incomplete",
    )
    return replace(result, summary=_summary(result, bool(exposed)))


def _by_record(one: Problem) -> tuple[bool, int]:
    return one.record is None, one.record or 0


def _lost(run: Path, log: CheckedLog) -> Iterator[Problem]:
    """The records that a log is known to lack."""
    causes = [
        f"records {hole.first} to {hole.until - 1} are in no file here: they were rotated away, or cut. Put "
        f"the older files beside it, unpacked, as {log.name}.1 and so on."
        for hole in log.holes
    ]
    if log.gaps:
        causes.append(f"its writer declares {log.lost} records lost while it could not write.")
    if log.unwritten or locks.is_behind(run / log.name):
        causes.append("a writer could not write its latest records, as on a full disk.")
    return (problem(log.name, None, "missing", cause) for cause in causes)


def _failure(problems: list[Problem]) -> Status | None:
    if not problems:
        return None
    return "incomplete" if all(one.kind in UNCHECKED for one in problems) else "tampered"


def _result(log: CheckedLog, snapshot: LogSnapshot, problems: list[Problem], whole: bool) -> LogResult:
    own = [one for one in problems if one.log == log.name]
    finished = log.last and log.last.closed and not log.parts.rest
    status = _failure(own) or ("intact" if finished else "running" if snapshot.running else "crashed")
    good = min([log.records, *(one.record for one in own if one.record is not None)])
    keys = dict.fromkeys(fingerprint(attempt.key) for attempt in log.attempts.values())
    missing = sum(hole.until - hole.first for hole in log.holes if hole.until <= good)
    whole &= not any(one.kind in UNCHECKED for one in log.problems)
    return LogResult(log.name, status, good, tuple(keys), log.outvoted, missing, whole)


def _overall(results: list[LogResult], logs: dict[str, CheckedLog]) -> Status:
    """A log that a crash ended says nothing of the run once other logs hold a later attempt."""
    if any(result.status == "running" for result in results):
        return "running"
    earlier = {token for log in logs.values() for token in list(log.attempts)[:-1]}
    ends = [logs[result.name].last for result in results if result.status == "crashed"]
    return "crashed" if any(last is None or last.token not in earlier for last in ends) else "intact"


def _summary(result: Verification, exposed: bool) -> str:
    signer = (
        "was checked against your key" if result.signer_checked else "was not checked against a key of yours"
    )
    if result.problems:
        first = result.problems[0]
        place = "" if first.log is None else f" at {printable(first.log)}"
        place += "" if first.line is None else f", line {first.line} (record {first.record})"
        if all(each.kind == "signer" for each in result.problems):
            return f"The record was signed by another key than yours{place}: it is forged, or another job's."
        verdict = "is incomplete" if result.status == "incomplete" else "was altered or damaged"
        return f"The record {verdict}{place}; the signer {signer}."
    records = sum(log.records - log.missing for log in result.logs)
    checked = f"{plural(records, 'record')} in {plural(len(result.logs), 'log')}"
    if not result.authenticated:
        if exposed:
            proof = f"a key or head that you gave is {_INSIDE}"
        elif result.heads_checked:
            proof = "the kept heads do not cover every attempt"
        else:
            proof = "no key or head confirms who wrote them"
        checked += f" hold together, but are unauthenticated: {proof}, so a forged log would pass."
    elif result.signer_checked:
        checked += f" verified; the signer {signer}."
    else:
        checked += " verified; the kept heads confirm the signer."
    ending = {
        "running": " The job is still running.",
        "crashed": " There is no end record. That is a full disk or a crash, not tampering.",
    }
    return checked + ending.get(result.status, "") + " Some records are missing." * (not result.whole)
