"""A head: the writer's signed statement of how long its log is, and how it ends."""

import re
from typing import Any, NamedTuple, get_type_hints

from gradward._base.signing import Signer, signed_by
from gradward._evidence.audit import lines

# One sector, which a disk writes whole or not at all.
SIZE = 512
NO_HASH = "0" * 64

_DOMAIN = b"gradward head 1\n"
_OPENING = b'{"format":"gradward-head","version":'
_BODY = (
    '{"format":"gradward-head","version":1,"log":"%s","attempt":"%s","records":%d,"bytes":%d,"synced":%d,'
    '"hash":"%s","key":"%s"'
)
_HEAD = re.compile(
    rb'(\{"format":"gradward-head","version":1,"log":"(%b)","attempt":"(%b)",'
    rb'"records":(\d{1,18}),"bytes":(\d{1,18}),"synced":(\d{1,18}),"hash":"([0-9a-f]{64})",'
    rb'"key":"([0-9a-f]{64})"),"sig":"([0-9a-f]{128})"\}' % (lines.NAME.encode(), lines.TOKEN.encode())
)


class Head(NamedTuple):
    """A writer's claim that its log has that many records and bytes, and ends in that hash.

    `synced` records were known to be on the disk itself, where lost power cannot take them.
    """

    log: str
    attempt: str
    records: int
    size: int
    synced: int
    hash: str
    key: str


# A head's fields as JSON names them, with their types.
_FIELDS = {"bytes" if name == "size" else name: kind for name, kind in get_type_hints(Head).items()}


def as_fields(head: Head) -> dict[str, Any]:
    """For a start record. With its signature, anyone could put it back and cut off the later attempts."""
    return dict(zip(_FIELDS, head, strict=True))


def from_fields(fields: Any) -> Head | None:
    """The head that a start record says its writer found."""
    if not isinstance(fields, dict) or any(type(fields.get(k)) is not t for k, t in _FIELDS.items()):
        return None
    return Head(*(fields[name] for name in _FIELDS))


def signed(head: Head, signer: Signer) -> bytes:
    body = (_BODY % head).encode()
    return (b'%b,"sig":"%b"}' % (body, signer.sign(_DOMAIN, body))).ljust(SIZE - 1) + b"\n"


def claimed(text: bytes) -> Head | None:
    """What a head says, whoever signed it."""
    if not (match := _HEAD.fullmatch(text.strip())):
        return None
    log, attempt, records, size, synced, digest, key = (part.decode() for part in match.groups()[1:-1])
    return Head(log, attempt, int(records), int(size), int(synced), digest, key)


def is_signed(text: bytes) -> bool:
    """Whether the key that a head names has signed it."""
    match = _HEAD.fullmatch(text.strip())
    return match is not None and signed_by(match[8].decode(), _DOMAIN, match[1], match[9])


def checked(file: bytes) -> Head | None:
    """The head in a head file, if every byte of that is as its key's holder wrote it."""
    exact = file == file.strip().ljust(SIZE - 1) + b"\n"
    return claimed(file) if exact and is_signed(file) else None


def newer_version(file: bytes) -> int | None:
    """The version that a head declares, if it is later than ours and not merely an edit."""
    match = re.match(re.escape(_OPENING) + rb"(\d{1,6})\b", file)
    if not match or int(match[1]) <= lines.VERSION or is_signed(_OPENING + b"1" + file[match.end() :]):
        return None
    return int(match[1])
