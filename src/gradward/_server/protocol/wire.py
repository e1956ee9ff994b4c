"""The frames of a call. A request and a response are each one header, then the chunks of any body.

A header is `GWD`, a version byte and a JSON object. A body is raw values, whose layout both sides know.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from gradward._base.errors import RefusedError
from gradward._base.text import printable

VERSION = 1
METHOD = "/gradward.Server/Call"
SESSION = "gradward-session"  # The key of a call's metadata that holds its process's secret token.
CHUNK = 1 << 20
LONGEST_HEADER = 192 << 10  # Room for a TPM's certificates and quote.
_MAGIC = b"GWD"
_NAMES = {str: "text", int: "a whole number", float: "a number", dict: "an object", bool: "true or false"}
_LONGEST_TEXT = 32 << 10  # Room for a chain of certificates.
_LONGEST_REFUSAL = 1500

Kind = TypeVar("Kind")


def malformed(what: str) -> RefusedError:
    return RefusedError(f"The message is malformed: {what}.", "malformed")


def unmasked(least: int, size: int | None) -> RefusedError:
    """The refusal for a worker that asks for larger groups than the server has."""
    offered = "asks for plain gradients" if size is None else f"has groups of {size}"
    return RefusedError(
        f"The worker masks its gradient only in groups of {least} or more, and the server {offered}. Set "
        f"secure_groups = {least} in the server's job.toml.",
        "unmasked",
    )


def encode(**fields: object) -> bytes:
    return _MAGIC + bytes([VERSION]) + json.dumps(fields, separators=(",", ":")).encode()


def pieces(body: bytes) -> Iterator[bytes]:
    return (body[at : at + CHUNK] for at in range(0, len(body), CHUNK))


def refusal(error: RefusedError) -> str:
    """The details of the status `PERMISSION_DENIED`, in which a refused call ends."""
    return f"{error.reason} {error}"[:_LONGEST_REFUSAL]


def read_refusal(details: str) -> RefusedError:
    reason, _, message = details.partition(" ")
    return RefusedError(printable(message), reason)


class Header:
    """The parsed first frame of a call. A field has the type asked for, or raises `RefusedError`."""

    def __init__(self, frame: bytes, longest: int = LONGEST_HEADER) -> None:
        if len(frame) > longest:
            raise malformed(f"a header has at most {longest:,} bytes, not {len(frame):,}")
        if not frame.startswith(_MAGIC) or len(frame) == len(_MAGIC):
            raise malformed("it is not gradward's protocol")
        if (version := frame[len(_MAGIC)]) != VERSION:
            raise RefusedError(
                f"One side speaks version {version} of the protocol, and the other version {VERSION}. "
                "Install the same gradward on both.",
                "version",
            )
        try:
            fields = json.loads(frame[len(_MAGIC) + 1 :].decode())
        except (ValueError, RecursionError):
            raise malformed("the header is not JSON") from None
        if not isinstance(fields, dict):
            raise malformed("the header is not a JSON object")
        self.fields: Mapping[str, Any] = fields

    def only(self, *keys: str) -> None:
        if extra := self.fields.keys() - keys:
            raise malformed(f"it has the unknown key {min(extra)[:40]!a}")

    def get(self, key: str, kind: type[Kind]) -> Kind | None:
        value = self.fields.get(key)
        if value is not None and type(value) is not kind:
            raise malformed(f"{key} must be {_NAMES[kind]}")
        if (isinstance(value, str) and len(value) > _LONGEST_TEXT) or (
            isinstance(value, int) and not 0 <= value < 2**63
        ):
            raise malformed(f"{key} is out of range")
        return value

    def need(self, key: str, kind: type[Kind]) -> Kind:
        if (value := self.get(key, kind)) is None:
            raise malformed(f"{key} is missing")
        return value
