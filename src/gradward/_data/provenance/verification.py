"""Checks a folder or a file against its manifest."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gradward._base.errors import ConfigError
from gradward._base.signing import load_public
from gradward._base.text import plural, printable
from gradward._data.provenance.changes import Changes, compare
from gradward._data.provenance.envelope import RejectedManifest
from gradward._data.provenance.hashing import Progress
from gradward._data.provenance.ignoring import as_in_format_1, as_in_gitignore, crossing_folders
from gradward._data.provenance.manifest import Manifest, read_manifest
from gradward._data.provenance.names import canonical
from gradward._data.provenance.snapshot import Snapshot, kind_of, name_within, take_snapshot


@dataclass(frozen=True)
class Verification:
    manifest: Manifest
    changes: Changes
    problems: dict[str, str]
    notes: list[str]

    @property
    def ok(self) -> bool:
        return not (self.changes or self.problems)


def verify(
    path: Path,
    manifest_file: Path,
    key_files: Sequence[Path],
    *,
    parents: Sequence[Path] = (),
    allow: Sequence[Path] = (),
    progress: Progress | None = None,
) -> Verification:
    """Reads every byte. Raises RejectedManifest, before reading any, if the manifest cannot be trusted."""
    kind, keys = kind_of(path), [load_public(file) for file in key_files]
    manifest = read_manifest(manifest_file, keys)
    if kind != manifest.origin.kind:
        raise ConfigError(
            f"{printable(manifest_file)} is the manifest of a {manifest.origin.kind}, and {printable(path)} "
            f"is a {kind}. Give the {manifest.origin.kind} that was signed."
        )
    notes = list(_check_chain(manifest, parents, keys))
    meaning = as_in_format_1 if manifest.format == 1 else as_in_gitignore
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
    return Verification(manifest, compare(signed, found), now.problems, notes)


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
    if manifest.format == 1 and (wide := crossing_folders(manifest.origin.ignore)):
        yield (
            f"This manifest is of format 1, in which {printable(wide[0])} also leaves out files in deeper "
            "folders. Sign again to cover those."
        )
