"""Verifies one log's hash chain and signatures in one pass.

Every hash is checked, but few signatures: a good one covers every byte before it.
"""

from collections.abc import Callable, Collection

from gradward._base.signing import fingerprint
from gradward._evidence.audit import attempts, files, heads, lines
from gradward._evidence.audit.attempts import Attempt, CheckedLog, MissingRange
from gradward._evidence.audit.lines import LONGEST_LINE, PREFIX, SEAL, Record
from gradward._evidence.audit.rotation import LogFiles, repeated_in, rotated_files
from gradward._evidence.audit.snapshot import LogSnapshot

OnRecord = Callable[[str, Record], object]
_UNKNOWN = 10**18


class _BadLineError(Exception):
    """A line fails verification. The arguments are the problem's kind and what is wrong."""


def check_chain(snapshot: LogSnapshot, keys: Collection[str], each: OnRecord | None) -> CheckedLog:
    log = CheckedLog(snapshot.path.name, snapshot.log or LogFiles())
    if snapshot.unreadable:
        log.broken = True
        log.fault(None, "unreadable", f"it cannot be read: {snapshot.unreadable}.")
    else:
        _ChainChecker(log, snapshot, keys, each or (lambda *_: None)).run()
        if not log.broken:
            _check_head(log, snapshot, keys)
            _check_rest(log, snapshot)
    return log


