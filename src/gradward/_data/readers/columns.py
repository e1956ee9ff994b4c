"""Infers what each column of a table holds, and which columns are the input and the label."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from PIL import Image

from gradward._base.errors import ConfigError, unknown
from gradward._base.text import listed, printable
from gradward._data.image_folder import EXTENSIONS
from gradward._data.readers.arrays import is_tensor
from gradward._data.readers.cells import decimal_comma_votes, is_missing, is_number, parse_number
from gradward._data.readers.source import NO_LABEL, ReadOptions, Table

ColumnKind = Literal["nothing", "image", "array", "number", "category", "prose", "name", "id", "tags"]

_NUMBERED_LABELS = ("class_id", "label_id", "class_index", "class_idx", "label_idx")
_NAMED_LABELS = ("label_name", "label_text", "class_name")
# Usual names of columns, as `normalise_name` spells them. A label's are in groups, the surest first.
LABEL_NAMES = (
    ("label", "labels"),
    ("class", "target", "targets", "y", "fine_label", "class_label", *_NUMBERED_LABELS),
    ("category", "category_id", "sentiment", "outcome", "species", "intent", *_NAMED_LABELS),
)
_POST_NAMES = ("message", "messages", "tweet", "comment", "sms")
TEXT_NAMES = ("text", "sentence", "review", "content", "body", *_POST_NAMES)
_INPUT_NAMES = ("image", "img", "pixel_values", "x", "input", "inputs", "features", "embedding", "data")
_ID_NAME = re.compile(
    r"(.*_)?(id|idx|uuid|guid)|id_.*|index|split|fold|row|row_?(no|num|number)|unnamed_\d+|index_level_\d+|"
)
_TAG_NAMES = ("tags", "topics", "genres", "categories")
_TOOL_CALL_NAMES = ("tool_calls", "function_call")
_CHAT_NAMES = ("system", "tools", "functions", "reasoning", "reasoning_content", "thinking", "role", "name")
_MAX_CATEGORIES = 50


@dataclass(frozen=True)
class Column:
    """One column of a table, and what the probed rows show that it holds."""

    index: int
    name: str
    kind: ColumnKind
    cells: Sequence[Any]  # From the probed rows, without the missing ones.
    missing: int
    decimal_comma: bool = False
    has_words: bool = False  # Whether it is a column of numbers that often has a word in place of one.

    @property
    def key(self) -> str:
        return normalise_name(self.name)

    def could_be_classes(self) -> bool:
        if self.kind not in ("number", "category") or self.missing > len(self.cells):
            return False
        distinct = set(map(str, self.cells))
        whole = self.kind == "category" or all(
            (parse_number(each, self.decimal_comma) or 0.0).is_integer() for each in distinct
        )
        return whole and 2 <= len(distinct) <= min(_MAX_CATEGORIES, max(2, len(self.cells) // 3))


@dataclass(frozen=True)
class Roles:
    """Which columns are the model's input, which is the label, and which are not used."""

    inputs: Sequence[Column]
    is_text: bool
    label: Column | None
    unused: Sequence[Column]
    context: Sequence[Column] = ()  # No part of the text, but a model reads them too.


def normalise_name(name: str) -> str:
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_").lower()


def describe_columns(table: Table) -> list[Column]:
    rows = [row.cells for row in table.probe if not row.problem]
    by_column = [*itertools.zip_longest(*rows), *[()] * len(table.columns)][: len(table.columns)]
    votes = [0 if table.typed else decimal_comma_votes(cells) for cells in by_column]
    usual = sum(votes) > 0 if sum(votes) else table.decimal_comma
    columns = []
    for at, (name, cells, vote) in enumerate(zip(table.columns, by_column, votes, strict=True)):
        filled, comma = [cell for cell in cells if not is_missing(cell)], vote > 0 if vote else usual
        kind = _infer_kind(normalise_name(name), filled, at == 0)
        words = False
        if kind == "number":
            kind, words = _mostly_numbers(filled, comma)
        columns.append(Column(at, name, kind, filled, len(rows) - len(filled), comma, words))
    return columns


