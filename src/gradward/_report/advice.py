"""What to do now, the most pressing first."""

import os
from collections.abc import Iterator

from gradward._report.answers import place
from gradward._report.checkpoints import clean_checkpoint
from gradward._report.findings import Findings
from gradward._report.values import FOREVER, Former, listed, spell, text
from gradward._text import plural

# Their own messages say what to do.
_PRESSING = (
    "lie",
    "replay_failed",
    "split_vote",
    "tolerance_spent",
    "too_many_suspects",
    "replicas_differ",
    "bypassed",
    "uncovered",
    "no_optimizer",
    "honeypot",
    "attestation_failed",
    "checkpoint_failed",
)
_WORTH_A_LOOK: tuple[str, ...] = (
    "identical",
    "copying",
    "unequal_data",
    "long_suspect",
    "auditor_wrong",
    "few_losses",
    "closed",
)
_WORTH_A_LOOK += ("no_quorum", "step_rejected", "shared_certificate", "revocations_stale")


def advice(found: Findings) -> list[str]:
    steps = [*_record(found), *_workers(found), *_model(found), *_job(found)]
    if not found.observed and found.steps:
        first = "Nothing now. " * (not steps)
        steps.append(f"{first}Call guard.observe(loss=loss), so that harm to the model raises an alarm.")
    return steps or ["Nothing."]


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
            f"Take {who} out of service, and inspect the machine and its data."
            if here
            else f"Inspect {who} before any further use."
        )
    if found.suspects:
        yield f"Check the data and the hardware of {spell((each.who for each in found.suspects), 200)}."


def _model(found: Findings) -> Iterator[str]:
    in_full = [suspect.since for suspect in found.suspects if suspect.exposed]
    since = min([*in_full, *(incident.verdict.since for incident in found.open)], default=FOREVER)
    unwell = found.unreadable or found.broken_loss or any(alarm.step >= since for alarm in found.alarms)
    if in_full or any(unwell or each.counted or each.carried for each in found.open):
        yield _way_back(found, since)
    elif late := [each.verdict.since for each in found.open if each.verdict.since]:
        yield f"The model can stay, unless the attack began quietly. If so: {_way_back(found, min(late))}"
    elif found.open:
        yield "The model can stay: no named worker ever had a part in it."
    for alarm in [alarm for alarm in found.alarms if alarm.step < since][:1]:
        yield (
            f"Nobody is named for the alarm at step {alarm.step:,}. Check the data and the learning rate "
            "there, and if in doubt go back to before it."
        )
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
        + f" Its SHA-256 begins with {checkpoint.sha256[:16]}." * bool(checkpoint.sha256)
        + " A named worker saved it, so check it first." * bool(named.intersection(checkpoint.workers))
    )


def _job(found: Findings) -> Iterator[str]:
    for attempt in found.history.attempts[-1:]:
        if attempt.exposed:
            yield f"The job is not protected: {attempt.exposed}. Run 3 or more workers under the defaults."
        elif found.blind:
            yield f"Attempt {found.blind.number} was not protected. Test the model, or go back to before it."
    for entry in found.latest("refused", "lost", *_PRESSING):
        if entry.error not in ("WorkerNamedError", "LieError"):  # That repeats the verdict.
            yield entry.message
    if found.latest("gap", "log_failed"):
        yield "Make room for the audit log: for a while it could not be written."
    if found.history.verification.status == "crashed" and not found.latest("lost", "refused"):
        yield "The job stopped without closing its log, as in a crash or a kill. Find out why."
    for entry in found.latest(*_WORTH_A_LOOK):
        yield entry.message
