"""Compares the logs of one job, attempt by attempt and record by record. A majority outvotes the rest."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

from gradward._evidence.audit import lines
from gradward._evidence.audit.attempts import Attempt, CheckedLog
from gradward._evidence.audit.lines import MOST_WRITERS, WriterIdentity
from gradward._evidence.audit.results import Problem, problem

_Voter = TypeVar("_Voter")
_NEVER = 10**19
_MOST_KINDS = 8
# Ranks move in step. One that stops for an exception may have missed the last step, but not two.
_SLACK = 1


def compare_logs(logs: Mapping[str, CheckedLog], running: bool) -> dict[str, list[CheckedLog]]:
    """Marks the logs that disagree. Returns, for each attempt, the logs that agree on how it began."""
    holders = defaultdict(list)
    for log in logs.values():
        for token in log.attempts:
            holders[token].append(log)
    agreeing = {token: _agree_on_start(token, group) for token, group in holders.items()}
    for token, group in agreeing.items():
        if 1 < len(group) <= MOST_WRITERS:
            _compare_records(token, group, running)
    _compare_order([log for log in logs.values() if len(log.attempts) > 1])
    return agreeing


def _agree_on_start(token: str, group: list[CheckedLog]) -> list[CheckedLog]:
    starts = {log.name: log.attempts[token] for log in group}
    winners, losers = _vote({name: (one.writers, one.setup) for name, one in starts.items()})
    agreeing = []
    for log in group:
        attempt = starts[log.name]
        if log.name in losers:
            what = "the writers, keys or settings of this attempt differ from those in"
            _mark_disagreement(log, attempt.first, what, winners[:MOST_WRITERS], losers[:MOST_WRITERS])
        elif WriterIdentity(log.name, attempt.key) not in attempt.writers:
            log.outvoted |= 2 * (len(winners) - 1) > len(group)
            log.fault(attempt.first, "key", "its key is not the one that the writers recorded for it.")
        else:
            agreeing.append(log)
    return agreeing


def _compare_order(logs: list[CheckedLog]) -> None:
    conflicts = defaultdict(list)
    for one, other in itertools.permutations(logs, 2):
        theirs = (token for token in other.attempts if token in one.attempts)
        ours = (attempt for token, attempt in one.attempts.items() if token in other.attempts)
        if moved := [own.first for own, token in zip(ours, theirs, strict=True) if own.token != token]:
            conflicts[one.name].append((moved[0], other.name))
    for log in logs:
        names = [name for _, name in conflicts[log.name]]
        if names and all(len(conflicts[name]) <= len(names) for name in names):
            what = "its attempts are in another order than in"
            _mark_disagreement(log, min(conflicts[log.name])[0], what, names if len(names) > 1 else [], names)


def missing_logs(
    logs: Mapping[str, CheckedLog], agreeing: Mapping[str, list[CheckedLog]], allow_missing: bool
) -> tuple[list[Problem], list[str]]:
    """The writers that an attempt names, and that have no record of it."""
    if not allow_missing:
        _find_replaced(logs, agreeing)
    problems, notes = [], []
    for token, group in agreeing.items():
        if not (majority := [log for log in group if not log.outvoted]):
            continue
        for name in _absent(logs, token, majority):
            state = "has no record of it" if name in logs else "is not here"
            what = f"{majority[0].name} names it as a writer of the attempt {token}, but it {state}."
            if not _stepped(token, majority):
                # Only a step proves that every rank got as far as opening its log.
                notes.append(f"{name}: {what} That attempt has taken no step.")
            else:
                problems.append(problem(name, None, "missing", f"{what} Copy it from its host."))
    return problems, notes


def _find_replaced(logs: Mapping[str, CheckedLog], agreeing: Mapping[str, list[CheckedLog]]) -> None:
    """A log that lacks an attempt which most writers have, and instead has one that nobody else knows."""
    for token, group in agreeing.items():
        if len(group) < 2 or not _stepped(token, group):
            continue
        for log in (logs[name] for name in _absent(logs, token, group) if name in logs):
            alone = [one for one in log.attempts.values() if len(agreeing[one.token]) == 1]
            if alone:
                what = f"only this log has the attempt that starts here, and it lacks the attempt {token} of"
                _mark_disagreement(log, alone[0].first, what, [other.name for other in group], [])


def _absent(logs: Mapping[str, CheckedLog], token: str, majority: list[CheckedLog]) -> list[str]:
    """A broken log may hold the attempt past its first bad record, and an outvoted one has failed already."""
    exempt = {name for name, log in logs.items() if token in log.attempts or log.broken or log.outvoted}
    return [writer.log for writer in majority[0].attempts[token].writers if writer.log not in exempt]


def _stepped(token: str, group: list[CheckedLog]) -> bool:
    return any(log.attempts[token].stepped for log in group)


def _vote(claims: Mapping[_Voter, Hashable]) -> tuple[list[_Voter], list[_Voter]]:
    """Those who agree with more than half of all, and the rest."""
    claim, count = Counter(claims.values()).most_common(1)[0]
    winners = [voter for voter, own in claims.items() if own == claim and 2 * count > len(claims)]
    return winners, [voter for voter in claims if voter not in winners]


def _mark_disagreement(
    log: CheckedLog, record: int, what: str, winners: Sequence[str], others: Sequence[str]
) -> None:
    log.outvoted |= bool(winners)
    if winners:
        log.fault(record, "outvoted", f"{what} {' and '.join(winners)}, which outvote it.")
    else:
        conflicts = " and ".join(name for name in others if name != log.name)
        log.fault(record, "disagreement", f"{what} {conflicts}. There is no majority to say which is right.")


class _Cursor:
    """A position in one log's shared records: the `number`th of the attempt, and record `seq` of the log."""

    def __init__(self, log: CheckedLog, attempt: Attempt) -> None:
        self.log, self.attempt = log, attempt
        self.lacks = Counter[str]()
        self.steps_past_end = 0
        self._records = _shared_records(log, attempt)
        self.advance()

    def advance(self) -> None:
        self.number, self.seq, self.content = next(self._records, (_NEVER, self.attempt.until - 1, b""))

    def miss(self, number: int, kind: str) -> None:
        self.lacks[kind if kind in self.lacks or len(self.lacks) < _MOST_KINDS else "other"] += 1
        if kind == "step" and self.has_ended(number):
            self.steps_past_end += 1

    def has_ended(self, number: int) -> bool:
        return self.attempt.closed and number >= self.attempt.shared + self.attempt.declared_lost


