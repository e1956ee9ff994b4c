"""Reads hardware makers' certificates and revocation lists, and finds a certificate's path to a root.

`cryptography` refuses to load some real ones: Nuvoton's names are out of DER's order, and AMD's VCEKs have
the serial number 0. So asn1crypto reads the fields, and `cryptography` checks the signatures over the bytes
as they came.
"""

import base64
import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from asn1crypto import algos, core, crl, parser, x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa

from gradward._base.files import pem_text
from gradward._base.text import printable

_HASHES = (hashes.SHA256(), hashes.SHA384(), hashes.SHA512())
_WITH_RSA = {algos.SignedDigestAlgorithmId.unmap(f"{each.name}_rsa"): each for each in _HASHES}
_WITH_ECDSA = {algos.SignedDigestAlgorithmId.unmap(f"{each.name}_ecdsa"): each for each in _HASHES}
_PSS = algos.SignedDigestAlgorithmId.unmap("rsassa_pss")
_WITH_PSS = {f"{_PSS} {each.name}": each for each in _HASHES}
_RSA_KEYS = ("1.2.840.113549.1.1.1", "1.2.840.113549.1.1.7", _PSS)  # The second is RSAES-OAEP.
_EK_PURPOSE = x509.KeyPurposeId.map("2.23.133.8.1")
_TPM_MANUFACTURER = core.ObjectIdentifier("2.23.133.2.1").dump()
_COMMON_NAME = core.ObjectIdentifier("2.5.4.3").contents
_UNLIMITED = 99
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]*)-----END CERTIFICATE-----")

Name = tuple[tuple[bytes, bytes], ...]
MOST_CERTIFICATES = 8
LARGEST_CERTIFICATE = 4096


@dataclass(frozen=True)
class Signed:
    """What a certificate and a revocation list have in common."""

    der: bytes
    signed: bytes
    algorithm: str
    signature: bytes
    issuer: Name
    start: datetime
    end: datetime
    well_formed: bool  # Whether the bytes around the signature, which it does not cover, are as X.509 says.


@dataclass(frozen=True)
class RevocationList(Signed):
    """An X.509 CRL. It is due to be replaced at `end`."""

    serials: frozenset[int]

    @classmethod
    def read(cls, data: bytes) -> "RevocationList":
        """Raises `ValueError`."""
        with _reading():
            fields = crl.CertificateList.load(data)["tbs_cert_list"]
            due = fields["next_update"]
            return cls(
                **_envelope(data, fields),
                start=_time(fields["this_update"]),
                end=datetime.max.replace(tzinfo=UTC) if due.native is None else _time(due),
                serials=frozenset(each["user_certificate"].native for each in fields["revoked_certificates"]),
            )


@dataclass(frozen=True)
class Certificate(Signed):
    """The fields of an X.509 certificate that attestation needs."""

    subject: Name
    serial: int
    key: bytes
    depth: int | None  # How many CAs may follow it. None if it is not a CA.
    endorses: bool  # Whether it says that its key is a TPM's endorsement key.
    extensions: Mapping[str, bytes] = field(compare=False)  # The values, by dotted identifier.

    @classmethod
    def read(cls, data: bytes) -> "Certificate":
        """Raises `ValueError`. Whatever follows the certificate is ignored."""
        with _reading():
            return cls._of(data, x509.Certificate.load(data)["tbs_certificate"])

    @classmethod
    def _of(cls, data: bytes, fields: Any) -> "Certificate":
        values = {_identifier(each): _elements(each)[-1].contents for each in fields["extensions"]}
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
            **_envelope(data, fields),
            subject=_name(fields["subject"]),
            serial=int.from_bytes(fields["serial_number"].contents, signed=True),
            start=_time(fields["validity"]["not_before"]),
            end=_time(fields["validity"]["not_after"]),
            key=_key(fields["subject_public_key_info"]),
            depth=depth if usage is None or "key_cert_sign" in usage else None,
            endorses=of_a_tpm and depth is None and (usage is None or "key_encipherment" in usage),
            extensions=values,
        )

    def public_key(self) -> object:
        """None if it cannot be read."""
        try:
            return serialization.load_der_public_key(self.key)
        except (ValueError, UnsupportedAlgorithm):
            return None

    def issued(self, other: Signed) -> bool:
        key = self.public_key() if other.issuer == self.subject else None
        try:
            if isinstance(key, rsa.RSAPublicKey) and other.algorithm in _WITH_RSA:
                key.verify(other.signature, other.signed, padding.PKCS1v15(), _WITH_RSA[other.algorithm])
            elif isinstance(key, rsa.RSAPublicKey) and (digest := _WITH_PSS.get(other.algorithm)):
                scheme = padding.PSS(padding.MGF1(digest), padding.PSS.AUTO)
                key.verify(other.signature, other.signed, scheme, digest)
            elif isinstance(key, ec.EllipticCurvePublicKey) and other.algorithm in _WITH_ECDSA:
                key.verify(other.signature, other.signed, ec.ECDSA(_WITH_ECDSA[other.algorithm]))
            else:
                return False
        except (InvalidSignature, ValueError):
            return False
        return True


