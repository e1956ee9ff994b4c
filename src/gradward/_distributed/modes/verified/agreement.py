"""Byzantine agreement among the ranks, by Dolev and Strong's signed broadcast.

What a rank accepts in round r bears r signatures, and it passes that on with its own. After one round more
than there are liars, no honest rank can know something that the others do not.
"""

import hashlib
from collections.abc import Callable, Sequence

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

_LINK = 65  # The signer's rank plus one, and its signature. Zeros end a chain.

# Sends these bytes straight to every rank, and returns what each has sent.
AllGather = Callable[[bytes], list[bytes]]


class MessageSigner:
    """Signs and verifies chains of signatures of a fixed size, on values that ranks pass on to each other.

    The keys last as long as the process, and the private one never leaves it. A signature covers the value,
    the chain before it and its signer's rank. So the first in a chain is the author's: one that was given in
    passing a value on is not valid in any other place.
    """

    def __init__(self, rank: int, key: Ed25519PrivateKey, keys: Sequence[bytes]) -> None:
        self._rank, self._key = rank, key
        self._keys = [Ed25519PublicKey.from_public_bytes(each) for each in keys]
        self._job = hashlib.sha256(b"gradward verified 2" + b"".join(keys)).digest()

    @staticmethod
    def size(links: int) -> int:
        return links * _LINK

    def sign(self, instance: int, value: bytes, chain: bytes = b"") -> bytes:
        """`chain` with this rank's signature at its end."""
        chain += bytes([self._rank + 1])
        return chain + self._key.sign(self._text(instance, value) + chain)

    def signers(self, instance: int, value: bytes, chain: bytes) -> list[int]:
        """The ranks that have signed, in order. None at all if one is there twice, moved or forged."""
        text, found = self._text(instance, value), []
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

    def _text(self, instance: int, value: bytes) -> bytes:
        return self._job + instance.to_bytes(8, "little") + hashlib.sha256(value).digest()


class Agreement:
    """Brings the honest ranks to one conclusion, whatever a minority tells each of them."""

    def __init__(self, rank: int, n: int, signer: MessageSigner, all_gather: AllGather) -> None:
        self._rank, self._n, self._signer, self._all_gather = rank, n, signer, all_gather
        self._rounds = (n - 1) // 2 + 1
        self._instance = 0  # Part of what is signed, so that no signature can be replayed.

    def find_dissenters(self, view: bytes) -> set[int]:
        """Ranks that have signed another view than this one. It is empty on all honest ranks, or on none."""
        self._instance += 1
        signer, found = self._signer, set[int]()
        outgoing = view + signer.sign(self._instance, view)
        for links in range(1, self._rounds + 1):
            messages, outgoing = self._all_gather(outgoing.ljust(len(view) + signer.size(links), b"\0")), b""
            for message in messages:
                other, chain = message[: len(view)], message[len(view) :]
                if other == view or not chain[0] or (found and links > 1):
                    continue
                if signers := signer.signers(self._instance, other, chain):
                    if not found and self._rank not in signers:
                        outgoing = other + signer.sign(self._instance, other, chain)
                    found.add(signers[0])
        return found

    def broadcast(self, mine: bytes) -> list[bytes | None]:
        """What each rank says, alike on all honest ranks. None if it says nothing, or two things."""
        self._instance += 1
        signer, length = self._signer, 1 + len(mine)
        received: list[set[bytes]] = [set() for _ in range(self._n)]
        value = bytes([self._rank]) + mine
        received[self._rank].add(value)
        outgoing = [value + signer.sign(self._instance, value)]
        for links in range(1, self._rounds + 1):
            slot, slots = length + signer.size(links), 1 if links == 1 else 2 * self._n
            messages, outgoing = self._all_gather(b"".join(outgoing).ljust(slots * slot, b"\0")), []
            for entry in (each[at : at + slot] for each in messages for at in range(0, len(each), slot)):
                author, value, chain = entry[0], entry[:length], entry[length:]
                if author >= self._n or value in received[author] or len(received[author]) == 2:
                    continue
                if signer.signers(self._instance, value, chain)[:1] == [author]:
                    received[author].add(value)
                    outgoing.append(value + signer.sign(self._instance, value, chain))
        return [values.pop()[1:] if len(values) == 1 else None for values in received]
