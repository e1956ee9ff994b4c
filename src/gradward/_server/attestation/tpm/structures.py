"""The structures of the TPM 2.0 Library, part 2, that a verifier reads, and what a quote must hold."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils

from gradward._base.errors import RefusedError
from gradward._server.attestation.messages import DIGEST, malformed

PCRS = 24
CODE_PCR = 23  # Set aside for applications, which may reset it.
LARGEST = 1024

_SHA256, _NULL, _ECDSA, _ECC, _P256 = 0x0B, 0x10, 0x18, 0x23, 0x03
_MADE_BY_TPM, _QUOTE = 0xFF544347, 0x8018
# Each bit, and its value. Only a restricted key refuses to sign a quote that the TPM did not write.
_ATTRIBUTES = {
    "fixedTPM": (1, 1),
    "fixedParent": (4, 1),
    "sensitiveDataOrigin": (5, 1),
    "restricted": (16, 1),
    "decrypt": (17, 0),
    "sign": (18, 1),
}


class _Reader:
    """Reads the big-endian fields of a TPM structure, and refuses one that is too short or too long."""

    def __init__(self, data: bytes, what: str) -> None:
        self._rest, self._what = data, what

    def take(self, count: int) -> bytes:
        if count > len(self._rest):
            raise malformed(f"{self._what} is cut short")
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken

    def number(self, size: int = 2) -> int:
        return int.from_bytes(self.take(size))

    def sized(self) -> bytes:
        return self.take(self.number())

    def expect(self, *numbers: int, size: int = 2) -> None:
        if any(self.number(size) != each for each in numbers):
            raise malformed(f"{self._what} is of another type or algorithm")

    def end(self) -> None:
        if self._rest:
            raise malformed(f"{self._what} is too long")


@dataclass(frozen=True)
class AttestationKey:
    """The attestation key (AK) that signs quotes. Its TPM `name` is a digest that covers its attributes."""

    name: bytes
    key: ec.EllipticCurvePublicKey

    @classmethod
    def read(cls, public: bytes) -> "AttestationKey":
        """From a TPMT_PUBLIC, if it is a key that cannot leave its TPM or sign a forged quote."""
        reader = _Reader(public, "the attestation key")
        reader.expect(_ECC, _SHA256)
        attributes = reader.number(4)
        if wrong := [name for name, (bit, value) in _ATTRIBUTES.items() if attributes >> bit & 1 != value]:
            raise RefusedError(
                f"The worker's attestation key could sign a forged quote: wrong {', '.join(wrong)}. "
                "gradward makes no such key, so examine that worker.",
                "unsafe-key",
            )
        reader.sized()
        reader.expect(_NULL, _ECDSA, _SHA256, _P256, _NULL)
        x, y = int.from_bytes(reader.sized()), int.from_bytes(reader.sized())
        reader.end()
        try:
            key = ec.EllipticCurvePublicNumbers(x, y, ec.SECP256R1()).public_key()
        except ValueError:
            raise malformed("the attestation key is not on its curve") from None
        return cls(_SHA256.to_bytes(2) + hashlib.sha256(public).digest(), key)

    def signed(self, message: bytes, signature: bytes) -> bool:
        """`signature` is a TPMT_SIGNATURE."""
        reader = _Reader(signature, "the quote's signature")
        reader.expect(_ECDSA, _SHA256)
        r, s = int.from_bytes(reader.sized()), int.from_bytes(reader.sized())
        reader.end()
        try:
            self.key.verify(utils.encode_dss_signature(r, s), message, ec.ECDSA(hashes.SHA256()))
        except InvalidSignature:
            return False
        return True


@dataclass(frozen=True)
class Quote:
    """What a TPM signed: a digest of the chosen PCRs, bound to one challenge."""

    binding: bytes
    pcrs: tuple[int, ...]
    digest: bytes

    @classmethod
    def read(cls, attest: bytes) -> "Quote":
        """From a TPMS_ATTEST over the SHA-256 bank."""
        reader = _Reader(attest, "the quote")
        reader.expect(_MADE_BY_TPM, size=4)
        reader.expect(_QUOTE)
        reader.sized()  # The signer.
        binding = reader.sized()
        reader.take(17 + 8)  # The clock, and the firmware's version.
        reader.expect(1, size=4)
        reader.expect(_SHA256)
        chosen = int.from_bytes(reader.take(reader.number(1)), "little")
        digest = reader.sized()
        reader.end()
        return cls(binding, tuple(at for at in range(chosen.bit_length()) if chosen >> at & 1), digest)


def sized(data: bytes) -> bytes:
    return len(data).to_bytes(2) + data


def binding(nonce: bytes, holder: bytes) -> bytes:
    """What the TPM is asked to sign beside the PCRs."""
    return hashlib.sha256(b"gradward quote 1\0" + nonce + holder).digest()


def pcr_digest(boot: Iterable[bytes], code: bytes, packages: bytes) -> bytes:
    """A quote's digest of the boot PCRs, and of PCR 23 once it is reset and extended by the measurement."""
    value = bytes(DIGEST)
    for part in (code, packages):
        value = hashlib.sha256(value + part).digest()
    return hashlib.sha256(b"".join(boot) + value).digest()
