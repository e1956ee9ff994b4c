"""The exchange that every kind of attestation follows: offer, challenge, evidence."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Protocol

TPM = "tpm"
SELF_REPORTED = "self-reported"
KINDS = (TPM, SELF_REPORTED)

Message = dict[str, Any]


@dataclass(frozen=True)
class Challenge:
    """Good for one answer. Only `message` may leave the server."""

    message: Message
    name: str
    nonce: bytes = field(repr=False)
    holder: bytes = field(repr=False)  # The digest of the public key in the worker's certificate.
    kept: Mapping[str, bytes] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Attested:
    """Evidence that passed. `measurement` is `CODE:PACKAGES`; `hardware` is whether a chip signed it."""

    kind: str
    measurement: str
    machine: str | None
    hardware: bool


class Verifier(Protocol):
    """The server's side. It does no I/O, and raises only `RefusedError`, whatever the worker sends."""

    def challenge(
        self, name: str, certificate: bytes, offer: object, now: datetime | None = None
    ) -> Challenge: ...

    def verify(self, challenge: Challenge, certificate: bytes, evidence: object) -> Attested: ...


class Attester(Protocol):
    """The worker's side. A fault on this machine is a `ConfigError`; a bad challenge, a `RefusedError`."""

    def offer(self) -> Message: ...

    def answer(self, message: object, certificate: bytes) -> Message: ...
