"""Compares a manifest with the files on disk or with another manifest, and words the differences."""

import posixpath
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradward._base.errors import ConfigError
from gradward._base.signing import fingerprint, load_public
from gradward._base.text import plural, printable
from gradward._data.paths import canonical
from gradward._data.provenance.envelope import RejectedManifest
from gradward._data.provenance.hashing import HashProgress
from gradward._data.provenance.manifest import Manifest, read_manifest
from gradward._data.provenance.snapshot import (
    Snapshot,
    format_1_matcher,
    gitignore_matcher,
    kind_of,
    name_within,
    take_snapshot,
    wider_in_format_1,
)

_MAX_SHOWN = 1000
_COMPARED = ("kind", "source", "steps", "ignore", "empty_folders")  # The rest changes with every version.


@dataclass(frozen=True)
class Changes:
    """How two sets of files differ. A file has moved if its content left one name for a new one."""

    added: list[str]
    removed: list[str]
    changed: list[str]
    moved: list[tuple[str, str]]

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed or self.moved)

    def document(self) -> dict[str, Any]:
        return vars(self) | {"moved": [{"from": old, "to": new} for old, new in self.moved]}


def compare_files(old: Mapping[str, str], new: Mapping[str, str]) -> Changes:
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


def compare_manifests(
    old_file: Path, new_file: Path, key_files: Sequence[Path]
) -> tuple[dict[str, Any], list[str]]:
    """How two manifests differ, as a JSON document and as lines. Without keys, any signer will do."""
    keys = [load_public(file) for file in key_files] or None
    old, new = read_manifest(old_file, keys), read_manifest(new_file, keys)
    changes, follows = compare_files(old.files, new.files), new.origin.parent == old.digest
    fields = [name for name in _COMPARED if getattr(old.origin, name) != getattr(new.origin, name)]
    document = {"ok": not changes, "status": "differs" if changes else "same"} | changes.document()
    document |= {"fields": fields, "is_parent": follows, "old": old.document(), "new": new.document()}
    lines = [f"The files differ: {_count_changes(changes)}." if changes else "The files are the same."]
    lines += _list_changes(changes)
    lines += [f"Also different: {', '.join(fields)}."] if fields else []
    lines += ["", "OLD", *describe_manifest(old), "NEW", *describe_manifest(new), ""]
    lines.append(f"OLD is {'' if follows else 'not '}the parent of NEW.")
    lines += [] if keys else ["Without --key KEY.pub, anybody could have signed these."]
    return document, lines


@dataclass(frozen=True)
class Verification:
    """The outcome of checking files against a manifest whose signature holds."""

    manifest: Manifest
    changes: Changes
    problems: dict[str, str]
    notes: list[str]

    @property
    def ok(self) -> bool:
        return not (self.changes or self.problems)

    def document(self) -> dict[str, Any]:
        status = "verified" if self.ok else "differs" if self.changes else "problems"
        verdict = {"ok": self.ok, "status": status, "manifest": self.manifest.document()}
        return (
            verdict
            | self.changes.document()
            | {"problems": problem_objects(self.problems), "notes": self.notes}
        )

    def lines(self) -> Iterator[str]:
        if self.ok:
            yield f"OK. The signature holds, and covers {plural(len(self.manifest.files), 'file')}."
        else:
            counts = _count_changes(self.changes, len(self.problems))
            yield f"FAILED. The signature holds, but the files differ from those signed: {counts}."
            yield from (*_list_changes(self.changes), *list_problems(self.problems), "")
        yield from (*describe_manifest(self.manifest), *self.notes)


