"""Carries what one rank has to say to all the others, at the next step. It need not call them itself."""

import json
from collections.abc import Iterator
from typing import Any

from gradward._core.arrays import Floats
from gradward._distributed.exchange import Exchange

_MOST_BYTES = 1 << 16  # For one rank and step: more than the longest path takes. The rest waits.


class MetadataQueue:
    def __init__(self) -> None:
        self._letters: list[bytes] = []
        self._parcel = b""

    def post(self, letter: object) -> None:
        self._letters.append(json.dumps(letter).encode() + b"\n")

    def pack(self) -> int:
        """The size of this step's parcel, which every rank must learn before `deliver`."""
        while self._letters and len(self._parcel) + len(self._letters[0]) <= _MOST_BYTES:
            self._parcel += self._letters.pop(0)
        return len(self._parcel)

    def deliver(self, exchange: Exchange, sizes: Floats) -> Iterator[tuple[int, Any]]:
        """The other ranks' letters, each with its sender."""
        if size := min(int(sizes.max()), _MOST_BYTES):
            parcels, self._parcel = exchange.all_gather_bytes(self._parcel.ljust(size)), b""
            for rank, parcel in enumerate(parcels):
                if rank != exchange.rank:
                    yield from ((rank, letter) for letter in self._open(parcel))

    @staticmethod
    def _open(parcel: bytes) -> Iterator[Any]:
        return map(json.loads, parcel.rstrip().splitlines())
