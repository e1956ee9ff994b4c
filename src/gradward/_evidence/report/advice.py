"""What to do now, the most pressing first."""

import os
from collections.abc import Iterator
from pathlib import Path

from gradward._base.events import severity
from gradward._base.files import digest_of
from gradward._base.text import plural
from gradward._evidence.report.answers import device_of
from gradward._evidence.report.findings import ALARMS, Findings
from gradward._evidence.report.history import History
from gradward._evidence.report.incidents import Lineage, lasting
from gradward._evidence.report.segments import LoggedEvent
from gradward._evidence.report.values import FOREVER, FormerWorker, capitalized, fit_names, name_workers, text
from gradward._evidence.report.worker_totals import privacy_spent, privacy_warnings

# The guard's warnings say what to do themselves, so any of them is advice, whatever its kind. These go first:
_PRESSING = ("lie", "tolerance_spent", "too_many_suspects", "replicas_differ", "attestation_failed")
# and these have other advice, or need none.
_ADVISED = {
    *("named", "pardoned", "group_pardoned", "rolled_back", "outlier", "left_out", "not_finite", *ALARMS),
    *("gap", "log_failed", "log_recovered", "watching", "switched", "no_majority", "momentum_reset"),
}
# A restart does not settle these.
_LASTING = ("honeypot", "attestation_failed", "shared_certificate", "log_truncated")
# What a verdict of each kind points to, where that is more than "the hardware and the data".
_CAUSES = {
    "tensor": (
        "{who} stood out in single tensors{where}. Check the device's error counters, and any hook or "
        "kernel that touches those gradients."
    ),
    "device": (
        "{who} got a bad gradient twice from a batch that is sound elsewhere{where}. Test the device, and "
        "verify that host's copy of the data."
    ),
    "slowing": (
        "{who} kept holding training back. Check the labels and the loss function there, and for stale "
        "weights."
    ),
    "driving": (
        "{who} alone drove weights that Adam amplifies{where}. That is how a backdoor is planted: scan the "
        "data there, and test the model on rare inputs."
    ),
}
_MOST_WARNINGS, _MOST_SUSPECTS = 6, 2
_MOST_HASHED = 2**30


def advice(found: Findings) -> list[str]:
    failures = [entry.message for entry in found.failures]
    steps = [*failures, *_record(found), *_workers(found), *_model(found), *_job(found)]
    steps += [*privacy_warnings(privacy_spent(found.history)), *_warnings(found)]
    if found.blind_spots and not steps:
        steps.append("Test the model before you rely on it: this page cannot speak for all of its steps.")
    if not found.history.verification.authenticated and not found.altered:
        steps.append(
            "Authenticate the log before you rely on it: pass --key or --heads, kept outside the run's "
            "folder. They need a job that was given audit_key or heads_dir."
        )
    if not found.steps and not steps:
        steps.append("Make the report again once the job has taken steps.")
    if not found.observed and found.steps:
        first = "Nothing now. " * (not steps)
        steps.append(f"{first}Call guard.observe(loss=loss), so that harm to the model raises an alarm.")
    elif found.observed and found.watched_until is not None:
        steps.append(
            "Call guard.observe(loss=loss) at every step, so that harm to the model raises an alarm."
        )
    return list(dict.fromkeys(steps)) or ["Nothing."]


def _record(found: Findings) -> Iterator[str]:
    verification = found.history.verification
    if found.altered:
        logs = fit_names(text(log.name, 40) for log in verification.logs if log.status == "tampered")
        yield (
            f"Keep a copy of the run folder as it is, and distrust whoever could write to {logs or 'it'}. "
            "The first bad record is under “Audit log” below."
        )
    elif verification.status == "incomplete":
        yield text(verification.problems[0].message, 240)
    elif not verification.whole:
        yield "Some logs or records were not checked. “Audit log” below says which."
    for entry in found.disputed[:1]:
        yield (
            f"Only {fit_names(text(log, 40) for log in sorted(entry.logs))} says that "
            f"{name_workers(entry.workers)} was named. Make the report again. If the other logs still lack "
            "it, inspect its writer."
        )


def _workers(found: Findings) -> Iterator[str]:
    here = [
        each for each in found.unpardoned if not isinstance(each.who, FormerWorker) and each.fate != "earlier"
    ]
    if incidents := here or found.unpardoned:
        places = fit_names(filter(None, (device_of(incident.verdict) for incident in incidents)), 120)
        who = name_workers((incident.who for incident in incidents), 200) + f" on {places}" * bool(places)
        yield (
            f"Take {who} out of service, and check the hardware, the data and who had access."
            if here
            else f"Inspect {who} before any further use."
        )
        for kind, cause in _CAUSES.items():
            if alike := [incident for incident in incidents if incident.verdict.kind == kind]:
                tensors = fit_names(text(name, 60) for each in alike for name in each.verdict.parameters)
                who = capitalized(name_workers(each.who for each in alike))
                yield cause.format(who=who, where=f" ({tensors})" * bool(tensors))
    if found.suspects:
        who = name_workers((each.who for each in found.suspects), 200)
        yield f"Check the data and the hardware of {who}."
        messages = [each.message for each in found.suspects if each.message]
        yield from [*messages[:_MOST_SUSPECTS], *(each.message for each in found.differing[:1])]


