"""TPM2_MakeCredential, as the TPM 2.0 Library defines it in part 1, "Credential Protection"."""

import secrets

from cryptography.hazmat.primitives import hashes, hmac
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.kbkdf import KBKDFHMAC, CounterLocation, Mode

from gradward._server.attestation.tpm.structures import sized

try:
    from cryptography.hazmat.decrepit.ciphers.modes import CFB
except ImportError:  # Before the mode moved there. The TPM knows no other.
    from cryptography.hazmat.primitives.ciphers.modes import CFB


def make_credential(endorsement: rsa.RSAPublicKey, name: bytes, secret: bytes) -> tuple[bytes, bytes]:
    """A credential and its seed. Only the TPM with this EK, and a key called `name`, gets `secret` back."""
    seed, sha256 = secrets.token_bytes(32), hashes.SHA256()
    cipher = Cipher(algorithms.AES(_derive(seed, b"STORAGE", name, 16)), CFB(bytes(16))).encryptor()
    hidden = cipher.update(sized(secret)) + cipher.finalize()
    integrity = hmac.HMAC(_derive(seed, b"INTEGRITY", b"", 32), sha256)
    integrity.update(hidden + name)
    wrapped = endorsement.encrypt(seed, padding.OAEP(padding.MGF1(sha256), sha256, b"IDENTITY\0"))
    return sized(integrity.finalize()) + hidden, wrapped


def _derive(seed: bytes, label: bytes, context: bytes, size: int) -> bytes:
    """The TPM's KDFa, which is NIST SP 800-108 in counter mode."""
    function = KBKDFHMAC(
        hashes.SHA256(), Mode.CounterMode, size, 4, 4, CounterLocation.BeforeFixed, label, context, None
    )
    return function.derive(seed)
