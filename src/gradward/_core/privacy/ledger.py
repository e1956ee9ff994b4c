"""The file that counts a worker's private steps. A step is on the disk before its gradient exists.

It is no part of a checkpoint, since going back to one does not take back what has been sent.
"""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from gradward._base.errors import ArtefactError, ConfigError, explaining_os_errors, unknown_version
from gradward._base.files import write_atomically
from gradward._base.text import printable

FORMAT, VERSION = "gradward.privacy", 1
LEAST_NOISE, MOST_NOISE, MOST_STEPS = 0.1, 1e4, 10**9
_MOST_BYTES = 1 << 16


class LedgerEntry(NamedTuple):
    """A number of steps that were made with the same noise and sample rate."""

    noise_multiplier: float
    sample_rate: float
    steps: int


class Ledger:
    """The file of one worker's private steps.

    The process that opened it last holds it, and an earlier holder can spend no more.
    """

    def __init__(self, path: Path) -> None:
        # Through any link, or the first write would replace the link and leave its target behind.
        self.path, self._holder = Path(os.path.realpath(path)), secrets.token_hex(8)
        self._shown = printable(self.path)
        with self._locked(make_folder=True):
            self.history = self._read()[1] if os.path.lexists(self.path) else []
            self._write(self.history)

    def check(self) -> None:
        with self._reporting():
            if self._read()[0] != self._holder:
                raise self._shared()

    def record(self, history: list[LedgerEntry]) -> None:
        with self._locked():
            self.check()
            self._write(history)

    def _shared(self) -> ConfigError:
        return ConfigError(
            f"Another worker has opened the privacy ledger {self._shown}. Give each worker a file of its "
            "own, such as f'privacy/rank-{rank}.json'."
        )

    def _reporting(self) -> contextlib.AbstractContextManager[None]:
        return explaining_os_errors(
            f"Cannot keep the privacy ledger {self._shown}",
            "No gradient is released without it. Repair that, or move the ledger to a place that can be "
            "written.",
            ArtefactError,
        )

    @contextlib.contextmanager
    def _locked(self, make_folder: bool = False) -> Iterator[None]:
        with self._reporting():
            if make_folder:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with filelock.FileLock(self.path.with_name(f".{self.path.name}.lock"), timeout=0):
                    yield
            except filelock.Timeout:
                raise self._shared() from None

    def _write(self, history: list[LedgerEntry]) -> None:
        runs = [run._asdict() for run in history]
        document = {"format": FORMAT, "version": VERSION, "holder": self._holder, "history": runs}
        write_atomically(self.path, (json.dumps(document, indent=1) + "\n").encode())

    def _read(self) -> tuple[object, list[LedgerEntry]]:
        self.path.stat()
        if not self.path.is_file():
            raise ConfigError(f"ledger is a file's path, and {self._shown} is a folder or a device.")
        with self.path.open("rb") as file:
            data = file.read(_MOST_BYTES)
        version = VERSION
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            document = json.loads(data)
            if document["format"] == FORMAT:
                version = document["version"]
                if version == VERSION and isinstance(document["history"], list):
                    return document["holder"], [_checked_entry(**fields) for fields in document["history"]]
        if version != VERSION:
            raise unknown_version(f"The privacy ledger {self._shown}", version, VERSION)
        raise ArtefactError(
            f"{self._shown} is damaged, or is not a privacy ledger, so what has been spent is unknown. "
            "Restore it. Deleting it would start the count again from zero."
        )


def _checked_entry(noise_multiplier: Any, sample_rate: Any, steps: Any) -> LedgerEntry:
    sound = LEAST_NOISE <= noise_multiplier <= MOST_NOISE and 0 < sample_rate <= 1 and 0 < steps <= MOST_STEPS
    if not sound or type(steps) is not int:
        raise ValueError
    return LedgerEntry(float(noise_multiplier), float(sample_rate), steps)
