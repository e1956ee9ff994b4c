"""Ed25519 keys: making, loading, signing and checking."""

import os
from pathlib import Path
from typing import Self

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from gradward._base.errors import ConfigError
from gradward._base.files import pem_text, without_waiting, write_new

_LARGEST_KEY_FILE = 64 * 1024
_MAKE_ONE = "Make a pair with `gradward keygen KEY`."


class Signer:
    """Signs records with a private Ed25519 key. `public` is its public half, as 64 hex digits."""

    def __init__(self, key: Ed25519PrivateKey) -> None:
        self._key = key
        self.public = key.public_key().public_bytes_raw().hex()

    @classmethod
    def fresh(cls) -> Self:
        """A key that lives in this process's memory only."""
        return cls(Ed25519PrivateKey.generate())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The key in a PKCS#8 PEM or OpenSSH file."""
        text = _read(path)
        if (b"PUBLIC KEY-----" in text and b"PRIVATE KEY-----" not in text) or text.startswith(b"ssh-"):
            raise ConfigError(
                f"{path} is a public key. Signing needs the private one: the file without .pub."
            )
        openssh = b"BEGIN OPENSSH" in text
        load = serialization.load_ssh_private_key if openssh else serialization.load_pem_private_key
        try:
            key = load(text, None)
        except (TypeError, ValueError, UnsupportedAlgorithm) as error:
            # Older releases of cryptography raise ValueError for an OpenSSH key with a passphrase.
            if isinstance(error, TypeError) or "password" in str(error):
                raise ConfigError(
                    f"{path} is encrypted, and a job cannot ask for a passphrase. Give a key without one. "
                    + _MAKE_ONE
                ) from None
            raise _no_key(path, error) from None
        if not isinstance(key, Ed25519PrivateKey):
            raise _other_algorithm(path)
        return cls(key)

    def sign(self, domain: bytes, message: bytes) -> bytes:
        """The signature in hex. `domain` keeps a signature for one purpose from serving another."""
        return self._key.sign(domain + message).hex().encode()

    def __repr__(self) -> str:
        return f"Signer({fingerprint(self.public)})"


def signed_by(public: str, domain: bytes, message: bytes, signature: bytes) -> bool:
    """Whether `signature` is what `Signer.sign` returns for that public key, domain and message."""
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public))
        key.verify(bytes.fromhex(signature.decode()), domain + message)
    except (InvalidSignature, ValueError):
        return False
    return True


def fingerprint(public: str) -> str:
    """The first half of a public key: enough to tell it from any other."""
    return public[:32]


def load_public(path: str | os.PathLike[str]) -> str:
    """The public key in a PEM or OpenSSH file, in the form of `Signer.public`."""
    text = _read(path)
    if b"PRIVATE KEY-----" in text:
        raise ConfigError(f"{path} is a private key: keep it secret. Checking needs the public one, KEY.pub.")
    load = serialization.load_pem_public_key if b"-----BEGIN" in text else serialization.load_ssh_public_key
    try:
        key = load(text)
    except (ValueError, UnsupportedAlgorithm) as error:
        raise _no_key(path, error if b"-----BEGIN" in text else ValueError()) from None
    if not isinstance(key, Ed25519PublicKey):
        raise _other_algorithm(path)
    return key.public_bytes_raw().hex()


def write_pair(path: Path) -> tuple[Path, str]:
    """Make a key in `path` and its public half beside it. Returns that file and the public key."""
    key, pem = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    public_path = Path(f"{path}.pub")
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    made: list[Path] = []
    try:
        for target, data, mode in ((path, private, 0o600), (public_path, public, 0o644)):
            write_new(target, data, mode)
            made.append(target)
    except OSError as error:
        for half in made:
            half.unlink()
        if isinstance(error, FileExistsError):
            raise ConfigError(
                f"{target} exists, and keys are never overwritten. Choose another name."
            ) from None
        raise ConfigError(
            f"Cannot write {target}: {error.strerror}. Choose a folder that you can write."
        ) from None
    return public_path, Signer(key).public


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb", opener=without_waiting) as file:  # Pipes from a shell do work.
            data = file.read(_LARGEST_KEY_FILE + 1)
    except FileNotFoundError:
        raise ConfigError(f"There is no key file {path}. {_MAKE_ONE}") from None
    except OSError as error:
        raise ConfigError(f"Cannot read the key file {path}: {error.strerror}.") from None
    if len(data) > _LARGEST_KEY_FILE:
        raise ConfigError(
            f"{path} is over {_LARGEST_KEY_FILE // 1024} KiB, too large to be a key. {_MAKE_ONE}"
        )
    return pem_text(data).encode()


def _no_key(path: object, error: Exception) -> ConfigError:
    if isinstance(error, UnsupportedAlgorithm):
        return _other_algorithm(path)
    return ConfigError(f"{path} holds no key in PEM or OpenSSH form. {_MAKE_ONE}")


def _other_algorithm(path: object) -> ConfigError:
    return ConfigError(f"{path} is a key of another algorithm than Ed25519. {_MAKE_ONE}")
