"""From a table's rows to samples."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray
from PIL import Image

from gradward._base.errors import ArtefactError, ConfigError
from gradward._data.intake.characters import odd_character
from gradward._data.intake.images import decode_image
from gradward._data.scanner.arrays import Layout, layout_of, numbers
from gradward._data.scanner.cells import is_gap, number
from gradward._data.scanner.chats import conversation
from gradward._data.scanner.columns import Column, Roles, assign, describe, listed
from gradward._data.scanner.source import Item, Source, Wishes
from gradward._data.scanner.table import Table
from gradward._data.scanner.vectors import Vector

_Reading = Callable[[list[Any]], Any]


def from_table(table: Table, wishes: Wishes) -> Source:
    if not table.count:
        raise ConfigError("The table has no rows.")
    if all(row.problem for row in table.glance):
        raise ArtefactError(f"No row can be read. Of the first: {table.glance[0].problem}")
    roles = assign(describe(table), wishes)
    read, source = _reading(table, roles, wishes)
    role = "Text" if roles.is_text else "Samples"
    chosen = [*table.chosen, f"{role}: {listed(roles.inputs)}."]
    chosen += [f"Labels: {listed([roles.label])}."] if roles.label else []
    chosen += [f"Not used: {listed(roles.unused)}."] if roles.unused else []
    items = _items(table, roles, read)
    return dataclasses.replace(source, items=items, chosen=[*chosen, *source.chosen], named_columns=True)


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


def _reading(table: Table, roles: Roles, wishes: Wishes) -> tuple[_Reading, Source]:
    """How to read a row, and the source but for its items."""
    first = roles.inputs[0]
    if roles.is_text:
        return lambda cells: _joined(cells, roles), Source("text", table.count, ())
    if first.holds == "image":
        return lambda cells: _image(cells[first.at], wishes), Source("images", table.count, ())
    if first.holds == "array":
        layout = _layout(numbers, first.cells)
        return lambda cells: layout.arrange(cells[first.at]), Source(
            layout.form, table.count, (), layout.words()
        )
    vector, width = Vector(roles.inputs), len(table.columns)
    layout = _layout(vector, [row.cells + [None] * (width - len(row.cells)) for row in table.glance])
    said, is_table = vector.said + layout.words(), layout.form == "table"  # A picture has no missing pixels.
    return lambda cells: layout.arrange(vector(cells)), Source(
        layout.form, table.count, (), said, columns=vector.names, has_gaps=is_table
    )


def _joined(cells: list[Any], roles: Roles) -> str:
    beside = (conversation(cells[each.at]) for each in roles.beside)
    hiding = [cell for cell in beside if isinstance(cell, str) and odd_character(cell)]
    return "\n".join([*(_text(conversation(cells[each.at])) for each in roles.inputs), *hiding])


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
