"""Applies a scan's exclusions to language data by content, so that they hold in any order."""

import logging
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gradward._base.errors import ConfigError
from gradward._base.text import plural
from gradward._data.exclusions import ExclusionList, read_exclusions
from gradward._data.intake.shard_copies import copy_shards
from gradward._data.readers.language.corpus import records_of, sample_of, splits_of
from gradward._data.readers.language.records import Fields, Sample


class Sieve:
    """Says of each record in turn whether it stays. Of equal samples, as many stay as the list leaves out."""

    def __init__(self, exclusions: ExclusionList) -> None:
        if (contents := exclusions.contents) is None:
            raise ConfigError(
                "These exclusions do not record their samples' content. Give exclude.txt or `exclusions()` "
                "from a scan of language data, or apply them by row with CheckedDataset."
            )
        listed = Counter(contents.digests[sample] for sample in exclusions if sample in contents.digests)
        self._fields = Fields(contents.text, contents.ignore)
        self._allowed = {
            bytes.fromhex(key): contents.copies.get(key, 1) - count for key, count in listed.items()
        }
        self.by_place = [sample for sample in exclusions if sample not in contents.digests]
        self.seen = Counter[bytes]()
        self.readable = self.unreadable = 0

    def __call__(self, record: Any) -> bool:
        """A record with no text is counted, and does not stay."""
        sample = sample_of(record, self._fields)
        if not isinstance(sample, Sample) or not sample.text().strip():
            self.unreadable += 1
            return False
        self.readable += 1
        if (digest := sample.digest()) not in self._allowed:
            return True
        self.seen[digest] += 1
        return self.seen[digest] <= self._allowed[digest]

    @property
    def missing(self) -> int:
        """How many of the listed contents have not been met."""
        return len(self._allowed) - len(self.seen)

    def check(self) -> None:
        """Refuses data that the list cannot have been made for, and warns of what was not applied."""
        if not self.readable or (self._allowed and not self.seen):
            raise ConfigError(
                "None of the excluded samples is in this data. Apply the exclusions to the whole of what was "
                "scanned, before it is tokenised or reworded."
            )
        if self.missing:
            _warn(f"{plural(self.missing, 'excluded sample')} did not occur in this data.")
        if len(self.by_place) > self.unreadable:
            _warn(
                f"{plural(len(self.by_place) - self.unreadable, 'line')} of the exclusions had no recorded "
                "content, and could not be applied. Rows that you add yourself need CheckedDataset."
            )


def _warn(message: str) -> None:
    logging.getLogger("gradward").warning("gradward: %s", message)


class _StreamFilter:
    """For an IterableDataset, which is read anew in each epoch."""

    def __init__(self, sieve: Sieve) -> None:
        self._sieve = sieve

    def __call__(self, record: Any, index: int) -> bool:
        if index == 0:
            self._sieve.seen.clear()
        return self._sieve(record)


def apply_exclusions(
    data: Any,
    exclusions: str | os.PathLike[str] | Iterable[int | str],
    out: str | os.PathLike[str] | None = None,
) -> Any:
    """The language data without the samples that a scan excluded, wherever they now are.

    `data` is a Hugging Face Dataset, DatasetDict or IterableDataset, a data frame or a list, and so is the
    result. Or it is the path of a file or a folder of shards, whose copy is written to the new path `out`.
    `exclusions` is the path of exclude.txt, or what `Scan.exclusions` returns. Records without text go too.
    """
    if isinstance(exclusions, str | os.PathLike):
        exclusions = read_exclusions(os.path.expanduser(exclusions))
    listed = exclusions if isinstance(exclusions, ExclusionList) else ExclusionList(exclusions)
    sieve = Sieve(listed)
    if isinstance(data, str | os.PathLike) != (out is not None):
        raise ConfigError("Give `out`, a new path for the copy, if and only if the data is a path.")
    if out is not None:
        copy_shards(Path(data).expanduser(), Path(out).expanduser(), sieve, sieve.check)
        return Path(out)
    splits, kept = splits_of(data), {}
    for name, split in splits.items():
        if hasattr(split, "filter") and not hasattr(split, "__len__"):
            kept[name] = split.filter(_StreamFilter(Sieve(listed)), with_indices=True)
        else:
            kept[name] = _filtered(split, sieve)
    if sieve.readable or sieve.unreadable:
        sieve.check()
    return kept[""] if "" in kept else type(data)({name: kept[str(name)] for name in data})


def _filtered(data: Any, sieve: Sieve) -> Any:
    if not (hasattr(data, "iloc") or hasattr(data, "select")):
        return [record for record in records_of(data) if sieve(record)]
    rows = [at for at, record in enumerate(records_of(data)) if sieve(record)]
    return data.iloc[rows] if hasattr(data, "iloc") else data.select(rows)


def rows_by_content(
    dataset: Any, exclusions: ExclusionList, *, is_part: bool
) -> tuple[list[int], list[int | str]] | None:
    """The rows to drop, and what is left to drop by place. None if the samples are not those scanned."""
    sieve, rows = Sieve(exclusions), []
    for at, record in enumerate(records_of(dataset)):
        if not sieve(record):
            rows.append(at)
        if at == 100 and not sieve.readable:
            return None
    if not sieve.readable or (sieve.missing and (is_part or not sieve.seen)):
        return None
    if sieve.missing:
        _warn(f"{plural(sieve.missing, 'excluded sample')} did not occur in this data.")
    return rows, sieve.by_place if len(sieve.by_place) > sieve.unreadable else []
