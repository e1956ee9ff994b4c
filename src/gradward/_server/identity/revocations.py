"""Reads certificate revocation lists (CRLs), and draws the serial numbers by which they cover renewals.

The first certificate for a key has a random serial that ends in 64 zero bits. Each renewal keeps the upper
bits and draws the lower ones. So one entry in a revocation list covers every renewal, however many there were
and whenever they were made, and the CA need not remember them all.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from gradward._base.errors import ConfigError
from gradward._base.text import printable
from gradward._server.identity import storage
from gradward._server.identity.certificates import (
    MALFORMED,
    build_chain,
    comparable_name,
    extension,
    is_ca,
    parse_pem_or_der,
    pem_blocks,
)

LARGEST_CRL = 32 * storage.MIB
_COPY = "Copy the CA's current list again."
_BITS, _OWN_BITS = 159, 64  # X.509 allows 20 octets, with a sign.


@dataclass(frozen=True)
class RevocationList:
    """One CA's certificate revocation list, with its signature verified."""

    issuer: str
    number: int
    made: datetime
    stale_after: datetime | None
    serials: frozenset[int]
    pem: bytes

    def older_than(self, other: "RevocationList") -> bool:
        return (self.number, self.made) < (other.number, other.made)


def read_revocations(
    path: Path, roots: Sequence[x509.Certificate], intermediates: Sequence[x509.Certificate]
) -> tuple[list[RevocationList], list[x509.Certificate]]:
    """The lists in a file, and the CAs under `roots` that are known, with those that the file brings."""
    data, name = storage.read(path, limit=LARGEST_CRL, fix=_COPY), printable(path)
    try:
        lists = parse_pem_or_der(data, "X509 CRL", x509.load_pem_x509_crl, x509.load_der_x509_crl)
        brought = map(x509.load_pem_x509_certificate, pem_blocks(data, "CERTIFICATE") or ())
        others = list(dict.fromkeys([*intermediates, *brought]))
        known = [
            *roots,
            *(each for each in others if is_ca(each) and build_chain(each, others, roots)),
        ]
        if lists:
            return [_verified(each, known, name) for each in lists], known
    except ConfigError:
        raise
    except MALFORMED:
        pass
    raise ConfigError(f"{name} holds no revocation list in PEM or DER form, or a damaged one. {_COPY}")


def _verified(
    crl: x509.CertificateRevocationList, known: Sequence[x509.Certificate], name: str
) -> RevocationList:
    if not any(_signed(crl, each) for each in known):
        raise ConfigError(
            f"{name} is not signed by a trusted CA: it claims to be from "
            f"{printable(crl.issuer.rfc4514_string())}. Use the list of the CA in ca.pem. If an intermediate "
            "signed it, append the intermediate's certificate to the list's file, in PEM."
        )
    for each in crl.extensions:
        scope = isinstance(each.value, x509.IssuingDistributionPoint) and not each.value.indirect_crl
        if isinstance(each.value, x509.DeltaCRLIndicator) or (each.critical and not scope):
            raise ConfigError(
                f"{name} is a delta or indirect list, or has an unknown critical extension "
                f"({each.oid.dotted_string}). Use the CA's full list."
            )
    number = extension(crl, x509.CRLNumber)
    return RevocationList(
        issuer=comparable_name(crl.issuer),
        number=number.crl_number if number else -1,
        made=crl.last_update_utc,
        stale_after=crl.next_update_utc,
        serials=frozenset(entry.serial_number for entry in crl),
        pem=crl.public_bytes(Encoding.PEM),
    )


def _signed(crl: x509.CertificateRevocationList, signer: x509.Certificate) -> bool:
    usage = extension(signer, x509.KeyUsage)
    if comparable_name(crl.issuer) != comparable_name(signer.subject) or (usage and not usage.crl_sign):
        return False
    return crl.is_signature_valid(signer.public_key())  # type: ignore[arg-type]  # Else a TypeError.


def first_serial() -> int:
    return 1 << (_BITS - 1) | secrets.randbits(_BITS - 1 - _OWN_BITS) << _OWN_BITS


def renewal_serial(origin: int) -> int:
    return origin | 1 + secrets.randbelow((1 << _OWN_BITS) - 1)


def origin_serial(serial: int) -> int:
    """The serial of the first certificate in this one's line. Other CAs' serials are mostly shorter."""
    return serial >> _OWN_BITS << _OWN_BITS if serial.bit_length() == _BITS else serial
