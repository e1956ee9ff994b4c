"""Checks the logs against signed heads that were copied outside the run's folder."""

import codecs
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gradward._base.errors import ConfigError
from gradward._base.text import printable
from gradward._evidence.audit import attempts, files, heads
from gradward._evidence.audit.attempts import CheckedLog
from gradward._evidence.audit.results import Problem, problem

_MOST_UNREADABLE = 1000
_SMALL = 4 * heads.SIZE


@dataclass(frozen=True)
class HeadSource:
    """A file of heads, as it was before the logs were read. Later heads would be ahead of them."""

    path: Path
    size: int
    whole: bytes | None  # A copy of a head file may be overwritten in place.


@dataclass
class HeadCheck:
    """The result of checking the logs against external heads.

    `confirmed` are the attempts whose key a kept head confirms. `absent` is what may be on other hosts.
    """

    checked: int = 0
    confirmed: set[str] = field(default_factory=set)
    from_outside: set[str] = field(default_factory=set)  # Those of them whose head is not in the folder.
    absent: list[Problem] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def head_sources(paths: Iterable[str | os.PathLike[str]]) -> list[HeadSource]:
    found = []
    for path in map(Path, paths):
        try:
            inside = sorted(path.iterdir()) if path.is_dir() else None
            chosen = [one for one in inside or () if one.suffix in (".head", ".heads") and one.name[0] != "."]
            given = [_source(one) for one in ([path] if inside is None else chosen)]
        except OSError as error:
            raise _no_heads(error.filename or path, f"{error.strerror}") from None
        if not any(heads.claimed(line) for source in given for line in _lines(source)):
            raise _no_heads(path, "It holds none")
        found += given
    return found


def _no_heads(path: object, cause: str) -> ConfigError:
    return ConfigError(
        f"Cannot read heads from {printable(path)}: {cause}. Give the job's heads_dir, a .heads file from "
        "it, or a copy of a .head file."
    )


def _source(path: Path) -> HeadSource:
    with files.open_plain(path) as file:
        size = os.fstat(file.fileno()).st_size
        return HeadSource(path, size, file.read(size) if size <= _SMALL else None)


def _lines(source: HeadSource) -> Iterator[bytes]:
    with files.open_plain(source.path) if source.whole is None else io.BytesIO(source.whole) as file:
        left, unreadable = source.size, 0
        while unreadable < _MOST_UNREADABLE and (line := file.readline(min(left, _SMALL))):
            left -= len(line)
            line = line.removeprefix(codecs.BOM_UTF8)
            unreadable += heads.claimed(line) is None
            if line.strip():
                yield line


def check_heads(folder: Path, logs: Mapping[str, CheckedLog], given: list[HeadSource]) -> HeadCheck:
    outcome, seen = HeadCheck(), set[str]()
    unmatched: dict[tuple[str, str], tuple[heads.Head, str]] = {}  # By log and attempt, if that is not here.
    for source in given:
        if _is_own(source.path, folder, logs):
            outcome.notes.append(
                printable(f"{source.path} is the log's own head, so it vouches for nothing.")
            )
            continue
        unreadable, reported, whose = 0, set[tuple[str, str]](), f"a head kept in {source.path}"
        outside = not files.is_within(source.path, folder)
        for line in _lines(source):
            if (head := heads.claimed(line)) is None:
                unreadable += 1
            elif (log := logs.get(head.log)) and _is_past_damage(log, head):
                pass  # The log's first bad record has been named already.
            elif log is None or head.attempt not in log.attempts:
                if (head.log, head.attempt) not in unmatched:
                    if heads.is_signed(line):
                        unmatched[head.log, head.attempt] = head, whose
                    else:
                        unreadable += 1
            elif (wrong := attempts.contradiction(log, head, whose)) is None:
                outcome.checked += 1
                seen.add(log.name)
                outcome.confirmed.update(tokens := [*_confirmed_by(head, log)])
                outcome.from_outside.update(tokens * outside)
            elif (log.name, wrong.kind) not in reported:
                if heads.is_signed(line):
                    reported.add((log.name, wrong.kind))
                    log.problems.append(wrong)
                else:
                    unreadable += 1
            if unreadable >= _MOST_UNREADABLE:
                outcome.problems.append(problem(None, None, "head", f"{source.path} is mostly not heads."))
                break
        if unreadable:
            outcome.notes.append(printable(f"{source.path}: {unreadable} lines are no signed head."))
    for head, whose in unmatched.values():
        _report_unmatched(outcome, logs, head, whose)
    if given and (bare := [name for name, log in logs.items() if name not in seen and not log.problems]):
        outcome.notes.append(printable(f"No kept head vouches for {', '.join(bare)}."))
    return outcome


def _is_own(path: Path, folder: Path, logs: Iterable[str]) -> bool:
    own = (folder / files.head_name(name) for name in logs)
    return any(head.exists() and head.samefile(path) for head in own)


def _is_past_damage(log: CheckedLog, head: heads.Head) -> bool:
    return log.broken and (head.records > log.records or head.attempt not in log.attempts)


def _confirmed_by(head: heads.Head, log: CheckedLog) -> Iterator[str]:
    """A head's hash covers the attempts before its own too, as far back as the chain is whole."""
    whole_from = max((hole.end for hole in log.holes if hole.offset < head.size), default=0)
    yield head.attempt
    yield from (token for token, one in log.attempts.items() if whole_from <= one.offset < head.size)


def _report_unmatched(
    outcome: HeadCheck, logs: Mapping[str, CheckedLog], head: heads.Head, whose: str
) -> None:
    """An attempt may be on another host's disk, or in a rotated file, only if what is here is genuine."""
    name, token, log = head.log, head.attempt, logs.get(head.log)
    here = [log] if log else logs.values()
    genuine = all(outcome.confirmed.issuperset(each.attempts) for each in here)
    rotated = log.lacks(head) if log else any(each.holes for each in here)
    if not logs:
        outcome.problems.append(
            problem(name, None, "missing", f"it is not here, but {whose} vouches for it.")
        )
    elif genuine and (token in outcome.confirmed or rotated):
        what = f"the attempt {token}, which {whose} vouches for, is not in it here."
        outcome.absent.append(problem(name, None, "missing", what))
    else:
        what = (
            f"the folder lacks its attempt {token}, which {whose} vouches for. The log was replaced or "
            "rolled back, unless those heads are of another run or that attempt is on other hosts' disks."
        )
        found = log.problems if log else outcome.problems
        if not any(one.kind == "replaced" and one.log == name for one in found):
            found.append(problem(name, None, "replaced", what))
