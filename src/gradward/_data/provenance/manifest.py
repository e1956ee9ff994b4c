"""The manifest: an in-toto statement with one subject for each file."""

import dataclasses
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote_to_bytes

from gradward._base.errors import ConfigError
from gradward._base.text import printable
from gradward._data.paths import from_bytes, is_safe, to_bytes
from gradward._data.provenance.envelope import RejectedManifest, reject_duplicate_keys, unseal

STATEMENT = "https://in-toto.io/Statement/v1"
FORMAT = 2  # It differs from 1 only in what the patterns in `ignore` mean.
MAX_FILES = 20_000_000

_PREDICATE = "urn:gradward:manifest:v"
_DIGEST = re.compile("[0-9a-f]{64}")
_SURROGATE = re.compile("[\ud800-\udfff]")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Step:
    """A preprocessing step, and the digest of its code."""

    name: str
    sha256: str


@dataclass(frozen=True)
class Origin:
    """Where signed data came from and how it was made: the in-toto statement's predicate.

    `parent` is the SHA-256 of the manifest of the version before.
    """

    kind: str
    source: str
    date: str
    version: int
    parent: str | None
    steps: tuple[Step, ...]
    ignore: tuple[str, ...]
    empty_folders: tuple[str, ...]


@dataclass(frozen=True)
class Manifest:
    """A signed list of files, as it was read or written.

    `files` has a digest by name. `digest` is the file's own, and `signer` the trusted key that signed.
    """

    origin: Origin
    files: dict[str, str]
    digest: str
    signer: str | None
    format: int = FORMAT

    def document(self) -> dict[str, Any]:
        fields = {"sha256": self.digest, "signer": self.signer, "files": len(self.files)}
        return fields | dataclasses.asdict(self.origin)


def statement(origin: Origin, files: dict[str, str]) -> bytes:
    """The statement's JSON. It is built as text, since a dict for each file costs as much as hashing it."""
    subjects = ",".join(
        [
            f'{{"name":{encode_basestring_ascii(name)},"digest":{{"sha256":"{files[name]}"}}}}'
            if name.isascii() or not _SURROGATE.search(name)
            # JSON holds only Unicode.
            else f'{{"uri":"file:{quote(to_bytes(name))}","digest":{{"sha256":"{files[name]}"}}}}'
            for name in sorted(files)
        ]
    )
    fields = dataclasses.asdict(origin)
    fields["empty_folders"] = [quote(to_bytes(name)) for name in origin.empty_folders]
    predicate = json.dumps(fields, separators=(",", ":"))
    # Without patterns the formats are the same, and more verifiers read the first.
    version = FORMAT if origin.ignore else 1
    return (
        f'{{"_type":"{STATEMENT}","predicateType":"{_PREDICATE}{version}","predicate":{predicate},'
        f'"subject":[{subjects}]}}'
    ).encode()


def read_manifest(path: Path, keys: Collection[str] | None) -> Manifest:
    """Raises RejectedManifest unless one of `keys` signed it. The statement is parsed only after that."""
    payload, signer, digest = unseal(path, keys)
    try:
        found = json.loads(payload, object_pairs_hook=_compact_object)
        kind = _typed(found["predicateType"], str)
        if found["_type"] != STATEMENT or not kind.startswith(_PREDICATE):
            raise ValueError("it is a statement of another kind")
        if (version := kind.removeprefix(_PREDICATE)) not in map(str, range(1, FORMAT + 1)):
            raise ConfigError(
                f"{printable(path)} is a manifest of format {printable(version[:20])}, and "
                f"this gradward reads formats up to {FORMAT}. Upgrade gradward."
            )
        origin, files = _parse_origin(found["predicate"]), _parse_subjects(_typed(found["subject"], list))
        if origin.kind == "file" and len(files) != 1:
            raise ValueError("it is for one file, but lists several")
    except ConfigError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = str(error) if type(error) is ValueError else "a field is missing or has the wrong type"
        raise RejectedManifest(
            f"{printable(path)} is no valid manifest: {printable(cause[:200])}. Have the data signed again "
            "with `gradward data sign`."
        ) from None
    return Manifest(origin, files, digest, signer, int(version))


def _compact_object(pairs: list[tuple[str, Any]]) -> Any:
    """Keeps the usual digest set and subject as tuples, in a fraction of the memory."""
    if len(pairs) == 1 and pairs[0][0] == "sha256":
        return pairs[0]
    if len(pairs) == 2 and pairs[0][0] == "name" and pairs[1][0] == "digest":
        return pairs[0][1], _sha256(pairs[1][1])
    return reject_duplicate_keys(pairs)


def _sha256(digests: Any) -> Any:
    return digests[1] if type(digests) is tuple else digests["sha256"]


def _parse_subjects(subjects: list[Any]) -> dict[str, str]:
    if not 0 < len(subjects) <= MAX_FILES:
        raise ValueError(f"it lists {len(subjects):,} files, and may list 1 to {MAX_FILES:,}")
    files: dict[str, str] = {}
    for subject in subjects:
        if type(subject) is tuple:
            name, digest = subject
        else:
            name = subject["name"] if "name" in subject else _unquoted(subject["uri"].removeprefix("file:"))
            digest = _sha256(subject["digest"])
        if type(name) is not str or not is_safe(name):
            raise ValueError(f"{name!r:.100} is not a plain path inside the folder")
        if name in files:
            raise ValueError(f"it lists {name} twice")
        files[name] = _digest(digest)
    return files


def _parse_origin(fields: Any) -> Origin:
    origin = Origin(
        kind=fields["kind"],
        source=_typed(fields["source"], str),
        date=_typed(fields["date"], str),
        version=_typed(fields["version"], int),
        parent=None if fields["parent"] is None else _digest(fields["parent"]),
        steps=tuple(Step(_typed(step["name"], str), _digest(step["sha256"])) for step in fields["steps"]),
        ignore=tuple(_typed(pattern, str) for pattern in _typed(fields["ignore"], list)),
        empty_folders=tuple(map(_unquoted, _typed(fields["empty_folders"], list))),
    )
    if origin.kind not in ("file", "folder") or not 0 < origin.version < 2**53:
        raise ValueError("its kind or its version is out of range")
    if not all(map(is_safe, origin.empty_folders)):
        raise ValueError("an empty folder's name is not a plain path inside the folder")
    return origin


def _unquoted(text: str) -> str:
    return from_bytes(unquote_to_bytes(text))


def _digest(value: str) -> str:
    if not _DIGEST.fullmatch(value):
        raise ValueError(f"{value!r:.100} is no SHA-256 digest")
    return value


def _typed(value: Any, kind: type[_T]) -> _T:
    if type(value) is not kind:
        raise TypeError
    return value
