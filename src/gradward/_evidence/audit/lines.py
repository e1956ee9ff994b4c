"""A record as a line of the log.

    {"seq":7,"time":1.5,"shared":6,"kind":"step",...,"data":{...},"hash":"...","sig":"..."}
    |---------- prefix -----------||---------- content ---------||--------- seal --------|

The hash covers the previous seal, the prefix and the content, and so every byte before it in the file.
"""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from gradward._base.events import Event
from gradward._base.signing import Signer, signed_by
from gradward._evidence.audit import strict

FORMAT = "gradward-audit"
VERSION = 1
LONGEST_LINE = 4 * 2**20
MOST_KEEPERS = 16
SEAL = 213
NAME = r"audit[\w-]{0,14}\.jsonl"
TOKEN = r"[\w.:+=/-]{1,64}"
UPGRADE = "Upgrade gradward: pip install --upgrade gradward"

Record = dict[str, Any]

_DOMAIN = b"gradward record 1\n"
_COUNT = rb"(?:0|[1-9]\d{0,17})"
PREFIX = re.compile(
    rb'\{"seq":(%b),"time":-?\d{1,18}\.\d{3},"shared":(%b|null),(?="kind":")' % (_COUNT, _COUNT)
)
_SEAL = re.compile(rb',"hash":"[0-9a-f]{64}","sig":"[0-9a-f]{128}"\}\n')


@dataclass(frozen=True)
class WriterIdentity:
    """One of the writers of an attempt: its log's file name and its `Signer.public`."""

    log: str
    key: str


def content_of(event: Event, own: Mapping[str, Any] | None = None) -> bytes:
    """What an event says, as a line holds it. `own` is added to its data. Never raises."""
    try:
        content = _plain_step(event) or _cleaned(
            event.kind, event.step, event.message, event.workers, {**event.data, **(own or {})}
        )
        if len(content) < LONGEST_LINE - 1024:
            return content
        omitted = f"{len(content)} bytes with SHA-256 {sha256(content).hexdigest()}"
    except Exception as error:  # Whatever a value's own methods raise must not reach the training loop.
        omitted = f"values that cannot be written: {type(error).__name__}"
    step = event.step if isinstance(event.step, int) else 0
    return _cleaned(
        event.kind[:100], step, str(event.message)[:1000], (), {"omitted": omitted, **(own or {})}
    )


def _plain_step(event: Event) -> bytes | None:
    """Nearly every record is a step whose values need no cleaning, which would take longer than the rest."""
    if event.kind != "step" or type(event.step) is not int or event.message != "":
        return None
    if not ({*map(type, event.workers)} <= {int, str} and {*map(type, event.data)} <= {str}):
        return None
    try:
        rest = b'"workers":%b,"data":%b' % (strict.dumps(event.workers), strict.dumps(event.data))
    except (TypeError, ValueError, RecursionError):
        return None
    if rest.count(b"{") != 1 or rest.count(b"[") >= strict.DEEPEST - 1 or b"\\" in rest:
        return None
    return b'"kind":"step","step":%d,"message":"",%b' % (event.step, rest)


def _cleaned(kind: str, step: int, message: str, workers: Any, data: Mapping[str, Any]) -> bytes:
    names = [name if type(name) in (int, str) else str(name) for name in strict.plain(workers)]
    fields = {"kind": str(kind), "step": int(step), "message": str(message), "workers": names, "data": data}
    return strict.dumps(strict.plain(fields))[1:-1]


def kind_of(content: bytes) -> str:
    return content[8:48].partition(b'"')[0].decode("latin-1")


def sealed(
    previous: bytes, seq: int, time: float, shared: int | None, content: bytes, signer: Signer
) -> bytes:
    """The whole line that follows the seal `previous`."""
    place = b"null" if shared is None else b"%d" % shared
    body = b'{"seq":%d,"time":%.3f,"shared":%b,%b' % (seq, time, place, content)
    digest = sha256(previous + body).hexdigest().encode()
    return b'%b,"hash":"%b","sig":"%b"}\n' % (body, digest, signer.sign(_DOMAIN, digest))


def hash_in(line: bytes) -> bytes:
    """The hash in a line, or in a seal alone."""
    return line[9 - SEAL : 73 - SEAL]


def has_seal(line: bytes) -> bool:
    return _SEAL.fullmatch(line, max(len(line) - SEAL, 0)) is not None


def follows(previous: bytes, line: bytes) -> bool:
    return sha256(previous + line[:-SEAL]).hexdigest().encode() == hash_in(line)


def is_signed(line: bytes, key: str) -> bool:
    return has_seal(line) and signed_by(key, _DOMAIN, hash_in(line), line[-131:-3])


def parse(line: bytes) -> Record:
    """The record on a line. Raises ValueError, with the reason, if it is none."""
    record: Record = strict.loads(line)
    check_fields(record)
    return record


def check_fields(record: Any) -> None:
    if not (
        type(record) is dict
        and type(record.get("seq")) is int
        and type(record.get("time")) in (float, int)
        and type(record.get("kind")) is str
        and type(record.get("step")) is int
        and abs(record["step"]) < 10**18
        and type(record.get("message")) is str
        and type(record.get("data")) is dict
        and type(workers := record.get("workers")) is list
        and (not workers or all(type(worker) in (int, str) for worker in workers))
    ):
        raise ValueError("a field is missing or of the wrong type")


def newer_version(previous: bytes, line: bytes) -> int | None:
    """The version that a start record declares, if it is later than ours and not merely an edit."""
    if has_seal(line) and not follows(previous, line):
        return None
    with contextlib.suppress(ValueError, RecursionError, LookupError, TypeError):
        data = json.loads(line)["data"]
        if data["format"] == FORMAT and type(data["version"]) is int and VERSION < data["version"] < 10**6:
            return int(data["version"])
    return None


def is_torn(rest: bytes, previous: bytes, key: str) -> bool:
    """Whether a crash can have left `rest` after the last whole line. Lost power may leave zeros."""
    begun = rest.partition(b"\0")[0]
    if begun[:1] not in (b"", b"{") or not begun.isascii():
        return False
    try:
        record, _ = json.JSONDecoder().raw_decode(begun.decode())
    except (ValueError, RecursionError):
        return True
    # Other tools would show a whole object as a record, so it must be a true one that lacks only its newline.
    line, data = begun + b"\n", record.get("data")
    signer = data.get("key") if record.get("kind") == "start" and isinstance(data, dict) else key
    return follows(previous, line) and is_signed(line, str(signer))
