"""Reads CSV and TSV as people save them: with any separator, title rows, or no header."""

import contextlib
import csv
import itertools
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from gradward._base.errors import ConfigError
from gradward._base.text import plural, printable
from gradward._data.readers.cells import is_missing, is_number
from gradward._data.readers.columns import LABEL_NAMES, TEXT_NAMES, normalise_name
from gradward._data.readers.files import MAX_LINE, TOO_LONG, check_size, detect_encoding, read_lines
from gradward._data.readers.source import ReadOptions, Row, Source, Table, count_and_sample
from gradward._data.readers.tables import from_table

# In a tie the first wins: a file with semicolons may have a decimal comma in every cell.
_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_ONE_COLUMN = "\x1f"
_HEAD = 200
_MAX_SORTED = 200_000  # Rows that are searched for a second class.
_MAX_LIKE_ROWS = 8  # A quoted cell with more lines that look like rows lies between two stray quotes.

_MAX_TITLES = 30
_Cells = list[str]


def read_delimited(path: Path, options: ReadOptions) -> Source:
    return from_table(delimited_table(path, options), options)


def delimited_table(path: Path, options: ReadOptions) -> Table:
    check_size(path, quoted=True)
    encoding = detect_encoding(path)
    separator = _detect_separator(list(itertools.islice(read_lines(path, encoding), 5 * _HEAD)))
    is_quoted = separator == "\t" and _quotes_are_regular(read_lines(path, encoding))

    def records() -> Iterator[Row]:
        for row in _parse_rows(read_lines(path, encoding), separator, is_quoted=is_quoted):
            if row.problem or any(map(str.strip, row.cells)):
                yield row

    head = list(itertools.islice(records(), _HEAD))
    if not head:
        raise ConfigError(f"{printable(path)} is empty.")
    names, start, note = _find_header(head, options)

    def rows() -> Iterator[Row]:
        for row in itertools.islice(records(), start, None):
            if row.problem or len(_trimmed(row.cells)) <= len(names) <= len(row.cells):
                yield row._replace(cells=row.cells[: len(names)])
            else:
                problem = f"It has {plural(len(row.cells), 'cell')} where the table has {len(names):,}."
                yield Row([], problem, row.line)

    notes = [f"Separated by {_SEPARATORS.get(separator, 'line breaks only')}.", note]
    notes += ["Not UTF-8, so read as Windows-1252."] if encoding == "cp1252" else []
    count, probe = count_and_sample(rows())
    return Table(names, count, probe, rows, typed=False, decimal_comma=separator == ";", notes=notes)


def is_table(path: Path) -> bool:
    """Whether a .txt has columns. Commas alone do not tell, since lines of prose may have equally many."""
    encoding = detect_encoding(path)
    lines = list(itertools.islice(read_lines(path, encoding), 5 * _HEAD))
    separator = _detect_separator(lines)
    parsed = itertools.islice(_parse_rows(iter(lines), separator), _HEAD)
    if not (rows := [cells for row in parsed if (cells := _trimmed(row.cells))]):
        return False
    width = Counter(map(len, rows)).most_common(1)[0][0]
    rows = [cells for cells in rows if len(cells) == width]
    columns = [list(cells) for cells in zip(*rows, strict=True) if any(cells)]
    if len(columns) == 1:
        return _mostly_numbers(columns[0])
    has_header = all(len(cell.split()) < 3 and not cell.endswith((".", "!", "?")) for cell in rows[0])
    if separator == "\t" or has_header or any(map(_are_values, columns)):
        return True
    if all(len({*cells}) > 1 for cells in columns):
        return False
    # One value in a column may be the first class of a sorted file.
    _, drawn = count_and_sample(
        itertools.islice(_parse_rows(read_lines(path, encoding), separator), _MAX_SORTED)
    )
    rows = [cells for row in drawn if len(cells := _trimmed(row.cells)) == width]
    return len(rows) >= 0.95 * len(drawn) and any(_are_values([*cells]) for cells in zip(*rows, strict=True))


