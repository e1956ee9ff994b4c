"""Applies a scan's exclusions to language data by content, so that they hold in any order."""

import bisect
import logging
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.text import plural
from gradward._data.exclusions import ExclusionList, read_exclusions
from gradward._data.intake.shard_copies import copy_shards, shards_to_copy
from gradward._data.readers.language.corpus import records_of, sample_of, splits_of
from gradward._data.readers.language.records import Fields
from gradward._data.readers.language.samples import Sample
from gradward._data.readers.language.shards import BLANK, Piece, read_piece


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
        # Records without text have no digest, so they are known by their rows or paths.
        self.by_place = dict.fromkeys(sample for sample in exclusions if sample not in contents.digests)
        self._scanned = exclusions.order.count if exclusions.order else None
        self.seen = Counter[bytes]()
        self.readable = self.count = 0
        self._textless: list[int] = []  # The rows of those that stayed.

    def __call__(self, record: Any, path: str | None = None) -> bool:
        """`path` is that of a file which is one record."""
        row, self.count = self.count, self.count + 1
        sample = sample_of(record, self._fields)
        if not isinstance(sample, Sample) or not sample.text().strip():
            for place in (row, path):
                if place is not None and place in self.by_place:
                    del self.by_place[place]
                    return False
            self._textless.append(row)
            return True
        self.readable += 1
        if (digest := sample.digest()) not in self._allowed:
            return True
        self.seen[digest] += 1
        return self.seen[digest] <= self._allowed[digest]

    def moved(self) -> set[int]:
        """After the last record: the rows of listed records without text that a shuffle has moved.

        They can be told only if the data has its scanned size, and the list names as many as it has.
        """
        if self.count != self._scanned or len(self._textless) != len(self.by_place):
            return set()
        rows, self._textless, self.by_place = set(self._textless), [], {}
        return rows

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
        if self.by_place:
            _warn(
                f"{plural(len(self.by_place), 'line')} of the exclusions had no recorded "
                "content, and could not be applied. Rows that you add yourself need CheckedDataset."
            )
        if self._textless:
            _warn(
                f"Kept {plural(len(self._textless), 'record')} with no text in a known layout, as not listed."
            )


def _warn(message: str) -> None:
    logging.getLogger("gradward").warning("gradward: %s", message)


class _StreamFilter:
    """For an IterableDataset, which is read anew in each epoch."""

    def __init__(self, exclusions: ExclusionList) -> None:
        self._exclusions, self._sieve = exclusions, Sieve(exclusions)

    def __call__(self, record: Any, index: int) -> bool:
        if index == 0:
            self._sieve = Sieve(self._exclusions)
        if hasattr(record, "to_pylist"):  # In Arrow's or pandas's format, a record is a table of one row.
            (record,) = record.to_pylist()
        elif hasattr(record, "itertuples"):
            (record,) = records_of(record)
        return self._sieve(record)


def apply_exclusions(
    data: Any,
    exclusions: str | os.PathLike[str] | Iterable[int | str],
    out: str | os.PathLike[str] | None = None,
) -> Any:
    """The language data without the samples that a scan excluded, wherever they now are.

    `data` is a Hugging Face Dataset, DatasetDict or IterableDataset, a data frame or a list, and so is the
    result. Or it is the path of a file or a folder of shards, whose copy is written to the new path `out`.
    `exclusions` is the path of exclude.txt, or what `Scan.exclusions` returns. All that is not listed stays.
    """
    if isinstance(exclusions, str | os.PathLike):
        exclusions = read_exclusions(os.path.expanduser(exclusions))
    listed = exclusions if isinstance(exclusions, ExclusionList) else ExclusionList(exclusions)
    sieve = Sieve(listed)
    if isinstance(data, str | os.PathLike) != (out is not None):
        raise ConfigError("Give `out`, a new path for the copy, if and only if the data is a path.")
    if out is not None:
        _copy_without(Path(data).expanduser(), Path(out).expanduser(), sieve)
        return Path(out)
    splits, kept, read = splits_of(data), {}, {}
    for name, split in splits.items():
        if hasattr(split, "filter") and not hasattr(split, "__len__"):
            kept[name] = split.filter(_StreamFilter(listed), with_indices=True)
        else:
            split = split if hasattr(split, "iloc") or hasattr(split, "select") else list(records_of(split))
            read[name] = split, sieve.count, [*map(sieve, records_of(split))]
    moved = sieve.moved()
    for name, (split, first, stays) in read.items():
        kept[name] = _select(split, [at for at, stay in enumerate(stays) if stay and first + at not in moved])
    if sieve.count:
        sieve.check()
    return kept[""] if "" in kept else type(data)({name: kept[str(name)] for name in data})


def _select(data: Any, rows: list[int]) -> Any:
    if isinstance(data, list):
        return [data[at] for at in rows]
    return data.iloc[rows] if hasattr(data, "iloc") else data.select(rows)


def _copy_without(source: Path, out: Path, sieve: Sieve) -> None:
    pieces, firsts, rows = shards_to_copy(source, out), [], set[int]()
    for piece in pieces:
        firsts.append(sieve.count)
        path = piece.name if piece.format == "document" else None
        try:
            for _, record in read_piece(piece):
                if record is not BLANK and not sieve(record, path):
                    rows.add(sieve.count - 1)
        except ArtefactError as error:
            raise ArtefactError(f"{error} Replace that file or move it away, and scan again.") from None
    dropped: dict[Piece, set[int]] = {}
    for row in rows | sieve.moved():
        at = bisect.bisect_right(firsts, row) - 1
        dropped.setdefault(pieces[at], set()).add(row - firsts[at])
    sieve.check()
    copy_shards(source, out, dropped)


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
    rows += sieve.moved()
    return rows, list(sieve.by_place)
