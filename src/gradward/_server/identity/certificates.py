"""Parses X.509 certificates from PEM or DER, also as people paste them, and builds chains."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding

from gradward._base.errors import ConfigError
from gradward._base.files import pem_text
from gradward._base.text import printable
from gradward._server.identity import storage

T = TypeVar("T")
E = TypeVar("E", bound=x509.ExtensionType)

# What `cryptography` raises for bad input. It parses lazily, so reading a field can raise these too.
MALFORMED = (
    ValueError,
    TypeError,
    KeyError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)
_BEGIN = re.compile(r"-----BEGIN ([A-Z0-9 ]{1,40})-----")


def pem_blocks(data: bytes, label: str) -> list[bytes] | None:
    """The PEM blocks whose label ends in `label`, or None if this is not PEM. A cut block is a ValueError."""
    if data[:1] == b"\x30" and data[1:2] >= b"\x80":  # DER, whose strings may hold anything.
        return None
    _, *parts = _BEGIN.split(pem_text(data))
    found = []
    for name, rest in zip(parts[::2], parts[1::2], strict=True):
        body, end, after = rest.partition(f"-----END {name}-----")
        if not end or after.strip().startswith("-----BEG"):
            raise ValueError("cut short")
        if name.endswith(label):
            lines = body.splitlines()
            headers = [line for line in lines if ":" in line]  # Only in old encrypted keys.
            text = "".join("".join(line.split()) for line in lines if ":" not in line)
            kept = [*headers, "", *re.findall(".{1,64}", text)] if headers else [text]
            found.append("\n".join([f"-----BEGIN {name}-----", *kept, end, ""]).encode())
    return found if parts else None


def parse_pem_or_der(
    data: bytes, label: str, pem: Callable[[bytes], T], der: Callable[[bytes], T]
) -> list[T]:
    found = pem_blocks(data, label)
    return [der(data)] if found is None else [pem(block) for block in found]


def parse_certificates(data: bytes, source: object) -> list[x509.Certificate]:
    """At least one. `source` names the data in the error."""
    try:
        found = parse_pem_or_der(
            data, "CERTIFICATE", x509.load_pem_x509_certificate, x509.load_der_x509_certificate
        )
        for each in found:
            _ = each.extensions, each.subject, each.issuer, each.not_valid_before_utc
    except MALFORMED:
        found = []
    if not found:
        raise ConfigError(
            f"{printable(source)} holds no certificate in PEM or DER form, or a damaged one. Copy it again, "
            "from `-----BEGIN CERTIFICATE-----` to the end."
        )
    return found


def read_certificates(file: Path) -> list[x509.Certificate]:
    return parse_certificates(storage.read(file), file)


def as_pem(chain: Iterable[x509.Certificate]) -> bytes:
    return b"".join(each.public_bytes(Encoding.PEM) for each in chain)


def comparable_name(name: x509.Name) -> str:
    """TLS matches names whatever their case, spacing and string type, so a revocation must too."""
    return " ".join(name.rfc4514_string().lower().split())


def extension(holder: x509.Certificate | x509.CertificateRevocationList, kind: type[E]) -> E | None:
    try:
        return holder.extensions.get_extension_for_class(kind).value
    except x509.ExtensionNotFound:
        return None


def is_ca(certificate: x509.Certificate) -> bool:
    constraints = extension(certificate, x509.BasicConstraints)
    if constraints is None:  # Roots from before version 3 have no extensions.
        return certificate.version is x509.Version.v1 and certificate.subject == certificate.issuer
    return constraints.ca


def issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (InvalidSignature, *MALFORMED):
        return False
    return is_ca(issuer)


def build_chain(
    leaf: x509.Certificate, others: Sequence[x509.Certificate], roots: Sequence[x509.Certificate]
) -> list[x509.Certificate] | None:
    """The leaf, its issuer and so on, ending with one of `roots`; None if they do not lead there.

    Peers are verified by TLS, not here. This finds who may sign a revocation list, and catches files that do
    not belong together before they are stored.
    """
    found, unused = [leaf], [*roots, *others]
    while found[-1] not in roots:
        issuer = next((each for each in unused if each not in found and issued_by(found[-1], each)), None)
        if issuer is None:
            return None
        found.append(issuer)
    return found
