"""Finds a row of a corpus again: its file, its line and its text."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from gradward._base.errors import ArtefactError
from gradward._data.readers.language.corpus import Corpus, read_samples, sample_of
from gradward._data.readers.language.samples import Sample
from gradward._data.readers.language.shards import BLANK, Unreadable, parse_line, text_lines
from gradward._data.scanner.streaming.merging import Surveyed


class Locator:
    """`sizes` has the rows and the lines of each of the corpus's pieces."""

    def __init__(self, corpus: Corpus, sizes: Sequence[Sequence[int]], surveyed: Surveyed) -> None:
        self._fields, self._pieces, self._surveyed = corpus.fields, corpus.pieces, surveyed
        self._firsts = np.cumsum([0, *(rows for rows, _ in sizes)])
        self._lines_before, before = [], 0
        for piece, (_, lines) in zip(self._pieces, sizes, strict=True):
            self._lines_before.append(before := before * bool(piece.start))
            before += lines
        self.has_paths = all(piece.format == "document" for piece in self._pieces)

    @functools.cached_property
    def _has_several_files(self) -> bool:
        return len({piece.name for piece in self._pieces}) > 1

    def _piece(self, row: int) -> int:
        return int(self._firsts.searchsorted(row, "right")) - 1

    def name(self, row: int) -> int | str:
        """The row, or its path where each file is one sample."""
        return self._pieces[row].name if self.has_paths else row

    def file(self, row: int) -> str | None:
        return self._pieces[self._piece(row)].name if self._has_several_files and not self.has_paths else None

    def line(self, row: int, in_piece: int) -> int | None:
        return self._lines_before[self._piece(row)] + in_piece if in_piece else None

    def samples(self, rows: Iterable[int]) -> dict[int, Sample]:
        """Reads the rows again."""
        wanted = dict[int, set[int]]()
        for row in rows:
            wanted.setdefault(self._piece(row), set()).add(row)
        found = {}
        for piece, own in wanted.items():
            with contextlib.suppress(ArtefactError):
                for row, sample in self._read(piece, own):
                    if isinstance(sample, Sample):
                        found[row] = sample
        return found

    def _read(self, number: int, rows: set[int]) -> Iterator[tuple[int, Sample | Unreadable]]:
        piece, ordered = self._pieces[number], sorted(rows)
        lines = dict(zip(self._surveyed.rows(np.array(ordered))["line"].tolist(), ordered, strict=True))
        if piece.format == "json" and 0 not in lines:  # The other lines need not be parsed.
            for at, line in zip(range(1, max(lines) + 1), text_lines(Path(piece.path), piece), strict=False):
                if at in lines:
                    yield lines[at], sample_of(parse_line(line), self._fields)
        else:
            samples = (each for _, each in read_samples(piece, self._fields) if each is not BLANK)
            numbered = zip(range(self._firsts[number], ordered[-1] + 1), samples, strict=False)
            yield from (each for each in numbered if each[0] in rows)
