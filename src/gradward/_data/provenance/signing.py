"""Signs a folder or a file."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gradward._base.errors import ConfigError, GradwardError, explaining_os_errors
from gradward._base.files import write_atomically
from gradward._base.signing import Signer, load_public
from gradward._base.text import plural, printable
from gradward._data.paths import canonical, to_bytes
from gradward._data.provenance.envelope import MAX_BYTES, RejectedManifest, looks_sealed, seal
from gradward._data.provenance.hashing import HashProgress
from gradward._data.provenance.manifest import MAX_FILES, Manifest, Origin, Step, read_manifest, statement
from gradward._data.provenance.snapshot import gitignore_matcher, kind_of, name_within, take_snapshot
from gradward._data.provenance.verification import describe_manifest, list_problems, problem_objects

_NOT_CODE = (".git", "__pycache__")


@dataclass(frozen=True)
class SignResult:
    """The outcome of signing. If there are `problems`, nothing was written and `manifest` is None."""

    manifest: Manifest | None
    problems: dict[str, str]
    size: int

    def document(self) -> dict[str, Any]:
        if not self.manifest:
            return {"ok": False, "status": "problems", "problems": problem_objects(self.problems)}
        return {"ok": True, "status": "signed", "manifest": self.manifest.document(), "problems": []}

    def lines(self) -> list[str]:
        if not self.manifest:
            headline = "FAILED. Nothing was signed. Mend these, or leave them out with --ignore."
            return [headline, *list_problems(self.problems)]
        headline = f"Signed {plural(len(self.manifest.files), 'file')}, {plural(self.size, 'byte')}."
        return [headline, *describe_manifest(self.manifest)]


def sign_path(
    path: Path,
    key: Path,
    out: Path,
    *,
    source: str | None = None,
    steps: Sequence[str] = (),
    parent: Path | None = None,
    parent_key: Path | None = None,
    ignore: Sequence[str] = (),
    allow: Sequence[Path] = (),
    progress: HashProgress | None = None,
) -> SignResult:
    """Hashes `path` and writes its signed manifest to `out`.

    Bad arguments are refused before the data is read, which may take hours.
    """
    kind, signer = kind_of(path), Signer.load(key)
    if name_within(key, path):
        raise ConfigError(
            f"The private key {printable(key)} lies in the folder, so whoever gets the data could sign "
            "anything. Move it out."
        )
    _check_out(out, path, parent)
    if parent_key and not parent:
        raise ConfigError("--parent-key checks the manifest that --parent names. Give both.")
    version, parent_digest = 1, None
    if parent:
        trusted = load_public(parent_key) if parent_key else signer.public
        version, parent_digest = _next_version(parent, trusted)
    recorded, patterns = tuple(map(_hash_step, steps)), tuple(map(canonical, ignore))
    now = take_snapshot(path, gitignore_matcher(patterns), allow, progress)
    if now.problems:
        return SignResult(None, now.problems, now.size)
    now.files.pop(name_within(out, path) or "", None)
    if not 0 < len(now.files) <= MAX_FILES:
        fix = "Sign its parts one by one." if now.files else "Is it the right one, and is it mounted?"
        raise ConfigError(
            f"{printable(path)} has {len(now.files):,} files to sign, and a manifest holds 1 to "
            f"{MAX_FILES:,}. {fix}"
        )
    origin = Origin(
        kind=kind,
        source=printable(os.path.basename(os.path.abspath(path)) if source is None else source),
        date=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        version=version,
        parent=parent_digest,
        steps=recorded,
        ignore=patterns,
        empty_folders=tuple(now.empty_folders),
    )
    sealed = seal(statement(origin, now.files), signer)
    if len(sealed) > MAX_BYTES:
        raise ConfigError(f"The manifest would be over {MAX_BYTES >> 30} GiB. Sign the folder in parts.")
    with explaining_os_errors(f"Cannot write {printable(out)}", kind=GradwardError):
        write_atomically(Path(os.path.realpath(out)), sealed)
    manifest = Manifest(origin, now.files, hashlib.sha256(sealed).hexdigest(), signer.public)
    return SignResult(manifest, {}, now.size)


def _next_version(parent: Path, key: str) -> tuple[int, str]:
    try:
        earlier = read_manifest(parent, [key])
    except RejectedManifest as error:
        if error.status != "wrong_key":
            raise
        hint = "If the key was replaced since, give the old public one as --parent-key."
        raise RejectedManifest(f"{error} {hint}", error.status) from None
    return earlier.origin.version + 1, earlier.digest


def _check_out(out: Path, path: Path, parent: Path | None) -> None:
    real = os.path.realpath(out)
    if not (os.path.isdir(folder := os.path.dirname(real)) and os.access(folder, os.W_OK)):
        raise ConfigError(f"Cannot write {printable(out)}. Give --out a file in a folder that you can write.")
    if real in (os.path.realpath(each) for each in (path, parent) if each):
        raise ConfigError(f"--out would overwrite {printable(out)}, which is an input. Choose another name.")
    if os.path.exists(real) and not _replaceable(out):
        raise ConfigError(f"{printable(out)} exists and is no manifest, so it is kept. Choose another --out.")


def _replaceable(out: Path) -> bool:
    try:
        return out.is_file() and (out.stat().st_size == 0 or looks_sealed(out))
    except OSError:
        return False


def _hash_step(text: str) -> Step:
    """Records a preprocessing step, given as `NAME=CODE` or as `CODE` alone."""
    name, _, code = ("", "", text) if os.path.exists(text) else text.rpartition("=")
    path = Path(os.path.expanduser(code))
    if not (code and os.path.exists(path)):
        raise ConfigError(
            f"--step {printable(text)}: there is no file or folder {printable(code)!r}. Give the step's name "
            "and its code, as in --step resize=prepare.py."
        )
    found = take_snapshot(path, gitignore_matcher(_NOT_CODE))
    if found.problems:
        file, cause = min(found.problems.items())
        raise ConfigError(f"--step {printable(text)}: cannot hash {printable(file)}. {cause}")
    if path.is_file():
        [digest] = found.files.values()
    else:
        lines = sorted((to_bytes(file), each.encode()) for file, each in found.files.items())
        digest = hashlib.sha256(b"".join(b"%b  %b\n" % (each, file) for file, each in lines)).hexdigest()
    return Step(printable(name or code), digest)
