"""The first screen: was the run attacked, by whom, since when, and was the model hurt."""

from dataclasses import dataclass, replace
from typing import Literal

from gradward._base.events import Verdict
from gradward._base.text import plural
from gradward._evidence.report.findings import Findings
from gradward._evidence.report.incidents import Incident
from gradward._evidence.report.segments import LoggedEvent
from gradward._evidence.report.values import (
    FOREVER,
    capitalized,
    fit_names,
    format_number,
    name_workers,
    text,
)

Tone = Literal["good", "unsure", "bad", "plain"]

# Events that point to an intruder or a bad worker without naming one, and those that doubt the majority.
_SIGNS = (
    "honeypot",
    "attestation_failed",
    "shared_certificate",
    "evicted",
    "group_named",
    "lie",
    "regrouped",
    "bad_group",
)
_DOUBTS = ("too_many_suspects", "diverged", "replicas_differ", "long_suspect", "split_vote", "auditor_wrong")
_FREE_RIDES = ("idle", "copying")  # A healthy job can do these too, so the guard names nobody.


@dataclass(frozen=True)
class Answer:
    """The answer to one of the report's four questions. `tone` picks its colour."""

    short: str
    detail: str = ""
    tone: Tone = "plain"


def qualified(answer: Answer, found: Findings) -> Answer:
    """Tone down a reassuring answer if the log is unauthenticated or does not cover every step."""
    if answer.tone != "good":
        return answer
    if not found.history.verification.authenticated and not found.altered:
        return Answer(answer.short, f"But the log is unauthenticated, and could be forged. {answer.detail}")
    return answer if found.is_proven and not found.blind_spots else replace(answer, tone="plain")


def attacked(found: Findings) -> Answer:
    if unpardoned := found.unpardoned:
        count = len({incident.who for incident in unpardoned})
        n = max(incident.segment.attempt.n for incident in unpardoned)
        when = " in an earlier attempt" * all(incident.fate == "earlier" for incident in unpardoned)
        detail = (
            f"{count:,} of {max(n, count):,} workers {'was' if count == 1 else 'were'} named{when}. "
            "A faulty GPU, bad data and an intruder can look alike."
        )
        return Answer("A fault or an attack", detail, "bad")
    if reason := _why_unknown(found):
        return Answer("Cannot tell", f"{reason} {text(_doubt(found), 120)}".strip(), "unsure")
    if doubt := _doubt(found):
        return Answer("Possibly", doubt, "unsure")
    if found.incidents:
        who = name_workers(incident.who for incident in found.incidents)
        return Answer(
            "Named, then pardoned", f"An operator, or the job's own code, pardoned {who}.", "unsure"
        )
    limit = "A bias below the noise, or poison in most workers' data, would not show."
    settings = {attempt.iid for attempt in found.history.attempts}
    if False in settings:
        limit = "The workers' data differ, so only a large fault or attack would be named."
    elif found.history.attempts[-1].gossips:
        limit = "Under gossip, one rank's log covers only that rank and its neighbours."
    elif None in settings:
        limit += " Without iid=True, a worker that merely differs may stay in, unreported for some 50 steps."
    elif found.ever("rare_parameters"):  # In older logs.
        limit = "Some workers train parts of their own, and only a large fault or attack would name those."
    begins = next(iter(found.lineage)).begins
    span = plural(found.steps, "step") + f", from step {begins:,} on" * (begins > 0)
    span += " so far" * (found.history.verification.status == "running")
    return Answer("No sign of it", f"Nobody was named in {span}. {limit}", "good")


def _why_unknown(found: Findings) -> str:
    if found.unreadable:
        return "The audit log does not verify, and this page shows only the part that does."
    if found.blind_spots:
        return found.blind_spots[0].reason
    return "" if found.steps or found.outvoted else "No step has been recorded."


def _doubt(found: Findings) -> str:
    if found.altered:
        return "No worker was named, but an audit log was altered or damaged."
    if found.disputed:
        return "A verdict stands in only a minority of the logs, so it is not believed."
    if signs := found.ever(*_SIGNS):
        return text(signs[0].message, 200)
    if found.differing and found.differing == found.suspects:
        who = name_workers(each.who for each in found.suspects)
        return (
            f"The gradients of {who} differ steadily from the others'. With iid=True that is evidence of a "
            "fault or of poison, and with iid=False it is expected."
        )
    if found.suspects:
        who = name_workers(each.who for each in found.suspects)
        return f"There is too little evidence to name {who}. It may be a fault, bad data or an attack."
    if found.outvoted:
        return "Too many gradients were bad at once to tell whose fault it was, and a step was refused."
    doubts = found.ever("differs", *_DOUBTS, *_FREE_RIDES)  # The first may be of a masked group.
    return text(doubts[0].message, 200) if doubts else ""


def by_whom(found: Findings) -> Answer:
    if unpardoned := found.unpardoned:
        places = fit_names(filter(None, (device_of(incident.verdict) for incident in unpardoned)))
        whose = f"{name_workers([unpardoned[0].who])}: " * (len(unpardoned) > 1)
        reason = capitalized(whose + text(unpardoned[0].verdict.reason, 150))
        who = capitalized(name_workers((incident.who for incident in unpardoned), 22))
        return Answer(who, f"On {places}. " * bool(places) + f"{reason}.", "bad")
    if found.suspects:
        return Answer(
            "Nobody is named", f"Suspect: {name_workers(each.who for each in found.suspects)}.", "unsure"
        )
    return Answer("Not known" if _why_unknown(found) or found.outvoted else "Nobody is named")


