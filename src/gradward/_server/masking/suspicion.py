"""Narrows the suspicion on groups down to workers.

Groups stay together while all is well, since every regrouping leaks. Once one is spoilt all are dealt anew,
and each deal is one trial for each worker. However the bad workers choose their moments, an honest worker's
group is spoilt only if the deal gave it a bad mate, or by mistake. That has a known chance p. The evidence
against a worker is the log-likelihood ratio of a much higher chance against p, kept from falling below zero.
For an honest worker that ratio is a supermartingale from every deal on, so by Ville's inequality each deal
adds at most one in `ODDS` to its chance of ever being named.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from gradward._server.masking.dealer import Groups

ODDS = 1e9
FIRST_STEPS = 3  # Of a deal. In these, a group with other data cannot be told from a bad one.
_SUSPECT_ODDS = 1e3
_MISTAKES = 0.1  # The share of deals in which a group of honest workers may be found spoilt.
_STRIKES, _FORGIVEN = 15.0, 0.5  # As for a worker without masks.
_SHORTFALL = 4  # A bad worker is taken to leave its group unspoilt this many times less often than by chance.


@dataclass
class Record:
    since: int
    evidence: float = 0.0
    deals: int = 0
    spoilt: int = 0
    expected: float = 0.0  # The most deals that chance would have spoilt, on average.


@dataclass
class Suspicion:
    groups: Groups = ()  # Empty between deals.
    age: int = 0
    strikes: list[float] = field(default_factory=list)
    struck_at: list[int] = field(default_factory=list)
    records: dict[str, Record] = field(default_factory=dict)
    random: bool = True  # Groups that have been brought back are no new trial.

    def open(self, groups: Groups, random: bool = True) -> None:
        self.groups, self.age, self.random = groups, 0, random
        self.strikes, self.struck_at = [0.0] * len(groups), [0] * len(groups)

    def note(self, step: int, grave: Mapping[int, bool]) -> bool:
        """`grave` is the finding on each group that was complete. Returns whether to end the deal."""
        self.age += 1
        for at, found in grave.items():
            self.struck_at[at] = self.struck_at[at] if self.strikes[at] else step
            self.strikes[at] = max(self.strikes[at] + (1 if found else -_FORGIVEN), 0)
        return max(self.strikes) >= self._limit

    def close(self, absent: Collection[str], bad: int) -> list[tuple[str, ...]]:
        """End the deal, on the terms that at most `bad` workers are bad. Returns the spoilt groups.

        All but the `absent` get credit, even for a deal without a step: otherwise bad workers could cut
        short the deals that would clear someone.
        """
        groups, n = self.groups, sum(map(len, self.groups))
        bad = max(bad, (len(groups) - 1) // 2, 1)
        spoilt = [at for at, strikes in enumerate(self.strikes) if 2 * strikes >= self._limit]
        for at, group in enumerate(groups if self.random else ()):
            clear = (1 - _MISTAKES) * _no_bad_mate(n, len(group), bad)
            if at not in spoilt:
                for name in self.records.keys() & set(group).difference(absent):
                    self._add(name, -math.log(_SHORTFALL), clear)
            elif len(spoilt) <= bad:  # With more, the terms do not hold.
                for name in group:
                    self.records.setdefault(name, Record(self.struck_at[at])).spoilt += 1
                    self._add(name, math.log((1 - clear / _SHORTFALL) / (1 - clear)), clear)
        self.open(())
        return [groups[at] for at in spoilt]

    def suspects(self) -> set[str]:
        return {name for name, record in self.records.items() if record.evidence >= math.log(_SUSPECT_ODDS)}

    def take_guilty(self) -> dict[str, Record]:
        guilty = [name for name, record in self.records.items() if record.evidence >= math.log(ODDS)]
        return {name: self.records.pop(name) for name in sorted(guilty)}

    @property
    def _limit(self) -> float:
        """A fault that is there from a deal's start ends it at once. A later one has to last."""
        return min(max(self.age - FIRST_STEPS, 1) / 2, _STRIKES)

    def _add(self, name: str, evidence: float, clear: float) -> None:
        record = self.records[name]
        record.evidence += evidence
        record.deals, record.expected = record.deals + 1, record.expected + 1 - clear
        if record.evidence <= 0:
            del self.records[name]


def _no_bad_mate(n: int, size: int, bad: int) -> float:
    return math.comb(max(n - 1 - bad, 0), size - 1) / math.comb(n - 1, size - 1)
