"""Checks that a trusted maker certified a TPM's endorsement key (EK)."""

from collections.abc import Sequence
from datetime import datetime

from cryptography.hazmat.primitives.asymmetric import rsa

from gradward._base.errors import RefusedError
from gradward._base.text import printable
from gradward._server.attestation.certificates import Certificate, path_to_root

_BITS, _EXPONENT = 2048, 65537


def endorsed_key(chain: Sequence[bytes], roots: Sequence[Certificate], now: datetime) -> rsa.RSAPublicKey:
    """The key in the first of `chain`. The others are authorities that may lead from it to a root."""
    try:
        leaf, *others = map(Certificate.read, chain)
    except ValueError:
        raise _untrusted("cannot be read. Check the TPM's NV index 0x01c00002.") from None
    if not path_to_root(leaf, others, roots):
        issuer = ", ".join(value.decode(errors="replace") for _, value in leaf.issuer)[:200]
        raise _untrusted(
            f"is not signed by any of attestation.roots. It names its issuer as "
            f"'{printable(issuer)}'. If you trust that maker, add its root and intermediate "
            "certificates. Signatures must be RSA or ECDSA, with SHA-2."
        )
    others, roots = ([each for each in some if each.start <= now <= each.end] for some in (others, roots))
    if not leaf.start <= now <= leaf.end or not path_to_root(leaf, others, roots):
        raise _untrusted(
            f"is valid from {leaf.start.date()} to {leaf.end.date()}, but it or one of its issuers is not "
            f"valid on {now.date()}. Check the server's clock, or get current certificates from the maker."
        )
    if not leaf.endorses:
        raise _untrusted("was issued for something other than a TPM's endorsement key. Provision the TPM.")
    key = leaf.public_key()
    if not isinstance(key, rsa.RSAPublicKey) or (key.key_size, key.public_numbers().e) != (_BITS, _EXPONENT):
        raise _untrusted("is not for an RSA-2048 key, the only kind that is supported.")
    return key


def _untrusted(why: str) -> RefusedError:
    return RefusedError(f"The EK certificate of the worker's TPM {why}", "untrusted-tpm")
