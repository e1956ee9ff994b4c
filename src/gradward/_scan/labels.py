"""From labels as people store them to classes that count from 0."""

import math
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._errors import ArtefactError
from gradward._scan.arrays import is_tensor, numbers

Label = int | float | str | None
SEVERAL = "\0several"  # No file or class is called this.
_UNLABELLED = {-1, -100}
_MOST_FRACTIONAL_CLASSES = 20


@dataclass(frozen=True)
class Classes:
    codes: NDArray[np.int64] | None = None
    names: Sequence[Label] = ()
    broken: dict[int, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()


def plain(label: Any) -> Label:
    """One Python value. A one-hot or soft label gives its class."""
    if isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, bytes):
        return label.decode(errors="backslashreplace")
    if label is None or isinstance(label, str):
        return label
    if isinstance(label, float):
        return None if not math.isfinite(label) else int(label) if label.is_integer() else label
    if isinstance(label, int):
        return int(label)
    if isinstance(label, np.ndarray) and label.size == 1:
        return plain(label.item())
    if isinstance(label, list | tuple) and len(label) == 1:
        return plain(label[0])
    if isinstance(label, dict):
        return SEVERAL
    if not (is_tensor(label) or isinstance(label, list | tuple | np.ndarray)):
        return str(label)
    try:
        array = numbers(label)
    except ArtefactError:
        return SEVERAL
    if array.size == 1:
        return plain(array.item())
    if not array.any() or not np.isfinite(array).all():
        return None
    if array.ndim == 1 and array.min() >= 0 and abs(float(array.sum()) - 1) < 0.01:
        return int(array.argmax())
    return SEVERAL


def classes_of(labels: Sequence[Label], *, free_form: bool = False) -> Classes:
    """`free_form` is for folders, whose names are classes whatever they look like."""
    given = [each for each in labels if each is not None]
    if not given:
        return Classes()  # The tests that need labels say so themselves.
    distinct = set(given)
    several = given.count(SEVERAL)
    if 10 * several > len(given):
        return Classes(warnings=[_without("Samples have several labels each")])
    if _continuous(given):
        return Classes(warnings=[_without("The target is continuous, not a class")])
    if len(given) >= 20 and 2 * len(distinct) > len(given) and not free_form:
        return Classes(
            warnings=[_without(f"The target has {len(distinct):,} values, too many to be classes")]
        )
    broken = {} if free_form else _broken(labels, given)
    names = {each for at, each in enumerate(labels) if at not in broken} - {None}
    if not (names <= {-1, 0, 1} or -2 in names):  # On a scale around zero, -1 is a class.
        names -= _UNLABELLED
    ordered = sorted(names, key=lambda each: (isinstance(each, str), each))
    code: dict[Label, int] = {name: at for at, name in enumerate(ordered)}
    return Classes(np.array([code.get(each, -1) for each in labels], np.int64), ordered, broken)


def _continuous(labels: Sequence[Label]) -> bool:
    """Whole numbers too, such as prices, when there are many, each is rare, and they leave gaps."""
    values = [each for each in labels if isinstance(each, int | float)]
    distinct = len(set(values))
    if 2 * sum(isinstance(each, float) for each in values) > len(labels):
        return distinct > min(_MOST_FRACTIONAL_CLASSES, len(labels) // 3)
    return distinct > max(_MOST_FRACTIONAL_CLASSES, len(labels) / 4) and max(values) > 1.4 * distinct


def _broken(labels: Sequence[Label], given: Sequence[Label]) -> dict[int, str]:
    """Rare gaps and rare labels of another type are faults. Where they are common, they are meant."""
    gaps_are_faults = 10 * (len(labels) - len(given)) <= len(labels)
    odd = sum(not isinstance(each, int) for each in given)
    odd_are_faults = odd <= max(1, len(given) // 100) and len(given) >= 10
    misspelt, broken = _misspelt(given), {}
    for at, label in enumerate(labels):
        if label is None:
            if gaps_are_faults:
                broken[at] = "Its label is missing or not finite."
        elif label == SEVERAL:
            broken[at] = "Its label is not one class."
        elif label in misspelt:
            broken[at] = f"Its label {str(label)[:40]!a} is a rare spelling of {misspelt[label][:40]!a}."
        elif odd_are_faults and not isinstance(label, int):
            broken[at] = f"Its label is {str(label)[:40]!r}, and the others are whole numbers."
    return broken


def _misspelt(labels: Sequence[Label]) -> dict[Label, str]:
    """A loader would make a class of its own out of "Cat." among many "cat"."""
    counts = Counter(each for each in labels if isinstance(each, str))
    usual: dict[str, str] = {}
    rare: dict[Label, str] = {}
    for name, count in counts.most_common():
        visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
        commonest = usual.setdefault(visible.casefold().strip(" ."), name)
        if 10 * count <= counts[commonest]:
            rare[name] = commonest
    return rare


def _without(cause: str) -> str:
    return f"{cause}, so the tests that compare classes did not run."
