"""Finds the column of classes in records that could also be read as chats or documents."""

import contextlib
import dataclasses
import heapq
import random
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gradward._base.errors import ArtefactError, ConfigError
from gradward._data.readers.columns import LABEL_NAMES, assign_roles, describe_columns, normalise_name
from gradward._data.readers.language.samples import Sample
from gradward._data.readers.source import ReadOptions, RecordFlattener, Row, Table

CATEGORIES = {"category", "category_id"}
ABOUT_A_DOCUMENT = re.compile(r"category|source|domain|lang|set|meta|shard|dump|year|licen")
_DRAWN, _MAX_CLASS_NAME, _FEW = 400, 60, 20


class Classes(NamedTuple):
    column: str
    is_metadata: bool  # Such as a text's source or language, which a model is seldom trained to predict.
    is_all: bool  # Whether the records are only labelled texts, and neither chats nor documents.


def find_classes(
    records: Sequence[Any], samples: Sequence[Sample], options: ReadOptions, *, is_table: bool
) -> Classes | None:
    """The column that the reader of tables takes for the label of a text, unless that is `category`."""
    keys = RecordFlattener()
    named = (dict(enumerate(each)) if isinstance(each, list) else each for each in records)
    rows = [Row(keys.cells(each)) for each in named if isinstance(each, Mapping)]
    omitted = {*map(normalise_name, options.ignore), *CATEGORIES}
    columns = [
        each
        for each in describe_columns(Table(keys.names(), len(rows), rows, lambda: iter(rows), not is_table))
        if not {each.key, normalise_name(each.name.partition(".")[0])} & omitted
    ]
    try:
        roles = assign_roles(columns, dataclasses.replace(options, ignore=()))
    except ConfigError:
        return None
    if not (roles.is_text and (label := roles.label)):
        return None
    values = Counter(map(str, label.cells))
    answers = [each.answer for each in samples if each.prompt and (each.answer or each.calls)]
    if 2 * sum(answer in values for answer in answers) > len(samples):
        # Many answers may be classes too, but not if most of them occur once, as in a mixture of tasks.
        is_all = len(values) <= _FEW or any(label.key in names for names in LABEL_NAMES)
        recur = is_all or 3 * sum(count == 1 for count in values.values()) <= len(values)
        return Classes(label.name, False, is_all) if recur and 2 * len(values) <= len(label.cells) else None
    if label.kind in ("prose", "nothing") or not isinstance(records[0], Mapping):
        return None
    is_metadata = bool(ABOUT_A_DOCUMENT.search(label.key))
    return Classes(label.name, is_metadata, not is_metadata and 2 * len(answers) <= len(samples))


def may_be_sorted(first: Sequence[Any]) -> bool:
    """Whether the first records all have one value in a column, as they do if they are sorted by class."""
    if not all(isinstance(each, Mapping) for each in first):
        return False
    return any(
        isinstance(value, int | str)
        and 0 < len(str(value)) < _MAX_CLASS_NAME
        and all(isinstance(each.get(key), int | str) and each[key] == value for each in first)
        for key, value in first[0].items()
    )


def drawn_from(records: Iterable[Any]) -> list[Any]:
    """The same random records every time. None from damaged data, which the scan itself reports."""
    draw = random.Random(0).random
    with contextlib.suppress(ArtefactError):
        return heapq.nsmallest(
            _DRAWN, (each for each in records if isinstance(each, Mapping)), lambda _: draw()
        )
    return []
