"""Pairwise masks, which cancel in a group's sum.

Two members agree on a secret by X25519. HKDF-SHA-256 turns it, with all that the step depends on, into an
AES-256 key that is used once. One member adds that key's CTR stream to its words, and the other subtracts it.
"""

import hashlib
import json
from collections.abc import Mapping

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from gradward._server.masking.fixed_point import BLOCK, WORD, Words

_DOMAIN = b"gradward mask 1\n"
_AES_BLOCK = 16


class MaskKey:
    """It lives in memory only. The caller must never mask two rows under one context."""

    def __init__(self, private: X25519PrivateKey | None = None) -> None:
        self._private = private or X25519PrivateKey.generate()
        self.public = self._private.public_key().public_bytes_raw()

    def agree(self, public: bytes) -> bytes:
        """Raises ValueError if that is no key, or one that would make the secret known to all."""
        return self._private.exchange(X25519PublicKey.from_public_bytes(public))

    def mask(self, words: Words, name: str, group: Mapping[str, bytes], context: object) -> None:
        """In place. `group` has every member's public key. Masks cancel only where all have one `context`."""
        members = sorted((member, public.hex()) for member, public in group.items())
        streams = []
        for mate in group.keys() - {name}:
            facts = json.dumps([context, members, sorted((name, mate))], separators=(",", ":")).encode()
            info = _DOMAIN + hashlib.sha256(facts).digest()
            key = HKDF(SHA256(), 32, None, info).derive(self.agree(group[mate]))
            stream = Cipher(algorithms.AES(key), modes.CTR(bytes(_AES_BLOCK))).encryptor()
            streams.append((stream, np.add if name < mate else np.subtract))
        size = min(BLOCK, len(words)) * WORD.itemsize
        zeros, room = memoryview(bytes(size)), bytearray(size + _AES_BLOCK)
        noise = np.frombuffer(room, WORD)
        for start in range(0, len(words), BLOCK):
            block = words[start : start + BLOCK]
            for stream, combine in streams:
                stream.update_into(zeros[: block.nbytes], room)
                combine(block, noise[: len(block)], out=block)
