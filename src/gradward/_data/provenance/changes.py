"""How two sets of files differ."""

import posixpath
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gradward._data.provenance.manifest import Origin


@dataclass(frozen=True)
class Changes:
    """A file has moved if its content left one name and came under a new one."""

    added: list[str]
    removed: list[str]
    changed: list[str]
    moved: list[tuple[str, str]]

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed or self.moved)

    def document(self) -> dict[str, Any]:
        return vars(self) | {"moved": [{"from": old, "to": new} for old, new in self.moved]}


def compare(old: Mapping[str, str], new: Mapping[str, str]) -> Changes:
    changed = sorted(name for name, digest in old.items() if new.get(name, digest) != digest)
    removed = sorted(name for name in old if name not in new)
    added = sorted(name for name in new if name not in old)
    moved: dict[str, str] = {}
    # Among copies of one content, those that kept their own name are paired first.
    for likeness in (posixpath.basename, lambda name: ""):
        gone: defaultdict[tuple[str, str], deque[str]] = defaultdict(deque)
        for name in removed:
            gone[old[name], likeness(name)].append(name)
        unpaired = []
        for name in added:
            if sources := gone.get((new[name], likeness(name))):
                moved[sources.popleft()] = name
            else:
                unpaired.append(name)
        added, removed = unpaired, [name for name in removed if name not in moved]
    return Changes(added, removed, changed, sorted(moved.items()))


def compare_origins(old: Origin, new: Origin) -> list[str]:
    """The fields that differ, of those that do not differ between any two versions."""
    fields = ("kind", "source", "steps", "ignore", "empty_folders")
    return [field for field in fields if getattr(old, field) != getattr(new, field)]
