"""The records that each new file of a rotated log repeats, so that deleting old files loses no verdict."""

import contextlib
import json
from collections import deque
from collections.abc import Iterator

from gradward._evidence.audit import lines, strict
from gradward._evidence.audit.backlog import Entry
from gradward._evidence.audit.lines import Record
from gradward._evidence.audit.parts import After

KIND = "continued"
_REPEATED = {"named", "pardoned", "group_named", "group_pardoned", "resumed", "rolled_back", "joined"}
_ROOM = 2**20


class Recap:
    """The attempt's start record, and the latest of those that say who takes part and who stands named."""

    def __init__(self) -> None:
        self._start = b""
        self._records = deque[bytes]()
        self._size = 0
        self._joined: set[str] = set()

    def note(self, seq: int, entry: Entry) -> None:
        kind = entry.kind
        if kind != "start" and (kind not in _REPEATED or (kind == "joined" and not self._is_new(entry))):
            return
        record = b'{"seq":%d,"time":%.3f,%b}' % (seq, entry.time, entry.content)
        if kind == "start":
            self._start = record
            return
        self._records.append(record)
        self._size += len(record) + 1
        while self._records and self._size > min(_ROOM, lines.LONGEST_LINE - len(self._start) - 1024):
            self._size -= len(self._records.popleft()) + 1

    def content(self, step: int, after: After) -> bytes:
        """Of the record that opens a new file."""
        return (
            b'"kind":"%b","step":%d,"message":"The log goes on in a new file.","workers":[],'
            b'"data":{"after":%b,"recap":[%b]}'
        ) % (KIND.encode(), step, strict.dumps(after.fields()), b",".join([self._start, *self._records]))

    def _is_new(self, joined: Entry) -> bool:
        known = len(self._joined)
        self._joined.update(map(repr, json.loads(b"{%b}" % joined.content)["workers"]))
        return len(self._joined) > known


def repeated_in(record: Record, since: int = 0) -> Iterator[Record]:
    """The earlier records that this one repeats, in order, from the record `since` on."""
    repeated = record["data"].get("recap") if record["kind"] == KIND else None
    for place, earlier in enumerate(repeated if isinstance(repeated, list) else ()):
        with contextlib.suppress(ValueError):
            lines.check_fields(earlier)
            if since <= earlier["seq"] < record["seq"] and (earlier["kind"] == "start") == (place == 0):
                since = earlier["seq"] + 1
                yield earlier