def _shared_records(log: CheckedLog, attempt: Attempt) -> Iterator[tuple[int, int, bytes]]:
    for offset, line in log.parts.lines(attempt.offset):
        if offset >= attempt.end:
            return
        if (match := lines.PREFIX.match(line)) and match[2] != b"null":
            yield int(match[2]), int(match[1]), line[match.end() : -lines.SEAL]


def _compare_records(token: str, logs: Sequence[CheckedLog], running: bool) -> None:
    cursors = [_Cursor(log, log.attempts[token]) for log in logs]
    while len(cursors) > 1 and (number := min([cursor.number for cursor in cursors])) != _NEVER:
        present = [cursor for cursor in cursors if cursor.number == number]
        if len(present) < len(cursors) or len({cursor.content for cursor in present}) > 1:
            cursors = _vote_on_record(cursors, present, number)
        for cursor in present:
            cursor.advance()
    for cursor in cursors:
        if cursor.lacks and not cursor.log.broken and (cursor.attempt.closed or not running):
            kinds = ", ".join(f"{count} {kind}" for kind, count in cursor.lacks.items())
            cursor.log.note(f"in the attempt {token} it lacks records that other logs have: {kinds}.")


def _vote_on_record(cursors: list[_Cursor], present: list[_Cursor], number: int) -> list[_Cursor]:
    """Returns the logs that were not outvoted."""
    absent = [cursor for cursor in cursors if cursor not in present]
    for cursor in absent:
        cursor.miss(number, lines.kind_of(present[0].content))
    claims: dict[_Cursor, str | None] = dict.fromkeys(present, "")
    if len({cursor.content for cursor in present}) > 1:
        claims = {cursor: _canonical(cursor.content) for cursor in present}
    if any(cursor.steps_past_end > _SLACK for cursor in absent):
        claims |= {cursor: None for cursor in absent if cursor.has_ended(number)}
    winners, losers = _vote(claims)
    for cursor in losers:
        if claims[cursor] is None:
            what = "it was closed here, but the attempt goes on in"
        elif all(claims[other] is None for other in claims if other is not cursor):
            what = "it goes on here, but the attempt had ended in"
        else:
            what = "this record differs from the one in"
        names = [[one.log.name for one in group] for group in (winners, losers)]
        _mark_disagreement(cursor.log, cursor.seq, what, *names)
    return [cursor for cursor in cursors if cursor not in losers]


def _canonical(content: bytes) -> str:
    """The same keys in another order are the same record."""
    try:
        return json.dumps(json.loads(b"{%b}" % content), sort_keys=True)
    except (ValueError, RecursionError):  # The file has changed since its chain was checked.
        return repr(content)
