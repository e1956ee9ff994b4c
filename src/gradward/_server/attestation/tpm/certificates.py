"""Reads TPM makers' certificates, and checks that a trusted maker certified an endorsement key (EK).

`cryptography` refuses to load some real ones, such as Nuvoton's, whose names are out of DER's order. So
asn1crypto reads the fields, and `cryptography` checks the signatures over the bytes as they came.
"""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from asn1crypto import algos, core, parser, x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa

from gradward._base.errors import RefusedError
from gradward._base.files import pem_text
from gradward._base.text import printable

_HASHES = (hashes.SHA256(), hashes.SHA384(), hashes.SHA512())
_WITH_RSA = {algos.SignedDigestAlgorithmId.unmap(f"{each.name}_rsa"): each for each in _HASHES}
_WITH_ECDSA = {algos.SignedDigestAlgorithmId.unmap(f"{each.name}_ecdsa"): each for each in _HASHES}
_RSA_KEYS = ("1.2.840.113549.1.1.1", "1.2.840.113549.1.1.7")  # The second is RSAES-OAEP.
_EK_PURPOSE = x509.KeyPurposeId.map("2.23.133.8.1")
_TPM_MANUFACTURER = core.ObjectIdentifier("2.23.133.2.1").dump()
_UNLIMITED = 99
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]*)-----END CERTIFICATE-----")

Name = tuple[tuple[bytes, bytes], ...]
MOST_CERTIFICATES = 8
LARGEST_CERTIFICATE = 4096
_BITS, _EXPONENT = 2048, 65537


@dataclass(frozen=True)
class Certificate:
    """The fields of an X.509 certificate that the check of an endorsement key needs."""

    signed: bytes
    algorithm: str
    signature: bytes
    issuer: Name
    subject: Name
    start: datetime
    end: datetime
    key: bytes
    depth: int | None  # How many CAs may follow it. None if it is not a CA.
    endorses: bool  # Whether it says that its key is a TPM's endorsement key.

    @classmethod
    def read(cls, data: bytes) -> "Certificate":
        """Raises `ValueError`. Whatever follows the certificate is ignored."""
        try:
            return cls._of(x509.Certificate.load(data))
        except (TypeError, LookupError, AttributeError, OverflowError) as error:
            raise ValueError("it is not a certificate") from error

    @classmethod
    def _of(cls, certificate: Any) -> "Certificate":
        # Not `dump()`, which may encode the fields anew and so break the signature.
        signed = certificate.contents[: parser.peek(certificate.contents)]
        fields = certificate["tbs_certificate"]
        extensions = {each["extn_id"].native: each for each in fields["extensions"]}

        def extension(name: str) -> Any:
            return extensions[name]["extn_value"].native if name in extensions else None

        usage, depth = extension("key_usage"), _path_length(extension("basic_constraints"))
        if (purposes := extension("extended_key_usage")) is not None:
            of_a_tpm = _EK_PURPOSE in purposes
        else:
            names = extensions.get("subject_alt_name")
            of_a_tpm = names is not None and _TPM_MANUFACTURER in names.contents
        return cls(
            signed=signed,
            algorithm=_algorithm(fields["signature"]),
            signature=certificate["signature_value"].contents[1:],
            issuer=_name(fields["issuer"]),
            subject=_name(fields["subject"]),
            start=_time(fields["validity"]["not_before"]),
            end=_time(fields["validity"]["not_after"]),
            key=_key(fields["subject_public_key_info"]),
            depth=depth if usage is None or "key_cert_sign" in usage else None,
            endorses=of_a_tpm and depth is None and (usage is None or "key_encipherment" in usage),
        )

    def public_key(self) -> object:
        """None if it cannot be read."""
        try:
            return serialization.load_der_public_key(self.key)
        except (ValueError, UnsupportedAlgorithm):
            return None

    def issued(self, other: "Certificate") -> bool:
        key = self.public_key() if other.issuer == self.subject else None
        try:
            if isinstance(key, rsa.RSAPublicKey) and other.algorithm in _WITH_RSA:
                key.verify(other.signature, other.signed, padding.PKCS1v15(), _WITH_RSA[other.algorithm])
            elif isinstance(key, ec.EllipticCurvePublicKey) and other.algorithm in _WITH_ECDSA:
                key.verify(other.signature, other.signed, ec.ECDSA(_WITH_ECDSA[other.algorithm]))
            else:
                return False
        except (InvalidSignature, ValueError):
            return False
        return True


