"""The server's side of attestation by a TPM: credential activation, then a signed quote of the PCRs."""

import hmac
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.kbkdf import KBKDFHMAC, CounterLocation, Mode

from gradward._base.errors import RefusedError
from gradward._server.attestation.certificates import LARGEST_CERTIFICATE, MOST_CERTIFICATES, Certificate
from gradward._server.attestation.measurement import PARTS, AllowList
from gradward._server.attestation.messages import (
    DIGEST,
    TPM,
    Attested,
    Challenge,
    Message,
    check_answers_challenge,
    check_machine,
    checked_message,
    digest_field,
    hex_field,
    holder_of,
    list_field,
    malformed,
    message_of,
)
from gradward._server.attestation.tpm.endorsement import endorsed_key
from gradward._server.attestation.tpm.structures import (
    CODE_PCR,
    LARGEST,
    PCRS,
    AttestationKey,
    Quote,
    binding,
    pcr_digest,
    sized,
)
from gradward._server.identity.identity import key_id

try:
    from cryptography.hazmat.decrepit.ciphers.modes import CFB
except ImportError:  # Before the mode moved there. The TPM knows no other.
    from cryptography.hazmat.primitives.ciphers.modes import CFB


@dataclass(frozen=True)
class TpmVerifier:
    """Checks a worker's TPM quote against the trusted makers, the allow list and the expected boot PCRs."""

    allowed: AllowList
    roots: tuple[Certificate, ...]
    pcrs: Mapping[int, frozenset[str]]
    machines: Mapping[str, frozenset[str]] | None

    def challenge(
        self, name: str, certificate: bytes, offer: object, now: datetime | None = None
    ) -> Challenge:
        fields = checked_message(offer, TPM)
        chain = list_field(fields.get("chain"), "chain", MOST_CERTIFICATES)
        chain = [hex_field(each, "a certificate", LARGEST_CERTIFICATE) for each in chain]
        public = hex_field(fields.get("key"), "key", LARGEST)
        endorsement = endorsed_key(chain, self.roots, now or datetime.now(UTC))
        machine = key_id(endorsement)
        check_machine(self.machines, name, machine)
        nonce, secret = secrets.token_bytes(DIGEST), secrets.token_bytes(DIGEST)
        credential, seed = make_credential(endorsement, AttestationKey.read(public).name, secret)
        message = message_of(TPM, nonce=nonce, credential=credential, seed=seed, pcrs=sorted(self.pcrs))
        private = {"key": public, "secret": secret, "machine": machine.encode()}
        return Challenge(message, name, nonce, holder_of(certificate), private)

    def verify(self, challenge: Challenge, certificate: bytes, evidence: object) -> Attested:
        fields = checked_message(evidence, TPM)
        check_answers_challenge(challenge, certificate, fields)
        quote = _signed_quote(challenge, fields)
        boot = [digest_field(each, "a PCR") for each in list_field(fields.get("pcrs"), "pcrs", PCRS)]
        if len(boot) != len(self.pcrs):
            raise malformed("it does not give each PCR that was asked for")
        expected = pcr_digest(boot, *(digest_field(fields.get(part), part) for part in PARTS))
        if quote.pcrs != (*sorted(self.pcrs), CODE_PCR) or quote.digest != expected:
            raise RefusedError(
                f"What the TPM signed is not what the worker reports: PCR {CODE_PCR} or a boot PCR holds "
                "another measurement. Examine that worker.",
                "bad-quote",
            )
        self._check_boot(boot)
        return Attested(
            TPM, self.allowed.check(fields, TPM), challenge.private["machine"].decode(), hardware=True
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
    attest, signature = (hex_field(fields.get(key), key, LARGEST) for key in ("quote", "signature"))
    if not hmac.compare_digest(digest_field(fields.get("secret"), "secret"), challenge.private["secret"]):
        raise RefusedError(
            "The worker could not open the credential, so its attestation key is not in the TPM whose "
            "certificate it showed. Examine that worker.",
            "wrong-tpm",
        )
    if not AttestationKey.read(challenge.private["key"]).signed(attest, signature):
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


def make_credential(endorsement: rsa.RSAPublicKey, name: bytes, secret: bytes) -> tuple[bytes, bytes]:
    """TPM2_MakeCredential, from part 1 of the TPM 2.0 Library: a credential and its encrypted seed.

    Only the TPM with this EK, and a key called `name`, gets `secret` back.
    """
    seed, sha256 = secrets.token_bytes(32), hashes.SHA256()
    cipher = Cipher(algorithms.AES(_kdfa(seed, b"STORAGE", name, 16)), CFB(bytes(16))).encryptor()
    hidden = cipher.update(sized(secret)) + cipher.finalize()
    integrity = hmac.digest(_kdfa(seed, b"INTEGRITY", b"", 32), hidden + name, "sha256")
    wrapped = endorsement.encrypt(seed, padding.OAEP(padding.MGF1(sha256), sha256, b"IDENTITY\0"))
    return sized(integrity) + hidden, wrapped


def _kdfa(seed: bytes, label: bytes, context: bytes, size: int) -> bytes:
    """The TPM's KDFa, which is NIST SP 800-108 in counter mode."""
    function = KBKDFHMAC(
        hashes.SHA256(), Mode.CounterMode, size, 4, 4, CounterLocation.BeforeFixed, label, context, None
    )
    return function.derive(seed)
