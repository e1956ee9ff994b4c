"""The steps that detection did not see, or that the log does not show. Of those the report cannot tell."""

from collections.abc import Iterator
from typing import NamedTuple

from gradward._base.text import plural
from gradward._evidence.report.history import History
from gradward._evidence.report.incidents import Lineage
from gradward._evidence.report.segments import Segment
from gradward._evidence.report.values import text

# Events that say so themselves. After the first group, a bad gradient could also have counted in full.
_UNPROTECTED = ("bypassed", "uncovered", "no_optimizer", "backward_collective", "no_majority", "few_groups")
_UNCHECKED = ("few_present", "short_step", "unequal_data", "replay_failed")


class BlindSpot(NamedTuple):
    """A reason why the report cannot speak for some steps."""

    reason: str
    hides_harm: bool = True  # False if the updates stayed bounded, and the loss is on record.


def blind_spots(history: History, lineage: Lineage) -> list[BlindSpot]:
    """The most telling first."""
    reasons = [*_unjudged(history), *_unrecorded(history, lineage)]
    latest = {entry.kind: entry for _, entry in history.entries(*_UNPROTECTED, *_UNCHECKED)}
    return [
        *map(BlindSpot, reasons),
        *(BlindSpot(text(latest[kind].message, 260)) for kind in _UNPROTECTED if kind in latest),
        *(BlindSpot(text(latest[kind].message, 260), False) for kind in _UNCHECKED if kind in latest),
    ]


def _unjudged(history: History) -> Iterator[str]:
    for attempt in reversed(history.attempts):
        when = f" in attempt {attempt.number}" * (len(history.attempts) > 1)
        steps = [each.steps for each in history.segments if each.attempt is attempt]
        unjudged = [each for each in steps if each.unjudged]
        if attempt.blind and (attempt.mode == "off" or unjudged or any(each.count for each in steps)):
            yield f"Nobody could be named{when}: {attempt.exposed}."
        elif unjudged and attempt.compares != "votes":  # A vote needs no third group.
            yield (
                f"Detection could not run on {sum(each.unjudged for each in steps):,} of "
                f"{plural(sum(each.count for each in steps), 'step')}{when}, first at step "
                f"{unjudged[0].first_unjudged:,}: there were fewer than 3 {attempt.compares} to compare."
            )
    stats = [each.steps for each in history.segments]
    if 0 < sum(each.count for each in stats) == sum(each.skipped for each in stats):
        yield "Every step was skipped for its loss scale, so no gradient was judged."


def _unrecorded(history: History, lineage: Lineage) -> Iterator[str]:
    logs, segments = history.verification.logs, history.segments
    partial = [log for log in logs if not log.whole]
    if (partial and 2 * len(partial) >= len(logs)) or any(segment.holes for segment in segments):
        cause = (
            "older files of the log were rotated away, or it was cut"
            if any(log.missing for log in partial)
            else "the log could not be written, as on a full disk, or cannot all be read here"
        )
        yield f"Some records are missing, and may have held a verdict: {cause}."
    if thin := [attempt for attempt in history.attempts if 2 * attempt.logs <= attempt.writers]:
        stepped = {segment.attempt for segment in segments if segment.steps.count}
        for attempt in [attempt for attempt in thin if attempt in stepped][:1]:
            yield (
                f"Only {attempt.logs} of the {attempt.writers} ranks' logs can be used, and any one rank "
                "could hide a verdict."
            )
    for segment in segments:
        if segment.steps.count and _may_have_gone_on(segment, history, lineage):
            when = f" of attempt {segment.attempt.number}" * (len(history.attempts) > 1)
            yield (
                f"The log{when} stops after step {segment.steps.last:,} without an end record. If the disk "
                "was full, or this is a copy, later steps and their verdicts are not in it."
            )


def _may_have_gone_on(segment: Segment, history: History, lineage: Lineage) -> bool:
    """A kill loses no record. Once the job has resumed from within the log, what came later is discarded."""
    order = history.segments.index
    later = history.segments[order(segment) + 1 :]
    if segment.attempt.closed or any(each.attempt is segment.attempt for each in later[:1]):
        return False
    if not later:
        return all(log.status != "running" for log in history.verification.logs)
    if segment in lineage:
        return lineage[segment] > segment.ends
    resumed = any(each.parent is segment and each.begins <= segment.ends for each in later)
    return not resumed and order(segment) < order(next(iter(lineage)))
