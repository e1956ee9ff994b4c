"""What a scan finds, in the names that the user knows the samples by."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gradward._base.errors import ConfigError, unknown
from gradward._data.scanner.labels import Label
from gradward._data.scanner.source import NO_LABEL
from gradward._data.screening.samples import Kind

KINDS: tuple[Kind, ...] = ("backdoor", "corrupt", "duplicate", "label", "outlier")
EXCLUDED: tuple[Kind, ...] = ("backdoor", "corrupt", "duplicate")
NEED_LABELS: tuple[Kind, ...] = ("backdoor", "label")


@dataclass(frozen=True)
class Finding:
    sample: int | str  # A row index or a relative path.
    kind: Kind
    score: float  # From 0 to 1. Within a kind, higher is surer.
    reason: str
    label: Label = None
    likely_label: Label = None
    related: tuple[int | str, ...] = ()  # The samples that it duplicates, or a few of them.
    line: int | None = None  # In a text file, counted from 1.
    minor: bool = False  # Of a sort and a number that clean data has too, so it leaves the verdict clean.


@dataclass(frozen=True)
class Backdoor:
    label: Label
    samples: tuple[int | str, ...]
    tokens: tuple[str, ...] = ()
    pattern: NDArray[np.float32] | None = field(default=None, repr=False, compare=False)


def kinds_in(words: str | Iterable[str]) -> tuple[Kind, ...]:
    """From names, which may also be joined with commas."""
    given = [words] if isinstance(words, str) else words
    names = {name.strip().lower() for word in given for name in word.split(",")} - {""}
    for name in sorted(names - {*KINDS, "all"}):
        raise unknown("kind of finding", name, [*KINDS, "all"])
    if not names:
        raise ConfigError(f"Name at least one kind of finding: {', '.join(KINDS)}.")
    return tuple(kind for kind in KINDS if kind in names or "all" in names)


def usual_kinds(label: str | None) -> tuple[Kind, ...]:
    """All, unless the user has chosen to scan without labels."""
    return tuple(kind for kind in KINDS if label != NO_LABEL or kind not in NEED_LABELS)


def to_exclude(findings: Sequence[Finding], kinds: Iterable[Kind]) -> list[int | str]:
    """Of each set of duplicates one stays: one with nothing else against it, where there is one."""
    kinds = set(kinds)
    out = {each.sample for each in findings if each.kind in kinds - {"duplicate"}}
    doubted = {each.sample for each in findings if each.kind != "duplicate"}
    duplicates = [each for each in findings if each.kind == "duplicate" and each.kind in kinds]
    flagged = {each.sample: each.likely_label is not None for each in duplicates}
    for copies in _sets(duplicates):
        stays = min(copies, key=lambda s: (s in out, s in doubted, flagged.get(s, False), s in flagged, s))
        out |= copies & flagged.keys() - {stays}
    return sorted(out)


def _sets(duplicates: Sequence[Finding]) -> list[set[int | str]]:
    set_of: dict[int | str, set[int | str]] = {}
    for finding in duplicates:
        for other in (finding.sample, *finding.related):
            ours, theirs = (set_of.setdefault(each, {each}) for each in (finding.sample, other))
            if ours is not theirs:
                smaller, larger = sorted((ours, theirs), key=len)
                larger |= smaller
                set_of |= dict.fromkeys(smaller, larger)
    return list({id(each): each for each in set_of.values()}.values())
