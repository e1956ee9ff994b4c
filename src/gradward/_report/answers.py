"""The first screen: was the run attacked, by whom, since when, and was the model hurt."""

from dataclasses import dataclass
from typing import Literal

from gradward._events import Verdict
from gradward._report.findings import Findings
from gradward._report.incidents import Incident
from gradward._report.stretch import Entry
from gradward._report.values import FOREVER, listed, sentence, spell, text
from gradward._text import plural

Tone = Literal["good", "unsure", "bad", "plain"]


@dataclass(frozen=True)
class Answer:
    short: str
    detail: str = ""
    tone: Tone = "plain"


def attacked(found: Findings) -> Answer:
    if standing := found.standing:
        count = len({incident.who for incident in standing})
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
        who = spell(incident.who for incident in found.incidents)
        return Answer(
            "Named, then pardoned", f"An operator, or the job's own code, pardoned {who}.", "unsure"
        )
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
    if blind := found.blind:
        when = f" in attempt {blind.number}" * (len(found.history.attempts) > 1)
        return f"Nobody could be named{when}: {blind.exposed}."
    return "" if found.steps or found.outvoted else "No step has been recorded."


def _doubt(found: Findings) -> str:
    if found.altered:
        return "No worker was named, but an audit log was altered or damaged."
    if found.disputed:
        return "A verdict stands in only a minority of the logs, so it is not believed."
    if signs := found.latest(
        "honeypot", "attestation_failed", "shared_certificate", "evicted", "group_named"
    ):
        return text(signs[0].message, 200)
    if found.suspects:
        return f"There is too little evidence to name {spell(each.who for each in found.suspects)}."
    if found.outvoted:
        return "Too many gradients were bad at once to tell whose fault it was, and a step was refused."
    if doubts := found.latest("too_many_suspects", "diverged", "replicas_differ", "long_suspect", "bypassed"):
        return text(doubts[0].message, 200)
    if any(stretch.holes for stretch in found.history.stretches):
        return "Some records were lost while the log could not be written."
    return ""


def by_whom(found: Findings) -> Answer:
    if standing := found.standing:
        places = listed(filter(None, (place(incident.verdict) for incident in standing)))
        whose = f"{spell([standing[0].who])}: " * (len(standing) > 1)
        reason = sentence(whose + text(standing[0].verdict.reason, 150))
        who = sentence(spell((incident.who for incident in standing), 22))
        return Answer(who, f"On {places}. " * bool(places) + f"{reason}.", "bad")
    if found.suspects:
        return Answer("Nobody is named", f"Suspect: {spell(each.who for each in found.suspects)}.", "unsure")
    return Answer("Not known" if _blind(found) or found.outvoted else "Nobody is named")


def since_when(found: Findings) -> Answer:
    if incidents := found.open or found.standing:
        first = min(incidents, key=lambda each: (each.verdict.since, each.verdict.step))
        since, named = first.verdict.since, first.verdict.step
        detail = f"{sentence(spell([first.who]))} became suspect then, and was named at step {named:,}."
        return Answer(
            f"Step {since:,}", detail + " A quiet attack may have begun earlier." * (since > 0), "bad"
        )
    if found.suspects:
        return Answer(f"Step {found.suspects[0].since:,}", "The suspicion began then.", "unsure")
    if found.outvoted:
        return Answer(f"Step {found.outvoted[0].step:,}", "That step was refused.", "unsure")
    return Answer("Not known" if _blind(found) else "Does not apply")


def hurt(found: Findings) -> Answer:
    calm = "No alarm on the loss or the metric." if found.observed else "No loss or metric was watched."
    return _seen_harm(found) or _possible_harm(found, calm) or _no_harm(found, calm)


def _seen_harm(found: Findings) -> Answer | None:
    if found.broken_loss:
        return Answer("Yes", "The latest loss is not finite.", "bad")
    if found.outvoted and found.outvoted[-1].step >= found.history.stretches[-1].ends:
        detail = "The last step had too many bad gradients. If the weights are not finite, that is why."
        return Answer("Possibly", detail, "unsure")
    since = min((incident.verdict.since for incident in found.open), default=FOREVER)
    if alarms := [alarm for alarm in found.alarms if alarm.step >= since]:
        return Answer("Probably", _alarms(alarms), "bad")
    if exposed := [incident for incident in found.open if incident.exposed]:
        return Answer("Probably", f"{_counted(exposed)} in full: {exposed[0].exposed}.", "bad")
    return Answer("Possibly", _alarms(found.alarms), "unsure") if found.alarms else None


def _possible_harm(found: Findings, calm: str) -> Answer | None:
    in_the_model = [incident for incident in found.incidents if incident.fate == "open"]
    if found.unreadable:
        return Answer("Cannot tell", "The record is not whole.", "unsure")
    if pardoned := [incident for incident in in_the_model if incident.exposed]:
        detail = f"{_counted(pardoned)} in full, before the pardon. {calm}"
    elif suspects := [suspect for suspect in found.suspects if suspect.exposed]:
        detail = f"While suspect, {spell([suspects[0].who])} counted in full: {suspects[0].exposed}. {calm}"
    elif counted := [incident for incident in in_the_model if incident.counted]:
        detail = (
            f"{_counted(counted)}, with a pull that rule {counted[0].stretch.attempt.rule} bounds. {calm}"
        )
    else:
        return _unknown_harm(found, calm)
    return Answer("Possibly", detail, "unsure")


def _unknown_harm(found: Findings, calm: str) -> Answer | None:
    if found.blind:
        detail = f"A bad gradient would have counted in full: {found.blind.exposed}."
    elif any(incident.carried for incident in found.open):
        detail = f"The suspect steps are in another run's log. {calm}"
    elif any(incident.fate == "earlier" for incident in found.standing):
        detail = "The latest attempt has a new guard. If it took over the old model, it took any harm too."
    else:
        return None
    return Answer("Cannot tell", detail, "unsure")


def _no_harm(found: Findings, calm: str) -> Answer:
    if found.open:
        detail = "From its first suspect step, no named worker's gradient counted."
        return Answer("No sign of it", f"{detail} {calm}", "good")
    if undone := [each.rollback for each in found.incidents if each.fate == "rolled_back" and each.rollback]:
        detail = f"The model was rolled back to step {undone[-1].to_step:,}, from before the suspicion."
        if all(rollback.complete for rollback in undone):
            return Answer("Undone", f"{detail} {calm}", "good")
        return Answer("Perhaps undone", f"{detail} No older snapshot was kept.", "unsure")
    if found.standing:
        return Answer("Undone", f"The job was resumed from before the first suspect step. {calm}", "good")
    return Answer("No sign of it", calm, "good") if found.observed else Answer("Not watched", calm)


def _alarms(alarms: list[Entry]) -> str:
    return text(alarms[0].message, 170) + f" {plural(len(alarms) - 1, 'more alarm')} followed." * (
        len(alarms) > 1
    )


def place(verdict: Verdict) -> str:
    return "" if verdict.host is None else f"{text(verdict.host, 40)} ({text(verdict.device or '', 16)})"


def _counted(incidents: list[Incident]) -> str:
    most = max(incident.counted for incident in incidents)
    who = spell((incident.who for incident in incidents), 20)
    return f"Once suspect, {who} still counted in {'up to ' * (len(incidents) > 1)}{plural(most, 'step')}"
