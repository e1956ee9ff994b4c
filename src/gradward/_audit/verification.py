"""Verifying a run folder: each log alone, then against the others and the kept heads."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from gradward._audit import chain, keepers, kept, snapshot
from gradward._audit.attempts import Checked
from gradward._audit.results import UNCHECKED, LogResult, Problem, Status, Verification
from gradward._errors import ConfigError
from gradward._signing import fingerprint, load_public
from gradward._text import plural, printable

_Path = str | os.PathLike[str]


def verify(
    folder: _Path,
    keys: Iterable[_Path] = (),
    heads: Iterable[_Path] = (),
    allow_missing: bool = False,
    each: chain.Each | None = None,
) -> Verification:
    """Check every audit log in `folder`. Memory grows with the number of restarts, not of records.

    `keys` are public key files, or `Signer.public` values. `each(log, record)` is called as soon as a
    record's hash is checked. Its signature comes later, so trust only the first `LogResult.records`.
    """
    run = Path(folder)
    trusted = {_public(key) for key in keys}
    sources = kept.sources(heads)
    views = snapshot.take(run)
    if not views and not sources:
        raise ConfigError(f"There is no audit log in {printable(run)}. Give the run_dir of a guarded job.")
    logs = {view.path.name: chain.check(view, trusted, each) for view in views}
    agreeing = keepers.compare(run, logs, any(view.running for view in views))
    absent, notes = keepers.absences(logs, agreeing, allow_missing)
    outside = kept.check(run, logs, sources, allow_missing and bool(logs))

    found = [one for log in logs.values() for one in sorted(log.problems, key=_by_record)]
    problems = sorted([*found, *absent, *outside.problems], key=lambda one: one.kind in UNCHECKED)
    results = [_result(logs[view.path.name], view, problems) for view in views]
    status = _failure(problems) or _overall(results, logs)
    notes = [
        *(note for log in logs.values() for note in _notes(log)),
        *map(printable, notes),
        *outside.notes,
    ]
    summary = _summary(status, results, problems, sum(log.lost for log in logs.values()), bool(trusted))
    return Verification(
        status, bool(trusted), summary, tuple(results), tuple(problems), tuple(notes), outside.checked
    )


def _public(key: _Path) -> str:
    return key if isinstance(key, str) and re.fullmatch("[0-9a-f]{64}", key) else load_public(key)


def _by_record(one: Problem) -> tuple[bool, int]:
    return one.record is None, one.record or 0


def _notes(log: Checked) -> list[str]:
    if log.gaps:
        log.note(f"its writer declares {log.lost} records lost while it could not write.")
    return log.notes


def _failure(problems: list[Problem]) -> Status | None:
    if not problems:
        return None
    return "incomplete" if all(one.kind in UNCHECKED for one in problems) else "tampered"


def _result(log: Checked, view: snapshot.View, problems: list[Problem]) -> LogResult:
    own = [one for one in problems if one.log == log.name]
    finished = log.last and log.last.closed and not view.rest
    status = _failure(own) or ("intact" if finished else "running" if view.running else "crashed")
    good = min([log.records, *(one.record for one in own if one.record is not None)])
    keys = dict.fromkeys(fingerprint(attempt.key) for attempt in log.attempts.values())
    return LogResult(log.name, status, good, tuple(keys), log.outvoted)


def _overall(results: list[LogResult], logs: dict[str, Checked]) -> Status:
    """A log that a crash ended says nothing of the run once other logs hold a later attempt."""
    if any(result.status == "running" for result in results):
        return "running"
    earlier = {token for log in logs.values() for token in list(log.attempts)[:-1]}
    ends = [logs[result.name].last for result in results if result.status == "crashed"]
    return "crashed" if any(last is None or last.token not in earlier for last in ends) else "intact"


def _summary(
    status: Status, results: list[LogResult], problems: list[Problem], lost: int, keyed: bool
) -> str:
    signer = "was checked against your key" if keyed else "was not checked against a key of yours"
    if problems:
        first = problems[0]
        place = "" if first.log is None else f" at {printable(first.log)}"
        place += "" if first.line is None else f", line {first.line} (record {first.record})"
        verdict = "is incomplete" if status == "incomplete" else "was altered or damaged"
        return f"The record {verdict}{place}; the signer {signer}."
    records = sum(result.records for result in results)
    whole = f"{plural(records, 'record')} in {plural(len(results), 'log')} verified"
    whole += f", with {plural(lost, 'record')} declared lost" if lost else ""
    ending = {
        "running": ", and the job is still running",
        "crashed": ", and the job stopped without closing its log, which is a crash, not tampering",
    }
    return f"{whole}{ending.get(status, '')}; the signer {signer}."