def _are_values(cells: _Cells) -> bool:
    return _mostly_numbers(cells) or 1 < len({*cells}) <= len(cells) / 2


def _detect_separator(lines: list[str]) -> str:
    """The separator with which the csv module gives the most rows of one width.

    `csv.Sniffer` will not do: it misreads quoted prose and title rows, and takes quadratic time on quotes.
    """

    def share(separator: str) -> float:
        rows = [row.cells for row in itertools.islice(_parse_rows(iter(lines), separator), _HEAD)]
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


def _quotes_are_regular(lines: Iterator[str]) -> bool:
    """Whether each quote in a TSV encloses a cell or is doubled, as a writer that quotes leaves them."""
    parsed, raw = itertools.tee(lines)
    spans, rows, size = list[float](), 0, 0
    reader, done = csv.reader(parsed, delimiter="\t", skipinitialspace=True, strict=True), 0
    with _allow_long_cells(), contextlib.suppress(csv.Error):
        for cells in reader:
            taken, done = [*itertools.islice(raw, reader.line_num - done)], reader.line_num
            text = "".join(taken)
            if len(taken) > _MAX_LIKE_ROWS and all(
                line.count("\t") == taken[0].count("\t") and "\t" in line.lstrip() for line in taken
            ):
                spans.append(len(text) / len(taken))
            else:
                rows, size = rows + 1, size + len(text)
            if any('"' in cell and cell.replace('"', '""') not in text for cell in cells):
                return False
        # The lines of a table within a cell are seldom as long as the rows around it.
        return not any(rows < _MAX_LIKE_ROWS or 0.5 < each * rows / size < 2 for each in spans)
    return False


def _parse_rows(lines: Iterator[str], separator: str, *, is_quoted: bool = False) -> Iterator[Row]:
    """Parses with the csv module. An unclosed quote spoils one row: parsing resumes on the next line.

    Unless a TSV `is_quoted`, lines with equally many tabs are rows, even between quotes.
    """
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, ""):
            taken.append(line)
            yield line

    def split(source: Iterator[str], strict: bool) -> list[str] | None:
        return next(csv.reader(source, delimiter=separator, skipinitialspace=True, strict=strict), None)

    at = 1
    with _allow_long_cells():
        while True:
            try:
                if (cells := split(feed(), True)) is None:
                    return
            except csv.Error:
                cells = None
            first = taken[0]
            tabs = {line.count("\t") for line in taken} if separator == "\t" and not is_quoted else {0}
            if cells is None or (len(taken) > 1 and len(tabs) == 1 and 0 not in tabs):
                again.extendleft(reversed(taken[1:]))
                del taken[1:]
                if separator in ("\t", _ONE_COLUMN):  # Such files are often written without any quoting.
                    cells = first.rstrip("\n").split(separator)
                elif first.count('"') % 2 == 0:
                    cells = split(iter([first]), False)
            if TOO_LONG in taken:
                yield Row([], f"It is over {MAX_LINE >> 20} MiB long.", at)
            else:
                yield Row(cells or [], "A quote in it is never closed." if cells is None else "", at)
            at += len(taken)
            taken.clear()


