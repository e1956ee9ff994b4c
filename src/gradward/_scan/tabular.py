"""From a table's rows to samples."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gradward._errors import ArtefactError, ConfigError
from gradward._intake.images import decode_image
from gradward._scan.arrays import Layout, layout_of, numbers
from gradward._scan.cells import is_gap, number
from gradward._scan.columns import Column, Roles, assign, describe, listed
from gradward._scan.source import Form, Item, Source, Wishes
from gradward._scan.table import Table
from gradward._text import plural

_MOST_VALUES = 32  # Of a category, each of which becomes a column. The rarer ones share the zeros.
_Reading = Callable[[list[Any]], Any]


def from_table(table: Table, wishes: Wishes) -> Source:
    if not table.count:
        raise ConfigError("The table has no rows.")
    if all(row.problem for row in table.glance):
        raise ArtefactError(f"No row can be read. Of the first: {table.glance[0].problem}")
    roles = assign(describe(table), wishes)
    form, read, names, said = _reading(table, roles, wishes)
    role = "Text" if roles.is_text else "Samples"
    chosen = [*table.chosen, f"{role}: {listed(roles.inputs)}."]
    chosen += [f"Labels: {listed([roles.label])}."] if roles.label else []
    chosen += [f"Not used: {listed(roles.unused)}."] if roles.unused else []
    return Source(form, table.count, _items(table, roles, read), chosen + said, columns=names)


def _items(table: Table, roles: Roles, read: _Reading) -> Iterator[Item]:
    whole = roles.inputs[0].at if roles.inputs[0].holds == "array" else None
    for at, row in enumerate(table.rows()):
        if row.problem:
            yield Item(at, problem=row.problem, line=row.line)
            continue
        cells = row.cells + [None] * (len(table.columns) - len(row.cells))
        label = _label(cells[roles.label.at], roles.label) if roles.label else None
        try:
            item = Item(at, read(cells), label, line=row.line, given=None if whole is None else cells[whole])
        except ArtefactError as error:
            item = Item(at, label=label, problem=str(error), line=row.line)
        yield item


def _label(cell: Any, column: Column) -> Any:
    if not isinstance(cell, str):
        return cell
    word = cell.strip()
    if column.holds != "number" or word.lower() in ("true", "false"):
        return word or None  # A class may well be called "none" or "NA".
    value = number(cell, column.decimal_comma)
    return word if value is None else value


def _reading(table: Table, roles: Roles, wishes: Wishes) -> tuple[Form, _Reading, list[str], list[str]]:
    first = roles.inputs[0]
    if roles.is_text:
        return "text", lambda cells: "\n".join(_text(cells[each.at]) for each in roles.inputs), [], []
    if first.holds == "image":
        return "images", lambda cells: _image(cells[first.at], wishes), [], []
    if first.holds == "array":
        layout = _layout(numbers, first.cells)
        return layout.form, lambda cells: layout.arrange(cells[first.at]), [], layout.words()
    vector, width = _Vector(roles.inputs), len(table.columns)
    layout = _layout(vector, [row.cells + [None] * (width - len(row.cells)) for row in table.glance])
    return (
        layout.form,
        lambda cells: layout.arrange(vector(cells)),
        vector.names,
        vector.said + layout.words(),
    )


def _layout(read: Callable[[Any], NDArray[Any]], examples: Sequence[Any]) -> Layout:
    arrays, trouble = [], None
    for example in examples:
        try:
            arrays.append(read(example))
        except ArtefactError as error:
            trouble = trouble or error
    if not arrays:
        raise ArtefactError(f"No row can be read. Of the first: {trouble}")
    return layout_of(arrays)


def _text(cell: Any) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape")
    if isinstance(cell, str) or is_gap(cell):
        return cell if isinstance(cell, str) else ""
    if isinstance(cell, int | float):
        return str(cell)
    if isinstance(cell, list | tuple) and all(isinstance(each, str) for each in cell):
        return " ".join(cell)
    try:
        return " ".join(f"t{token}" for token in numbers(cell).reshape(-1).tolist())
    except ArtefactError:
        raise ArtefactError(f"Its text is a {type(cell).__name__}, not a string.") from None


def _image(cell: Any, wishes: Wishes) -> Image.Image:
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    if isinstance(data, Image.Image):
        return data
    if not isinstance(data, bytes):
        raise ArtefactError("It holds no image.")
    return decode_image(data, max_pixels=wishes.max_pixels, draft=wishes.side)


def _common(filled: int) -> float:
    """Gaps in this many rows are how the table is meant, and no fault of those rows."""
    return min(max(20, filled / 9), filled + 1)


class _Vector:
    """The numbers of a row, and after them a 0 or 1 for each value of each category."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._numbers = [each for each in columns if each.holds == "number"]
        # The two spare places make it give a tuple, however few the columns.
        self._pick = operator.itemgetter(*(each.at for each in self._numbers), 0, 0)
        # With decimal commas, Python would misread the point in 1.234.
        self._plain = not any(each.decimal_comma and "." in "".join(map(str, each.cells)) for each in columns)
        self._values = [
            (each, value)
            for each in columns
            if each.holds == "category"
            for value, _ in Counter(str(cell).strip() for cell in each.cells).most_common(_MOST_VALUES)
        ]
        sparse = [each for each in self._numbers if each.gaps >= _common(len(each.cells))]
        self._fill = {
            each.at: float(np.median([number(cell, each.decimal_comma) or 0 for cell in each.cells]))
            for each in sparse
        }
        self.names = [each.name for each in self._numbers] + [f"{c.name} = {v}" for c, v in self._values]
        self.said = [f"Gaps are common in {listed(sparse)}, and count as the median."] if sparse else []
        commas = [c for c in self._numbers if c.decimal_comma and any("," in str(x) for x in c.cells)]
        self.said += [f"Decimal commas in {plural(len(commas), 'column')}."] if commas else []

    def __call__(self, cells: list[Any]) -> NDArray[np.float32]:
        picked = self._pick(cells)[:-2]
        with np.errstate(over="ignore"):
            try:
                vector = np.fromiter(map(float, picked), np.float32, len(picked)) if self._plain else None
            except (ValueError, TypeError, OverflowError):
                vector = None
            if vector is None or not np.isfinite(vector).all():
                vector = np.array([*map(self._number, picked, self._numbers)], np.float32)
        if not self._values:
            return vector
        ones = [str(cells[column.at]).strip() == value for column, value in self._values]
        return np.concatenate([vector, np.array(ones, np.float32)])

    def _number(self, cell: Any, column: Column) -> float:
        value = number(cell, column.decimal_comma)
        if value is not None and abs(value) <= 3.4e38:
            return value
        if is_gap(cell) and column.at in self._fill:
            return self._fill[column.at]
        what = "is empty" if cell is None or cell == "" else f"holds {str(cell)[:40]!r}, not a finite number"
        raise ArtefactError(f"Column {column.name[:40]!r} {what}.")
