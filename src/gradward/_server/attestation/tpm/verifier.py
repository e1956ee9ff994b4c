"""The server's side of attestation by a TPM."""

import hmac
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from gradward._base.errors import RefusedError
from gradward._base.text import printable
from gradward._server.attestation.allowed import Allowed
from gradward._server.attestation.interface import TPM, Attested, Challenge, Message
from gradward._server.attestation.measurement import PARTS
from gradward._server.attestation.messages import (
    DIGEST,
    binary,
    check_addressed,
    digest,
    holder_of,
    items,
    malformed,
    message_of,
    opened,
)
from gradward._server.attestation.tpm.certificates import Certificate, fingerprint
from gradward._server.attestation.tpm.credential import make_credential
from gradward._server.attestation.tpm.endorsement import LARGEST_CERTIFICATE, MOST_CERTIFICATES, endorsed_key
from gradward._server.attestation.tpm.structures import (
    CODE_PCR,
    LARGEST,
    PCRS,
    AttestationKey,
    Quote,
    binding,
    pcr_digest,
)


@dataclass(frozen=True)
class TpmVerifier:
    allowed: Allowed
    roots: tuple[Certificate, ...]
    pcrs: Mapping[int, frozenset[str]]
    machines: Mapping[str, frozenset[str]] | None

    def challenge(
        self, name: str, certificate: bytes, offer: object, now: datetime | None = None
    ) -> Challenge:
        fields = opened(offer, TPM)
        chain = items(fields.get("chain"), "chain", MOST_CERTIFICATES)
        chain = [binary(each, "a certificate", LARGEST_CERTIFICATE) for each in chain]
        public = binary(fields.get("key"), "key", LARGEST)
        endorsement = endorsed_key(chain, self.roots, now or datetime.now(UTC))
        machine = fingerprint(endorsement)
        self._check_machine(name, machine)
        nonce, secret = secrets.token_bytes(DIGEST), secrets.token_bytes(DIGEST)
        credential, seed = make_credential(endorsement, AttestationKey.read(public).name, secret)
        message = message_of(TPM, nonce=nonce, credential=credential, seed=seed, pcrs=sorted(self.pcrs))
        kept = {"key": public, "secret": secret, "machine": machine.encode()}
        return Challenge(message, name, nonce, holder_of(certificate), kept)

    def verify(self, challenge: Challenge, certificate: bytes, evidence: object) -> Attested:
        fields = opened(evidence, TPM)
        check_addressed(challenge, certificate, fields)
        quote = _signed_quote(challenge, fields)
        boot = [digest(each, "a PCR") for each in items(fields.get("pcrs"), "pcrs", PCRS)]
        if len(boot) != len(self.pcrs):
            raise malformed("it does not give each PCR that was asked for")
        expected = pcr_digest(boot, *(digest(fields.get(part), part) for part in PARTS))
        if quote.pcrs != (*sorted(self.pcrs), CODE_PCR) or quote.digest != expected:
            raise RefusedError(
                f"What the TPM signed is not what the worker reports: PCR {CODE_PCR} or a boot PCR holds "
                "another measurement. Examine that worker.",
                "bad-quote",
            )
        self._check_boot(boot)
        return Attested(
            TPM, self.allowed.check(fields, TPM), challenge.kept["machine"].decode(), hardware=True
        )

    def _check_machine(self, name: str, machine: str) -> None:
        if self.machines is not None and machine not in self.machines.get(name, ()):
            raise RefusedError(
                f"attestation.machines does not allow {printable(name)} on the machine {machine}. "
                "If it belongs there, add that value under its name.",
                "wrong-machine",
            )

    def _check_boot(self, values: list[bytes]) -> None:
        wrong = [
            f"PCR {index}, {value.hex()}, is not in attestation.pcrs.{index}."
            for index, value in zip(sorted(self.pcrs), values, strict=True)
            if value.hex() not in self.pcrs[index]
        ]
        if wrong:
            raise RefusedError(
                f"The worker's machine booted differently. {' '.join(wrong)} If you updated its firmware, "
                "boot loader or kernel, add the new value to job.toml; if not, examine the machine.",
                "boot-changed",
            )


def _signed_quote(challenge: Challenge, fields: Message) -> Quote:
    """The quote, if the TPM that was challenged made it for this challenge and this certificate."""
    attest, signature = (binary(fields.get(key), key, LARGEST) for key in ("quote", "signature"))
    if not hmac.compare_digest(digest(fields.get("secret"), "secret"), challenge.kept["secret"]):
        raise RefusedError(
            "The worker could not open the credential, so its attestation key is not in the TPM whose "
            "certificate it showed. Examine that worker.",
            "wrong-tpm",
        )
    if not AttestationKey.read(challenge.kept["key"]).signed(attest, signature):
        raise RefusedError(
            "The quote is not signed by the worker's TPM: it was altered, or comes from another machine. "
            "Examine that worker.",
            "bad-quote",
        )
    quote = Quote.read(attest)
    if quote.binding != binding(challenge.nonce, challenge.holder):
        raise RefusedError(
            "The quote was made for an earlier challenge or for another worker, though the evidence says "
            "otherwise. Examine that worker.",
            "replayed",
        )
    return quote