@contextlib.contextmanager
def _allow_long_cells() -> Iterator[None]:
    """Lifts the csv module's process-wide limit, which is too low for a document in a cell."""
    before = csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _trimmed(cells: _Cells) -> _Cells:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _find_header(head: Sequence[Row], options: ReadOptions) -> tuple[list[str], int, str]:
    """The columns' names, how many records come before the data, and that in words."""
    rows = [row.cells for row in head]
    width = Counter(len(_trimmed(cells)) for cells in reversed(rows) if cells).most_common(1)
    usual = width[0][0] if width else 1
    body = [cells for cells in rows[len(rows) // 3 :] if len(cells) >= usual]
    numeric = [at for at in range(usual) if _mostly_numbers([cells[at] for cells in body])]
    wide = [at for at, cells in enumerate(rows[:_MAX_TITLES]) if _could_be_header(cells, usual)] or [0]
    given = (normalise_name(name) for name in (*options.text, options.label) if name)
    known = {*TEXT_NAMES, *sum(LABEL_NAMES, ()), *given}
    at = next((at for at in wide if _has_known_name(rows[at], rows[at + 1 :], known, numeric)), None)
    if at is None:
        # The header is the last row of words before the first of numbers.
        data = next((at for at in wide if not _is_words(rows[at], numeric)), wide[0]) if numeric else None
        before = [at for at in wide if data is not None and at < data]
        at = before[-1] if before else wide[0] if numeric else _below_titles(head, wide)
        if not before and _is_data(rows[at], rows[at + 1 :], numeric):
            note = f"No header: the data begins on line {head[at].line}, and columns are named from 0."
            return [str(place) for place in range(usual)], at, note
    names = [name.strip() for name in _trimmed(rows[at])]
    if names[:1] == ["#"] and len(names) == usual + 1:  # As numpy.savetxt writes it.
        del names[0]
    if len(rows[at]) == usual - 1:  # R writes no name above its row names.
        names.insert(0, "")
    names += [str(place) for place in range(len(names), usual)]
    return names, at + 1, f"The header is on line {head[at].line}."


def _below_titles(head: Sequence[Row], wide: Sequence[int]) -> int:
    """In a table of words, only an empty line tells a title with a comma in it from the header."""
    rows = [row.cells for row in head]
    for above, at in itertools.pairwise(wide):
        if head[at].line == (head[above].line or 0) + 1 or _is_data(rows[at], rows[at + 1 :], ()):
            return above
    return wide[0]


def _mostly_numbers(cells: _Cells) -> bool:
    filled = [cell for cell in cells if not is_missing(cell)]
    return 2 * sum(map(is_number, filled)) > len(filled)


def _could_be_header(cells: _Cells, width: int) -> bool:
    filled = sum(bool(cell.strip()) for cell in cells)
    if width == 2:  # Either cell may be blank in a header, but "Title," is a title.
        return len(_trimmed(cells)) >= 2
    return len(_trimmed(cells)) >= width - 1 and 2 * filled > width


def _recurs(cells: _Cells, at: int, below: Sequence[_Cells]) -> int:
    return sum(other[at : at + 1] == [cells[at]] and other != cells for other in below)


def _has_known_name(cells: _Cells, below: Sequence[_Cells], known: set[str], numeric: Sequence[int]) -> bool:
    named = (at for at, cell in enumerate(cells) if normalise_name(cell[:40]) in known)
    has_name = any(not is_number(cells[at]) and not _recurs(cells, at, below) for at in named)
    return has_name and (_is_words(cells, numeric) or _counts_from_zero(cells))


def _is_words(cells: _Cells, numeric: Sequence[int]) -> bool:
    filled = [cells[at] for at in numeric if at < len(cells) and cells[at].strip()]
    return not numeric or 2 * sum(map(is_number, filled)) < max(len(filled), 1)


def _counts_from_zero(cells: _Cells) -> bool:
    """Whether the cells are 0, 1, 2 and so on, as pandas names the columns of an array."""
    digits = [cell.strip() for cell in cells if cell.strip().isdigit()]
    return len(digits) >= max(2, len(cells) - 2) and digits == [str(at) for at in range(len(digits))]


def _is_data(cells: _Cells, below: Sequence[_Cells], numeric: Sequence[int]) -> bool:
    if numeric:
        return not _counts_from_zero(cells)
    is_sentence = any(len(cell.split()) > 4 for cell in cells)
    return is_sentence or any(_recurs(cells, at, below) for at, cell in enumerate(cells) if cell.strip())
