"""Attestation without hardware: the worker reports its own measurement. It catches mistakes, not lies."""

import secrets
from dataclasses import dataclass
from datetime import datetime

from gradward._server.attestation.measurement import AllowList, Measurer
from gradward._server.attestation.messages import (
    DIGEST,
    SELF_REPORTED,
    Attested,
    Challenge,
    Message,
    check_answers_challenge,
    checked_message,
    digest_field,
    holder_of,
    message_of,
)


@dataclass(frozen=True)
class SelfReportedVerifier:
    """Checks a worker's self-reported measurement against the allow list."""

    allowed: AllowList

    def challenge(
        self, name: str, certificate: bytes, offer: object, now: datetime | None = None
    ) -> Challenge:
        checked_message(offer, SELF_REPORTED)
        nonce = secrets.token_bytes(DIGEST)
        return Challenge(message_of(SELF_REPORTED, nonce=nonce), name, nonce, holder_of(certificate))

    def verify(self, challenge: Challenge, certificate: bytes, evidence: object) -> Attested:
        fields = checked_message(evidence, SELF_REPORTED)
        check_answers_challenge(challenge, certificate, fields)
        return Attested(SELF_REPORTED, self.allowed.check(fields, SELF_REPORTED), None, hardware=False)


@dataclass(frozen=True)
class SelfReportedAttester:
    """Answers a challenge with this worker's own measurement, unsigned."""

    measurer: Measurer

    def offer(self) -> Message:
        return message_of(SELF_REPORTED)

    def answer(self, message: object, certificate: bytes) -> Message:
        nonce = digest_field(checked_message(message, SELF_REPORTED).get("nonce"), "nonce")
        return message_of(SELF_REPORTED, nonce=nonce, holder=holder_of(certificate), **self.measurer.claim())
