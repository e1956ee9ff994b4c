"""Deals workers into groups, and keeps those that drop out again and again away from the table."""

import hmac
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

Group = tuple[str, ...]  # Sorted.
Groups = tuple[Group, ...]

_LONGEST_PAUSE = 256  # Also the steps after which one dropout is forgotten.


@dataclass
class Dealer:
    """Deals follow from `secret`, so no worker can foresee one, and steps that are done again repeat them."""

    secret: str
    deals: int = 0
    dropouts: dict[str, tuple[int, int]] = field(default_factory=dict)  # How many, and the step of the last.

    def deal(self, names: Collection[str], size: int) -> Groups:
        """As many groups as have `size` members. Those left over are spread among them."""
        self.deals += 1
        key = hmac.digest(self.secret.encode(), json.dumps([self.deals, sorted(names)]).encode(), "sha256")
        order, count = (
            sorted(names, key=lambda name: hmac.digest(key, name.encode(), "sha256")),
            len(names) // size,
        )
        return tuple(tuple(sorted(order[first::count])) for first in range(count))

    def note_dropouts(self, names: Iterable[str], step: int) -> None:
        for name in names:
            count, last = self.dropouts.get(name, (0, step))
            count = max(count - (step - last) // _LONGEST_PAUSE, 0) + 1
            self.dropouts[name] = min(count, _LONGEST_PAUSE.bit_length() - 1), step

    def choose(self, names: Collection[str], step: int, needed: int) -> set[str]:
        """Those whose pause is over, and as many others as it takes to have `needed`."""
        rested = {name for name in names if self._back_at(name) <= step}
        others = sorted(set(names) - rested, key=lambda name: (self._back_at(name), name))
        return rested | set(others[: max(needed - len(rested), 0)])

    def _back_at(self, name: str) -> int:
        count, last = self.dropouts.get(name, (0, 0))
        return last + 1 + (1 << count) if count > 1 else 0
