"""CSV and its kin, as people save them."""

import contextlib
import csv
import itertools
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path

from gradward._base.errors import ConfigError
from gradward._base.text import plural, printable
from gradward._data.scanner.cells import is_number
from gradward._data.scanner.readers.header import find_header, trimmed
from gradward._data.scanner.readers.lines import LONGEST, TOO_LONG, check_size, encoding_of, lines_of
from gradward._data.scanner.source import Source, Wishes
from gradward._data.scanner.table import Row, Table, survey
from gradward._data.scanner.tabular import from_table

# In a tie the first wins: a file with semicolons may have a decimal comma in every cell.
_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_ONE_COLUMN = "\x1f"
_HEAD = 200


def read_delimited(path: Path, wishes: Wishes) -> Source:
    check_size(path, quoted=True)
    encoding = encoding_of(path)
    separator = _separator(list(itertools.islice(lines_of(path, encoding), 5 * _HEAD)))

    def records() -> Iterator[Row]:
        for row in _records(lines_of(path, encoding), separator):
            if row.problem or any(map(str.strip, row.cells)):
                yield row

    head = list(itertools.islice(records(), _HEAD))
    if not head:
        raise ConfigError(f"{printable(path)} is empty.")
    names, start, said = find_header(head, wishes)

    def rows() -> Iterator[Row]:
        for row in itertools.islice(records(), start, None):
            if row.problem or len(trimmed(row.cells)) <= len(names) <= len(row.cells):
                yield row._replace(cells=row.cells[: len(names)])
            else:
                problem = f"It has {plural(len(row.cells), 'cell')} where the table has {len(names):,}."
                yield Row([], problem, row.line)

    chosen = [f"Separated by {_SEPARATORS.get(separator, 'line breaks only')}.", said]
    chosen += ["Not UTF-8, so read as Windows-1252."] if encoding == "cp1252" else []
    table = Table(names, *survey(rows()), rows, typed=False, decimal_comma=separator == ";", chosen=chosen)
    return from_table(table, wishes)


def _separator(lines: list[str]) -> str:
    def share(separator: str) -> float:
        rows = [row.cells for row in itertools.islice(_records(iter(lines), separator), _HEAD)]
        rows = [cells for cells in rows if any(map(str.strip, cells))] or [[]]
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        if not widths:
            return 0
        width, count = widths.most_common(1)[0]
        if separator == " " and not all(map(is_number, rows[-1])):
            return 0
        # Unquoted separators in the text make rows ragged, but the header still has the usual width.
        # Lines of prose are ragged too, and many of those have no separator at all.
        enough = 0.3 if len(rows[0]) == width and widths.total() >= 0.9 * len(rows) else 0.6
        return count / len(rows) if count >= enough * len(rows) else 0

    shares = {separator: share(separator) for separator in _SEPARATORS}
    return max(shares, key=shares.__getitem__) if any(shares.values()) else _ONE_COLUMN


def _records(lines: Iterator[str], separator: str) -> Iterator[Row]:
    """A quote that is never closed spoils one row, not all that follow."""
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, ""):
            taken.append(line)
            yield line

    def split(source: Iterator[str], strict: bool) -> list[str] | None:
        return next(csv.reader(source, delimiter=separator, skipinitialspace=True, strict=strict), None)

    at = 1
    with _long_cells():
        while True:
            try:
                if (cells := split(feed(), True)) is None:
                    return
            except csv.Error:
                cells = None
            first = taken[0]
            tabs = {line.count("\t") for line in taken} if separator == "\t" else {0}
            if cells is None or (len(taken) > 1 and len(tabs) == 1 and 0 not in tabs):
                again.extendleft(reversed(taken[1:]))
                del taken[1:]
                if separator in ("\t", _ONE_COLUMN):  # Such files are often written without any quoting.
                    cells = first.rstrip("\n").split(separator)
                elif first.count('"') % 2 == 0:
                    cells = split(iter([first]), False)
            if TOO_LONG in taken:
                yield Row([], f"It is over {LONGEST >> 20} MiB long.", at)
            else:
                yield Row(cells or [], "A quote in it is never closed." if cells is None else "", at)
            at += len(taken)
            taken.clear()


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    """The limit is the whole process's, and by default too low for a document in a cell."""
    before = csv.field_size_limit(max(LONGEST, csv.field_size_limit()))
    try:
        yield
    finally:
        csv.field_size_limit(before)