def verify_path(
    path: Path,
    manifest_file: Path,
    key_files: Sequence[Path],
    *,
    parents: Sequence[Path] = (),
    allow: Sequence[Path] = (),
    progress: HashProgress | None = None,
) -> Verification:
    """Checks every byte of `path` against the manifest.

    Raises RejectedManifest, before reading any data, if the manifest cannot be trusted.
    """
    kind, keys = kind_of(path), [load_public(file) for file in key_files]
    manifest = read_manifest(manifest_file, keys)
    if kind != manifest.origin.kind:
        raise ConfigError(
            f"{printable(manifest_file)} is the manifest of a {manifest.origin.kind}, and {printable(path)} "
            f"is a {kind}. Give the {manifest.origin.kind} that was signed."
        )
    notes = list(_check_chain(manifest, parents, keys))
    meaning = format_1_matcher if manifest.format == 1 else gitignore_matcher
    now = take_snapshot(path, meaning(manifest.origin.ignore), allow, progress)
    if kind == "file":  # A checkpoint is the same under any name.
        found = {name: digest for name in manifest.files for digest in now.files.values()}
        signed = manifest.files if found else {}
    else:
        own = {name for file in key_files if (name := name_within(file, path))}
        if own:
            notes.append(
                "The public key lies in the folder, so whoever can change the data can replace the key and "
                "sign again. Use a copy that you got another way."
            )
        # A manifest cannot list itself. Its content is checked too, so that its name is no hiding place.
        places = (name_within(manifest_file, path), canonical(manifest_file.name))
        own |= {name for name in places if name and now.files.get(name) == manifest.digest}
        own -= manifest.files.keys()
        found = {name: digest for name, digest in now.files.items() if name not in own}
        signed = {name: digest for name, digest in manifest.files.items() if name not in now.problems}
        notes += _folder_notes(manifest, now)
    return Verification(manifest, compare_files(signed, found), now.problems, notes)


def _check_chain(manifest: Manifest, parents: Sequence[Path], keys: Collection[str]) -> Iterator[str]:
    given = {}
    for file in parents:
        earlier = read_manifest(file, keys)
        given[earlier.digest] = file, earlier.origin
    oldest = manifest.origin
    while oldest.parent in given:
        _, oldest = given.pop(oldest.parent)
    if given:
        file, _ = next(iter(given.values()))
        wanted = f"the parent {oldest.parent}" if oldest.parent else "no parent"
        raise RejectedManifest(
            f"The chain of versions is broken: version {oldest.version} names {wanted}, which does not lead "
            f"to {printable(file)}. Give every manifest in between as --parent.",
            "broken_chain",
        )
    if parents:
        yield f"The chain of parents holds, back to version {oldest.version}."
    if oldest.parent:
        yield f"The parent of version {oldest.version} was not checked. Give its manifest as --parent."


def _folder_notes(manifest: Manifest, now: Snapshot) -> Iterator[str]:
    # Git and object stores drop empty folders, so these fail nothing.
    then = set(manifest.origin.empty_folders)
    if odd := then.symmetric_difference(now.empty_folders):
        yield (
            f"{plural(len(odd), 'empty folder')} came or went, such as {printable(min(odd))}. That shifts "
            "the labels of a loader that numbers the folders it finds."
        )
    if manifest.origin.ignore:
        yield f"Not covered, by the signer's choice: {', '.join(map(printable, manifest.origin.ignore))}"
    if manifest.format == 1 and (wide := wider_in_format_1(manifest.origin.ignore)):
        yield (
            f"This manifest is of format 1, in which {printable(wide[0])} also leaves out files in deeper "
            "folders. Sign again to cover those."
        )


def describe_manifest(manifest: Manifest) -> Iterator[str]:
    origin = manifest.origin
    yield f"  Version:  {origin.version}, signed {printable(origin.date)}"
    yield f"  Source:   {printable(origin.source)}"
    yield from (f"  Step:     {printable(step.name)}, code {step.sha256}" for step in origin.steps)
    yield f"  Manifest: {manifest.digest}"
    if origin.parent:
        yield f"  Parent:   {origin.parent}"
    if manifest.signer:
        yield f"  Key:      {fingerprint(manifest.signer)}"


def _count_changes(changes: Changes, problems: int = 0) -> str:
    counts = {kind: len(names) for kind, names in vars(changes).items()} | {"not checked": problems}
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)


def _list_changes(changes: Changes) -> Iterator[str]:
    yield from _list_items("changed", changes.changed)
    yield from _list_items("added", changes.added)
    yield from _list_items("removed", changes.removed)
    yield from _list_items("moved", [f"{old} -> {new}" for old, new in changes.moved])


def list_problems(problems: Mapping[str, str]) -> Iterator[str]:
    return _list_items("problem", [f"{name}: {cause}" for name, cause in problems.items()])


def problem_objects(problems: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"path": name, "cause": cause} for name, cause in problems.items()]


def _list_items(kind: str, items: Sequence[str]) -> Iterator[str]:
    yield from (f"  {kind:<8} {printable(item)}" for item in items[:_MAX_SHOWN])
    if len(items) > _MAX_SHOWN:
        yield f"  {kind:<8} ... and {len(items) - _MAX_SHOWN:,} more, which --json lists"
