"""What a certificate says about its holder."""

import functools
import hashlib
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, get_args

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from gradward._base.errors import RefusedError
from gradward._server.identity.certificates import MALFORMED, comparable_name, extension, parse_certificates

Role = Literal["server", "worker", "operator"]
ROLES: tuple[Role, ...] = get_args(Role)
# The role is an organizational unit of the subject, which every other CA's tools can write.
ROLE_PREFIX = "gradward:"
LONGEST_NAME = 64
_LARGEST = 256 * 1024


@dataclass(frozen=True)
class Identity:
    """The name, role and dates in a certificate. Trust them only once TLS and `Trust` have checked it."""

    name: str
    role: Role | None
    serial: int
    not_before: datetime
    not_after: datetime
    der: bytes = field(repr=False)
    key_id: str
    hosts: tuple[str, ...] = ()
    issuer: str = field(default="", repr=False)

    @staticmethod
    def of(pem_or_der: bytes) -> "Identity":
        """That of the first certificate. RefusedError ("bad_certificate") if it has no usable name."""
        if len(pem_or_der) > _LARGEST:
            raise _bad_certificate(f"is over {_LARGEST // 1024} KiB")
        return _identity_of(bytes(pem_or_der))

    def check_dates(self, now: datetime | None = None) -> None:
        now = now or datetime.now(UTC)
        if now >= self.not_after:
            raise RefusedError(
                f"The certificate of {self.name} expired at {format_utc(self.not_after)}; it is now "
                f"{format_utc(now)}. Renew it (`gradward ca renew {self.name}` where the CA is), and copy "
                "the new cert.pem to its credentials folder.",
                "expired",
            )
        if now < self.not_before:
            raise RefusedError(
                f"The certificate of {self.name} is not valid until {format_utc(self.not_before)}; it is now "
                f"{format_utc(now)}. Set the clocks of this machine and the CA's right (with NTP), or wait.",
                "not_yet_valid",
            )


def format_utc(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def key_id(public: PublicKeyTypes) -> str:
    """The SHA-256 of a key's SubjectPublicKeyInfo, in hex. It identifies a certificate's key, and a TPM."""
    return hashlib.sha256(public.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).hexdigest()


def certificate_fingerprint(certificate: x509.Certificate) -> str:
    return hashlib.sha256(certificate.public_bytes(Encoding.DER)).hexdigest()


def key_purpose(role: Role) -> x509.ObjectIdentifier:
    return ExtendedKeyUsageOID.SERVER_AUTH if role == "server" else ExtendedKeyUsageOID.CLIENT_AUTH


def allows_role(certificate: x509.Certificate, role: Role) -> bool:
    """Whether TLS lets the certificate stand at that role's end of a connection."""
    usage = extension(certificate, x509.ExtendedKeyUsage)
    return usage is None or key_purpose(role) in usage


def hosts_of(certificate: x509.Certificate) -> tuple[str, ...]:
    names = extension(certificate, x509.SubjectAlternativeName) or ()
    return tuple(str(each.value) for each in names if isinstance(each, x509.DNSName | x509.IPAddress))


@functools.lru_cache(maxsize=4096)
def _identity_of(data: bytes) -> Identity:
    try:
        leaf = parse_certificates(data, "It")[0]
        return Identity(
            name=_name(leaf),
            role=_role(leaf),
            serial=leaf.serial_number,
            not_before=leaf.not_valid_before_utc,
            not_after=leaf.not_valid_after_utc,
            der=leaf.public_bytes(Encoding.DER),
            key_id=key_id(leaf.public_key()),
            hosts=hosts_of(leaf),
            issuer=comparable_name(leaf.issuer),
        )
    except MALFORMED:
        raise _bad_certificate("cannot be read as X.509, in PEM or DER form") from None


def _name(leaf: x509.Certificate) -> str:
    names = [str(each.value) for each in leaf.subject.get_attributes_for_oid(NameOID.COMMON_NAME)]
    if not names and (others := extension(leaf, x509.SubjectAlternativeName)):
        names = others.get_values_for_type(x509.DNSName)[:1]
    # Of several, the last is the most specific: Active Directory writes CN=Users before the holder's own.
    name = names[-1] if names else ""
    if not name.strip():
        raise _bad_certificate("has no name: neither a common name (CN) nor a DNS name")
    if len(name) > LONGEST_NAME:
        raise _bad_certificate(f"has a name of over {LONGEST_NAME} characters")
    if not name.isprintable():
        raise _bad_certificate(f"has the name {name!a}, which is not printable")
    return name


def _role(leaf: x509.Certificate) -> Role | None:
    units = leaf.subject.get_attributes_for_oid(NameOID.ORGANIZATIONAL_UNIT_NAME)
    stated = {str(each.value) for each in units if str(each.value).startswith(ROLE_PREFIX)}
    if not stated:
        return None
    for role in ROLES:
        if stated == {ROLE_PREFIX + role}:
            if not allows_role(leaf, role):
                raise _bad_certificate(f"states the role {role}, which its extended key usage does not allow")
            return role
    raise _bad_certificate(f"must state one role, as OU={ROLE_PREFIX}ROLE with one of {', '.join(ROLES)}")


def _bad_certificate(fault: str) -> RefusedError:
    return RefusedError(f"The certificate {fault}. Have another one issued.", "bad_certificate")
