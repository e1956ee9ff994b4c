"""Holding the logs of a job against each other, attempt by attempt."""

import itertools
from collections import defaultdict
from collections.abc import Mapping

from gradward._evidence.audit import lockstep
from gradward._evidence.audit.attempts import Checked
from gradward._evidence.audit.lines import MOST_KEEPERS, WriterIdentity
from gradward._evidence.audit.results import Problem, problem


def compare(logs: Mapping[str, Checked], running: bool) -> dict[str, list[Checked]]:
    """Faults the logs that disagree. Returns, for each attempt, the logs that agree on how it began."""
    holders = defaultdict(list)
    for log in logs.values():
        for token in log.attempts:
            holders[token].append(log)
    agreeing = {token: _agree_on_start(token, group) for token, group in holders.items()}
    for token, group in agreeing.items():
        if 1 < len(group) <= MOST_KEEPERS:
            lockstep.compare(token, group, running)
    _compare_order([log for log in logs.values() if len(log.attempts) > 1])
    return agreeing


def _agree_on_start(token: str, group: list[Checked]) -> list[Checked]:
    starts = {log.name: log.attempts[token] for log in group}
    winners, losers = lockstep.vote({name: (one.keepers, one.setup) for name, one in starts.items()})
    agreeing = []
    for log in group:
        attempt = starts[log.name]
        if log.name in losers:
            what = "the keepers, keys or settings of this attempt differ from those in"
            lockstep.overrule(log, attempt.first, what, winners[:MOST_KEEPERS], losers[:MOST_KEEPERS])
        elif WriterIdentity(log.name, attempt.key) not in attempt.keepers:
            log.outvoted |= 2 * (len(winners) - 1) > len(group)
            log.fault(attempt.first, "key", "its key is not the one that the keepers recorded for it.")
        else:
            agreeing.append(log)
    return agreeing


def _compare_order(logs: list[Checked]) -> None:
    rivals = defaultdict(list)
    for one, other in itertools.permutations(logs, 2):
        theirs = (token for token in other.attempts if token in one.attempts)
        ours = (attempt for token, attempt in one.attempts.items() if token in other.attempts)
        if moved := [own.first for own, token in zip(ours, theirs, strict=True) if own.token != token]:
            rivals[one.name].append((moved[0], other.name))
    for log in logs:
        names = [name for _, name in rivals[log.name]]
        if names and all(len(rivals[name]) <= len(names) for name in names):
            what = "its attempts are in another order than in"
            lockstep.overrule(log, min(rivals[log.name])[0], what, names if len(names) > 1 else [], names)


def absences(
    logs: Mapping[str, Checked], agreeing: Mapping[str, list[Checked]], allow_missing: bool
) -> tuple[list[Problem], list[str]]:
    """The keepers that an attempt names, and that have no record of it."""
    if not allow_missing:
        _expose_replaced(logs, agreeing)
    problems, notes = [], []
    for token, group in agreeing.items():
        if not (witnesses := [log for log in group if not log.outvoted]):
            continue
        for name in _absent(logs, token, witnesses):
            state = "has no record of it" if name in logs else "is not here"
            what = f"{witnesses[0].name} names it as a keeper of the attempt {token}, but it {state}."
            if not _stepped(token, witnesses):
                # Only a step proves that every rank got as far as opening its log.
                notes.append(f"{name}: {what} That attempt has taken no step.")
            else:
                problems.append(problem(name, None, "missing", f"{what} Copy it from its host."))
    return problems, notes


def _expose_replaced(logs: Mapping[str, Checked], agreeing: Mapping[str, list[Checked]]) -> None:
    """A log that lacks an attempt which most keepers have, and instead has one that nobody else knows."""
    for token, group in agreeing.items():
        if len(group) < 2 or not _stepped(token, group):
            continue
        for log in (logs[name] for name in _absent(logs, token, group) if name in logs):
            alone = [one for one in log.attempts.values() if len(agreeing[one.token]) == 1]
            if alone:
                what = f"only this log has the attempt that starts here, and it lacks the attempt {token} of"
                lockstep.overrule(log, alone[0].first, what, [other.name for other in group], [])


def _absent(logs: Mapping[str, Checked], token: str, witnesses: list[Checked]) -> list[str]:
    """A broken log may hold the attempt past its first bad record, and an outvoted one has failed already."""
    excused = {name for name, log in logs.items() if token in log.attempts or log.broken or log.outvoted}
    return [keeper.log for keeper in witnesses[0].attempts[token].keepers if keeper.log not in excused]


def _stepped(token: str, group: list[Checked]) -> bool:
    return any(log.attempts[token].stepped for log in group)
