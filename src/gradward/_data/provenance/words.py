"""Manifests and their differences, as lines for a person."""

from collections.abc import Iterator, Mapping, Sequence

from gradward._base.signing import fingerprint
from gradward._base.text import printable
from gradward._data.provenance.changes import Changes
from gradward._data.provenance.manifest import Manifest

_MOST_SHOWN = 1000


def described(manifest: Manifest) -> Iterator[str]:
    origin = manifest.origin
    yield f"  Version:  {origin.version}, signed {printable(origin.date)}"
    yield f"  Source:   {printable(origin.source)}"
    yield from (f"  Step:     {printable(step.name)}, code {step.sha256}" for step in origin.steps)
    yield f"  Manifest: {manifest.digest}"
    if origin.parent:
        yield f"  Parent:   {origin.parent}"
    if manifest.signer:
        yield f"  Key:      {fingerprint(manifest.signer)}"


def counted(changes: Changes, problems: int = 0) -> str:
    counts = {kind: len(names) for kind, names in vars(changes).items()} | {"not checked": problems}
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)


def listed(changes: Changes) -> Iterator[str]:
    yield from _some("changed", changes.changed)
    yield from _some("added", changes.added)
    yield from _some("removed", changes.removed)
    yield from _some("moved", [f"{old} -> {new}" for old, new in changes.moved])


def troubles(problems: Mapping[str, str]) -> Iterator[str]:
    return _some("problem", [f"{name}: {cause}" for name, cause in problems.items()])


def _some(kind: str, items: Sequence[str]) -> Iterator[str]:
    yield from (f"  {kind:<8} {printable(item)}" for item in items[:_MOST_SHOWN])
    if len(items) > _MOST_SHOWN:
        yield f"  {kind:<8} ... and {len(items) - _MOST_SHOWN:,} more, which --json lists"
