"""What a dataset's rows are called in an exclusion list, and which rows such a list names."""

import logging
import operator
import os
import posixpath
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import Subset

from gradward._base.errors import ConfigError
from gradward._base.text import plural, printable
from gradward._data.intake.exclusions import read_exclusions
from gradward._data.intake.matching import in_this_order
from gradward._data.intake.order import Rows
from gradward._data.provenance.names import canonical

Exclusions = str | os.PathLike[str] | Iterable[int | str | os.PathLike[str]]


def origin_of(dataset: Any, row: int) -> int | str:
    """The relative path, where the dataset knows it, and otherwise the row."""
    return path(row) if (path := _paths(dataset)) else row


def excluded_rows(dataset: Any, exclude: Exclusions) -> list[int]:
    """Sorted. A list that cannot be meant for this dataset is refused."""
    if isinstance(exclude, str | os.PathLike):
        exclude = read_exclusions(os.path.expanduser(exclude))
    order = exclude.order if isinstance(exclude, Rows) else None
    rows, names, count = set(), set(), order.count if order else len(dataset)
    for sample in exclude:
        if isinstance(sample, str | os.PathLike):
            names.add(canonical(posixpath.normpath(sample)))
        elif 0 <= (row := _row(sample)) < count:
            rows.add(row)
        else:
            raise ConfigError(
                f"`exclude` names row {row}, but the dataset has {plural(count, 'row')}, counted from 0. "
                "Was the list made for other data?"
            )
    if order and rows:
        rows = in_this_order(dataset, rows, order)
    return sorted(rows | _named(dataset, names) if names else rows)


def _row(sample: Any) -> int:
    if not (isinstance(sample, bool) or "bool" in str(getattr(sample, "dtype", ""))):
        try:
            return operator.index(sample)
        except TypeError:
            pass
    raise ConfigError(f"`exclude` holds {sample!r:.60}. Give row numbers or relative paths, not a mask.")


def _named(dataset: Any, names: set[str]) -> set[int]:
    if not (path := _paths(dataset)):
        raise ConfigError(
            f"`exclude` names paths, such as {printable(min(names))}, but the dataset does not say which "
            "file each row is. Give rows, or use a SignedFolder, an ImageFolder or a method `origin(index)`."
        )
    found = {row: name for row in range(len(dataset)) if (name := path(row)) in names}
    # A list for the whole data is right for any part of it.
    if (unmatched := names.difference(found.values())) and not isinstance(dataset, Subset):
        example = printable(min(unmatched))
        told = f"`exclude` has {plural(len(unmatched), 'path')} of no sample, such as {example}."
        if not found:
            raise ConfigError(f"{told} None matches: paths are relative to the dataset's root.")
        logging.getLogger("gradward").warning("gradward: %s", told)
    if not found and isinstance(dataset, Subset):
        _named(dataset.dataset, names)
    return set(found)


def _paths(dataset: Any) -> Callable[[int], int | str] | None:
    if isinstance(dataset, Subset):
        whole = _paths(dataset.dataset)
        return whole and (lambda row: whole(int(dataset.indices[row])))
    if callable(origin := getattr(dataset, "origin", None)) and len(dataset):
        return (lambda row: canonical(os.fspath(origin(row)))) if _is_path(origin(0)) else None
    # As in torchvision's ImageFolder.
    root, samples = getattr(dataset, "root", None), getattr(dataset, "samples", None)
    listed = (
        isinstance(samples, list) and samples and isinstance(samples[0], tuple) and _is_path(samples[0][0])
    )
    if root and samples and listed and _is_path(root) and len(samples) == len(dataset):
        prefix = os.path.join(root, "")
        return lambda row: canonical(os.fspath(samples[row][0]).removeprefix(prefix).replace(os.sep, "/"))
    return None


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)
