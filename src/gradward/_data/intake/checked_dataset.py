"""CheckedDataset, which validates each sample as it is loaded, and its quarantine of bad samples."""

import json
import logging
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from gradward._base.errors import ArtefactError, ConfigError, explaining_os_errors, unknown
from gradward._base.files import without_waiting
from gradward._base.options import whole_number
from gradward._base.text import plural, printable
from gradward._data.exclusions import HEADER, sample_line
from gradward._data.intake.excluded_rows import Exclusions, excluded_rows, origin_of
from gradward._data.intake.shared_file import create_shared_file
from gradward._data.intake.signed_folder import SignedFolder, normalise_index
from gradward._data.intake.specs import check_expectation, find_fault

_MAX_CAUSE_LENGTH = 500

_ACTIONS = ("raise", "quarantine")


class Quarantine:
    """Records the bad samples that one rank has met in any of its loader workers, up to a limit.

    A sample counts once, in however many epochs and workers it is met. Workers only append, so one that is
    killed holds no lock.
    """

    def __init__(self, limit: int, log: str | os.PathLike[str] | None) -> None:
        self._limit, self._records = limit, create_shared_file()
        self._known: dict[int | str, str] = {}
        self._read = 0
        self._log = None if log is None else Path(log).expanduser().absolute()
        if self._log:
            _start_log(self._log)

    def causes(self) -> dict[int | str, str]:
        return dict(self._refresh())

    def add(self, sample: int | str, cause: str) -> None:
        """Records a bad sample, and raises ArtefactError if that makes too many."""
        cause = printable(cause[:_MAX_CAUSE_LENGTH])
        if sample not in self._refresh():
            self._records.append(json.dumps([sample, cause]).encode() + b"\n")
            logger = logging.getLogger("gradward")
            logger.warning("gradward: Quarantined sample %s: %s", printable(sample), cause)
            if self._log:
                try:
                    _append_to_log(self._log, f"{sample_line(sample)}  # {cause}\n")
                except OSError as error:  # A full disk is no reason to end a job.
                    logger.error("gradward: Cannot write %s: %s.", printable(self._log), error.strerror)
        if (count := len(self._refresh())) > self._limit:
            raise ArtefactError(
                f"Too many bad samples: {plural(count, 'sample')} in quarantine, over max_bad={self._limit}. "
                f"The latest is {printable(sample)}: {cause} Check the data, or raise max_bad."
            )

    def _refresh(self) -> dict[int | str, str]:
        start = self._read
        whole, newline, _ = self._records.read_from(start).rpartition(b"\n")
        for line in whole.splitlines():
            self._known.setdefault(*json.loads(line))
        self._read = start + len(whole + newline)
        return self._known


def _start_log(log: Path) -> None:
    with explaining_os_errors(f"Cannot write the log {printable(log)}"):
        log.parent.mkdir(parents=True, exist_ok=True)
        _append_to_log(log, "")
        if not log.is_file():
            raise ConfigError(f"`log` must name a regular file, which {printable(log)} is not.")
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
            last = file.read(1)
        if last != b"\n":  # An editor may leave the last line open.
            _append_to_log(log, "\n" if last else f"{HEADER}\n")


def _append_to_log(log: Path, text: str) -> None:
    with open(log, "ab", opener=without_waiting) as file:
        file.write(text.encode())


