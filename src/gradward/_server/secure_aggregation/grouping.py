"""Assigns workers to random groups, and narrows the suspicion on bad groups down to workers.

Groups stay together while all is well, since every regrouping leaks. Once one is found bad all are regrouped,
and each grouping is one trial for each worker. However the bad workers choose their moments, an honest
worker's group is found bad only if it has a bad member, or by mistake. That has a known chance p. The
evidence against a worker is the log-likelihood ratio of a much higher chance against p, kept from falling
below zero. For an honest worker that ratio is a supermartingale from every grouping on, so by Ville's
inequality each grouping adds at most one in `ODDS` to its chance of ever being named.
"""

import hmac
import json
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

Group = tuple[str, ...]  # Sorted.
Groups = tuple[Group, ...]

_LONGEST_PAUSE = 256  # Also the steps after which one dropout is forgotten.
ODDS = 1e9
FIRST_STEPS = 3  # Of a grouping. In these, a group with other data cannot be told from a bad one.
_SUSPECT_ODDS = 1e3
_MISTAKES = 0.1  # The share of groupings in which a group of honest workers may be found bad.
_STRIKES, _FORGIVEN = 15.0, 0.5  # As for a worker without masks.
_SHORTFALL = 4  # A bad worker's group is taken to pass this many times less often than an honest one's.


@dataclass
class GroupAssigner:
    """Draws the groups, and leaves out for a while the workers that keep dropping out.

    Groupings follow from `secret`, so no worker can foresee one, and steps that are done again repeat them.
    """

    secret: str
    deals: int = 0  # The groupings drawn so far. Checkpoints store these fields by name.
    dropouts: dict[str, tuple[int, int]] = field(default_factory=dict)  # How many, and the step of the last.

    def assign(self, names: Collection[str], size: int) -> Groups:
        """As many groups as have `size` members. Those left over are spread among them."""
        self.deals += 1
        key = hmac.digest(self.secret.encode(), json.dumps([self.deals, sorted(names)]).encode(), "sha256")
        order = sorted(names, key=lambda name: hmac.digest(key, name.encode(), "sha256"))
        count = len(names) // size
        return tuple(tuple(sorted(order[first::count])) for first in range(count))

    def note_dropouts(self, names: Iterable[str], step: int) -> None:
        for name in names:
            count, last = self.dropouts.get(name, (0, step))
            count = max(count - (step - last) // _LONGEST_PAUSE, 0) + 1
            self.dropouts[name] = min(count, _LONGEST_PAUSE.bit_length() - 1), step

    def choose(self, names: Collection[str], step: int, needed: int) -> set[str]:
        """Those whose pause is over, and as many others as it takes to have `needed`."""
        ready = {name for name in names if self._back_at(name) <= step}
        others = sorted(set(names) - ready, key=lambda name: (self._back_at(name), name))
        return ready | set(others[: max(needed - len(ready), 0)])

    def _back_at(self, name: str) -> int:
        count, last = self.dropouts.get(name, (0, 0))
        return last + 1 + (1 << count) if count > 1 else 0


@dataclass
class Evidence:
    """The log-likelihood ratio against one worker, and the groupings that it comes from."""

    since: int
    evidence: float = 0.0
    deals: int = 0  # The groupings counted. Checkpoints store these fields by name.
    spoilt: int = 0  # Those in which its group was found bad.
    expected: float = 0.0  # The most that chance would explain, on average.


@dataclass
class Suspicion:
    """The strikes against each group of the present grouping, and the evidence against each worker."""

    groups: Groups = ()  # Empty between groupings.
    age: int = 0
    strikes: list[float] = field(default_factory=list)
    struck_at: list[int] = field(default_factory=list)
    records: dict[str, Evidence] = field(default_factory=dict)
    random: bool = True  # Groups that have been brought back are no new trial.

    def open(self, groups: Groups, random: bool = True) -> None:
        self.groups, self.age, self.random = groups, 0, random
        self.strikes, self.struck_at = [0.0] * len(groups), [0] * len(groups)

    def note(self, step: int, is_bad: Mapping[int, bool]) -> bool:
        """`is_bad` is the finding on each group that was complete. Returns whether to end the grouping."""
        self.age += 1
        for at, found in is_bad.items():
            self.struck_at[at] = self.struck_at[at] if self.strikes[at] else step
            self.strikes[at] = max(self.strikes[at] + (1 if found else -_FORGIVEN), 0)
        return max(self.strikes) >= self._limit

    def close(self, absent: Collection[str], bad: int) -> list[tuple[str, ...]]:
        """End the grouping, assuming that at most `bad` workers are bad. Returns the groups found bad.

        All but the `absent` get credit, even for a grouping without a step: otherwise bad workers could cut
        short the groupings that would clear someone.
        """
        groups, n = self.groups, sum(map(len, self.groups))
        bad = max(bad, (len(groups) - 1) // 2, 1)
        failed = [at for at, strikes in enumerate(self.strikes) if 2 * strikes >= self._limit]
        for at, group in enumerate(groups if self.random else ()):
            clear = (1 - _MISTAKES) * _no_bad_member(n, len(group), bad)
            if at not in failed:
                for name in self.records.keys() & set(group).difference(absent):
                    self._add(name, -math.log(_SHORTFALL), clear)
            elif len(failed) <= bad:  # With more, the assumption does not hold.
                for name in group:
                    self.records.setdefault(name, Evidence(self.struck_at[at])).spoilt += 1
                    self._add(name, math.log((1 - clear / _SHORTFALL) / (1 - clear)), clear)
        self.open(())
        return [groups[at] for at in failed]

    def suspects(self) -> set[str]:
        return {name for name, record in self.records.items() if record.evidence >= math.log(_SUSPECT_ODDS)}

    def take_named(self) -> dict[str, Evidence]:
        named = [name for name, record in self.records.items() if record.evidence >= math.log(ODDS)]
        return {name: self.records.pop(name) for name in sorted(named)}

    @property
    def _limit(self) -> float:
        """A fault that is there from a grouping's start ends it at once. A later one has to last."""
        return min(max(self.age - FIRST_STEPS, 1) / 2, _STRIKES)

    def _add(self, name: str, evidence: float, clear: float) -> None:
        record = self.records[name]
        record.evidence += evidence
        record.deals, record.expected = record.deals + 1, record.expected + 1 - clear
        if record.evidence <= 0:
            del self.records[name]


def _no_bad_member(n: int, size: int, bad: int) -> float:
    return math.comb(max(n - 1 - bad, 0), size - 1) / math.comb(n - 1, size - 1)
