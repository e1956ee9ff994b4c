"""Identifies the pictures and recordings of a record, so that equal words about others are no copy."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gradward._data.readers.cells import is_list


def media_digest(values: Iterable[Any]) -> str:
    """Of paths, encoded files or decoded arrays. Empty if there are none."""
    parts = [part for value in values for part in _contents(value) if part]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16] if parts else ""


def _contents(value: Any) -> Iterator[bytes]:
    if isinstance(value, bytes):
        yield value
    elif isinstance(value, Mapping):
        for key in ["bytes"] if value.get("bytes") else sorted(value, key=str):
            yield from _contents(value[key])
    elif is_list(value):
        for each in value:
            yield from _contents(each)
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        yield str(value).encode() if np.isscalar(value) else np.asarray(value).tobytes()
    elif hasattr(value, "metadata"):  # A decoder of audio or video, whose own text is only an address.
        yield from _contents(str(value.metadata))
    elif value is not None and str(value) not in ("nan", "<NA>"):  # As pandas leaves a cell empty.
        yield str(value).encode("utf-8", "surrogatepass")
