"""Works out which rows of a dataset an exclusion list names, and refuses a list made for other data."""

import contextlib
import functools
import logging
import math
import operator
import os
import posixpath
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset

from gradward._base.errors import ConfigError
from gradward._base.text import plural, printable
from gradward._data.exclusions import (
    MAX_CLASSES,
    ExclusionList,
    RowOrder,
    content_digest,
    content_size,
    flat_values,
    read_exclusions,
)
from gradward._data.intake.filtering import rows_by_content
from gradward._data.paths import canonical

Exclusions = str | os.PathLike[str] | Iterable[int | str | os.PathLike[str]]

_MIN_EVIDENCE = 32
_LABEL_KEYS = {"label", "labels", "class", "target", "y"}
_SKIP_HINT = ' If the order is the same, delete the line "# Order:" from the file, or pass list(exclusions).'


def origin_of(dataset: Any, row: int) -> int | str:
    """The relative path, where the dataset knows it, and otherwise the row."""
    return path(row) if (path := _path_lookup(dataset)) else row


def excluded_rows(dataset: Any, exclude: Exclusions) -> list[int]:
    """The rows that `exclude` names, sorted. A list that cannot be meant for this dataset is refused."""
    if isinstance(exclude, str | os.PathLike):
        exclude = read_exclusions(os.path.expanduser(exclude))
    order = exclude.order if isinstance(exclude, ExclusionList) else None
    if isinstance(exclude, ExclusionList) and exclude.contents and exclude:
        with _preserve_random_state():
            by_content = rows_by_content(dataset, exclude, is_part=isinstance(dataset, Subset))
        if by_content is not None:
            found, others = by_content
            return sorted({*found, *(excluded_rows(dataset, ExclusionList(others, order)) if others else ())})
    rows, names, count = set(), set(), order.count if order else len(dataset)
    for sample in exclude:
        if isinstance(sample, str | os.PathLike):
            names.add(canonical(posixpath.normpath(sample)))
        elif 0 <= (row := _row_number(sample)) < count:
            rows.add(row)
        else:
            raise ConfigError(
                f"`exclude` names row {row}, but the dataset has {plural(count, 'row')}, counted from 0. "
                "Was the list made for other data?"
            )
    if order and rows:
        rows = _align_rows(dataset, rows, order)
    return sorted(rows | _rows_at_paths(dataset, names) if names else rows)


def _row_number(sample: Any) -> int:
    if not (isinstance(sample, bool) or "bool" in str(getattr(sample, "dtype", ""))):
        try:
            return operator.index(sample)
        except TypeError:
            pass
    raise ConfigError(f"`exclude` holds {sample!r:.60}. Give row numbers or relative paths, not a mask.")


def _rows_at_paths(dataset: Any, names: set[str]) -> set[int]:
    if not (path := _path_lookup(dataset)):
        raise ConfigError(
            f"`exclude` names paths, such as {printable(min(names))}, but the dataset does not say which "
            "file each row is. Give rows, or use a SignedFolder, an ImageFolder or a method `origin(index)`."
        )
    found = {row: name for row in range(len(dataset)) if (name := path(row)) in names}
    # A list for the whole data is right for any part of it.
    if (unmatched := names.difference(found.values())) and not isinstance(dataset, Subset):
        example = printable(min(unmatched))
        message = f"`exclude` has {plural(len(unmatched), 'path')} of no sample, such as {example}."
        if not found:
            raise ConfigError(f"{message} None matches: paths are relative to the dataset's root.")
        logging.getLogger("gradward").warning("gradward: %s", message)
    if not found and isinstance(dataset, Subset):
        _rows_at_paths(dataset.dataset, names)
    return set(found)


def _path_lookup(dataset: Any) -> Callable[[int], int | str] | None:
    if isinstance(dataset, Subset):
        whole = _path_lookup(dataset.dataset)
        return whole and (lambda row: whole(int(dataset.indices[row])))
    if callable(origin := getattr(dataset, "origin", None)) and len(dataset):
        return (lambda row: canonical(os.fspath(origin(row)))) if _is_path(origin(0)) else None
    # As in torchvision's ImageFolder.
    root, samples = getattr(dataset, "root", None), getattr(dataset, "samples", None)
    if not (root and _is_path(root) and isinstance(samples, list) and 0 < len(samples) == len(dataset)):
        return None
    if isinstance(samples[0], tuple) and _is_path(samples[0][0]):
        prefix = os.path.join(root, "")
        return lambda row: canonical(os.fspath(samples[row][0]).removeprefix(prefix).replace(os.sep, "/"))
    return None


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


class _SampleSummary(NamedTuple):
    """What can be compared between a loaded sample and the scan's record of its row."""

    digests: set[str]
    scalars: dict[Any, Any]  # By key or position: whatever might be the label.
    sizes: dict[Any, float]  # Whatever might rise with the size that was scanned.


def _align_rows(dataset: Any, rows: set[int], order: RowOrder) -> set[int]:
    """The dataset's own rows for those that were scanned. A Subset is followed to what it was taken from."""
    layers = [dataset]
    while isinstance(layers[-1], Subset):
        layers.append(layers[-1].dataset)
    problem = f"the dataset has {plural(len(dataset), 'row')} where the scan saw {order.count:,}"
    hint = ""
    for depth in reversed(range(len(layers))):
        if len(layers[depth]) != order.count:
            continue
        with _preserve_random_state():
            matches = _order_matches(layers[depth], order, rows)
        if matches is False:
            problem = "the dataset's rows are not in the order that was scanned"
            continue
        if matches is None:
            problem, hint = "the dataset's samples cannot be matched with those scanned", _SKIP_HINT
            continue
        for layer in reversed(layers[:depth]):
            size = len(layer.dataset)
            rows = {at for at, row in enumerate(layer.indices) if int(row) % size in rows}
        return rows
    raise ConfigError(
        f"`exclude` could drop the wrong samples: {problem}. Apply the list before you shuffle, split or "
        f"filter the data, or scan this very dataset.{hint}"
    )