def since_when(found: Findings) -> Answer:
    if incidents := found.open or found.unpardoned:
        first = min(incidents, key=lambda each: (each.verdict.since, each.verdict.step))
        since, named = first.verdict.since, first.verdict.step
        detail = (
            f"{capitalized(name_workers([first.who]))} became suspect then, and was named at step {named:,}."
        )
        return Answer(
            f"Step {since:,}",
            detail + " A quiet fault or attack may have begun earlier." * (since > 0),
            "bad",
        )
    if found.suspects:
        detail = "The suspicion began then."
        if found.differing:
            detail += " A worker that differs may have done so from the start."
        return Answer(f"Step {found.suspects[0].since:,}", detail, "unsure")
    if found.outvoted:
        return Answer(f"Step {found.outvoted[0].step:,}", "That step was refused.", "unsure")
    return Answer("Not known" if _why_unknown(found) else "Does not apply")


def hurt(found: Findings) -> Answer:
    calm = "No alarm on the loss or the metric." if found.observed else "No loss or metric was watched."
    return _seen_harm(found) or _possible_harm(found, calm) or _no_harm(found, calm)


def _seen_harm(found: Findings) -> Answer | None:
    if found.broken_loss:
        return Answer("Yes", "The latest loss is not finite.", "bad")
    if failures := found.failures:
        return Answer("Yes", text(failures[0].message, 220), "bad")
    if found.outvoted and found.outvoted[-1].step >= found.history.segments[-1].ends:
        detail = "The last step had too many bad gradients. If the weights are not finite, that is why."
        return Answer("Possibly", detail, "unsure")
    since = min((incident.verdict.since for incident in found.open), default=FOREVER)
    if alarms := [alarm for alarm in found.alarms if alarm.step >= since]:
        return Answer("Probably", _alarms(alarms), "bad")
    if exposed := [incident for incident in found.open if incident.exposed]:
        return Answer("Probably", f"{_counted(exposed)} in full: {exposed[0].exposed}.", "bad")
    if found.blown_up and not found.alarms:
        first, last = map(format_number, found.blown_up)
        return Answer("Possibly", f"The loss began at {first} and ended at {last}.", "unsure")
    return Answer("Possibly", _alarms(found.alarms), "unsure") if found.alarms else None


def _possible_harm(found: Findings, calm: str) -> Answer | None:
    in_the_model = [incident for incident in found.incidents if incident.fate == "open"]
    if found.unreadable:
        return Answer("Cannot tell", "The record is not whole.", "unsure")
    if pardoned := [incident for incident in in_the_model if incident.exposed]:
        detail = f"{_counted(pardoned)} in full, before the pardon. {calm}"
    elif suspects := [suspect for suspect in found.suspects if suspect.exposed]:
        detail = (
            f"While suspect, {name_workers([suspects[0].who])} counted in full: {suspects[0].exposed}. {calm}"
        )
    elif counted := [incident for incident in in_the_model if incident.counted]:
        detail = (
            f"{_counted(counted)}, with a pull that rule {counted[0].segment.attempt.rule} bounds. {calm}"
        )
    elif found.differing:
        who = capitalized(name_workers((suspect.who for suspect in found.differing), 20))
        detail = f"{who} differed from the others, and stayed in with a bounded weight. {calm}"
    else:
        return _unknown_harm(found, calm)
    return Answer("Possibly", detail, "unsure")


def _unknown_harm(found: Findings, calm: str) -> Answer | None:
    if found.blind:
        detail = f"A bad gradient would have counted in full: {found.blind.exposed}."
    elif any(spot.hides_harm for spot in found.blind_spots):
        detail = "Some steps were not checked, or are not in the log."
    elif found.observed and (last := found.watched_until) is not None:
        detail = f"The loss and the metric were given too rarely to judge, last at step {last:,}."
    elif any(incident.carried for incident in found.open):
        detail = f"The suspect steps are in another run's log. {calm}"
    elif any(incident.fate == "earlier" for incident in found.unpardoned):
        detail = "The latest attempt has a new guard. If it took over the old model, it took any harm too."
    else:
        return None
    return Answer("Cannot tell", detail, "unsure")


def _no_harm(found: Findings, calm: str) -> Answer:
    tone: Tone = "good" if found.observed else "plain"
    if found.open:
        detail = "From its first suspect step, no named worker's gradient counted."
        return Answer("No sign of it", f"{detail} {calm}", tone)
    if undone := [each.rollback for each in found.incidents if each.fate == "rolled_back" and each.rollback]:
        detail = f"The model was rolled back to step {undone[-1].to_step:,}, from before the suspicion."
        if all(rollback.complete for rollback in undone):
            return Answer("Undone", f"{detail} {calm}", tone)
        return Answer("Perhaps undone", f"{detail} No older snapshot was kept.", "unsure")
    if found.unpardoned:
        return Answer("Undone", f"The job was resumed from before the first suspect step. {calm}", tone)
    return Answer("No sign of it", calm, "good") if found.observed else Answer("Not watched", calm)


def _alarms(alarms: list[LoggedEvent]) -> str:
    return text(alarms[0].message, 170) + f" {plural(len(alarms) - 1, 'more alarm')} followed." * (
        len(alarms) > 1
    )


def device_of(verdict: Verdict) -> str:
    return "" if verdict.host is None else f"{text(verdict.host, 40)} ({text(verdict.device or '', 16)})"


def _counted(incidents: list[Incident]) -> str:
    most = max(incident.counted for incident in incidents)
    who = name_workers((incident.who for incident in incidents), 20)
    return f"Once suspect, {who} still counted in {'up to ' * (len(incidents) > 1)}{plural(most, 'step')}"
