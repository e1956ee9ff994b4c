"""Two digests that say what a worker runs: one of its code, one of its packages."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gradward._server.attestation.code import code_digests, located
from gradward._server.attestation.packages import package_digests

PARTS = ("code", "packages")
MOST_CHANGES = 5
LONGEST_NAME = 120


@dataclass(frozen=True)
class Measurement:
    files: Mapping[str, str]
    installed: Mapping[str, str]

    @property
    def code(self) -> str:
        return _digest("code", self.files)

    @property
    def packages(self) -> str:
        return _digest("packages", self.installed)


def measure(code: Path | None = None) -> Measurement:
    """Measure a folder or a file, by default the running script's folder, and this Python's packages."""
    return Measurement(code_digests(located(code)), package_digests())


class Measurer:
    """Measures afresh each time, and remembers the first so that a refusal can say what has changed."""

    def __init__(self, code: Path | None) -> None:
        self._code = located(code)
        self._first: Measurement | None = None

    def claim(self) -> dict[str, object]:
        now = measure(self._code)
        first = self._first = self._first or now
        changed = _changed(first.files, now.files) + _changed(first.installed, now.installed)
        return {
            "code": now.code,
            "packages": now.packages,
            "changed": [name[-LONGEST_NAME:] for name in changed[:MOST_CHANGES]],
        }


def _changed(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return sorted({name for name, _ in before.items() ^ after.items()})


def _digest(part: str, listing: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps([f"gradward {part} 1", listing], sort_keys=True).encode()).hexdigest()
