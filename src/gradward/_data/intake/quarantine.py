"""The bad samples that one rank has met, in any of its loader workers."""

import json
import logging
import os
from pathlib import Path

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.files import without_waiting
from gradward._base.text import plural, printable
from gradward._data.intake.exclusions import HEADER, sample_line
from gradward._data.intake.scratch import scratch

_LONGEST_CAUSE = 500


class Quarantine:
    """A sample counts once, in however many epochs and workers it is met. Workers only append, so one
    that is killed holds no lock.
    """

    def __init__(self, limit: int, log: str | os.PathLike[str] | None) -> None:
        self._limit, self._records = limit, scratch()
        self._known: dict[int | str, str] = {}
        self._read = 0
        self._log = None if log is None else Path(log).expanduser().absolute()
        if self._log:
            _start(self._log)

    def causes(self) -> dict[int | str, str]:
        return dict(self._caught_up())

    def admit(self, sample: int | str, cause: str) -> None:
        """Record it, and raise if that makes too many."""
        cause = printable(cause[:_LONGEST_CAUSE])
        if sample not in self._caught_up():
            self._records.append(json.dumps([sample, cause]).encode() + b"\n")
            logger = logging.getLogger("gradward")
            logger.warning("gradward: Quarantined sample %s: %s", printable(sample), cause)
            if self._log:
                try:
                    _append(self._log, f"{sample_line(sample)}  # {cause}\n")
                except OSError as error:  # A full disk is no reason to end a job.
                    logger.error("gradward: Cannot write %s: %s.", printable(self._log), error.strerror)
        if (count := len(self._caught_up())) > self._limit:
            raise ArtefactError(
                f"Too many bad samples: {plural(count, 'sample')} in quarantine, over max_bad={self._limit}. "
                f"The latest is {printable(sample)}: {cause} Check the data, or raise max_bad."
            )

    def _caught_up(self) -> dict[int | str, str]:
        start = self._read
        whole, newline, _ = self._records.read_from(start).rpartition(b"\n")
        for line in whole.splitlines():
            self._known.setdefault(*json.loads(line))
        self._read = start + len(whole + newline)
        return self._known


def _start(log: Path) -> None:
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        _append(log, "")
        if not log.is_file():
            raise ConfigError(f"`log` must name a regular file, which {printable(log)} is not.")
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
            last = file.read(1)
        if last != b"\n":  # An editor may leave the last line open.
            _append(log, "\n" if last else f"{HEADER}\n")
    except OSError as error:
        raise ConfigError(f"Cannot write the log {printable(log)}: {error.strerror}.") from None


def _append(log: Path, text: str) -> None:
    with open(log, "ab", opener=without_waiting) as file:
        file.write(text.encode())
