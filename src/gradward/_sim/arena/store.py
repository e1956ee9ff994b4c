"""Finished runs on disk, one JSON line each, so that an interrupted arena carries on where it stopped."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from gradward._base.errors import ArtefactError, ConfigError
from gradward._sim.arena.record import Record, Settings

FORMAT = "gradward-arena"
VERSION = 1
MAX_LINE = 1 << 20
OPENING = f'{{"format": "{FORMAT}"'.encode()


def run_key(fingerprint: str, attack: str, defence: str, settings: Settings, *more: object) -> str:
    """A digest of everything that decides a run's result. A stored run is reused only under the same key."""
    identity = [fingerprint, attack, defence, dataclasses.asdict(settings), *more]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:32]


class Store:
    """An append-only file of records by key. A last line cut short by a kill is ignored, then overwritten."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: dict[str, Record] = {}
        self._torn_at: int | None = None
        self._unended = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a+b") as file:
                file.seek(0)
                for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), b""), 1):
                    if _is_torn(line):
                        self._torn_at = file.tell() - len(line)
                    elif line.strip():
                        self._read(line, number)
                        self._unended = not line.endswith(b"\n")
        except OSError as error:
            raise ConfigError(
                f"Cannot keep results in {path}: {error.strerror}. Choose another place."
            ) from None

    def add(self, key: str, record: Record) -> None:
        entry = {"format": FORMAT, "version": VERSION, "key": key, "record": dataclasses.asdict(record)}
        with self.path.open("ab") as file:
            if self._torn_at is not None:
                file.truncate(self._torn_at)
                self._torn_at = None
            file.write(b"\n" * self._unended + json.dumps(entry, allow_nan=False).encode() + b"\n")
            self._unended = False
            file.flush()
            os.fsync(file.fileno())
        self.records[key] = record

    def _read(self, line: bytes, number: int) -> None:
        try:
            entry = json.loads(line)
            version = entry["version"] if entry["format"] == FORMAT else None
            if version == VERSION:
                self.records[entry["key"]] = _record(entry["record"])
                return
        except (ValueError, KeyError, TypeError, RecursionError):
            version = None
        problem = (
            "is not an arena record. Delete that line to run it again"
            if version is None
            else f"has format version {version!r}, not {VERSION}. Use the release that wrote it"
        )
        raise ArtefactError(f"Line {number} of {self.path} {problem}, or keep results in another place.")


def _is_torn(line: bytes) -> bool:
    """Whether this is the start of one of our lines. Anything else is not ours to overwrite."""
    if line.endswith(b"\n") or len(line) >= MAX_LINE or not OPENING.startswith(line[: len(OPENING)]):
        return False
    try:
        json.JSONDecoder().raw_decode(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return True
    return False


def _record(fields: dict[str, Any]) -> Record:
    converted: dict[str, Any] = {
        "settings": Settings(**fields["settings"]),
        "accuracy": _share(fields["accuracy"]),
        "backdoor": None if fields["backdoor"] is None else _share(fields["backdoor"]),
        "attackers": tuple(int(worker) for worker in fields["attackers"]),
        "start": int(fields["start"]),
        "named": tuple((int(worker), int(step)) for worker, step in fields["named"]),
        "honest_left_out": _share(fields["honest_left_out"]),
        "attackers_left_out": _share(fields["attackers_left_out"]),
        "warnings": tuple(str(text) for text in fields["warnings"]),
    }
    return Record(**(fields | converted))


def _share(value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(value)
    return value
