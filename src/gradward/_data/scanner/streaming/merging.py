"""Joins the sorted hashes that all parts left on disk, a range of hashes at a time, in bounded memory."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._data.scanner.streaming.passes import ROW
from gradward._data.screening.language import copies
from gradward._data.screening.language.documents import MIN_MARKS
from gradward._data.screening.language.tokens import Hashes, Places

_AT_ONCE = 4_000_000
_MAX_PHRASES = 20_000


class Surveyed:
    """The results of the first pass. `firsts` has each part's first row, and then the number of rows."""

    def __init__(self, folders: Sequence[Path], firsts: Places) -> None:
        self._folders, self._firsts = folders, firsts

    def rows(self, wanted: Places) -> NDArray[Any]:
        """The records of these rows of the corpus."""
        found, parts = np.empty(len(wanted), ROW), np.searchsorted(self._firsts, wanted, "right") - 1
        order = np.argsort(parts, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(parts[order])) + 1) if len(order) else ():
            part = parts[places[0]]
            found[places] = np.load(self._folders[part] / "rows.npy", "r")[
                wanted[places] - self._firsts[part]
            ]
        return found

    def _ranges(self, name: str) -> Iterator[Hashes]:
        paths = [folder / f"{name}.npy" for folder in self._folders]
        count = 1 + sum(path.stat().st_size for path in paths) // (16 * _AT_ONCE)
        for at in range(count):
            slices = []
            for path, first in zip(paths, self._firsts, strict=False):
                stored = np.load(path, "r")
                low, high = (
                    np.searchsorted(stored[0], np.uint64((step << 64) // count)) if step < count else None
                    for step in (at, at + 1)
                )
                slices.append(np.array(stored[:, low:high]))
                slices[-1][1:] += np.uint64(first)
            yield np.concatenate(slices, axis=1)

    def _links(self, name: str) -> Iterator[Places]:
        """Two rows: each row that has the hash of an earlier one, below the earliest."""
        for keys, rows in self._ranges(name):
            order = np.argsort(keys)
            keys, rows = keys[order], rows[order].astype(np.int64)
            starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))[: len(keys)]
            if len(starts) < len(keys):
                earliest = np.repeat(np.minimum.reduceat(rows, starts), np.diff(np.append(starts, len(keys))))
                yield np.stack([earliest, rows])[:, earliest != rows]

    def marked_phrases(self) -> list[int]:
        """The phrases that enough documents mark to be looked up, sorted."""
        found: list[tuple[int, int]] = []
        for (marks,) in self._ranges("marks"):
            phrases, counts = np.unique(marks, return_counts=True)
            often = counts >= MIN_MARKS
            found += zip((-counts[often]).tolist(), phrases[often].tolist(), strict=True)
        return sorted(phrase for _, phrase in sorted(found)[:_MAX_PHRASES])

    def exact_copies(self) -> Places:
        """Two rows: the first sample with some content, and each later one."""
        return np.concatenate([np.empty((2, 0), np.int64), *self._links("digests")], axis=1)

    def near_copies(self, exact: Places) -> tuple[list[Places], list[Places]]:
        """Groups of near copies, and floods of looser ones. Later exact copies are in neither."""
        total = max(1, int(self._firsts[-1]))
        loose, close = list[Places]([exact[:, :0]]), list[Places]([exact[:, :0]])
        for links in self._links("buckets"):
            links = links[:, ~np.isin(links[1], exact[1])]
            links = np.stack(np.divmod(np.unique(links[0] * total + links[1]), total))
            similar, same = copies.compare(*(self.rows(side)["signature"] for side in links))
            loose.append(links[:, similar])
            close.append(links[:, same])
        groups = list(copies.groups_of(np.concatenate(loose, axis=1), copies.FLOOD))
        signatures = self.rows(np.concatenate([np.empty(0, np.int64), *groups]))["signature"]
        spans = itertools.pairwise(np.cumsum([0, *map(len, groups)]))
        floods = [
            rows[copies.flood_members(signatures[low:high])]
            for rows, (low, high) in zip(groups, spans, strict=True)
        ]
        return list(copies.groups_of(np.concatenate(close, axis=1))), [rows for rows in floods if len(rows)]
