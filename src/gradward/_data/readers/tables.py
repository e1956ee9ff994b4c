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

_MAX_CATEGORIES = 32  # One-hot columns for one column of categories. Rarer values are all zeros.


def from_table(table: Table, options: ReadOptions) -> Source:
    """Infers the role of each column, and streams the rows as samples."""
    if not table.count:
        raise ConfigError("The table has no rows.")
    if all(row.problem for row in table.probe):
        raise ArtefactError(f"No row can be read. Of the first: {table.probe[0].problem}")
    roles = assign_roles(describe_columns(table), options)
    read, source = _row_reader(table, roles, options)
    role = "Text" if roles.is_text else "Samples"
    notes = [*table.notes, f"{role}: {column_names(roles.inputs)}."]
    notes += [f"Labels: {column_names([roles.label])}."] if roles.label else []
    notes += [f"Not used: {column_names(roles.unused)}."] if roles.unused else []
    items = _items(table, roles, read)
    return dataclasses.replace(source, items=items, notes=[*notes, *source.notes], named_columns=True)


def _items(table: Table, roles: Roles, read: _RowReader) -> Iterator[Item]:
    whole = roles.inputs[0].index if roles.inputs[0].kind == "array" else None
    for at, row in enumerate(table.rows()):
        if row.problem:
            yield Item(at, problem=row.problem, line=row.line)
            continue
        cells = table.padded(row)
        label = read_label(cells[roles.label.index], roles.label) if roles.label else None
        try:
            item = Item(at, read(cells), label, line=row.line, given=None if whole is None else cells[whole])
        except ArtefactError as error:
            item = Item(at, label=label, problem=str(error), line=row.line)
        yield item


def read_label(cell: Any, column: Column) -> Any:
    if not isinstance(cell, str):
        return cell
    word = cell.strip()
    if column.kind != "number" or word.lower() in ("true", "false"):
        return word or None  # A class may well be called "none" or "NA".
    value = parse_number(cell, column.decimal_comma)
    return word if value is None else value


def _row_reader(table: Table, roles: Roles, options: ReadOptions) -> tuple[_RowReader, Source]:
    """A function that reads one row, and the source without its items."""
    first = roles.inputs[0]
    if roles.is_text:
        return lambda cells: _join_texts(cells, roles), Source("text", table.count, ())
    if first.kind == "image":
        return lambda cells: _read_image(cells[first.index], options), Source("images", table.count, ())
    if first.kind == "array":
        layout = _infer_layout(as_numbers, first.cells)
        source = Source(layout.form, table.count, (), layout.notes())
        return lambda cells: layout.arrange(cells[first.index]), source
    encode = _RowEncoder(roles.inputs)
    layout = _infer_layout(encode, [table.padded(row) for row in table.probe])
    notes = encode.notes + layout.notes()
    is_table = layout.form == "table"  # A missing pixel makes an image corrupt.
    source = Source(layout.form, table.count, (), notes, columns=encode.names, allows_missing=is_table)
    return lambda cells: layout.arrange(encode(cells)), source


def _join_texts(cells: list[Any], roles: Roles) -> str:
    context = (chat_to_text(cells[each.index]) for each in roles.context)
    hidden = [cell for cell in context if isinstance(cell, str) and hidden_character(cell)]
    return "\n".join([*(_read_text(chat_to_text(cells[each.index])) for each in roles.inputs), *hidden])


def _infer_layout(read: Callable[[Any], NDArray[Any]], examples: Sequence[Any]) -> Layout:
    arrays, first_error = [], None
    for example in examples:
        try:
            arrays.append(read(example))
        except ArtefactError as error:
            first_error = first_error or error
    if not arrays:
        raise ArtefactError(f"No row can be read. Of the first: {first_error}")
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


def _read_image(cell: Any, options: ReadOptions) -> Image.Image:
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    if isinstance(data, Image.Image):
        return data
    if not isinstance(data, bytes):
        raise ArtefactError("It holds no image.")
    return decode_image(data, max_pixels=options.max_pixels, draft=options.side)


class _RowEncoder:
    """Encodes a row as a vector: its numbers, with NaN for a missing one, then its categories one-hot."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._numbers = [each for each in columns if each.kind == "number"]
        # The two extra indices make itemgetter return a tuple, however few the columns.
        self._pick = operator.itemgetter(*(each.index for each in self._numbers), 0, 0)
        # With decimal commas, Python would misread the point in 1.234.
        self._plain = not any(each.decimal_comma and "." in "".join(map(str, each.cells)) for each in columns)
        self.names = [each.name for each in self._numbers]
        self._one_hot: dict[int, dict[str, int]] = {}
        for column in (each for each in columns if each.kind == "category"):
            values = _common_categories(column)
            self._one_hot[column.index] = {value: at for at, value in enumerate(values, len(self.names))}
            self.names += [f"{column.name} = {value}" for value in values]
        if not self.names:
            raise ConfigError(
                f"There is nothing to scan in {column_names(columns)}. Name the text with --text NAME."
            )
        commas = [c for c in self._numbers if c.decimal_comma and any("," in str(x) for x in c.cells)]
        self.notes = [f"Decimal commas in {plural(len(commas), 'column')}."] if commas else []
        if worded := [each for each in self._numbers if each.has_words]:
            self.notes.append(f"Words are common in {column_names(worded)}, and count as missing values.")

    def __call__(self, cells: list[Any]) -> NDArray[np.float32]:
        picked = self._pick(cells)[:-2]
        with np.errstate(over="ignore"):
            try:
                vector = np.fromiter(map(float, picked), np.float32, len(picked)) if self._plain else None
            except (ValueError, TypeError, OverflowError):
                vector = None
            if vector is None or not np.isfinite(vector).all():
                vector = np.array([*map(_read_number, picked, self._numbers)], np.float32)
        if not self._one_hot:
            return vector
        whole = np.zeros(len(self.names), np.float32)
        whole[: len(vector)] = vector
        for at, slots in self._one_hot.items():
            if (slot := slots.get(_category_name(cells[at]))) is not None:
                whole[slot] = 1
        return whole


def _category_name(cell: Any) -> str:
    return unicodedata.normalize("NFC", str(cell).strip())


def _common_categories(column: Column) -> list[str]:
    """The values that get a column. Of codes that hardly repeat, such as ticket numbers, only common ones."""
    counts = Counter(map(_category_name, column.cells))
    least = 8 if 2 * len(counts) > len(column.cells) > 2 * _MAX_CATEGORIES else 1
    return [value for value, count in counts.most_common(_MAX_CATEGORIES) if count >= least]


def _read_number(cell: Any, column: Column) -> float:
    value = parse_number(cell, column.decimal_comma)
    if value is not None and abs(value) <= 3.4e38:
        return value
    if is_missing(cell) or (value is None and column.has_words and isinstance(cell, str) and cell[0] != "#"):
        return math.nan
    raise ArtefactError(f"Column {column.name[:40]!r} holds {str(cell)[:40]!r}, not a finite number.")
