"""Enrolls a machine: its certificate signing request (CSR), and the credentials folder that the CA fills in.

With a request, a private key never leaves the machine that uses it. So the folder that the CA writes to often
has no key, and may turn out to be another holder's.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import NameOID

from gradward._base.errors import ConfigError
from gradward._base.text import printable
from gradward._server.identity import issuer, profile, storage
from gradward._server.identity.certificates import (
    MALFORMED,
    as_pem,
    comparable_name,
    parse_pem_or_der,
    read_certificates,
)
from gradward._server.identity.credentials import CERTIFICATE, CRL, KEY, ROOTS, find
from gradward._server.identity.identity import Identity, key_id
from gradward._server.identity.keys import PublicKey, check_key_type, generate_key, key_pem, load_key
from gradward._server.identity.ledger import IssuedKey
from gradward._server.identity.revocations import read_revocations

REQUEST = "request.pem"


def make_request(folder: Path) -> str:
    """Write a new key and a request for it. Returns the key's id, for the operator to compare."""
    if taken := find(folder, KEY):
        raise storage.key_exists(taken)
    key = generate_key()
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "gradward request")])
    request = x509.CertificateSigningRequestBuilder(subject).sign(key, SHA256())
    with storage.new_key(folder / KEY[0], key_pem(key)):
        storage.write_files(folder, {REQUEST: request.public_bytes(Encoding.PEM)})
    return key_id(key.public_key())


def read_request(path: Path) -> bytes:
    """The request in a file, or in the folder that `make_request` wrote."""
    return storage.read(path / REQUEST if os.path.isdir(path) else path)


def key_of_request(request: bytes) -> PublicKey:
    """The one thing that is taken from a request. Its names and extensions are not trusted."""
    try:
        (found,) = parse_pem_or_der(
            request, "CERTIFICATE REQUEST", x509.load_pem_x509_csr, x509.load_der_x509_csr
        )
        public, signed = found.public_key(), found.is_signature_valid
    except MALFORMED:
        raise ConfigError(
            f"That is not one whole certificate request, in PEM or DER form. Give the {REQUEST} that "
            "`gradward ca request` wrote."
        ) from None
    if not signed:
        raise ConfigError("The request is not signed by its own key, or only with SHA-1. Ask for a new one.")
    return check_key_type(public, "The request")


def check_destination(out: Path, for_key: str) -> None:
    """Refuse a folder in which a certificate for that key would take the place of something else."""
    if os.path.lexists(out / issuer.SETTINGS):
        raise ConfigError(f"{printable(out)} is a CA's own folder. Choose another for credentials.")
    if os.path.lexists(out) and not os.path.isdir(out):
        raise ConfigError(f"{printable(out)} is not a folder. Credentials are several files: give a folder.")
    if file := find(out, KEY):
        held = key_id(load_key(file).public_key())
    elif file := find(out, CERTIFICATE):
        held = Identity.of(as_pem(read_certificates(file))).key_id
    if file and held != for_key:
        raise ConfigError(f"{printable(file)} is another holder's, and is kept. Choose another folder.")


def write_credentials(out: Path, chain_pem: bytes, root: x509.Certificate, crl: bytes) -> None:
    """Under the names that the folder already uses. Other roots that it trusts stay."""
    roots_file = find(out, ROOTS)
    roots = read_certificates(roots_file) if roots_file else []
    files = {} if root in roots else {roots_file.name if roots_file else ROOTS[0]: as_pem([*roots, root])}
    if not os.path.islink(out / CRL):  # A link to the CA's own list stays current by itself.
        files[CRL] = crl + _lists_of_others(out / CRL, crl, roots)
    chain_file = find(out, CERTIFICATE)
    storage.write_files(out, files | {chain_file.name if chain_file else CERTIFICATE[0]: chain_pem})


def locate_certificate(
    which: str, entries_of: Callable[[str], Sequence[IssuedKey]]
) -> tuple[bytes, Path | None]:
    """The certificate that a folder, a file or a name stands for, and the folder that it is in use in."""
    path = Path(which)
    if file := path if os.path.isfile(path) else find(path, CERTIFICATE):
        return as_pem(read_certificates(file)), file.parent if file.name in CERTIFICATE else None
    if not profile.is_name(which):
        raise ConfigError(
            f"There is no certificate at {printable(which)}. Give a credentials folder, a certificate's "
            "file, or a name from `gradward ca list`."
        )
    entries = entries_of(which)
    live = [each for each in entries if not each.revoked]
    if len(live) > 1:
        raise ConfigError(
            f"{which} has {len(live)} keys. Give the folder or the cert.pem of the one to renew, or retire "
            "the others with `gradward ca revoke NAME --serial HEX`."
        )
    return (live or entries)[-1].certificate, None


def _lists_of_others(file: Path, ours: bytes, roots: Sequence[x509.Certificate]) -> bytes:
    """Where a folder trusts several CAs, their revocations are not ours to drop."""
    if not roots or not file.exists():
        return b""
    try:
        lists, known = read_revocations(file, roots, ())
    except ConfigError:
        return b""
    own = comparable_name(x509.load_pem_x509_crl(ours).issuer)
    kept = b"".join(each.pem for each in lists if each.issuer != own)
    return kept and kept + as_pem(each for each in known if each not in roots)
