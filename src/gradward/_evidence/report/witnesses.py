"""What each log says apart from its steps, and which logs to believe. Any one keeper may be the intruder."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from gradward._evidence.audit import Verification

Record = dict[str, Any]

_MOST_OF_A_KIND = 20_000  # The latest are kept.


@dataclass(eq=False)
class Part:
    """One attempt in one log: the records from its start record up to `until`."""

    log: str
    start: Record
    until: int = 0
    missing: int = 0  # Of those records, how many were in rotated files that are gone.
    _kinds: dict[str, deque[Record]] = field(default_factory=dict)

    _joined: set[str] = field(default_factory=set)

    def note(self, record: Record) -> None:
        kind = record["kind"]
        # A worker's first joining gives it its column, so later ones must not push that out.
        if kind == "joined" and len(self._joined) < _MOST_OF_A_KIND:
            who = repr(record["workers"])[:200]
            kind = kind if who in self._joined else "first joined"
            self._joined.add(who)
        self._kinds.setdefault(kind, deque(maxlen=_MOST_OF_A_KIND)).append(record)

    @property
    def token(self) -> str:
        return str(self.start["data"]["attempt"])

    def events(self) -> list[Record]:
        found = (record for kind in self._kinds.values() for record in kind if record["seq"] < self.until)
        return sorted(found, key=lambda record: record["seq"])

    def extent(self) -> tuple[int, int]:
        resumptions = sum(record["kind"] == "resumed" for record in self.events())
        return resumptions, self.until - self.start["seq"] - self.missing


class Witnesses:
    def __init__(self) -> None:
        self._parts: dict[str, list[Part]] = defaultdict(list)

    def hear(self, log: str, record: Record) -> None:
        """For `verify(each=)`, which has checked the record's shape, but not yet its signature."""
        if record["kind"] == "start":
            self._parts[log].append(Part(log, record, record["seq"]))
        part = self._parts[log][-1]
        part.missing += record["seq"] - part.until
        part.until = record["seq"] + 1
        if record["kind"] not in ("start", "step", "metric", "continued"):
            part.note(record)

    def believed(self, verification: Verification) -> list[list[Part]]:
        """For each attempt in order, its verified parts: those of unaltered logs, if there are any."""
        sound = [log for log in verification.logs if log.status != "tampered"]
        altered = [log for log in verification.logs if log.status == "tampered" and not log.outvoted]
        attempts: dict[str, list[Part]] = {}
        for logs in sound, altered:
            taken = set(attempts)
            for log in logs:
                for part in self._parts[log.name]:
                    part.until = min(part.until, log.records)
                    if part.until > part.start["seq"] and part.token not in taken:
                        attempts.setdefault(part.token, []).append(part)
        return _in_order(attempts, [self._parts[log.name] for log in (*sound, *altered)])


def middling(parts: list[Part]) -> Part:
    """The one to take the steps from. One keeper can make it neither the shortest nor the longest."""
    return sorted(parts, key=Part.extent)[len(parts) // 2]


def _in_order(attempts: dict[str, list[Part]], logs: list[list[Part]]) -> list[list[Part]]:
    """By time, but never against the order in a log, since the hosts' clocks may differ."""
    times = {token: float(middling(parts).start["time"]) for token, parts in attempts.items()}
    for parts in logs:
        tokens = [part.token for part in parts if part in attempts.get(part.token, ())]
        for index in range(1, len(tokens)):
            times[tokens[index]] = max(times[tokens[index]], times[tokens[index - 1]] + 1e-3)
    return [attempts[token] for token in sorted(times, key=times.__getitem__)]
