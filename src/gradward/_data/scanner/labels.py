"""Encodes labels, as people store them, as classes that count from 0."""

import math
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._base.errors import ArtefactError
from gradward._base.text import plural
from gradward._data.readers.arrays import as_numbers, is_tensor
from gradward._data.readers.cells import is_missing

Label = int | float | str | None
MULTI_LABEL = "\0several"  # No file or class is called this.
_UNLABELLED = {-1, -100}
_MAX_FRACTIONAL_CLASSES = 20
_NEVER_A_CLASS = {"NaN", "nan", "NULL", "\\N", "#N/A", "<NA>"}  # As programs write a missing value.


@dataclass(frozen=True)
class Classes:
    """The labels of a data set as class numbers, with the names of the classes and the invalid labels."""

    codes: NDArray[np.int64] | None = None
    names: Sequence[Label] = ()
    invalid: dict[int, str] = field(default_factory=dict)
    limitation: str = ""  # Why the tests that compare classes cannot see all of the labels.

    def name_of(self, code: int | None) -> Label:
        return self.names[code] if code is not None and 0 <= code < len(self.names) else None


def parse_label(label: Any) -> Label:
    """The label as one Python value. A one-hot or soft label gives its class."""
    if isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, bytes):
        label = label.decode(errors="backslashreplace")
    if isinstance(label, str):
        return None if label in _NEVER_A_CLASS else unicodedata.normalize("NFC", label)
    if label is None:
        return None
    if isinstance(label, float):
        return None if not math.isfinite(label) else int(label) if label.is_integer() else label
    if isinstance(label, int):
        return int(label)
    if isinstance(label, np.ndarray) and label.size == 1:
        return parse_label(label.item())
    if isinstance(label, list | tuple | set) and len(label) == 1:
        return parse_label(*label)
    if isinstance(label, dict | set):
        return MULTI_LABEL if label else None
    if not (is_tensor(label) or isinstance(label, list | tuple | np.ndarray)):
        return str(label)
    try:
        array = as_numbers(label)
    except ArtefactError:
        return MULTI_LABEL
    if array.size == 1:
        return parse_label(array.item())
    if not array.any() or not np.isfinite(array).all():
        return None
    if array.ndim == 1 and array.min() >= 0 and abs(float(array.sum()) - 1) < 0.01:
        return int(array.argmax())
    return MULTI_LABEL


def label_length(label: Any) -> int | None:
    """The length of a list of tags or a row of scores. None for any other label."""
    return len(label) if isinstance(label, list | tuple | set) or getattr(label, "ndim", 0) == 1 else None


def mark_tag_lists(labels: Sequence[Label], lengths: Sequence[int | None]) -> list[Label]:
    """Lists of several lengths hold tags, so `[0, 1]` among them is two tags and no one-hot row."""
    sizes = Counter(each for each in lengths if each is not None)
    if len(sizes) < 2 or _one_hot(sizes):
        return list(labels)
    return [MULTI_LABEL if (size or 0) > 1 else each for each, size in zip(labels, lengths, strict=True)]


def _one_hot(sizes: Counter[int]) -> bool:
    width, count = sizes.most_common(1)[0]
    return width > 1 and count >= 0.98 * sizes.total()


def encode_labels(
    labels: Sequence[Label], *, from_folders: bool = False, from_lists: bool = False
) -> Classes:
    """Numbers the classes, or says why the labels are not classes.

    Labels `from_folders` are classes whatever they look like. `from_lists` says that most labels were lists,
    so that a sample may well have several, or none.
    """
    labels = labels if from_folders else _without_placeholders(labels)
    given = [each for each in labels if each is not None]
    if not given:
        return Classes()  # The tests that need labels say so themselves.
    several, limitation = given.count(MULTI_LABEL), ""
    if 2 * several > len(given):
        return _not_classes("The data is multi-label: samples have several labels each")
    if multi_label := several > (0 if from_lists else len(given) // 100):
        limitation = (
            "The data is multi-label. The tests that compare classes did not see "
            f"{plural(several, 'sample')} with several labels."
        )
        given = [each for each in given if each != MULTI_LABEL]
    distinct = set(given)
    if _continuous(given):
        return _not_classes("The target is continuous, not a class")
    if len(given) >= 20 and 2 * len(distinct) > len(given) and not from_folders:
        return _not_classes(f"The target has {len(distinct):,} values, too many to be classes")
    invalid = {} if from_folders or multi_label else _invalid_labels(labels, given)
    names = {each for at, each in enumerate(labels) if at not in invalid} - {None, MULTI_LABEL}
    if not (names <= {-1, 0, 1} or -2 in names):  # On a scale around zero, -1 is a class.
        names -= _UNLABELLED
    ordered = sorted(names, key=lambda each: (isinstance(each, str), each))
    code: dict[Label, int] = {name: at for at, name in enumerate(ordered)}
    return Classes(np.array([code.get(each, -1) for each in labels], np.int64), ordered, invalid, limitation)


def _without_placeholders(labels: Sequence[Label]) -> Sequence[Label]:
    """Words such as "None" and "NA" may be classes. They count as missing where far rarer than any class."""
    counts = Counter(each for each in labels if each is not None)
    smallest = min((count for name, count in counts.items() if not is_missing(name)), default=0)
    most = min(len(labels) / 100, smallest / 10)
    gaps = {name for name, count in counts.items() if is_missing(name) and count <= most}
    return [None if each in gaps else each for each in labels] if gaps else labels


def _continuous(labels: Sequence[Label]) -> bool:
    """Whether the labels are a regression target. Integers are, when each is rare and they leave gaps."""
    values = [each for each in labels if isinstance(each, int | float)]
    distinct = len(set(values))
    if 2 * sum(isinstance(each, float) for each in values) > len(labels):
        return distinct > min(_MAX_FRACTIONAL_CLASSES, len(labels) // 3)
    return distinct > max(_MAX_FRACTIONAL_CLASSES, len(labels) / 4) and max(values) > 1.4 * distinct


def _invalid_labels(labels: Sequence[Label], given: Sequence[Label]) -> dict[int, str]:
    """Labels that are missing or of another type are corrupt if rare. If common, they are intended."""
    gaps_are_faults = 10 * (len(labels) - len(given)) <= len(labels)
    odd = sum(not isinstance(each, int) for each in given)
    odd_are_faults = odd <= max(1, len(given) // 100) and len(given) >= 10
    misspelt, invalid = _misspelt(given), {}
    for at, label in enumerate(labels):
        if label is None:
            if gaps_are_faults:
                invalid[at] = "Its label is missing or not finite."
        elif label == MULTI_LABEL:
            invalid[at] = "Its label is not one class."
        elif label in misspelt:
            invalid[at] = f"Its label {str(label)[:40]!a} is a rare spelling of {misspelt[label][:40]!a}."
        elif odd_are_faults and not isinstance(label, int):
            invalid[at] = f"Its label is {str(label)[:40]!r}, and the others are whole numbers."
    return invalid


def _misspelt(labels: Sequence[Label]) -> dict[Label, str]:
    """Maps rare spellings to the usual one. A loader would make a class out of "Cat." among many "cat"."""
    counts = Counter(each for each in labels if isinstance(each, str))
    usual: dict[str, str] = {}
    rare: dict[Label, str] = {}
    for name, count in counts.most_common():
        visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
        commonest = usual.setdefault(visible.casefold().strip(" ."), name)
        if 10 * count <= counts[commonest]:
            rare[name] = commonest
    return rare


def _not_classes(cause: str) -> Classes:
    return Classes(limitation=f"{cause}, so the tests that compare classes did not run.")
