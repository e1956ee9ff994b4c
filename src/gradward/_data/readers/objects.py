"""Reads data that is already in Python: arrays, data frames and map-style datasets."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from gradward._base.errors import ConfigError
from gradward._data.image_folder import EXTENSIONS
from gradward._data.readers.arrays import as_array, from_array, is_tensor
from gradward._data.readers.cells import chat_to_text
from gradward._data.readers.source import (
    NO_LABEL,
    ReadOptions,
    RecordFlattener,
    Row,
    Source,
    Table,
    check_count,
    count_and_sample,
    sample_rows,
)
from gradward._data.readers.tables import from_table

_PROBE_BYTES = 128 << 20
_CELL = int | float | np.number | np.bool_ | None  # A sequence of these is a row, not (input, label).


def read_object(data: Any, options: ReadOptions) -> Source:
    """Opens an array, a data frame, a list or a map-style dataset."""
    if _is_array(data) and as_array(data).dtype != object:
        if options.text or options.label not in (None, NO_LABEL):
            raise ConfigError("An array has no named columns. Give its labels apart, as in scan(x, y).")
        return from_array(as_array(data), None)
    if hasattr(data, "toarray"):
        raise ConfigError("Cannot scan a sparse matrix. Give its .toarray(), or the texts that it counts.")
    if hasattr(data, "itertuples"):
        return from_table(_frame_table(data), options)
    if hasattr(data, "iloc"):  # A pandas Series is indexed by its labels, not by position.
        data = list(data)
    if isinstance(data, list) and data and all(map(_names_an_image, data)):
        raise ConfigError("These are the names of image files, not the images. Give the folder instead.")
    if isinstance(data, Mapping | bytes) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise ConfigError(
            f"Cannot scan a {type(data).__name__}. Give a path, an array, a data frame, or a dataset with "
            "__len__ and __getitem__. Of a DataLoader, give its .dataset."
        )
    return from_table(_dataset_table(data), options)


def is_pair(data: Any) -> bool:
    """Whether it is (samples, labels), as scikit-learn's loaders return them."""
    if not (isinstance(data, tuple) and len(data) == 2):
        return False
    return all(isinstance(each, list) or hasattr(each, "__array__") for each in data)


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def _names_an_image(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and str(value).lower().endswith(EXTENSIONS)


def _frame_table(frame: Any) -> Table:
    def rows() -> Iterator[Row]:
        gaps = frame.isna().to_numpy()
        for cells, missing in zip(frame.itertuples(index=False, name=None), gaps, strict=True):
            yield Row([None if gap else chat_to_text(cell) for cell, gap in zip(cells, missing, strict=True)])

    return Table([str(name) for name in frame.columns], *count_and_sample(rows()), rows)


def _dataset_table(dataset: Any) -> Table:
    keys, count = RecordFlattener(), len(dataset)
    check_count(count)

    def row(at: int) -> Row:
        try:
            sample = dataset[at]
            cells = [_detached(cell) for cell in keys.cells(_as_record(sample))]
        except MemoryError:
            raise
        except Exception as error:  # The user's loader may raise anything on a bad file.
            return Row([], f"Loading it raised {type(error).__name__}: {str(error)[:200].rstrip('.')}.")
        return Row(cells)

    probe = _load_probe(row, count)
    return Table(keys.names(), count, probe, lambda: map(row, range(count)))


def _load_probe(row: Callable[[int], Row], count: int) -> list[Row]:
    """Loads some of the rows: fewer where they are large, since those are slow and take memory."""
    places = sample_rows(count)
    first = [row(at) for at in places[:3]]
    size = max((sum(map(_size, each.cells)) for each in first), default=0)
    return [row(at) for at in places[:: 1 + len(places) * size // _PROBE_BYTES]]


def _size(cell: Any) -> int:
    return 4 * cell.width * cell.height if hasattr(cell, "getbands") else getattr(cell, "nbytes", 0)


def _as_record(sample: Any) -> Mapping[Any, Any]:
    if isinstance(sample, Mapping):
        return sample
    if hasattr(sample, "_asdict"):
        return dict(sample._asdict())
    if isinstance(sample, list) and sample and isinstance(sample[0], Mapping) and "role" in sample[0]:
        return {"messages": sample}
    if isinstance(sample, tuple | list) and not all(isinstance(each, _CELL) for each in sample):
        if len(sample) == 2 and isinstance(sample[0], int) and isinstance(sample[1], str):
            sample = sample[::-1]  # As torchtext has them.
        inner = _as_record(sample[0]) if isinstance(sample[0], Mapping | str) else {"x": sample[0]}
        return {**inner, "label": sample[1]} if len(sample) > 1 else inner
    return {"text" if isinstance(sample, str) else "x": sample}


def _detached(cell: Any) -> Any:
    """Loads a lazy image, and copies an array, since a dataset may fill the same buffer for every sample."""
    if hasattr(cell, "getbands"):
        cell.load()
    elif _is_array(cell):
        return as_array(cell).item() if cell.ndim == 0 else np.array(as_array(cell))
    return cell


def holds_tensors(data: Any) -> bool:
    """Whether the first sample that loads has a tensor in it."""
    if is_tensor(data) or isinstance(data, str | os.PathLike) or hasattr(data, "iloc"):
        return is_tensor(data)
    for at in range(min(len(data), 100)):
        with contextlib.suppress(Exception):
            return any(map(is_tensor, RecordFlattener().cells(_as_record(data[at]))))
    return False
