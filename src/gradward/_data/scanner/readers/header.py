"""Finds the header under any title rows, or that there is none."""

import itertools
from collections import Counter
from collections.abc import Sequence

from gradward._data.scanner.cells import is_gap, is_number
from gradward._data.scanner.columns import LABELS, TEXTS, key_of
from gradward._data.scanner.source import Wishes
from gradward._data.scanner.table import Row

_MOST_TITLES = 30
_Cells = list[str]


def trimmed(cells: _Cells) -> _Cells:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def find_header(head: Sequence[Row], wishes: Wishes) -> tuple[list[str], int, str]:
    """The columns' names, how many records come before the data, and that in words."""
    rows = [row.cells for row in head]
    width = Counter(len(trimmed(cells)) for cells in reversed(rows) if cells).most_common(1)
    usual = width[0][0] if width else 1
    body = [cells for cells in rows[len(rows) // 3 :] if len(cells) >= usual]
    numeric = [at for at in range(usual) if _mostly_numbers([cells[at] for cells in body])]
    wide = [at for at, cells in enumerate(rows[:_MOST_TITLES]) if _could_be_header(cells, usual)] or [0]
    known = {*TEXTS, *sum(LABELS, ()), *(key_of(name) for name in (*wishes.text, wishes.label) if name)}
    at = next((at for at in wide if _has_a_name(rows[at], rows[at + 1 :], known, numeric)), None)
    if at is None:
        # The header is the last row of words before the first of numbers.
        data = next((at for at in wide if not _is_words(rows[at], numeric)), wide[0]) if numeric else None
        before = [at for at in wide if data is not None and at < data]
        at = before[-1] if before else wide[0] if numeric else _below_titles(head, wide)
        if not before and _is_data(rows[at], rows[at + 1 :], numeric):
            said = f"No header: the data begins on line {head[at].line}, and columns are named from 0."
            return [str(place) for place in range(usual)], at, said
    names = [name.strip() for name in trimmed(rows[at])]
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
    filled = [cell for cell in cells if not is_gap(cell)]
    return 2 * sum(map(is_number, filled)) > len(filled)


def _could_be_header(cells: _Cells, width: int) -> bool:
    filled = sum(bool(cell.strip()) for cell in cells)
    if width == 2:  # Either cell may be blank in a header, but "Title," is a title.
        return len(trimmed(cells)) >= 2
    return len(trimmed(cells)) >= width - 1 and 2 * filled > width


def _recurs(cells: _Cells, at: int, below: Sequence[_Cells]) -> int:
    return sum(other[at : at + 1] == [cells[at]] and other != cells for other in below)


def _has_a_name(cells: _Cells, below: Sequence[_Cells], known: set[str], numeric: Sequence[int]) -> bool:
    named = (at for at, cell in enumerate(cells) if key_of(cell[:40]) in known and not is_number(cell))
    return any(not _recurs(cells, at, below) for at in named) and (
        _is_words(cells, numeric) or _counts_from_zero(cells)
    )


def _is_words(cells: _Cells, numeric: Sequence[int]) -> bool:
    filled = [cells[at] for at in numeric if at < len(cells) and cells[at].strip()]
    return not numeric or 2 * sum(map(is_number, filled)) < max(len(filled), 1)


def _counts_from_zero(cells: _Cells) -> bool:
    """As pandas names the columns of an array."""
    digits = [cell.strip() for cell in cells if cell.strip().isdigit()]
    return len(digits) >= max(2, len(cells) - 2) and digits == [str(at) for at in range(len(digits))]


def _is_data(cells: _Cells, below: Sequence[_Cells], numeric: Sequence[int]) -> bool:
    if numeric:
        return not _counts_from_zero(cells)
    is_sentence = any(len(cell.split()) > 4 for cell in cells)
    return is_sentence or any(_recurs(cells, at, below) for at, cell in enumerate(cells) if cell.strip())
