"""What to do now, the most pressing first."""

import os
from collections.abc import Iterator

from gradward._base.events import severity
from gradward._base.text import plural
from gradward._evidence.report import privacy
from gradward._evidence.report.answers import place
from gradward._evidence.report.checkpoints import clean_checkpoint
from gradward._evidence.report.findings import ALARMS, Findings
from gradward._evidence.report.values import FOREVER, Former, listed, spell, text

# The guard's warnings say what to do themselves, so any of them is advice, whatever its kind. These go first:
_PRESSING = ("lie", "tolerance_spent", "too_many_suspects", "replicas_differ", "attestation_failed")
# and these have other advice, or need none.
_ADVISED = {
    *("named", "pardoned", "group_pardoned", "rolled_back", "outlier", "left_out", "not_finite", *ALARMS),
    *("gap", "log_failed", "log_recovered", "watching", "switched", "no_majority", "momentum_reset"),
}
# A restart does not settle these.
_LASTING = ("honeypot", "attestation_failed", "shared_certificate", "log_truncated")
_MOST_WARNINGS, _MOST_SUSPECTS = 6, 2


def advice(found: Findings) -> list[str]:
    failures = [entry.message for entry in found.failures]
    steps = [*failures, *_record(found), *_workers(found), *_model(found), *_job(found)]
    steps += [*privacy.warnings(privacy.spent(found.history)), *_warnings(found)]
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
        logs = listed(text(log.name, 40) for log in verification.logs if log.status == "tampered")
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
            f"Only {listed(text(log, 40) for log in sorted(entry.logs))} says that {spell(entry.workers)} "
            "was named. Make the report again. If the other logs still lack it, inspect that log's keeper."
        )


def _workers(found: Findings) -> Iterator[str]:
    here = [each for each in found.standing if not isinstance(each.who, Former) and each.fate != "earlier"]
    if incidents := here or found.standing:
        places = listed(filter(None, (place(incident.verdict) for incident in incidents)), 120)
        who = spell((incident.who for incident in incidents), 200) + f" on {places}" * bool(places)
        yield (
            f"Take {who} out of service, and check the hardware, the data and who had access."
            if here
            else f"Inspect {who} before any further use."
        )
    if found.suspects:
        yield f"Check the data and the hardware of {spell((each.who for each in found.suspects), 200)}."
        yield from [each.told for each in found.suspects if each.told][:_MOST_SUSPECTS]


def _model(found: Findings) -> Iterator[str]:
    in_full = [suspect.since for suspect in found.suspects if suspect.exposed]
    since = min([*in_full, *(incident.verdict.since for incident in found.open)], default=FOREVER)
    unwell = found.unreadable or found.broken_loss or any(alarm.step >= since for alarm in found.alarms)
    if in_full or any(unwell or each.counted or each.carried for each in found.open):
        yield _way_back(found, since)
    elif found.open and any(spot.hides_harm for spot in found.blind_spots):
        yield f"Not every step can be accounted for. To be safe: {_way_back(found, since)}"
    elif late := [each.verdict.since for each in found.open if each.verdict.since]:
        yield f"The model can stay, unless the trouble began quietly. If so: {_way_back(found, min(late))}"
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


def _way_back(found: Findings, since: int) -> str:
    if (checkpoint := clean_checkpoint(found.history, found.lineage, since)) is None:
        if not since:
            return "Train again from the start, without the bad workers."
        return f"Resume from a checkpoint of step {since:,} or before. None that was noted is that old."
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
    kinds = {entry.kind for stretch in found.history.stretches for entry in stretch.entries} - _ADVISED
    told = [*found.latest(*(kind for kind in kinds if severity(kind) != "info")), *found.ever(*_LASTING)]
    # Those two errors repeat the verdict.
    told = [entry for entry in dict.fromkeys(told) if entry.error not in ("WorkerNamedError", "LieError")]
    told.sort(key=lambda entry: severity(entry.kind) != "error" and entry.kind not in _PRESSING)
    for entry in told[:_MOST_WARNINGS]:
        logs = listed(text(log, 40) for log in sorted(entry.logs))
        yield entry.message + f" (Only in {logs}.)" * (not entry.agreed)
    if more := told[_MOST_WARNINGS:]:
        yield f"See “Events” below for {listed(entry.kind for entry in more)}."