def _order_matches(dataset: Any, order: RowOrder, listed: Collection[int]) -> bool | None:
    """Whether the rows are in the scanned order, or None if unknown. `listed` rows are never loaded."""

    @functools.cache
    def summary(row: int) -> _SampleSummary:
        try:
            return _summarise(dataset[row])
        except MemoryError:
            raise
        except Exception:  # It is reported when the job meets it.
            return _SampleSummary(set(), {}, {})

    draw = random.Random(0)
    known = {digest: row for row, digest in order.digests.items() if row not in listed}
    in_place, moved = set(), set()
    for count, digest in enumerate(draw.sample(list(known), len(known)), 1):
        if digest in summary(known[digest]).digests:
            in_place.add(digest)
        if count == len(in_place) == min(len(known), 4 * _MIN_EVIDENCE):
            return True
        present = summary(known[digest]).digests & known.keys()
        moved |= {each for each in present if each not in summary(known[each]).digests}
        if len(moved) >= 2:
            return False
    if 2 * len(in_place) > len(known):
        return True
    by_labels = _labels_match([[row for row in rows if row not in listed] for rows in order.classes], summary)
    if by_labels is not None:
        return by_labels
    sizes = {row: size for row, size in order.sizes.items() if row not in listed}
    return _sizes_match(sizes, summary) or None


def _sizes_match(sizes: dict[int, float], summary: Callable[[int], _SampleSummary]) -> bool:
    """Whether any size correlates with the scanned ones, as a text's tokens do with its length."""
    for key in dict.fromkeys(key for row in list(sizes)[:3] for key in summary(row).sizes):
        pairs = np.array(
            [(size, summary(row).sizes[key]) for row, size in sizes.items() if key in summary(row).sizes]
        )
        ranks = [np.searchsorted(np.sort(each), each) for each in pairs.T]
        # Four standard deviations from what a shuffle gives.
        significant = max(0.4, 4 / math.sqrt(len(pairs)))
        if min(map(np.ptp, ranks)) and np.corrcoef(ranks[0], ranks[1])[0, 1] > significant:
            return True
    return False


def _labels_match(classes: list[list[int]], summary: Callable[[int], _SampleSummary]) -> bool | None:
    """Whether rows that shared a label still do. Labels may have been renamed or merged since the scan."""
    if len(classes) < 2 or sum(map(len, classes)) < _MIN_EVIDENCE:
        return None
    verdict = None
    for key in dict.fromkeys(key for rows in classes for row in rows[:3] for key in summary(row).scalars):
        groups = [Counter(summary(row).scalars.get(key) for row in rows) for rows in classes]
        overall = sum(groups, Counter())
        if len(overall) < 2:
            continue
        chance = _pair_agreement([overall])
        if (_pair_agreement(groups) - chance) / (1 - chance) > 0.4:
            return True
        # A value that differs in most rows is another target, such as a price.
        if (key == 1 or str(key).lower() in _LABEL_KEYS) and _could_be_the_same(len(overall), len(classes)):
            verdict = False
    return verdict


def _could_be_the_same(values: int, classes: int) -> bool:
    return values <= classes + 2 or classes == MAX_CLASSES


def _pair_agreement(groups: list[Counter[Any]]) -> float:
    """The share of the pairs within a group that have one value."""
    equal = sum(math.comb(count, 2) for group in groups for count in group.values())
    return equal / max(1, sum(math.comb(group.total(), 2) for group in groups))


def _summarise(sample: Any) -> _SampleSummary:
    if isinstance(sample, Mapping):
        parts = dict(sample)
    else:
        parts = dict(enumerate(sample if isinstance(sample, tuple | list) else [sample]))
    scalars = {key: value for key, part in parts.items() if (value := _scalar(part)) is not None}
    sizes: dict[Any, float] = {}
    for key, part in parts.items():
        if not isinstance(part, str) and (values := flat_values(part)) is not None:
            # Padding hardly changes how many different tokens there are. One column may outweigh a table.
            measures = content_size(values), len(np.unique(values)), *values[:32].tolist()
            sizes |= {(key, at): each for at, each in enumerate(measures)}
        else:
            sizes[key] = len(str(part))  # A text or a chat.
    return _SampleSummary(set(map(content_digest, _contents(sample))) - {""}, scalars, sizes)


def _contents(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
        yield value
    elif not isinstance(value, list | tuple) or (value and isinstance(value[0], Real)):
        yield value
    if isinstance(value, list | tuple):
        for part in value:
            if not isinstance(part, Real):
                yield from _contents(part)


def _scalar(part: Any) -> Any:
    if isinstance(part, np.ndarray | torch.Tensor) and part.ndim == 1 and len(part) > 1:
        return int(part.argmax()) if part.max() == part.sum() == 1 else None  # One-hot.
    if isinstance(part, np.ndarray | np.generic | torch.Tensor):
        return part.item() if math.prod(part.shape) == 1 else None
    return part if isinstance(part, str | Real) else None


@contextlib.contextmanager
def _preserve_random_state() -> Iterator[None]:
    """Loading a sample may draw random numbers, which must not change the training run."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
