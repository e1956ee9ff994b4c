"""Private keys in files, and the passphrase or PIN that unlocks a CA's key.

A secret comes from an environment variable, or from the file that VARIABLE_FILE names, and never from the
command line, which every user of the machine can see.
"""

import contextlib
import logging
import os
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes, PublicKeyTypes

from gradward._base.errors import ConfigError
from gradward._base.files import decoded
from gradward._base.text import printable
from gradward._server.identity import storage
from gradward._server.identity.certificates import MALFORMED, pem_blocks

Key = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey
PublicKey = ec.EllipticCurvePublicKey | rsa.RSAPublicKey
_CURVES = ("secp256r1", "secp384r1")
PASSPHRASE = "GRADWARD_CA_PASSPHRASE"
_LOG = logging.getLogger("gradward")


class EncryptedKeyError(ConfigError):
    """The key needs a passphrase."""


def generate_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def key_pem(key: PrivateKeyTypes, passphrase: bytes | None = None) -> bytes:
    locked = serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked)


def check_key_type(public: PublicKeyTypes, source: object) -> PublicKey:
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


def load_key(path: Path, passphrase: bytes | None = None) -> Key:
    data, name = storage.read(path), printable(path)
    try:
        found = pem_blocks(data, "PRIVATE KEY")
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
    check_key_type(key.public_key(), path)
    return key  # type: ignore[return-value]  # `check_key_type` has ruled out the other kinds.


def read_secret(variable: str, what: str) -> bytes:
    """A variable's own bytes, or a file's text as UTF-8, without the line end."""
    if (data := _read_secret_file(variable)) is None:
        value = os.fsencode(os.environ.get(variable, ""))
    else:
        try:
            value = decoded(data).rstrip("\r\n").encode()
        except UnicodeDecodeError:
            raise _not_text(variable) from None
        if b"\0" in value:  # UTF-32, or UTF-16 without its byte order mark.
            raise _not_text(variable)
    if not value:
        raise ConfigError(f"{what} is needed. Put it in {variable}, or in a file named by {variable}_FILE.")
    return value


def unlock_key(file: Path) -> tuple[Key, bytes | None]:
    """The key, and the passphrase that opened it, if it needs one."""
    with contextlib.suppress(EncryptedKeyError):
        return load_key(file), None
    try:
        passphrase = read_secret(PASSPHRASE, f"The passphrase of {printable(file)}")
        return load_key(file, passphrase), passphrase
    except ConfigError:
        if (opened := _unlock_first_release(file)) is None:
            raise
        return opened


def _unlock_first_release(file: Path) -> tuple[Key, bytes] | None:
    """The first release read U+FFFD for each byte that is not UTF-8, and stored keys under that reading."""
    with contextlib.suppress(ConfigError, UnicodeError):
        if passphrase := os.fsencode(
            (_read_secret_file(PASSPHRASE) or b"").decode("utf-8-sig", "replace").rstrip("\r\n")
        ):
            key = load_key(file, passphrase)
            _LOG.warning(
                "gradward: %s is encrypted under a misreading of the file in %s_FILE, with U+FFFD for each "
                "byte that is not UTF-8, so similar passphrases open it too. Give it a new one.",
                printable(file),
                PASSPHRASE,
            )
            return key, passphrase
    return None


def _read_secret_file(variable: str) -> bytes | None:
    file = os.environ.get(f"{variable}_FILE")
    return storage.read(Path(file), fix=f"Check {variable}_FILE.") if file else None


def _not_text(variable: str) -> ConfigError:
    return ConfigError(
        f"{printable(os.environ[f'{variable}_FILE'])}, named by {variable}_FILE, is not UTF-8 text, nor "
        f"UTF-16 with a byte order mark. Save it as UTF-8, or put its exact bytes in {variable} instead."
    )