def common_name(name: Name) -> str:
    """For messages: short, and on one line."""
    values = [value for kind, value in name if kind == _COMMON_NAME] or [value for _, value in name]
    return printable(b", ".join(values).decode(errors="replace"))[:80]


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


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError("it is not X.509") from error


def _envelope(data: bytes, fields: Any) -> dict[str, Any]:
    """The fields of `Signed`, but for the dates."""
    # Not `dump()`, which may encode the fields anew and so break the signature.
    der, contents = data[: parser.peek(data)], parser.parse(data)[4]
    signed, rest = contents[: parser.peek(contents)], contents[parser.peek(contents) :]
    identifier = fields["signature"]
    named = parser.emit(0, 1, identifier.tag, identifier.contents)
    algorithm, signature = _identifier(identifier), parser.parse(rest[parser.peek(rest) :])[4][1:]
    if algorithm == _PSS:
        algorithm += f" {identifier.hash_algo}"
    expected = signed + named + parser.emit(0, 0, core.BitString.tag, b"\0" + signature)
    return {
        "der": der,
        "signed": signed,
        "algorithm": algorithm,
        "signature": signature,
        "issuer": _name(fields["issuer"]),
        "well_formed": der == parser.emit(0, 1, core.Sequence.tag, expected),
    }


def _elements(sequence: Any) -> list[Any]:
    """Its fields, whatever their ASN.1 types: makers do not always use those that the standard gives."""
    return list(core.SequenceOf(contents=sequence.contents, spec=core.Any))


def _identifier(sequence: Any) -> str:
    return str(_elements(sequence)[0].parse(core.ObjectIdentifier).dotted)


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
    is_rsa = _identifier(algorithm) in _RSA_KEYS
    return bytes(bits.contents[1:] if is_rsa else parser.emit(0, 1, info.tag, info.contents))


def _path_length(constraints: Any) -> int | None:
    if not (constraints and constraints["ca"]):
        return None
    length: int | None = constraints["path_len_constraint"]
    return _UNLIMITED if length is None else max(length, 0)


def path_to_root(
    leaf: Certificate, others: Sequence[Certificate], roots: Sequence[Certificate]
) -> tuple[Certificate, ...]:
    """From `leaf` to one of `roots`, or empty if there is no such path.

    It works down from the roots, so that no key of the peer's choosing is ever used.
    """
    trusted: list[tuple[tuple[Certificate, ...], int]] = [((root,), root.depth or 0) for root in roots]
    left = list(others)
    while trusted:
        path, depth = trusted.pop()
        if path[0].issued(leaf):
            return leaf, *path
        for each in list(left):
            if depth and each.depth is not None and path[0].issued(each):
                left.remove(each)
                trusted.append(((each, *path), min(depth - 1, each.depth)))
    return ()
