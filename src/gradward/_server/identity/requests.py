"""Signing requests, by which a key never leaves the machine that uses it."""

from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import NameOID

from gradward._base.errors import ConfigError
from gradward._server.identity import keys, storage
from gradward._server.identity.credentials import KEY, find
from gradward._server.identity.encoding import MALFORMED, parse
from gradward._server.identity.identity import key_id

REQUEST = "request.pem"


def make(folder: Path) -> str:
    """Write a new key and a request for it. Returns the key's id, for the operator to compare."""
    if taken := find(folder, KEY):
        raise storage.key_exists(taken)
    key = keys.generate()
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "gradward request")])
    request = x509.CertificateSigningRequestBuilder(subject).sign(key, SHA256())
    with storage.new_key(folder / KEY[0], keys.key_pem(key)):
        storage.replace(folder, {REQUEST: request.public_bytes(Encoding.PEM)})
    return key_id(key.public_key())


def key_of(request: bytes) -> keys.PublicKey:
    """The one thing that is taken from a request. Its names and extensions are the requester's say."""
    try:
        (found,) = parse(request, "CERTIFICATE REQUEST", x509.load_pem_x509_csr, x509.load_der_x509_csr)
        public, signed = found.public_key(), found.is_signature_valid
    except MALFORMED:
        raise ConfigError(
            f"That is not one whole certificate request, in PEM or DER form. Give the {REQUEST} that "
            "`gradward ca request` wrote."
        ) from None
    if not signed:
        raise ConfigError("The request is not signed by its own key, or only with SHA-1. Ask for a new one.")
    return keys.usable(public, "The request")
