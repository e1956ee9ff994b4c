"""What a scan finds, and the exclusion list that is made from it."""

import itertools
import json
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gradward._base.errors import ConfigError, unknown
from gradward._base.text import plural
from gradward._data.exclusions import (
    ExclusionFile,
    ExclusionList,
    parse_exclusions,
    sample_line,
    write_exclusions,
)
from gradward._data.readers.source import NO_LABEL
from gradward._data.scanner.labels import Label
from gradward._data.screening.samples import Flag, Kind

KINDS: tuple[Kind, ...] = ("backdoor", "corrupt", "duplicate", "label", "outlier")
EXCLUDED_KINDS: tuple[Kind, ...] = ("backdoor", "corrupt", "duplicate")
NEED_LABELS: tuple[Kind, ...] = ("backdoor", "label")
# Mild findings of one kind are minor up to this number, or this share of the samples.
_MINOR_COUNT, _MINOR_SHARE = 2, 0.002


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with one sample."""

    sample: int | str  # A row index or a relative path.
    kind: Kind
    score: float  # From 0 to 1. Within a kind, higher is surer.
    reason: str
    label: Label = None
    likely_label: Label = None
    related: tuple[int | str, ...] = ()  # The samples that it duplicates, or a few of them.
    line: int | None = None  # In a text file, counted from 1.
    minor: bool = False  # Whether clean data has as many such findings. The verdict then stays clean.
    # Only in language data:
    file: str | None = None  # The shard or the split, where there are several.
    trigger: str | None = None
    payload: str | None = None


@dataclass(frozen=True)
class Backdoor:
    """A suspected backdoor: its target label or its payload, the samples that carry it, and their trigger."""

    label: Label
    samples: tuple[int | str, ...]
    tokens: tuple[str, ...] = ()
    pattern: NDArray[np.float32] | None = field(default=None, repr=False, compare=False)
    payload: str | None = None


class UsualKinds(tuple[Kind, ...]):
    """As a scan's `kinds`: those that suit the data, and these even if they do not."""


def parse_kinds(words: str | Iterable[str]) -> tuple[Kind, ...]:
    """The kinds of finding with these names, which may also be joined with commas."""
    given = [words] if isinstance(words, str) else words
    names = {name.strip().lower() for word in given for name in word.split(",")} - {""}
    for name in sorted(names - {*KINDS, "all"}):
        raise unknown("kind of finding", name, [*KINDS, "all"])
    if not names:
        raise ConfigError(f"Name at least one kind of finding: {', '.join(KINDS)}.")
    return tuple(kind for kind in KINDS if kind in names or "all" in names)


def default_kinds(label: str | None) -> tuple[Kind, ...]:
    """All kinds, less those that need labels if the user has chosen to scan without."""
    return tuple(kind for kind in KINDS if label != NO_LABEL or kind not in NEED_LABELS)


def minor_kinds(flags: Iterable[Flag], samples: int) -> set[Kind]:
    """The kinds with no more mild flags than clean data has."""
    mild = Counter(flag.kind for flag in flags if flag.mild)
    return {kind for kind, count in mild.items() if count <= max(_MINOR_COUNT, _MINOR_SHARE * samples)}


def to_exclude(findings: Sequence[Finding], kinds: Iterable[Kind]) -> list[int | str]:
    """The samples to leave out. One of each group of duplicates stays: a clean one, if there is one."""
    kinds = set(kinds)
    out = {each.sample for each in findings if each.kind in kinds - {"duplicate"}}
    doubted = {each.sample for each in findings if each.kind != "duplicate"}
    duplicates = [each for each in findings if each.kind == "duplicate" and each.kind in kinds]
    flagged = {each.sample: each.likely_label is not None for each in duplicates}
    for copies in _duplicate_groups(duplicates):
        stays = min(copies, key=lambda s: (s in out, s in doubted, flagged.get(s, False), s in flagged, s))
        out |= copies & flagged.keys() - {stays}
    return sorted(out)


def _duplicate_groups(duplicates: Sequence[Finding]) -> list[set[int | str]]:
    from scipy.cluster.hierarchy import DisjointSet  # Slow to import, and not needed to parse options.

    groups = DisjointSet(sample for each in duplicates for sample in (each.sample, *each.related))
    for finding in duplicates:
        for other in finding.related:
            groups.merge(finding.sample, other)
    return list(groups.subsets())


def save_exclusions(path: Path, samples: ExclusionList, source: str, document: Path) -> tuple[int, str]:
    """Writes the exclusion list over an earlier one, and keeps what a person changed in that.

    Returns how many samples the list has, and what became of any edits. `document` is the earlier scan.json.
    """
    order, contents = samples.order, samples.contents
    try:
        earlier = parse_exclusions(path) if os.path.lexists(path) else ExclusionFile([], order, [])
    except ConfigError:
        return _back_up_and_replace(path, samples, source, "could not be read")
    listed, count = (set(earlier.listed), None) if earlier.listed is not None else _listed_by_scan(document)
    present = {sample for _, sample in earlier.lines if sample is not None}
    removed, added = listed - present, present - listed
    own = [
        (line, sample)
        for line, sample in earlier.lines
        if sample is None or sample in added or line != sample_line(sample)
    ]
    touched = removed | {sample for _, sample in own if sample is not None}
    if any(isinstance(each, int) for each in touched):
        same = order and (order.continues(earlier.order) if earlier.order else count in (None, order.count))
        if contents and earlier.contents:
            same = same and contents.agrees_with(earlier.contents)
        if not same:
            cause = "was edited, and its rows are of other data"
            return _back_up_and_replace(path, samples, source, cause)
    new = [each for each in samples if each not in touched]
    record = [*new, *sorted(touched - added, key=repr)]
    contents = contents and contents.joined(earlier.contents).of(record)
    write_exclusions(
        path, [*(line for line, _ in own), *map(sample_line, new)], source, record, order, contents
    )
    edits = (
        f"Your edits to exclude.txt are kept: {plural(len(added), 'sample')} added, {len(removed):,} removed."
    )
    return len(new) + len(touched - removed), edits if own or removed else ""


def _back_up_and_replace(path: Path, samples: ExclusionList, source: str, cause: str) -> tuple[int, str]:
    names = (path.with_name(f"exclude.old-{at}.txt") for at in itertools.count(1))
    kept = next(name for name in names if not os.path.lexists(name))
    if path.is_file():
        shutil.copy2(path, kept)
    else:
        path.rename(kept)
    write_exclusions(path, map(sample_line, samples), source, samples, samples.order, samples.contents)
    return len(samples), f"The earlier exclude.txt {cause}. It is kept as {kept.name}."


def _listed_by_scan(document: Path) -> tuple[set[int | str], int | None]:
    """A list of version 1 does not record what the scan put on it, but the findings beside it tell."""
    try:
        stored = json.loads(document.read_bytes()) if document.is_file() else {}
        findings = [Finding(**each) for each in stored["findings"]]
        return set(to_exclude(findings, EXCLUDED_KINDS)), stored["samples"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return set(), None
