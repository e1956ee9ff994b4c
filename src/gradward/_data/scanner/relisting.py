"""Writes a scan's exclusion list over an earlier one, and keeps what a person changed in that."""

import itertools
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from gradward._base.errors import ConfigError
from gradward._base.text import plural
from gradward._data.intake.exclusions import Stored, read_stored, sample_line, write_exclusions
from gradward._data.intake.order import Order
from gradward._data.scanner.findings import EXCLUDED, Finding, to_exclude


def save_list(
    path: Path, samples: Sequence[int | str], source: str, order: Order | None, document: Path
) -> tuple[int, str]:
    """How many samples the list has, and what became of any edits. `document` is the earlier scan.json."""
    try:
        earlier = read_stored(path) if os.path.lexists(path) else Stored([], order, [])
    except ConfigError:
        return _afresh(path, samples, source, order, "could not be read")
    listed, count = (set(earlier.listed), None) if earlier.listed is not None else _by_the_scan(document)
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
        if not same:
            return _afresh(path, samples, source, order, "was edited, and its rows are of other data")
    new = [each for each in samples if each not in touched]
    record = [*new, *sorted(touched - added, key=repr)]
    write_exclusions(path, [*(line for line, _ in own), *map(sample_line, new)], source, record, order)
    edits = (
        f"Your edits to exclude.txt are kept: {plural(len(added), 'sample')} added, {len(removed):,} removed."
    )
    return len(new) + len(touched - removed), edits if own or removed else ""


def _afresh(
    path: Path, samples: Sequence[int | str], source: str, order: Order | None, cause: str
) -> tuple[int, str]:
    names = (path.with_name(f"exclude.old-{at}.txt") for at in itertools.count(1))
    kept = next(name for name in names if not os.path.lexists(name))
    if path.is_file():
        shutil.copy2(path, kept)
    else:
        path.rename(kept)
    write_exclusions(path, map(sample_line, samples), source, samples, order)
    return len(samples), f"The earlier exclude.txt {cause}. It is kept as {kept.name}."


def _by_the_scan(document: Path) -> tuple[set[int | str], int | None]:
    """A list of version 1 does not record what the scan put on it, but the findings beside it tell."""
    try:
        stored = json.loads(document.read_bytes()) if document.is_file() else {}
        findings = [Finding(**each) for each in stored["findings"]]
        return set(to_exclude(findings, EXCLUDED)), stored["samples"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return set(), None