class CheckedDataset(Dataset[Any]):
    """Any map-style dataset, with each sample held to `expect`, transformed, and held to `after`.

    A sample is bad if it fails either, holds a NaN or an infinity, or raises on the way. It then raises
    ArtefactError. With `on_bad="quarantine"` it is logged and a good sample takes its place, so that every
    rank keeps its batches, until one rank has met more than `max_bad`: by default a tenth of the samples,
    and at most 100. `log` is a file to which they are added, as an exclusion list.

    `transform` gets the first part of a tuple, as in torchvision, and any other sample whole.
    `exclude` is an exclusion list's file, or rows and paths. It shortens the dataset: see `origin`.
    """

    def __init__(
        self,
        dataset: Any,
        expect: Any = None,
        *,
        transform: Callable[[Any], Any] | None = None,
        after: Any = None,
        on_bad: str = "raise",
        max_bad: int | None = None,
        log: str | os.PathLike[str] | None = None,
        exclude: Exclusions | None = None,
    ) -> None:
        mapped = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if not mapped or isinstance(dataset, IterableDataset | str | bytes):
            raise ConfigError(
                f"A {type(dataset).__name__} is no map-style dataset, with a length and samples by index. "
                "For a folder, give a SignedFolder."
            )
        if isinstance(dataset, SignedFolder) and not len(dataset):
            raise ConfigError("The manifest lists no sample. For other files than images, give `decode`.")
        check_expectation("expect", expect)
        check_expectation("after", after)
        if transform is not None and not callable(transform):
            raise ConfigError(f"`transform` must be a function, not {transform!r:.60}.")
        if after is not None and transform is None:
            raise ConfigError("`after` checks what `transform` returns. Give a transform, or use `expect`.")
        self.dataset, self._expect, self._transform, self._after = dataset, expect, transform, after
        excluded = [] if exclude is None else excluded_rows(dataset, exclude)
        self._count = len(dataset) - len(excluded)
        if excluded and not self._count:
            raise ConfigError("`exclude` names every sample, which leaves nothing to train on.")
        # How many samples are kept before each excluded one: no list as long as the dataset is needed.
        self._kept_before = np.array(excluded, dtype=np.int64) - np.arange(len(excluded))
        self._quarantine = _make_quarantine(on_bad, max_bad, log, self._count)
        # A bad sample's replacement is this far on, since neighbours are often bad together. With no factor
        # in common with the length, the stride reaches every sample.
        self._stride = int(self._count * 0.618) | 1
        while math.gcd(self._stride, self._count or 1) != 1:
            self._stride += 2

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        index = normalise_index(index, self._count)
        for _ in range(self._count):
            raised = None
            try:
                sample, fault = self._checked(self._row(index))
                if fault is None:
                    return sample
            except MemoryError:  # Not a fault of the sample.
                raise
            except Exception as error:
                raised = error
                fault = str(error) if isinstance(error, ArtefactError) else f"{type(error).__name__}: {error}"
            origin = self.origin(index)
            cause = fault.removeprefix(f"{printable(origin)}: ").rstrip(".") + "."
            if self._quarantine is None:
                raise ArtefactError(f"Bad sample {printable(origin)}: {printable(cause)}") from raised
            try:
                self._quarantine.add(origin, cause)
            except ArtefactError as too_many:
                raise too_many from raised
            index = (index + self._stride) % self._count
        raise ArtefactError("Every sample is bad. The quarantine has the causes.")

    def origin(self, index: int) -> int | str:
        """The sample's name in an exclusion list: its relative path, or its row in the wrapped dataset."""
        return origin_of(self.dataset, self._row(normalise_index(index, self._count)))

    @property
    def quarantined(self) -> dict[int | str, str]:
        """The cause by origin, for each bad sample that this rank or its loader workers have met."""
        return self._quarantine.causes() if self._quarantine else {}

    def _row(self, index: int) -> int:
        if not self._kept_before.size:
            return index
        return index + int(self._kept_before.searchsorted(index, "right"))

    def _checked(self, row: int) -> tuple[Any, str | None]:
        sample = self.dataset[row]
        if sample is None and self._expect is None:
            return None, "sample is None"
        if (fault := find_fault(sample, self._expect)) or self._transform is None:
            return sample, fault and f"sample{fault}"
        if isinstance(sample, tuple) and sample:
            parts = (self._transform(sample[0]), *sample[1:])
            sample = sample._make(parts) if hasattr(sample, "_make") else parts
        else:
            sample = self._transform(sample)
        fault = find_fault(sample, self._after)
        return sample, fault and f"after the transform, sample{fault}"


def _make_quarantine(
    on_bad: str, max_bad: int | None, log: str | os.PathLike[str] | None, count: int
) -> Quarantine | None:
    if on_bad not in _ACTIONS:
        raise unknown("on_bad", on_bad, _ACTIONS)
    if on_bad == "raise":
        if max_bad is not None or log is not None:
            raise ConfigError('`max_bad` and `log` belong to the quarantine. Add on_bad="quarantine".')
        return None
    if max_bad is None:
        max_bad = min(max(count // 10, 1), 100)
    return Quarantine(whole_number("`max_bad`, a number of samples,", max_bad, 0), log)
