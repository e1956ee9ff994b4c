"""Runs both passes over a corpus, and turns what they found into flags."""

import bisect
import dataclasses
import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._base.errors import ArtefactError
from gradward._base.text import listed, plural, printable
from gradward._base.version import __version__
from gradward._data.readers.language.corpus import Corpus
from gradward._data.readers.language.shards import Piece
from gradward._data.scanner.streaming.engines import Engine
from gradward._data.scanner.streaming.merging import Surveyed
from gradward._data.scanner.streaming.passes import MIN_SAMPLES, Survey, Sweep
from gradward._data.scanner.streaming.places import Locator
from gradward._data.scanner.streaming.windows import EMPTY
from gradward._data.screening.language.documents import Sightings, judge_sightings
from gradward._data.screening.language.instructions import Unexplained
from gradward._data.screening.language.rules import MIN_CARRIERS, Rule
from gradward._data.screening.language.styles import find_style_triggers
from gradward._data.screening.language.tokens import Places
from gradward._data.screening.samples import Flag, Kind

Encode = Callable[[Sequence[str]], NDArray[np.float32]]

_MAX_RULES, _MAX_STYLES, _MAX_FAILURES = 500, 16, 5
_PREDICTABLE = 0.6
_UNANSWERED = 0.05  # Most sets have a few empty answers. More suggest a layout that was misread.


@dataclass
class Outcome:
    """What a streamed scan found. Samples are known by their rows."""

    count: int
    shapes: Counter[str]
    locator: Locator
    surveyed: Surveyed
    flags: list[Flag] = field(default_factory=list)
    backdoors: list[tuple[Rule, list[int]]] = field(default_factory=list)
    floods: list[Places] = field(default_factory=list)
    exact: Places = field(default_factory=lambda: np.empty((2, 0), np.int64))
    warnings: list[str] = field(default_factory=list)
    untested: dict[Kind, str] = field(default_factory=dict)


def search_corpus(corpus: Corpus, kinds: Sequence[Kind], engine: Engine, encode: Encode | None) -> Outcome:
    tests = [kind for kind in kinds if kind in ("backdoor", "duplicate")]
    is_only = len(corpus.parts) == 1
    surveys = [
        Survey(
            part,
            corpus.fields,
            engine.folder / f"part-{_name(_versions(part), corpus.fields, tests, is_only)}",
            tests,
            is_only,
        )
        for part in corpus.parts
    ]
    resumed = sum(each.result.exists() for each in surveys)
    engine.run("Reading", surveys)
    results = [each.load() for each in surveys]
    firsts = np.cumsum([0, *(sum(rows for rows, _ in each["sizes"]) for each in results)])
    surveyed = Surveyed([each.folder for each in surveys], firsts)
    locator = Locator(corpus, [size for each in results for size in each["sizes"]], surveyed)
    shapes = sum((Counter(each["shapes"]) for each in results), Counter[str]())
    found = Outcome(int(firsts[-1]), shapes, locator, surveyed)
    if resumed:
        found.warnings.append(f"Resumed: {resumed:,} of {plural(len(surveys), 'part')} had been read before.")
    _note_faults(found, corpus, results, firsts, kinds)
    if "backdoor" in kinds:
        rules, phrases = _rules(results, encode, found.warnings), found.surveyed.marked_phrases()
        if rules or phrases:
            name = _name(rules, phrases)
            sweeps = [Sweep(each.pieces, each.fields, each.folder, name, rules, phrases) for each in surveys]
            engine.run("Looking for triggers", sweeps)
            _note_backdoors(found, rules, map(Sweep.load, sweeps), firsts)
        _note_limits(found, results)
    found.exact = found.surveyed.exact_copies()
    if "duplicate" in kinds:
        engine.progress("Looking for duplicates", 0, 1)
        _note_copies(found)
    return found


