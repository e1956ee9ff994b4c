"""A measurement on the worker's word alone. It catches mistakes, and nobody who lies."""

import secrets
from dataclasses import dataclass
from datetime import datetime

from gradward._server.attestation.allowed import Allowed
from gradward._server.attestation.interface import SELF_REPORTED, Attested, Challenge, Message
from gradward._server.attestation.measurement import Measurer
from gradward._server.attestation.messages import (
    DIGEST,
    check_addressed,
    digest,
    holder_of,
    message_of,
    opened,
)


@dataclass(frozen=True)
class SelfReportedVerifier:
    allowed: Allowed

    def challenge(
        self, name: str, certificate: bytes, offer: object, now: datetime | None = None
    ) -> Challenge:
        opened(offer, SELF_REPORTED)
        nonce = secrets.token_bytes(DIGEST)
        return Challenge(message_of(SELF_REPORTED, nonce=nonce), name, nonce, holder_of(certificate))

    def verify(self, challenge: Challenge, certificate: bytes, evidence: object) -> Attested:
        fields = opened(evidence, SELF_REPORTED)
        check_addressed(challenge, certificate, fields)
        return Attested(SELF_REPORTED, self.allowed.check(fields, SELF_REPORTED), None, hardware=False)


@dataclass(frozen=True)
class SelfReportedAttester:
    measurer: Measurer

    def offer(self) -> Message:
        return message_of(SELF_REPORTED)

    def answer(self, message: object, certificate: bytes) -> Message:
        nonce = digest(opened(message, SELF_REPORTED).get("nonce"), "nonce")
        return message_of(SELF_REPORTED, nonce=nonce, holder=holder_of(certificate), **self.measurer.claim())
