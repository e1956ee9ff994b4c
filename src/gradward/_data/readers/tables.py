"""Turns a table's rows into samples: texts, images, arrays, or vectors of numbers and one-hot categories."""

import dataclasses
import math
import operator
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.text import plural
from gradward._data.characters import hidden_character
from gradward._data.images import decode_image
from gradward._data.readers.arrays import Layout, as_numbers, infer_layout
from gradward._data.readers.cells import chat_to_text, is_missing, parse_number
from gradward._data.readers.columns import Column, Roles, assign_roles, column_names, describe_columns
from gradward._data.readers.source import Item, ReadOptions, Source, Table

_RowReader = Callable[[list[Any]], Any]

_MAX_CATEGORIES = 32  # Of a category, each of which becomes a column. The rarer ones share the zeros.


def from_table(table: Table, wishes: ReadOptions) -> Source:
    if not table.count:
        raise ConfigError("The table has no rows.")
    if all(row.problem for row in table.glance):
        raise ArtefactError(f"No row can be read. Of the first: {table.glance[0].problem}")
    roles = assign_roles(describe_columns(table), wishes)
    read, source = _row_reader(table, roles, wishes)
    role = "Text" if roles.is_text else "Samples"
    chosen = [*table.chosen, f"{role}: {column_names(roles.inputs)}."]
    chosen += [f"Labels: {column_names([roles.label])}."] if roles.label else []
    chosen += [f"Not used: {column_names(roles.unused)}."] if roles.unused else []
    items = _items(table, roles, read)
    return dataclasses.replace(source, items=items, chosen=[*chosen, *source.chosen], named_columns=True)


def _items(table: Table, roles: Roles, read: _RowReader) -> Iterator[Item]:
    whole = roles.inputs[0].at if roles.inputs[0].holds == "array" else None
    for at, row in enumerate(table.rows()):
        if row.problem:
            yield Item(at, problem=row.problem, line=row.line)
            continue
        cells = row.cells + [None] * (len(table.columns) - len(row.cells))
        label = _read_label(cells[roles.label.at], roles.label) if roles.label else None
        try:
            item = Item(at, read(cells), label, line=row.line, given=None if whole is None else cells[whole])
        except ArtefactError as error:
            item = Item(at, label=label, problem=str(error), line=row.line)
        yield item


def _read_label(cell: Any, column: Column) -> Any:
    if not isinstance(cell, str):
        return cell
    word = cell.strip()
    if column.holds != "number" or word.lower() in ("true", "false"):
        return word or None  # A class may well be called "none" or "NA".
    value = parse_number(cell, column.decimal_comma)
    return word if value is None else value


def _row_reader(table: Table, roles: Roles, wishes: ReadOptions) -> tuple[_RowReader, Source]:
    """How to read a row, and the source but for its items."""
    first = roles.inputs[0]
    if roles.is_text:
        return lambda cells: _join_texts(cells, roles), Source("text", table.count, ())
    if first.holds == "image":
        return lambda cells: _read_image(cells[first.at], wishes), Source("images", table.count, ())
    if first.holds == "array":
        layout = _infer_layout(as_numbers, first.cells)
        return lambda cells: layout.arrange(cells[first.at]), Source(
            layout.form, table.count, (), layout.words()
        )
    vector, width = _RowEncoder(roles.inputs), len(table.columns)
    layout = _infer_layout(vector, [row.cells + [None] * (width - len(row.cells)) for row in table.glance])
    said, is_table = vector.said + layout.words(), layout.form == "table"  # A picture has no missing pixels.
    return lambda cells: layout.arrange(vector(cells)), Source(
        layout.form, table.count, (), said, columns=vector.names, has_gaps=is_table
    )


def _join_texts(cells: list[Any], roles: Roles) -> str:
    beside = (chat_to_text(cells[each.at]) for each in roles.beside)
    hiding = [cell for cell in beside if isinstance(cell, str) and hidden_character(cell)]
    return "\n".join([*(_read_text(chat_to_text(cells[each.at])) for each in roles.inputs), *hiding])