def _mostly_numbers(cells: Sequence[Any], comma: bool) -> tuple[ColumnKind, bool]:
    """The kind of a mostly numeric column, and whether its words stand for missing values.

    A few words among numbers are corruption. Many are codes like `A/5 21171`, or notes like `unknown`.
    """
    # A spreadsheet's errors, such as #REF!, are damage however many there are.
    odd = [cell.strip() for cell in cells if isinstance(cell, str) and not is_number(cell) and cell[0] != "#"]
    if len(odd) < 3:
        return "number", False
    values = {value for cell in cells if (value := parse_number(cell, comma)) is not None}
    coded = sum(any(map(str.isdigit, word)) for word in odd)
    if len(odd) < 0.05 * len(cells) and coded < max(3, 0.01 * len(cells)):
        return "number", False
    measured = not all(map(float.is_integer, values)) or len(values) > 10 * len(set(odd))
    return ("number", True) if measured else ("category", False)


def _is_image(cell: Any) -> bool:
    return isinstance(cell, Image.Image | bytes) or (isinstance(cell, dict) and "bytes" in cell)


def _infer_kind(key: str, cells: Sequence[Any], first: bool) -> ColumnKind:
    if not cells:
        return "nothing"
    some = cells[:: max(1, len(cells) // 200)]
    if 2 * sum(map(_is_image, some)) > len(some):
        return "image"
    if 2 * sum(isinstance(c, list | tuple) and all(isinstance(x, str) for x in c) for c in some) > len(some):
        return "tags"
    if 2 * sum(isinstance(c, list | tuple | np.ndarray) or is_tensor(c) for c in some) > len(some):
        return "array"
    if _ID_NAME.fullmatch(key) and not any(key in names for names in LABEL_NAMES):
        return "id"
    if 2 * sum(map(is_number, some)) > len(some):
        return "id" if first and _counts_up(cells) else "number"
    words = [str(cell).strip() for cell in cells]
    if 2 * sum(word.lower().endswith(EXTENSIONS) for word in words) > len(words):
        return "name"
    distinct = len(set(words))
    # Chinese, Japanese and Thai put no spaces between words.
    wordy = sum(" " in word or not word.isascii() for word in words if re.search(r"[^\W\d]{2}", word))
    if 2 * wordy > len(words) and (distinct > _MAX_CATEGORIES or 3 * distinct > len(words)):
        return "prose"
    return "category" if distinct <= max(2, len(words) // 2) else "name"


def _counts_up(cells: Sequence[Any]) -> bool:
    values = [parse_number(cell) or 0.0 for cell in cells]
    rising = all(a < b for a, b in itertools.pairwise(values))
    return len(values) >= 10 and rising and all(value.is_integer() for value in values)


def assign_roles(columns: Sequence[Column], options: ReadOptions) -> Roles:
    """Takes the columns that the options name and infers the rest. Raises ConfigError if ambiguous."""
    texts = [_find_column(columns, name) for name in options.text]
    unlabelled = options.label == NO_LABEL and all(each.name != NO_LABEL for each in columns)
    label = _find_column(columns, options.label) if options.label is not None and not unlabelled else None
    if label in texts:
        raise ConfigError(f"{options.label!r} cannot be both the text and the label.")
    ignored = [_find_column(columns, name) for name in options.ignore]
    if both := [each for each in ignored if each is label or each in texts]:
        raise ConfigError(f"{column_names(both)} cannot be both used and ignored.")
    kept = [each for each in columns if each not in ignored]
    rest = [each for each in kept if each is not label and each not in texts]
    if options.label is None:
        tags = (each for each in rest if each.key in _TAG_NAMES and each.kind in ("tags", "array"))
        label = _guess_label(rest, kept) or next(tags, None)
    rest = [each for each in rest if each is not label]
    inputs, is_text = (texts, True) if texts else _guess_inputs(rest, label)
    context = []
    if (
        is_text
        and not texts
        and (inputs[0].key in ("messages", "conversations", "content", *_TOOL_CALL_NAMES))
    ):
        inputs += [each for each in rest if each.key.startswith(_TOOL_CALL_NAMES) and each not in inputs]
        context = [each for each in rest if each.key in _CHAT_NAMES]
    used = {each.index for each in (*inputs, label) if each}
    return Roles(inputs, is_text, label, [each for each in columns if each.index not in used], context)


def choose_label(columns: Sequence[Column], options: ReadOptions) -> Column | None:
    """The label among columns that describe samples stored elsewhere."""
    if options.label is not None:
        return _find_column(columns, options.label)
    ignored = [_find_column(columns, name) for name in options.ignore]
    kept = [each for each in columns if each not in ignored]
    named = [each for each in kept if any(each.key in names for names in LABEL_NAMES)]
    words = [each for each in kept if each.kind == "category" or len(kept) == 1]
    return _guess_label(named or words, named or words) if named or words else None


def column_names(columns: Sequence[Column]) -> str:
    return listed([repr(each.name[:40]) for each in columns], 8)


def _find_column(columns: Sequence[Column], name: str) -> Column:
    for found in (
        [each for each in columns if each.name == name],
        [each for each in columns if each.key == normalise_name(name) != ""],
    ):
        if len(found) > 1:
            raise ConfigError(f"{len(found)} columns are called {name!r}. Rename all but one.")
        if found:
            return found[0]
    names = [printable(each.name[:40]) for each in columns]
    raise unknown("column", name, names if len(names) <= 30 else [*names[:15], *names[-15:]])


def _guess_label(rest: Sequence[Column], columns: Sequence[Column]) -> Column | None:
    has_x = any(each.key == "x" and each.kind == "number" for each in rest)
    named = [each for each in rest if each.key != "y" or not has_x or each.could_be_classes()]
    for names in LABEL_NAMES:
        if found := [each for each in named if each.key in names]:
            break
    else:
        # A label with no usual name is taken only from the first or the last column.
        filled = [each for each in columns if each.kind not in ("nothing", "id")]
        found = [each for each in rest if each.could_be_classes()]
        ends = [each for each in found if each is filled[0] or each is filled[-1]]
        if len(filled) > 64 and np.sqrt(len(filled) - 1).is_integer():  # Pixels, whose corners vary little.
            found = sorted(ends, key=lambda each: max(Counter(map(str, each.cells)).values()))[:1]
        elif len(found) == 1 and not ends and sum(each.kind == "number" for each in filled) > 1:
            raise _ambiguous_label(found)
    if len(found) > 1:
        if all(_same_classes(found[0], other) for other in found[1:]):
            return found[0]
        raise _ambiguous_label(found)
    return found[0] if found else None


def _ambiguous_label(candidates: Sequence[Column]) -> ConfigError:
    return ConfigError(
        f"The label could be in {column_names(candidates)}. "
        f"Name the column with --label NAME, or scan without labels with --label {NO_LABEL}."
    )


def _same_classes(one: Column, other: Column) -> bool:
    if len(one.cells) != len(other.cells) or not other.could_be_classes():
        return False
    pairs = set(zip(map(str, one.cells), map(str, other.cells), strict=True))
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def _guess_inputs(rest: Sequence[Column], label: Column | None) -> tuple[list[Column], bool]:
    def of_kind(*kinds: ColumnKind) -> list[Column]:
        return [each for each in rest if each.kind in kinds]

    def best_named(found: Sequence[Column]) -> list[Column]:
        return [next((each for name in _INPUT_NAMES for each in found if each.key == name), found[0])]

    if images := of_kind("image"):
        return best_named(images), False
    # A column of remarks that is mostly empty is not the text.
    worded = [each for each in of_kind("prose", "category", "name") if each.missing < len(each.cells)]
    prose = [each for each in worded if each.kind == "prose"]
    named = [each for each in worded if each.key in TEXT_NAMES]
    if texts := [each for each in named if each.key == TEXT_NAMES[0]] or _text_candidates(prose, named, rest):
        if len(texts) > 1:
            raise ConfigError(
                f"The text could be in {column_names(texts)}. "
                "Name the column with --text NAME. Repeat it to join several."
            )
        return texts, True
    if calls := [each for each in rest if each.key in _TOOL_CALL_NAMES and each.cells]:
        return [each for each in rest if each.key == "content"] or calls[:1], True
    if arrays := of_kind("array"):
        tokens = [each for each in arrays if each.key == "input_ids"]
        return (tokens, True) if tokens else (best_named(arrays), False)
    # Another spelling of the label would make every label look right.
    values = [each for each in of_kind("number", "category") if not (label and _same_classes(label, each))]
    if not values:
        raise ConfigError(
            f"No column holds text, images or numbers to scan. "
            f"There are: {column_names(rest) or 'no others'}. "
            "Name the text with --text NAME. If the table lists image files, scan their folder."
        )
    return values, False


def _text_candidates(prose: list[Column], named: list[Column], rest: Sequence[Column]) -> list[Column]:
    """The columns that may be the text. Names or addresses beside a row of measurements are not."""
    measured = sum(each.kind in ("number", "array") for each in rest) >= 3
    long = [each for each in prose if np.median([len(str(cell)) for cell in each.cells]) > 40]
    named = [each for each in named if each.kind == "prose" or not measured]
    return named or (long if measured else prose)
