"""The format of a record as a line of the log.

    {"seq":7,"time":1.5,"shared":6,"kind":"step",...,"data":{...},"hash":"...","sig":"..."}
    |---------- prefix -----------||---------- content ---------||--------- seal --------|

The hash covers the previous seal, the prefix and the content, and so every byte before it in the file. The
JSON is strict, so that every parser reads it alike: ASCII, finite numbers, whole characters, no key twice,
and shallow.
"""

import contextlib
import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping, Set
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from gradward._base.events import Event
from gradward._base.signing import Signer, signed_by

FORMAT = "gradward-audit"
VERSION = 1
LONGEST_LINE = 4 * 2**20
MOST_WRITERS = 16
SEAL = 213
NAME = r"audit[\w-]{0,14}\.jsonl"
TOKEN = r"[\w.:+=/-]{1,64}"
KEY = "[0-9a-f]{64}"
UPGRADE = "Upgrade gradward: pip install --upgrade gradward"

Record = dict[str, Any]

_DOMAIN = b"gradward record 1\n"
_COUNT = rb"(?:0|[1-9]\d{0,17})"
PREFIX = re.compile(
    rb'\{"seq":(%b),"time":-?\d{1,18}\.\d{3},"shared":(%b|null),(?="kind":")' % (_COUNT, _COUNT)
)
_SEAL = re.compile(rb',"hash":"[0-9a-f]{64}","sig":"[0-9a-f]{128}"\}\n')
_DEEPEST = 32


@dataclass(frozen=True)
class WriterIdentity:
    """One of the ranks that write an attempt's audit logs: its log's file name and its `Signer.public`."""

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
        rest = b'"workers":%b,"data":%b' % (strict_dumps(event.workers), strict_dumps(event.data))
    except (TypeError, ValueError, RecursionError):
        return None
    if rest.count(b"{") != 1 or rest.count(b"[") >= _DEEPEST - 1 or b"\\" in rest:
        return None
    return b'"kind":"step","step":%d,"message":"",%b' % (event.step, rest)


def _cleaned(kind: str, step: int, message: str, workers: Any, data: Mapping[str, Any]) -> bytes:
    names = [name if type(name) in (int, str) else str(name) for name in _plain(workers)]
    fields = {"kind": str(kind), "step": int(step), "message": str(message), "workers": names, "data": data}
    return strict_dumps(_plain(fields))[1:-1]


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
    record: Record = _strict_loads(line)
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


def strict_dumps(value: object) -> bytes:
    """Raises on a number that is not finite, or a type that JSON lacks. `_plain` removes both."""
    return _ENCODER.encode(value).encode()


def _plain(value: Any, depth: int = 1) -> Any:
    """`value` in the types that strict JSON has."""
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if depth > _DEEPEST:
        return "..."
    if isinstance(value, Mapping):
        return {_plain(str(key)): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    return _plain(_to_builtin(value), depth)


def _to_builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, Set):
        return sorted(value, key=repr)
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def _strict_loads(line: bytes) -> Any:
    """The value on a line that ends in a newline. Raises ValueError unless it is strict."""
    try:
        value, end = _DECODER.raw_decode(line.decode("ascii"))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except (UnicodeDecodeError, json.JSONDecodeError):
        raise ValueError("it is not JSON in ASCII") from None
    if end != len(line) - 1:
        raise ValueError("something follows its end")
    if b"\\" in line or line.count(b"[") + line.count(b"{") > _DEEPEST:
        _check_strict(value, 1)
    return value


def _check_strict(value: Any, depth: int) -> None:
    if isinstance(value, str):
        if value != _plain(value):
            raise ValueError("it holds half a character")
    elif isinstance(value, dict | list):
        if depth > _DEEPEST:
            raise ValueError("it is nested too deeply")
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_strict(item, depth + 1)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("it has a key twice")
    return found


def _refuse_constant(constant: str) -> None:
    raise ValueError(f"it holds a bare {constant}")


_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)
_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=_refuse_constant)
