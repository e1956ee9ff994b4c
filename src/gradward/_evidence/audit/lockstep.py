"""Comparing the shared records of one attempt across its logs, a record at a time."""

import json
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

from gradward._evidence.audit import lines
from gradward._evidence.audit.attempts import Attempt, Checked

_Voter = TypeVar("_Voter")
_NEVER = 10**19
_MOST_KINDS = 8
# Ranks move in step. One that stops for an exception may have missed the last step, but not two.
_SLACK = 1


def vote(claims: Mapping[_Voter, Hashable]) -> tuple[list[_Voter], list[_Voter]]:
    """Those who agree with more than half of all, and the rest."""
    claim, count = Counter(claims.values()).most_common(1)[0]
    winners = [voter for voter, own in claims.items() if own == claim and 2 * count > len(claims)]
    return winners, [voter for voter in claims if voter not in winners]


def overrule(log: Checked, record: int, what: str, winners: Sequence[str], others: Sequence[str]) -> None:
    log.outvoted |= bool(winners)
    if winners:
        log.fault(record, "outvoted", f"{what} {' and '.join(winners)}, which outvote it.")
    else:
        rivals = " and ".join(name for name in others if name != log.name)
        log.fault(record, "disagreement", f"{what} {rivals}. There is no majority to say which is right.")


class _Cursor:
    """At a log's next shared record: the `number`th of the attempt, and record `seq` of the log."""

    def __init__(self, log: Checked, attempt: Attempt) -> None:
        self.log, self.attempt = log, attempt
        self.lacks = Counter[str]()
        self.steps_past_end = 0
        self._records = _shared(log, attempt)
        self.advance()

    def advance(self) -> None:
        self.number, self.seq, self.content = next(self._records, (_NEVER, self.attempt.until - 1, b""))

    def miss(self, number: int, kind: str) -> None:
        self.lacks[kind if kind in self.lacks or len(self.lacks) < _MOST_KINDS else "other"] += 1
        if kind == "step" and self.has_ended(number):
            self.steps_past_end += 1

    def has_ended(self, number: int) -> bool:
        return self.attempt.closed and number >= self.attempt.shared + self.attempt.excused


def _shared(log: Checked, attempt: Attempt) -> Iterator[tuple[int, int, bytes]]:
    for offset, line in log.parts.lines(attempt.offset):
        if offset >= attempt.end:
            return
        if (match := lines.PREFIX.match(line)) and match[2] != b"null":
            yield int(match[2]), int(match[1]), line[match.end() : -lines.SEAL]


def compare(token: str, logs: Sequence[Checked], running: bool) -> None:
    cursors = [_Cursor(log, log.attempts[token]) for log in logs]
    while len(cursors) > 1 and (number := min([cursor.number for cursor in cursors])) != _NEVER:
        present = [cursor for cursor in cursors if cursor.number == number]
        if len(present) < len(cursors) or len({cursor.content for cursor in present}) > 1:
            cursors = _settle(cursors, present, number)
        for cursor in present:
            cursor.advance()
    for cursor in cursors:
        if cursor.lacks and not cursor.log.broken and (cursor.attempt.closed or not running):
            kinds = ", ".join(f"{count} {kind}" for kind, count in cursor.lacks.items())
            cursor.log.note(f"in the attempt {token} it lacks records that other logs have: {kinds}.")


def _settle(cursors: list[_Cursor], present: list[_Cursor], number: int) -> list[_Cursor]:
    """Returns the logs that are still believed."""
    absent = [cursor for cursor in cursors if cursor not in present]
    for cursor in absent:
        cursor.miss(number, lines.kind_of(present[0].content))
    claims: dict[_Cursor, str | None] = dict.fromkeys(present, "")
    if len({cursor.content for cursor in present}) > 1:
        claims = {cursor: _meaning(cursor.content) for cursor in present}
    if any(cursor.steps_past_end > _SLACK for cursor in absent):
        claims |= {cursor: None for cursor in absent if cursor.has_ended(number)}
    winners, losers = vote(claims)
    for cursor in losers:
        if claims[cursor] is None:
            what = "it was closed here, but the attempt goes on in"
        elif all(claims[other] is None for other in claims if other is not cursor):
            what = "it goes on here, but the attempt had ended in"
        else:
            what = "this record differs from the one in"
        names = [[one.log.name for one in group] for group in (winners, losers)]
        overrule(cursor.log, cursor.seq, what, *names)
    return [cursor for cursor in cursors if cursor not in losers]


def _meaning(content: bytes) -> str:
    """The same keys in another order are the same record."""
    try:
        return json.dumps(json.loads(b"{%b}" % content), sort_keys=True)
    except (ValueError, RecursionError):  # The file has changed since its chain was checked.
        return repr(content)
