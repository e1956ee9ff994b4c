"""Generates, reads and validates WireGuard's keys: X25519, written in base64."""

import base64
import os
import re
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from gradward._base.errors import ConfigError
from gradward._base.files import write_new
from gradward._base.text import printable


def is_key(text: str) -> bool:
    return re.fullmatch("[A-Za-z0-9+/]{42}[AEIMQUYcgkosw048]=", text) is not None


def is_usable_key(public: str) -> bool:
    """A few keys, such as all zeros, give every peer the same secret."""
    try:
        X25519PrivateKey.generate().exchange(X25519PublicKey.from_public_bytes(base64.b64decode(public)))
    except ValueError:
        return False
    return True


def generate_key(path: Path) -> str:
    """Write a private key where there is none, and return it."""
    private = base64.b64encode(X25519PrivateKey.generate().private_bytes_raw())
    write_new(path, private + b"\n")
    return private.decode()


def read_private_key(path: Path) -> str | None:
    """The private key in `path`, if there is such a file."""
    if not os.path.lexists(path):
        return None
    text = path.read_text("ascii", "replace").strip() if path.is_file() and path.stat().st_size < 100 else ""
    if not is_key(text):
        raise ConfigError(
            f"{printable(path)} is not a WireGuard key, and is kept. Put the host's key back, or move the "
            "file away."
        )
    return text


def public_key_of(private: str) -> str:
    key = X25519PrivateKey.from_private_bytes(base64.b64decode(private))
    return base64.b64encode(key.public_key().public_bytes_raw()).decode()