def _model(found: Findings) -> Iterator[str]:
    in_full = [suspect.since for suspect in found.suspects if suspect.exposed]
    since = min([*in_full, *(incident.verdict.since for incident in found.open)], default=FOREVER)
    unwell = found.unreadable or found.broken_loss or any(alarm.step >= since for alarm in found.alarms)
    if in_full or any(unwell or each.counted or each.carried for each in found.open):
        yield _resume_advice(found, since)
    elif found.open and any(spot.hides_harm for spot in found.blind_spots):
        yield f"Not every step can be accounted for. To be safe: {_resume_advice(found, since)}"
    elif late := [each.verdict.since for each in found.open if each.verdict.since]:
        resume = _resume_advice(found, min(late))
        yield f"The model can stay, unless the trouble began quietly. If so: {resume}"
    elif found.open:
        yield "The model can stay: no named worker ever had a part in it."
    for alarm in [alarm for alarm in found.alarms if alarm.step < since][:1]:
        yield (
            f"Nobody is named for the alarm at step {alarm.step:,}. Check the data and the learning rate "
            "there, and if in doubt go back to before it."
        )
    if found.blown_up and not found.alarms:
        yield "The loss ended far above where it began. Check the learning rate and the data."
    for rollback in [each.rollback for each in found.incidents if each.rollback][-1:]:
        if not rollback.complete:
            yield f"Test the model for a backdoor from before step {rollback.to_step:,}."


def _resume_advice(found: Findings, since: int) -> str:
    if (checkpoint := _clean_checkpoint(found.history, found.lineage, since)) is None:
        if not since:
            return "Train again from the start, without the bad workers."
        return f"Resume from a checkpoint of step {since:,} or before. The log notes none that old."
    named = {incident.verdict.worker for incident in found.open}
    return (
        f"Resume from {text(checkpoint.path, 160)}, saved at step {checkpoint.step:,}, "
        f"{plural(since - checkpoint.step, 'step')} before the suspicion."
        + " It is not on this machine." * (not os.path.exists(checkpoint.path))
        + f" Its SHA-256 must begin with {checkpoint.sha256[:16]}." * bool(checkpoint.sha256)
        + " A named worker saved it, so check it first." * bool(named.intersection(checkpoint.workers))
    )


def _job(found: Findings) -> Iterator[str]:
    for attempt in found.history.attempts[-1:]:
        if attempt.exposed:
            yield (
                f"The job is not protected: {attempt.exposed}. Run 3 or more workers or groups under rule "
                "auto, and see “Not covered” below."
            )
        elif found.blind:
            yield f"Attempt {found.blind.number} was not protected. Test the model, or go back to before it."
    if found.latest("gap", "log_failed"):
        yield "Make room for the audit log: for a while it could not be written."
    if found.history.verification.status == "crashed" and not found.latest("lost", "refused"):
        yield "The log was not closed, as after a crash, a kill or a full disk. Find out why."


def _warnings(found: Findings) -> Iterator[str]:
    kinds = {entry.kind for segment in found.history.segments for entry in segment.entries} - _ADVISED
    if any(entry.workers for entry in found.latest("differs")):  # Then it is advice on a suspect, or settled.
        kinds.discard("differs")
    events = [*found.latest(*(kind for kind in kinds if severity(kind) != "info")), *found.ever(*_LASTING)]
    # Those two errors repeat the verdict.
    events = [entry for entry in dict.fromkeys(events) if entry.error not in ("WorkerNamedError", "LieError")]
    events.sort(key=lambda entry: severity(entry.kind) != "error" and entry.kind not in _PRESSING)
    for entry in events[:_MOST_WARNINGS]:
        logs = fit_names(text(log, 40) for log in sorted(entry.logs))
        yield entry.message + f" (Only in {logs}.)" * (not entry.agreed)
    if more := events[_MOST_WARNINGS:]:
        yield f"See “Events” below for {fit_names(entry.kind for entry in more)}."


def _clean_checkpoint(history: History, lineage: Lineage, before: int) -> LoggedEvent | None:
    """The latest of the model's checkpoints up to that step that has not been overwritten since.

    One that is on this machine goes first.
    """
    holds = {entry.path: (entry.step, entry.sha256) for _, entry in history.entries("checkpoint")}
    noted = lasting(history, lineage, "checkpoint")
    clean = [each for each in noted if each.step <= before and holds[each.path] == (each.step, each.sha256)]
    clean.sort(key=lambda entry: (os.path.exists(entry.path), entry.step, entry.path), reverse=True)
    return next((entry for entry in clean if not _changed(entry)), None)


def _changed(checkpoint: LoggedEvent) -> bool:
    """False if that cannot be told quickly, as for a folder."""
    try:
        path = Path(checkpoint.path)
        small = checkpoint.sha256 and path.is_file() and path.stat().st_size <= _MOST_HASHED
        return bool(small) and digest_of(path)[0] != checkpoint.sha256
    except (OSError, ValueError):
        return False
