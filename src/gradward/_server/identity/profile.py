"""The certificate profile: the names, lifetimes and extensions of what the CA signs."""

import contextlib
import ipaddress
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.x509.oid import NameOID

from gradward._base.errors import ConfigError, unknown
from gradward._server.identity.certificates import extension
from gradward._server.identity.identity import LONGEST_NAME, ROLE_PREFIX, ROLES, Role, format_utc, key_purpose
from gradward._server.identity.keys import Key, PublicKey

DEFAULT_LIFETIME = timedelta(days=7)
CA_LIFETIME = timedelta(days=3650)
LOOPBACK = ("localhost", "127.0.0.1", "::1")
_SECOND, _SKEW = timedelta(seconds=1), timedelta(minutes=5)
_MOST_HOSTS = 100
_NAME = re.compile(rf"[A-Za-z0-9][A-Za-z0-9._-]{{0,{LONGEST_NAME - 1}}}")
_LABEL = r"(?!-)[a-z0-9_-]{1,63}(?<!-)"
_HOST = re.compile(rf"(\*\.{_LABEL}\.)?({_LABEL}\.)*(?![0-9]+$){_LABEL}")


@dataclass(frozen=True)
class CertificateTerms:
    """What the operator decides about a certificate: its name, role, hosts and lifetime."""

    name: str
    role: Role
    hosts: tuple[str, ...]
    lifetime: timedelta

    @staticmethod
    def checked(name: str, role: str, hosts: Iterable[str], lifetime: timedelta) -> "CertificateTerms":
        if not is_name(name):
            raise ConfigError(
                f"{name[:80]!a} cannot be a name. Use up to {LONGEST_NAME} of A-Z, a-z, 0-9, '.', '_' and "
                "'-', starting with a letter or digit."
            )
        if role not in ROLES:
            raise unknown("role", role, ROLES)
        given = tuple(dict.fromkeys(map(_host, [hosts] if isinstance(hosts, str) else hosts)))
        if given and role != "server":
            raise ConfigError(f"Only a server's certificate names hosts. Leave them out for the {role}.")
        if len(given) > _MOST_HOSTS:
            raise ConfigError(f"A certificate can name {_MOST_HOSTS} hosts. Use a wildcard, *.example.org.")
        # Loopback is always there, so that `gradward admin` works on the server's own machine.
        every = tuple(dict.fromkeys(given + LOOPBACK)) if role == "server" else ()
        return CertificateTerms(name, role, every, checked_lifetime(lifetime))


def checked_lifetime(lifetime: timedelta) -> timedelta:
    if not _SECOND <= lifetime <= CA_LIFETIME:
        raise ConfigError(f"A certificate must be valid for between 1 second and {CA_LIFETIME.days} days.")
    return lifetime


def is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def root_certificate(key: Key, now: datetime) -> x509.Certificate:
    # Two CAs of one name would make TLS report a bad signature, and not an unknown CA.
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"gradward CA {secrets.token_hex(6)}")])
    public, start = key.public_key(), now - timedelta(days=1)
    return (
        x509.CertificateBuilder(name, name, public, x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(now + CA_LIFETIME)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_usage(ca=True), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(public), critical=False)
        .sign(key, SHA256())
    )


def leaf_certificate(
    terms: CertificateTerms, public: PublicKey, serial: int, issuer: x509.Certificate, key: Key, now: datetime
) -> x509.Certificate:
    if now >= issuer.not_valid_after_utc:
        raise ConfigError(
            f"The CA's own certificate expired at {format_utc(issuer.not_valid_after_utc)}. Make a new CA in "
            "another folder with `gradward ca init`, and issue new credentials from it."
        )
    # Backdated for clocks that run behind, by too little to bring renewal forward much.
    start = now - min(_SKEW, terms.lifetime // 10)
    end = now + terms.lifetime
    end += timedelta(microseconds=-end.microsecond % 1_000_000)  # X.509 has whole seconds: round up.
    subject = x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, ROLE_PREFIX + terms.role),
            x509.NameAttribute(NameOID.COMMON_NAME, terms.name),
        ]
    )
    builder = (
        x509.CertificateBuilder(issuer.subject, subject, public, serial)
        .not_valid_before(start)
        .not_valid_after(min(end, issuer.not_valid_after_utc))
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(_usage(ca=False), critical=True)
        .add_extension(x509.ExtendedKeyUsage([key_purpose(terms.role)]), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
        .add_extension(_authority_key(issuer, key), critical=False)
    )
    if terms.hosts:
        names = x509.SubjectAlternativeName([_alternative(host) for host in terms.hosts])
        builder = builder.add_extension(names, critical=False)
    return builder.sign(key, SHA256())


def revocation_list(
    revoked: Mapping[int, datetime], number: int, issuer: x509.Certificate, key: Key, now: datetime
) -> x509.CertificateRevocationList:
    entries = [
        x509.RevokedCertificateBuilder().serial_number(serial).revocation_date(when).build()
        for serial, when in sorted(revoked.items())
    ]
    # It lasts as long as the CA: no service runs that could sign a new one every week.
    return (
        x509.CertificateRevocationListBuilder(revoked_certificates=entries)
        .issuer_name(issuer.subject)
        .last_update(min(now - _SKEW, issuer.not_valid_after_utc))
        .next_update(issuer.not_valid_after_utc)
        .add_extension(x509.CRLNumber(number), critical=False)
        .add_extension(_authority_key(issuer, key), critical=False)
        .sign(key, SHA256())
    )


def _authority_key(issuer: x509.Certificate, key: Key) -> x509.AuthorityKeyIdentifier:
    # Another CA may have derived its identifier in another way, and chains are built by matching them.
    if own := extension(issuer, x509.SubjectKeyIdentifier):
        return x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(own)
    return x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key())


def _usage(*, ca: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not ca,
        key_cert_sign=ca,
        crl_sign=ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def _host(text: str) -> str:
    bare = text.strip()
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(bare[1:-1] if bare[:1] + bare[-1:] == "[]" else bare)
        if address.is_unspecified:
            bare = ""  # An address to listen on, which nobody connects to.
        else:
            return str(ipaddress.ip_address(address.packed))
    with contextlib.suppress(UnicodeError):
        name = bare.removesuffix(".").encode("idna").decode().lower()
        if len(name) <= 253 and _HOST.fullmatch(name):
            return name
    raise ConfigError(
        f"{text[:80]!a} is not a host that workers can connect to. Give a DNS name or an IP address, without "
        "a scheme or a port."
    )


def _alternative(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
