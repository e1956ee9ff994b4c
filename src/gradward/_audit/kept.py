"""Holding the logs against heads that were kept elsewhere."""

import codecs
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gradward._audit import attempts, files, heads
from gradward._audit.attempts import Checked
from gradward._audit.results import Problem, problem
from gradward._errors import ConfigError
from gradward._text import printable

_MOST_UNREADABLE = 1000
_SMALL = 4 * heads.SIZE


@dataclass(frozen=True)
class Source:
    """A file as it was before the logs were looked at. Later heads would be ahead of them."""

    path: Path
    size: int
    whole: bytes | None  # A copy of a head file may be overwritten in place.


@dataclass
class Outcome:
    checked: int = 0
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def sources(paths: Iterable[str | os.PathLike[str]]) -> list[Source]:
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


def _source(path: Path) -> Source:
    with files.open_plain(path) as file:
        size = os.fstat(file.fileno()).st_size
        return Source(path, size, file.read(size) if size <= _SMALL else None)


def _lines(source: Source) -> Iterator[bytes]:
    with files.open_plain(source.path) if source.whole is None else io.BytesIO(source.whole) as file:
        left, unreadable = source.size, 0
        while unreadable < _MOST_UNREADABLE and (line := file.readline(min(left, _SMALL))):
            left -= len(line)
            line = line.removeprefix(codecs.BOM_UTF8)
            unreadable += heads.claimed(line) is None
            yield line


def check(folder: Path, logs: Mapping[str, Checked], given: list[Source], allow_missing: bool) -> Outcome:
    outcome, seen = Outcome(), set[str]()
    for source in given:
        unreadable, reported, whose = 0, set[tuple[str, str]](), f"a head kept in {source.path}"
        for line in _lines(source):
            if (head := heads.claimed(line)) is None:
                unreadable += 1
            elif (wrong := _judge(folder, logs.get(head.log), head, whose)) is None:
                outcome.checked += 1
                seen.add(head.log)
            elif (head.log, wrong.kind) not in reported and len(reported) < _MOST_UNREADABLE:
                genuine = heads.is_signed(line)
                unreadable += not genuine
                if genuine:
                    reported.add((head.log, wrong.kind))
                    _report(outcome, logs, wrong, allow_missing)
            if unreadable >= _MOST_UNREADABLE:
                outcome.problems.append(problem(None, None, "head", f"{source.path} is mostly not heads."))
                break
        if unreadable:
            outcome.notes.append(printable(f"{source.path}: {unreadable} lines are no signed head."))
    if given and (bare := [name for name, log in logs.items() if name not in seen and not log.problems]):
        outcome.notes.append(printable(f"No kept head vouches for {', '.join(bare)}."))
    return outcome


def _judge(folder: Path, log: Checked | None, head: heads.Head, whose: str) -> Problem | None:
    if log is None:
        return problem(head.log, None, "missing", f"it is not here, but {whose} vouches for it.")
    if log.broken and (head.records > log.records or head.attempt not in log.attempts):
        return problem(log.name, None, "beyond", "")
    if head.attempt not in log.attempts:
        what = (
            f"it lacks the attempt {head.attempt}, which {whose} vouches for. It was replaced or rolled "
            "back, unless those heads are of another run or another host's disk."
        )
        return problem(log.name, None, "replaced", what)
    with files.open_plain(folder / log.name) as file:
        return attempts.against(log, file.fileno(), head, whose)


def _report(outcome: Outcome, logs: Mapping[str, Checked], wrong: Problem, allow_missing: bool) -> None:
    if allow_missing and wrong.kind in ("missing", "replaced"):
        outcome.notes.append(wrong.message)
    elif wrong.log is None or wrong.log not in logs:
        outcome.problems.append(wrong)
    elif wrong.kind != "beyond":  # The log's first bad record has been named already.
        logs[wrong.log].problems.append(wrong)
