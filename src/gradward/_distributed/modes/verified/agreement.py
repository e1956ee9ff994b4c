"""Brings the honest ranks to one conclusion, whatever a minority tells each of them.

Both are Dolev and Strong's broadcast. What a rank accepts in round r bears r signatures, and it passes that
on with its own. After one round more than there are liars, no rank can know something that the others do not.
"""

from collections.abc import Callable

from gradward._distributed.modes.verified.notary import Notary

# Sends these bytes straight to every rank, and returns what each has sent.
Post = Callable[[bytes], list[bytes]]


class Agreement:
    def __init__(self, rank: int, n: int, notary: Notary, post: Post) -> None:
        self._rank, self._n, self._notary, self._post = rank, n, notary, post
        self._rounds = (n - 1) // 2 + 1
        self._occasion = 0  # So that no signature can be used again.

    def dissent(self, view: bytes) -> set[int]:
        """Ranks that have signed another view than this one. It is empty on all honest ranks, or on none."""
        self._occasion += 1
        notary, found = self._notary, set[int]()
        outgoing = view + notary.endorsed(self._occasion, view)
        for links in range(1, self._rounds + 1):
            messages, outgoing = self._post(outgoing.ljust(len(view) + notary.size(links), b"\0")), b""
            for message in messages:
                other, chain = message[: len(view)], message[len(view) :]
                if other == view or not chain[0] or (found and links > 1):
                    continue
                if signers := notary.signers(self._occasion, other, chain):
                    if not found and self._rank not in signers:
                        outgoing = other + notary.endorsed(self._occasion, other, chain)
                    found.add(signers[0])
        return found

    def broadcast(self, mine: bytes) -> list[bytes | None]:
        """What each rank says, alike on all honest ranks. None if it says nothing, or two things."""
        self._occasion += 1
        notary, length = self._notary, 1 + len(mine)
        heard: list[set[bytes]] = [set() for _ in range(self._n)]
        value = bytes([self._rank]) + mine
        heard[self._rank].add(value)
        outgoing = [value + notary.endorsed(self._occasion, value)]
        for links in range(1, self._rounds + 1):
            slot, slots = length + notary.size(links), 1 if links == 1 else 2 * self._n
            messages, outgoing = self._post(b"".join(outgoing).ljust(slots * slot, b"\0")), []
            for entry in (each[at : at + slot] for each in messages for at in range(0, len(each), slot)):
                author, value, chain = entry[0], entry[:length], entry[length:]
                if author >= self._n or value in heard[author] or len(heard[author]) == 2:
                    continue
                if notary.signers(self._occasion, value, chain)[:1] == [author]:
                    heard[author].add(value)
                    outgoing.append(value + notary.endorsed(self._occasion, value, chain))
        return [values.pop()[1:] if len(values) == 1 else None for values in heard]
