"""Private keys in files."""

from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes, PublicKeyTypes

from gradward._base.errors import ConfigError
from gradward._base.text import printable
from gradward._server.identity import storage
from gradward._server.identity.encoding import MALFORMED, blocks

Key = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey
PublicKey = ec.EllipticCurvePublicKey | rsa.RSAPublicKey
_CURVES = ("secp256r1", "secp384r1")


class EncryptedKeyError(ConfigError):
    """The key needs a passphrase."""


def generate() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def key_pem(key: PrivateKeyTypes, passphrase: bytes | None = None) -> bytes:
    locked = serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked)


def usable(public: PublicKeyTypes, source: object) -> PublicKey:
    """The key, if it is of a kind that gRPC's TLS accepts at both ends."""
    if isinstance(public, rsa.RSAPublicKey):
        if 2048 <= public.key_size <= 8192:
            return public
        kind = f"RSA of {public.key_size} bits"
    elif isinstance(public, ec.EllipticCurvePublicKey):
        if public.curve.name in _CURVES:
            return public
        kind = public.curve.name
    else:
        kind = type(public).__name__.removesuffix("PublicKey")
    raise ConfigError(
        f"{printable(source)} has a key of type {kind}, which cannot be used over gRPC. Use P-256, as "
        "`gradward ca` does, P-384, or RSA of 2048 to 8192 bits."
    )


def load(path: Path, passphrase: bytes | None = None) -> Key:
    data, name = storage.read(path), printable(path)
    try:
        found = blocks(data, "PRIVATE KEY")
        parse = serialization.load_der_private_key if found is None else serialization.load_pem_private_key
        # The check of an RSA key's primes takes up to a second, and the key is the user's own.
        key = parse(found[0] if found else data, passphrase, unsafe_skip_rsa_key_validation=True)
    except MALFORMED as error:
        if passphrase:
            raise ConfigError(
                f"The passphrase does not open {name}. Give the right one: spaces and further lines count."
            ) from None
        if isinstance(error, TypeError):
            raise EncryptedKeyError(
                f"{name} is encrypted, and a job cannot ask for a passphrase. Write it without one: "
                "`openssl pkey -in ENCRYPTED -out key.pem`."
            ) from None
        raise ConfigError(
            f"{name} holds no private key in PEM or DER form, or a damaged one. Copy it again, or make new "
            "credentials with `gradward ca issue`."
        ) from None
    usable(key.public_key(), path)
    return key  # type: ignore[return-value]  # `usable` has ruled out the other kinds.
