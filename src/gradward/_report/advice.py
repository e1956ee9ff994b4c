"""What to do now, the most pressing first."""

import os
from collections.abc import Iterator

from gradward._report.answers import place
from gradward._report.findings import Findings
from gradward._report.incidents import clean_checkpoint
from gradward._report.values import listed, plural, sentence, spell, text

# Their own messages say what to do.
_PRESSING = (
    "tolerance_spent",
    "too_many_suspects",
    "replicas_differ",
    "bypassed",
    "uncovered",
    "no_optimizer",
)
_WORTH_A_LOOK = ("identical", "copying", "unequal_data", "long_suspect", "few_losses", "closed")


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
    if not found.history.stretches:
        return
    last = found.history.stretches[-1]
    if standing := found.standing:
        here = [each for each in standing if each.worker_in(last) is not None and each.fate != "earlier"]
        verdicts = [incident.verdict for incident in here or standing]
        places = listed(filter(None, map(place, verdicts)), 40)
        who = spell(verdict.worker for verdict in verdicts) + f" on {places}" * bool(places)
        yield (
            f"Take {who} out of service, and inspect the machine and its data."
            if here
            else f"Inspect {who} before any further use."
        )
    if found.suspects:
        yield f"Check the data and the hardware of {spell(found.suspects)}."


def _model(found: Findings) -> Iterator[str]:
    if found.open:
        since = min(incident.verdict.since for incident in found.open)
        needed = found.alarms or found.broken_loss or any(each.counted or each.carried for each in found.open)
        way_back = _way_back(found, since)
        if needed:
            yield way_back
        elif since:
            yield f"The model can stay, unless you fear an earlier, quiet attack. If so: {way_back}"
        else:
            yield "The model can stay: no named worker ever had a part in it."
    elif found.alarms:
        step = found.alarms[0].step
        yield f"Nobody is named for the alarm at step {step:,}. Check the data and the learning rate there."
    if rollbacks := [
        each.rollback for each in found.incidents if each.rollback and not each.rollback.complete
    ]:
        yield f"Test the model for a backdoor from before step {rollbacks[-1].to_step:,}."


def _way_back(found: Findings, since: int) -> str:
    if (checkpoint := clean_checkpoint(found.history, found.lineage, since)) is None:
        if not since:
            return "Train again from the start, without the named workers."
        return f"Resume from a checkpoint of step {since:,} or before. The guard was told of none."
    named = {incident.verdict.worker for incident in found.open}
    return (
        f"Resume from {text(checkpoint.path, 160)}, saved at step {checkpoint.step:,}, "
        f"{plural(since - checkpoint.step, 'step')} before the suspicion."
        + " It is not on this machine." * (not os.path.exists(checkpoint.path))
        + " A named worker saved it, so check it first." * bool(named.intersection(checkpoint.workers))
    )


def _job(found: Findings) -> Iterator[str]:
    for attempt in found.history.attempts[-1:]:
        if attempt.exposed:
            yield f"The job is not protected: {attempt.exposed}. Run 3 or more workers under the defaults."
    for entry in found.latest("refused", "lost", *_PRESSING):
        yield text(entry.message, 240)
    if found.latest("gap", "log_failed"):
        yield "Make room for the audit log: for a while it could not be written."
    if found.history.verification.status == "crashed" and not found.latest("lost", "refused"):
        yield "The job stopped without closing its log, as in a crash or a kill. Find out why."
    for entry in found.latest(*_WORTH_A_LOOK):
        yield sentence(text(entry.message, 360))