def split_der(data: bytes) -> list[bytes]:
    """The certificates at the start of `data`, without the padding that fills the rest of an NV index."""
    found = []
    while data.startswith(b"\x30\x82"):
        found.append(data[: parser.peek(data)])
        data = data[len(found[-1]) :]
    return found


def certificates_of(file: bytes) -> list[Certificate]:
    """Those in a PEM or DER file. Raises `ValueError`."""
    blocks = split_der(file) or [base64.b64decode(each) for each in _PEM.findall(pem_text(file).encode())]
    return [Certificate.read(each) for each in blocks]


def _elements(sequence: Any) -> list[Any]:
    """Its fields, whatever their ASN.1 types: makers do not always use those that the standard gives."""
    return list(core.SequenceOf(contents=sequence.contents, spec=core.Any))


def _algorithm(identifier: Any) -> str:
    return str(_elements(identifier)[0].parse(core.ObjectIdentifier).dotted)


def _name(name: Any) -> Name:
    """Sorted, since a maker's certificates may give one name in different orders."""
    attributes = (_elements(attribute) for group in name.chosen for attribute in group)
    return tuple(sorted((kind.contents, value.contents) for kind, value in attributes))


def _time(time: Any) -> datetime:
    moment = time.native
    if not isinstance(moment, datetime) or moment.tzinfo != UTC:
        raise ValueError("a date is not in UTC")
    return moment


def _key(info: Any) -> bytes:
    """An RSA key is taken without its algorithm, since `cryptography` does not load one marked for OAEP."""
    algorithm, bits = _elements(info)
    is_rsa = _algorithm(algorithm) in _RSA_KEYS
    return bytes(bits.contents[1:] if is_rsa else parser.emit(0, 1, info.tag, info.contents))


def _path_length(constraints: Any) -> int | None:
    if not (constraints and constraints["ca"]):
        return None
    length: int | None = constraints["path_len_constraint"]
    return _UNLIMITED if length is None else max(length, 0)


def endorsed_key(chain: Sequence[bytes], roots: Sequence[Certificate], now: datetime) -> rsa.RSAPublicKey:
    """The key in the first of `chain`. The others are authorities that may lead from it to a root."""
    try:
        leaf, *others = map(Certificate.read, chain)
    except ValueError:
        raise _untrusted("cannot be read. Check the TPM's NV index 0x01c00002.") from None
    if not _leads_to(leaf, others, roots):
        issuer = ", ".join(value.decode(errors="replace") for _, value in leaf.issuer)[:200]
        raise _untrusted(
            f"is not signed by any of attestation.roots. It names its issuer as "
            f"'{printable(issuer)}'. If you trust that maker, add its root and intermediate "
            "certificates. Signatures must be RSA PKCS#1 or ECDSA, with SHA-2."
        )
    others, roots = ([each for each in some if each.start <= now <= each.end] for some in (others, roots))
    if not leaf.start <= now <= leaf.end or not _leads_to(leaf, others, roots):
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


def _leads_to(leaf: Certificate, others: Sequence[Certificate], roots: Sequence[Certificate]) -> bool:
    """Works down from the roots, so that no key of the peer's choosing is ever used."""
    trusted = [(root, root.depth or 0) for root in roots]
    left = list(others)
    while trusted:
        authority, depth = trusted.pop()
        if authority.issued(leaf):
            return True
        for each in list(left):
            if depth and each.depth is not None and authority.issued(each):
                left.remove(each)
                trusted.append((each, min(depth - 1, each.depth)))
    return False


def _untrusted(why: str) -> RefusedError:
    return RefusedError(f"The EK certificate of the worker's TPM {why}", "untrusted-tpm")