class _ChainChecker:
    """Walks through the lines of a log, and records its attempts and its first bad line in a `CheckedLog`."""

    def __init__(self, log: CheckedLog, snapshot: LogSnapshot, keys: Collection[str], each: OnRecord) -> None:
        self.log, self.snapshot, self.keys, self.each = log, snapshot, keys, each
        self.attempt: Attempt | None = None

    def run(self) -> None:
        log, seal = self.log, b""
        try:
            for offset, line in log.parts.lines():
                if after_hole := offset > log.size:
                    seal = log.parts.seal_before(offset)
                record = self._record(seal, line, after_hole)
                if after_hole:
                    self._skip_to(offset, record, line)
                if record["kind"] == "start":
                    self._start(record, seal, line)
                else:
                    self._place(record)
                log.records, log.size, seal = log.records + 1, log.size + len(line), line[-SEAL:]
                self.each(log.name, record)
            self._finish_attempt()
        except _BadLineError as bad:
            self._stop(*bad.args)

    def _record(self, seal: bytes, line: bytes, after_hole: bool) -> Record:
        try:
            if not (PREFIX.match(line) and lines.has_seal(line)):
                raise ValueError(
                    "it is not laid out as one" if len(line) < LONGEST_LINE else "it is too long"
                )
            record = lines.parse(line)
        except ValueError as error:
            raise self._malformed(seal, line, error) from None
        if not (record["seq"] > self.log.records if after_hole else record["seq"] == self.log.records):
            what = f"record {record['seq']} stands here: records were removed, added or moved."
            raise _BadLineError("order", what)
        if not lines.follows(seal, line):
            raise _BadLineError(
                "edited", "it does not match its hash: it was edited, or is from another log."
            )
        return record

    def _malformed(self, seal: bytes, line: bytes, error: ValueError) -> _BadLineError:
        if version := lines.newer_version(seal, line):
            return _BadLineError("version", f"format version {version} cannot be checked. {lines.UPGRADE}")
        hint = ""
        if b"\0" * 16 in line and self.snapshot.head:
            hint = f" It holds zeros. {attempts.power_loss_hint(self.snapshot.head, self.log.records)}"
        elif line.endswith(b"\r\n"):
            hint = " Its line ending was changed: copy logs as binary files."
        return _BadLineError("malformed", f"this line is no record: {error}.{hint}")

    def _place(self, record: Record) -> None:
        attempt, shared, kind = self.attempt, record["shared"], record["kind"]
        if attempt is None or attempt.closed:
            raise _BadLineError("order", "it belongs to no attempt: a start record must come here.")
        if shared is not None:
            if not 0 <= (skipped := shared - attempt.shared) <= attempt.declared_lost:
                raise _BadLineError("order", "shared records were left out or repeated, and no gap says so.")
            attempt.shared, attempt.declared_lost = shared + 1, attempt.declared_lost - skipped
        if kind == "step":
            attempt.stepped = True
        elif kind == "end":
            attempt.closed = True
        elif kind == "gap":
            self._gap(attempt, record)

    def _gap(self, attempt: Attempt, record: Record) -> None:
        lost, shared = record["data"].get("records"), record["data"].get("shared")
        if not (type(lost) is int and type(shared) is int and 0 <= shared <= lost < 10**18):
            raise _BadLineError("malformed", "this gap does not say how many records it stands for.")
        attempt.declared_lost += shared
        self.log.gaps += 1
        self.log.lost += lost

    def _skip_to(self, offset: int, record: Record, line: bytes) -> None:
        """Rotated files are missing here. The record that opens the next one says what they held."""
        log, before = self.log, self.attempt
        self._finish_attempt()
        hole, attempt = MissingRange(log.records, record["seq"], log.size, offset), None
        if record["kind"] != "start":
            try:
                attempt = attempts.attempt_of(start := next(repeated_in(record)), offset)
            except (StopIteration, ValueError):
                raise _BadLineError(
                    "malformed", "it opens a file, but does not say of which attempt."
                ) from None
            if before and (before.token, before.key, before.first) == (
                attempt.token,
                attempt.key,
                attempt.first,
            ):
                attempt = before
            elif start["kind"] != "start" or attempt.first < hole.first:
                raise _BadLineError("order", "it goes on with an attempt that the earlier records lack.")
            else:
                self._admit(attempt, start, line)
            attempt.declared_lost, attempt.stepped = _UNKNOWN, True
        log.holes.append(hole)
        log.records, log.size, self.attempt = hole.until, offset, attempt
        for earlier in repeated_in(record, hole.first):
            self.each(log.name, earlier)

    def _start(self, record: Record, seal: bytes, line: bytes) -> None:
        log = self.log
        try:
            attempt = attempts.attempt_of(record, log.size)
        except ValueError as error:
            raise self._malformed(seal, line, error) from None
        self._finish_attempt()
        self._admit(attempt, record, line)
        if self.attempt and not self.attempt.closed:
            log.note(f"the attempt before record {log.records} has no end record, as after a crash.")
        self.attempt = attempt

    def _admit(self, attempt: Attempt, record: Record, line: bytes) -> None:
        """`line` is the start `record`, or repeats it."""
        log = self.log
        if not lines.is_signed(line, attempt.key):
            raise _BadLineError("signature", "its signature is not its writer's: it was edited or forged.")
        if (name := record["data"]["log"]) != log.name:
            raise _BadLineError(
                "renamed", f"this is the log {name}: it was renamed, or swapped for this one."
            )
        if attempt.token in log.attempts:
            raise _BadLineError("order", "it starts an attempt that this log has had already.")
        if attempt.first == log.records and attempt.offset == log.size:
            self._found(record["data"]["found"])
        if self.keys and attempt.key not in self.keys:
            log.fault(log.records, "signer", _unknown_signer(attempt.key))
        log.attempts[attempt.token] = attempt

    def _found(self, found: Record | None) -> None:
        """Check the log against the head that a restart saw, since the restart overwrote it."""
        log = self.log
        if found is None and log.records == 0:
            return
        if (head := heads.from_fields(found and found.get("head"))) is None:
            what = "the restart here found the signed head missing or altered, so records before may be gone."
            log.fault(log.records, "head", what)
        elif wrong := attempts.contradiction(log, head, "the head that a restart found"):
            log.problems.append(wrong)
        log.unwritten |= bool(found and found.get("unwritten"))
        if found and isinstance(dropped := found.get("dropped"), dict):
            if dropped.get("torn") is True:
                log.note(f"the restart at record {log.records} set aside half a line that a crash had left.")
            else:
                log.fault(log.records, "malformed", "the restart here set aside bytes that no crash leaves.")

    def _finish_attempt(self) -> None:
        if attempt := self.attempt:
            attempt.until, attempt.end = self.log.records, self.log.size
            if not lines.is_signed(self.log.parts.seal_before(attempt.end), attempt.key):
                raise _BadLineError("signature", "")

    def _stop(self, kind: str, what: str) -> None:
        """Someone who recomputed the hashes made the first bad record earlier than the line that failed."""
        log, attempt = self.log, self.attempt
        log.broken = True
        if attempt:
            if (offset := _first_unsigned(log, attempt)) < log.size:
                match = PREFIX.match(next(log.parts.lines(offset))[1])
                log.records, log.size = int(match[1]) if match else attempt.first, offset
                kind, what = "signature", "its signature is not its writer's: it was edited or forged."
                attempt.closed = False
            attempt.until, attempt.end = log.records, log.size
        log.fault(log.records, kind, what)


