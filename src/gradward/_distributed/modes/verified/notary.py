"""Signatures on what ranks pass on for each other, in messages of a fixed size."""

import hashlib
from collections.abc import Sequence

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

_LINK = 65  # The signer's rank plus one, and its signature. Zeros end a chain.


class Notary:
    """The keys last as long as the process, and never leave it.

    A signature covers the value, the chain before it and its signer's rank. So the first in a chain is the
    author's: one that was given in passing a value on is not valid in any other place.
    """

    def __init__(self, rank: int, key: Ed25519PrivateKey, keys: Sequence[bytes]) -> None:
        self._rank, self._key = rank, key
        self._keys = [Ed25519PublicKey.from_public_bytes(each) for each in keys]
        self._job = hashlib.sha256(b"gradward verified 2" + b"".join(keys)).digest()

    @staticmethod
    def size(links: int) -> int:
        return links * _LINK

    def endorsed(self, occasion: int, value: bytes, chain: bytes = b"") -> bytes:
        """`chain` with this rank's signature at its end."""
        chain += bytes([self._rank + 1])
        return chain + self._key.sign(self._text(occasion, value) + chain)

    def signers(self, occasion: int, value: bytes, chain: bytes) -> list[int]:
        """The ranks that have signed, in order. None at all if one is there twice, moved or forged."""
        text, found = self._text(occasion, value), []
        for start in range(0, len(chain), _LINK):
            rank = chain[start] - 1
            if not 0 <= rank < len(self._keys) or rank in found:
                return []
            try:
                self._keys[rank].verify(chain[start + 1 : start + _LINK], text + chain[: start + 1])
            except InvalidSignature:
                return []
            found.append(rank)
        return found

    def _text(self, occasion: int, value: bytes) -> bytes:
        return self._job + occasion.to_bytes(8, "little") + hashlib.sha256(value).digest()
