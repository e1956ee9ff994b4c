"""PEM and DER, as other tools write them and as people paste them."""

import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding

from gradward._base.errors import ConfigError
from gradward._base.files import decoded
from gradward._base.text import printable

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


def blocks(data: bytes, label: str) -> list[bytes] | None:
    """The PEM blocks whose label ends in `label`, or None if this is not PEM. A cut block is a ValueError."""
    if data[:1] == b"\x30" and data[1:2] >= b"\x80":  # DER, whose strings may hold anything.
        return None
    # A block is base64, so a replaced byte is an error there. The text between blocks may hold any.
    _, *parts = _BEGIN.split(decoded(data, "replace"))
    found = []
    for name, rest in zip(parts[::2], parts[1::2], strict=True):
        body, end, after = rest.partition(f"-----END {name}-----")
        if not end or after.strip().startswith("-----BEG"):
            raise ValueError("cut short")
        if name.endswith(label):
            lines = [line.strip() for line in body.splitlines() if line.strip()]
            headers = [line for line in lines if ":" in line]  # Only in old encrypted keys.
            text = "".join("".join(line.split()) for line in lines if ":" not in line)
            kept = [*headers, "", *re.findall(".{1,64}", text)] if headers else [text]
            found.append("\n".join([f"-----BEGIN {name}-----", *kept, end, ""]).encode())
    return found if parts else None


def parse(data: bytes, label: str, pem: Callable[[bytes], T], der: Callable[[bytes], T]) -> list[T]:
    found = blocks(data, label)
    return [der(data)] if found is None else [pem(block) for block in found]


def certificates(data: bytes, source: object) -> list[x509.Certificate]:
    """At least one. `source` names the data in the error."""
    try:
        found = parse(data, "CERTIFICATE", x509.load_pem_x509_certificate, x509.load_der_x509_certificate)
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


def as_pem(chain: Iterable[x509.Certificate]) -> bytes:
    return b"".join(each.public_bytes(Encoding.PEM) for each in chain)


def comparable(name: x509.Name) -> str:
    """TLS matches names whatever their case, spacing and string type, so a revocation must too."""
    return " ".join(name.rfc4514_string().lower().split())


def extension(holder: x509.Certificate | x509.CertificateRevocationList, kind: type[E]) -> E | None:
    try:
        return holder.extensions.get_extension_for_class(kind).value
    except x509.ExtensionNotFound:
        return None