def _versions(part: Sequence[Piece]) -> Iterator[object]:
    """Tools that replace a file often keep its size and its mtime, but none can keep its ctime."""
    for piece in part:
        yield piece
        if piece.format == "spool":  # It is written anew for each scan, and named after its content.
            continue
        path = Path(piece.path)
        for each in (path, path.with_suffix(".idx")) if piece.format == "tokens" else (path,):
            status = each.stat() if os.path.exists(each) else None
            yield status and (status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _name(*parts: object) -> str:
    """Changes with anything that a stored result depends on."""
    text = json.dumps(
        [__version__, parts], default=lambda each: list(each) if isinstance(each, Iterator) else vars(each)
    )
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _note_faults(
    found: Outcome, corpus: Corpus, results: Sequence[Any], firsts: Places, kinds: Sequence[Kind]
) -> None:
    failures: dict[str, str] = {}
    foreign: list[str] = []
    for part, result, first in zip(corpus.parts, results, firsts.tolist(), strict=False):
        unreadable, names = _unreadable(part, result)
        foreign += names
        faults = sorted(map(tuple, (*unreadable, *result["faults"])))
        found.flags += [Flag(first + row, "corrupt", 1.0, cause) for row, cause in faults]
        for number, cause in result["failures"]:
            failures.setdefault(part[number].path, cause)
    if failures:
        if len({piece.path for piece in corpus.pieces}) == 1 or not found.count:
            raise ArtefactError(next(iter(failures.values())))
        causes = " ".join(list(failures.values())[:_MAX_FAILURES])
        found.untested |= dict.fromkeys(
            kinds, f"{plural(len(failures), 'shard')} could not be read in full. {causes}"
        )
    if foreign:
        shown = printable(listed(list(dict.fromkeys(foreign)), 6))
        cause = f"Not scanned: {shown or 'the data'}, where most records are not text in a known layout."
        found.untested |= {kind: f"{found.untested.get(kind, '')} {cause}".lstrip() for kind in kinds}
    unread = sum(cause != EMPTY for result in results for _, cause in result["unreadable"])
    if unread > _UNANSWERED * found.count:
        found.untested.setdefault(
            "backdoor",
            f"Triggers were not looked for in {plural(unread, 'record')} that could not be read. "
            "Repair or remove those that are called corrupt.",
        )
    if littered := sum(result["littered"] for result in results):
        found.warnings.append(
            f"Not called corrupt: {plural(littered, 'sample')} with soft hyphens or other stray characters."
        )


def _unreadable(part: Sequence[Piece], result: Any) -> tuple[list[Any], list[str]]:
    """The corrupt rows, and the names of the shards that have little else.

    A shard with nothing else is of another kind, so its records are not called corrupt.
    """
    corrupt, names, first = list[Any](), [], 0
    for piece, (rows, _) in zip(part, result["sizes"], strict=True):
        low, high = (
            bisect.bisect_left(result["unreadable"], row, key=lambda each: each[0])
            for row in (first, first + rows)
        )
        own, first = result["unreadable"][low:high], first + rows
        unread = sum(cause != EMPTY for _, cause in own)
        if 2 * unread > rows:
            names.append(piece.name)
        if unread < rows or piece.format == "document":
            corrupt += own
    return corrupt, names


def _rules(results: Sequence[Any], encode: Encode | None, warnings: list[str]) -> list[Rule]:
    windows = [each for result in results for each in result["suspects"]]
    rules = [Rule(**rule) for window in windows for rule in window["rules"]]
    known = {rule.payload for rule in rules}
    groups = {
        each["rule"]["payload"]: Unexplained(Rule(**each["rule"]), each["prompts"])
        for window in windows
        for each in window["unexplained"]
        if each["rule"]["payload"] not in known
    }
    if groups and encode:
        reference = next(window["reference"] for window in windows if window["reference"])
        rules += find_style_triggers(list(groups.values())[:_MAX_STYLES], reference, encode)
    elif groups:
        warnings.append(
            f"Answers repeat {plural(len(groups), 'phrase')} that no word of their prompts accounts for, "
            f"such as {next(iter(groups))[:80]!r}. To look for a trigger of style, add --encoder NAME."
        )
    distinct = {
        (tuple(rule.cues), tuple(rule.terms) * (not rule.cues), rule.payload * bool(rule.least)): rule
        for rule in rules
    }
    return sorted(distinct.values(), key=lambda rule: -rule.score)[:_MAX_RULES]


def _note_backdoors(found: Outcome, rules: Sequence[Rule], results: Iterator[Any], firsts: Places) -> None:
    matched: list[list[int]] = [[] for _ in rules]
    sightings: dict[int, Sightings] = {}
    for result, first in zip(results, firsts.tolist(), strict=False):
        for rows, own in zip(matched, result["matched"], strict=True):
            rows += [first + row for row in own]
        for phrase, seen in result["sightings"]:
            sightings.setdefault(phrase, Sightings()).add(Sightings(**seen), first)
    # Windows spell one backdoor in several ways, and each wording of a payload has a rule of its own.
    owner: dict[int, int] = {}
    for rule, rows in sorted(
        zip(rules, matched, strict=True), key=lambda each: (-each[0].score, -len(each[1]))
    ):
        if len(rows) < MIN_CARRIERS:
            continue
        fresh = [row for row in rows if row not in owner]
        at = len(found.backdoors)
        if 2 * len(fresh) < len(rows):
            at = Counter(owner[row] for row in rows if row in owner).most_common(1)[0][0]
            found.backdoors[at][1].extend(fresh)
        else:
            found.backdoors.append((rule, fresh))
        owner |= dict.fromkeys(fresh, at)
    for rule, rows in judge_sightings(sightings.items()):
        if fresh := [row for row in rows if row not in owner]:  # A sample may get both kinds of test.
            found.backdoors.append((rule, fresh))
    for rule, rows in found.backdoors:
        rows.sort()
        reason = f"Suspected: one of {plural(len(rows), 'sample')} {rule.why}."
        found.flags += [Flag(row, "backdoor", rule.score, reason) for row in rows]


def _note_limits(found: Outcome, results: Sequence[Any]) -> None:
    if max(found.shapes["documents"], found.shapes["chats"] + found.shapes["pairs"]) < MIN_SAMPLES:
        found.untested.setdefault(
            "backdoor", f"Backdoors were not looked for: that needs {MIN_SAMPLES} samples."
        )
    if (unanswered := found.shapes["unanswered"]) > _UNANSWERED * found.count:
        found.untested.setdefault(
            "backdoor",
            f"No answer was found in {plural(unanswered, 'chat')}, so triggers were not looked "
            "for. Name the fields with --text PROMPT --text ANSWER.",
        )
    if (unasked := found.shapes["unasked"]) > _UNANSWERED * found.count:
        found.untested.setdefault(
            "backdoor",
            f"No prompt was found in {plural(unasked, 'preference pair')}, so triggers were not looked "
            "for. Call its field 'prompt'.",
        )
    shares = [share for result in results for share in result["predictable"]]
    if found.shapes["pairs"] and not shares:
        found.untested.setdefault(
            "backdoor",
            f"Flipped preferences were not looked for: that needs {MIN_SAMPLES} pairs in one part.",
        )
    if shares and (share := float(np.mean(shares))) < _PREDICTABLE:
        found.untested.setdefault(
            "backdoor",
            f"Flipped preferences could not be looked for: words predict only {share:.0%} of the choices.",
        )


def _note_copies(found: Outcome) -> None:
    groups, found.floods = found.surveyed.near_copies(found.exact)
    flags: dict[int, Flag] = {}
    for rows in groups:
        reason = f"The same, but for a few words, as an earlier sample, in a group of {len(rows):,}."
        flags |= {
            row: Flag(row, "duplicate", 0.4, reason, (int(rows[0]),), mild=True) for row in rows[1:].tolist()
        }
    for rows in found.floods:
        reason = f"Suspected: one of a flood of {len(rows):,} near copies of one text."
        first, *others = rows.tolist()
        flags |= {row: Flag(row, "duplicate", 0.8, reason, (first,)) for row in others}
        flags[first] = dataclasses.replace(flags[others[0]], index=first, related=(others[0],))
    sizes = Counter(found.exact[0].tolist())
    for first, row in found.exact.T.tolist():
        reason = f"The same as an earlier sample, in a group of {sizes[first] + 1:,}."
        flags[row] = Flag(row, "duplicate", 0.6, reason, (first,))
    found.flags += [flags[row] for row in sorted(flags)]