def _infer_layout(read: Callable[[Any], NDArray[Any]], examples: Sequence[Any]) -> Layout:
    arrays, trouble = [], None
    for example in examples:
        try:
            arrays.append(read(example))
        except ArtefactError as error:
            trouble = trouble or error
    if not arrays:
        raise ArtefactError(f"No row can be read. Of the first: {trouble}")
    return infer_layout(arrays)


def _read_text(cell: Any) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape")
    if isinstance(cell, str) or is_missing(cell):
        return cell if isinstance(cell, str) else ""
    if isinstance(cell, int | float):
        return str(cell)
    if isinstance(cell, list | tuple) and all(isinstance(each, str) for each in cell):
        return " ".join(cell)
    try:
        return " ".join(f"t{token}" for token in as_numbers(cell).reshape(-1).tolist())
    except ArtefactError:
        raise ArtefactError(f"Its text is a {type(cell).__name__}, not a string.") from None


def _read_image(cell: Any, wishes: ReadOptions) -> Image.Image:
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    if isinstance(data, Image.Image):
        return data
    if not isinstance(data, bytes):
        raise ArtefactError("It holds no image.")
    return decode_image(data, max_pixels=wishes.max_pixels, draft=wishes.side)


class _RowEncoder:
    """A row's numbers, with NaN for a gap, and after them a 0 or 1 for each value of each category."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._numbers = [each for each in columns if each.holds == "number"]
        # The two spare places make it give a tuple, however few the columns.
        self._pick = operator.itemgetter(*(each.at for each in self._numbers), 0, 0)
        # With decimal commas, Python would misread the point in 1.234.
        self._plain = not any(each.decimal_comma and "." in "".join(map(str, each.cells)) for each in columns)
        self.names = [each.name for each in self._numbers]
        self._places: dict[int, dict[str, int]] = {}
        for column in (each for each in columns if each.holds == "category"):
            values = _common_categories(column)
            self._places[column.at] = {value: at for at, value in enumerate(values, len(self.names))}
            self.names += [f"{column.name} = {value}" for value in values]
        if not self.names:
            raise ConfigError(
                f"There is nothing to scan in {column_names(columns)}. Name the text with --text NAME."
            )
        commas = [c for c in self._numbers if c.decimal_comma and any("," in str(x) for x in c.cells)]
        self.said = [f"Decimal commas in {plural(len(commas), 'column')}."] if commas else []
        worded = [each for each in self._numbers if each.words]
        self.said += (
            [f"Words are common in {column_names(worded)}, and count as missing values."] if worded else []
        )

    def __call__(self, cells: list[Any]) -> NDArray[np.float32]:
        picked = self._pick(cells)[:-2]
        with np.errstate(over="ignore"):
            try:
                vector = np.fromiter(map(float, picked), np.float32, len(picked)) if self._plain else None
            except (ValueError, TypeError, OverflowError):
                vector = None
            if vector is None or not np.isfinite(vector).all():
                vector = np.array([*map(_read_number, picked, self._numbers)], np.float32)
        if not self._places:
            return vector
        whole = np.zeros(len(self.names), np.float32)
        whole[: len(vector)] = vector
        for at, places in self._places.items():
            if (place := places.get(_category_name(cells[at]))) is not None:
                whole[place] = 1
        return whole


def _category_name(cell: Any) -> str:
    return unicodedata.normalize("NFC", str(cell).strip())


def _common_categories(column: Column) -> list[str]:
    """Of codes that hardly repeat, such as ticket numbers, only those that many rows share."""
    counts = Counter(map(_category_name, column.cells))
    least = 8 if 2 * len(counts) > len(column.cells) > 2 * _MAX_CATEGORIES else 1
    return [value for value, count in counts.most_common(_MAX_CATEGORIES) if count >= least]


def _read_number(cell: Any, column: Column) -> float:
    value = parse_number(cell, column.decimal_comma)
    if value is not None and abs(value) <= 3.4e38:
        return value
    if is_missing(cell) or (value is None and column.words and isinstance(cell, str) and cell[0] != "#"):
        return math.nan
    raise ArtefactError(f"Column {column.name[:40]!r} holds {str(cell)[:40]!r}, not a finite number.")