def _first_unsigned(log: CheckedLog, attempt: Attempt) -> int:
    """The offset of the first line that the key did not sign, or the end. After it, none is signed."""
    low, high = max([attempt.offset, *(hole.end for hole in log.holes)]), log.size
    if lines.is_signed(log.parts.seal_before(high), attempt.key):
        return high
    while low < high:
        start = max(log.parts.line_start((low + high) // 2), low)
        if lines.is_signed(line := next(log.parts.lines(start))[1], attempt.key):
            low = start + len(line)
        else:
            high = start
    return low


def _check_head(log: CheckedLog, snapshot: LogSnapshot, keys: Collection[str]) -> None:
    if snapshot.head is None:
        if version := heads.newer_version(snapshot.head_text or b""):
            log.fault(None, "version", f"its head has format version {version}. {lines.UPGRADE}")
        else:
            state = "is missing" if snapshot.head_text is None else "was altered"
            what = (
                f"its signed head, {files.head_name(log.name)}, {state}, so records may be gone from its end."
            )
            log.fault(None, "head", what)
    elif snapshot.head.records > log.records and _is_compressed(log, snapshot):
        log.broken = True
        log.fault(None, "missing", "its latest records are not here. Unpack its compressed files.")
    elif snapshot.log is None and snapshot.head.records:
        log.broken = True
        log.fault(
            0, "removed", f"the file is gone, but its signed head counts {snapshot.head.records} records."
        )
    elif wrong := attempts.contradiction(log, snapshot.head, "its signed head"):
        log.problems.append(wrong)
    elif keys and not log.records and snapshot.head.key not in keys:
        log.fault(None, "signer", _unknown_signer(snapshot.head.key))


def _is_compressed(log: CheckedLog, snapshot: LogSnapshot) -> bool:
    """Whether the file that was being written may have been rotated and compressed."""
    in_use = any(part.path == snapshot.path and part.end for part in log.parts.files)
    return not in_use and bool(rotated_files(snapshot.path, compressed=True))


def _check_rest(log: CheckedLog, snapshot: LogSnapshot) -> None:
    rest = log.parts.rest
    if not rest or (snapshot.head and snapshot.head.records > log.records):
        return
    if not lines.is_torn(rest, log.parts.seal_before(log.size), log.last.key if log.last else ""):
        log.fault(
            log.records, "malformed", "the file ends in bytes that are no record, nor the start of one."
        )
    elif not snapshot.running:
        log.note(
            f"it ends in half a line of {len(rest)} bytes, past its signed head. That is a crash, not "
            "tampering. A restart sets them aside and goes on."
        )


def _unknown_signer(key: str) -> str:
    return f"this attempt was signed by the key {fingerprint(key)}, which is not among those you gave."
