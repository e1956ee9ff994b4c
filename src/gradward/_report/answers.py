"""The first screen: was the run attacked, by whom, since when, and was the model hurt."""

from dataclasses import dataclass
from typing import Literal

from gradward._events import Verdict
from gradward._report.findings import Findings
from gradward._report.incidents import Incident
from gradward._report.values import listed, plural, sentence, spell, text

Tone = Literal["good", "unsure", "bad", "plain"]


@dataclass(frozen=True)
class Answer:
    short: str
    detail: str = ""
    tone: Tone = "plain"


def attacked(found: Findings) -> Answer:
    if standing := found.standing:
        count = len({(incident.seat, incident.seat or incident.verdict.worker) for incident in standing})
        n = max(incident.stretch.attempt.n for incident in standing)
        when = " in an earlier attempt" * all(incident.fate == "earlier" for incident in standing)
        detail = (
            f"{count:,} of {max(n, count):,} workers {'was' if count == 1 else 'were'} named{when}. "
            "The evidence cannot tell malice from a fault."
        )
        return Answer("Yes", detail, "bad")
    if doubt := _blind(found):
        return Answer("Cannot tell", doubt, "unsure")
    if doubt := _doubt(found):
        return Answer("Possibly", doubt, "unsure")
    if found.incidents:
        who = spell(incident.verdict.worker for incident in found.incidents)
        return Answer("Named, then pardoned", f"The job's own code pardoned {who}.", "unsure")
    unequal = found.latest("unequal_data") or not found.history.attempts[-1].iid
    limit = (
        "The workers' data differ, so only a loud attack would be named."
        if unequal
        else "A bias below the noise, or poison in most workers' data, would not show."
    )
    return Answer("No sign of it", f"Nobody was named in {plural(found.steps, 'step')}. {limit}", "good")


def _blind(found: Findings) -> str:
    if found.unreadable:
        return "The audit log does not verify, and this page shows only the part that does."
    last = found.history.attempts[-1]
    if last.mode == "off" or last.n < 3:
        return f"Nobody could be named: {last.exposed}."
    return "" if found.steps else "No step has been recorded."


def _doubt(found: Findings) -> str:
    if found.altered:
        return "No worker was named, but an audit log was altered or damaged."
    if found.disputed:
        return "A verdict stands in only a minority of the logs, so it is not believed."
    if found.suspects:
        return f"Nobody is named, but {spell(found.suspects)} stayed suspect up to the last step."
    if doubts := found.latest("too_many_suspects", "diverged", "replicas_differ", "long_suspect", "bypassed"):
        return text(doubts[0].message, 200)
    if any(stretch.holes for stretch in found.history.stretches) or found.history.entries("gap"):
        return "No verdict is on record, but some records were lost."
    return ""


def by_whom(found: Findings) -> Answer:
    if standing := found.standing:
        who = sentence(spell((incident.verdict.worker for incident in standing), 22))
        places = listed(filter(None, (place(incident.verdict) for incident in standing)))
        first = standing[0].verdict
        reason = (
            sentence(first.reason)
            if len(standing) == 1
            else f"{sentence(spell([first.worker]))}: {first.reason}"
        )
        return Answer(who, f"{f'On {places}. ' if places else ''}{text(reason, 150)}.", "bad")
    if found.suspects:
        return Answer(
            "Nobody is named", f"Suspect, on too little evidence: {spell(found.suspects)}.", "unsure"
        )
    return Answer("Not known" if _blind(found) else "Nobody is named")


def since_when(found: Findings) -> Answer:
    if incidents := found.open or found.standing:
        first = min((incident.verdict for incident in incidents), key=lambda each: (each.since, each.step))
        detail = (
            f"{sentence(spell([first.worker]))} became suspect then, and was named at step {first.step:,}."
        )
        return Answer(
            f"Step {first.since:,}",
            detail + " A quiet attack may have begun earlier." * (first.since > 0),
            "bad",
        )
    if found.suspects:
        return Answer(
            f"Step {min(found.suspects.values()):,}", "The suspicion has lasted since then.", "unsure"
        )
    return Answer("Not known" if _blind(found) else "Does not apply")


def hurt(found: Findings) -> Answer:
    if found.broken_loss:
        return Answer("Yes", "The latest loss is not finite.", "bad")
    if found.alarms:
        more = f" {plural(len(found.alarms) - 1, 'more alarm')} followed." * (len(found.alarms) > 1)
        short = "Probably" if found.open else "Possibly"
        return Answer(short, text(found.alarms[0].message, 170) + more, "bad" if found.open else "unsure")
    if found.unreadable:
        return Answer("Cannot tell", "The record is not whole.", "unsure")
    calm = "No alarm on the loss or the metric." if found.observed else "No loss or metric was watched."
    if exposed := [incident for incident in found.open if incident.exposed]:
        return Answer("Probably", f"{_counted(exposed)} in full: {exposed[0].exposed}. {calm}", "bad")
    if counted := [incident for incident in found.open if incident.counted]:
        rule = counted[0].stretch.attempt.rule
        return Answer(
            "Possibly", f"{_counted(counted)}, with a pull that rule {rule} bounds. {calm}", "unsure"
        )
    if any(incident.carried for incident in found.open):
        return Answer("Cannot tell", f"The suspect steps are in another run's log. {calm}", "unsure")
    if any(incident.fate == "earlier" for incident in found.incidents):
        detail = "The latest attempt has a new guard. If it took over the old model, it took any harm too."
        return Answer("Cannot tell", detail, "unsure")
    if found.open:
        return Answer(
            "No sign of it",
            f"From its first suspect step, no named worker's gradient counted. {calm}",
            "good",
        )
    if undone := [each.rollback for each in found.incidents if each.fate == "rolled_back" and each.rollback]:
        detail = f"The model was rolled back to step {undone[-1].to_step:,}, from before the suspicion."
        if all(rollback.complete for rollback in undone):
            return Answer("Undone", f"{detail} {calm}", "good")
        return Answer("Perhaps undone", f"{detail} No older snapshot was kept.", "unsure")
    if found.standing:
        return Answer("Undone", f"The job was resumed from before the first suspect step. {calm}", "good")
    return Answer("No sign of it", calm, "good") if found.observed else Answer("Not watched", calm)


def place(verdict: Verdict) -> str:
    return "" if verdict.host is None else f"{text(verdict.host, 40)} ({text(verdict.device or '', 16)})"


def _counted(incidents: list[Incident]) -> str:
    most = max(incident.counted for incident in incidents)
    who = spell((incident.verdict.worker for incident in incidents), 20)
    return f"Once suspect, {who} still counted in {'up to ' * (len(incidents) > 1)}{plural(most, 'step')}"
