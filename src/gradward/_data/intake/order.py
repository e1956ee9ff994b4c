"""A record of the order in which rows were scanned, so that their numbers are not applied to other rows."""

import hashlib
import json
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_CLASSES = 16
_LABELLED = 128


@dataclass(frozen=True)
class Order:
    """Content shows the order of unchanged samples, and labels or sizes that of transformed ones."""

    count: int
    digests: Mapping[int, str]  # Of a few rows' content.
    classes: Sequence[Sequence[int]]  # A few rows of each of the largest classes.
    sizes: Mapping[int, float]  # Of a few rows: a text's length, or the mean of an array.
    file: str = ""  # The SHA-256 of the file, whose rows stay the same whichever columns are read.

    def text(self) -> str:
        return json.dumps(vars(self), separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> "Order":
        """Raises ValueError."""
        try:
            found = json.loads(text)
            digests = {int(row): str(digest) for row, digest in found["digests"].items()}
            classes = [list(map(int, rows)) for rows in found["classes"]]
            sizes = {int(row): float(size) for row, size in found["sizes"].items()}
            order = cls(int(found["count"]), digests, classes, sizes, str(found["file"]))
        except (KeyError, TypeError, AttributeError, RecursionError, OverflowError):
            raise ValueError(text) from None
        if not all(0 <= row < order.count for rows in (digests, sizes, *classes) for row in rows):
            raise ValueError(text)
        return order

    def continues(self, earlier: "Order") -> bool:
        """Whether the earlier rows are still in their places. More may follow them."""
        both = self.digests.keys() & earlier.digests.keys()
        same = sum(self.digests[row] == earlier.digests[row] for row in both)
        return self.count >= earlier.count and (same > 0.9 * len(both) or self.file == earlier.file != "")


class Rows(list[int | str]):
    """Samples to exclude. Where they are rows from a scan, it has the order that they refer to."""

    def __init__(self, samples: Iterable[int | str] = (), order: Order | None = None) -> None:
        super().__init__(samples)
        self.order = order


def rows_to_digest(count: int) -> set[int]:
    """So many that in a shuffled copy about 16 of them meet another. A longer set picks much the same."""
    wanted = min(max(128, 4 * math.isqrt(count)), 4096)
    return set(np.flatnonzero(np.random.default_rng(0).random(count, np.float32) * count < wanted).tolist())


def order_of(
    count: int, marks: Mapping[int, tuple[str, float]], rows: Sequence[int], labels: NDArray[np.int64] | None
) -> Order:
    """`marks` are a few rows' digests and sizes. `labels` are those of the `rows`."""
    seen = Counter(digest for digest, _ in marks.values())
    digests = {row: digest for row, (digest, _) in marks.items() if digest and seen[digest] == 1}
    sizes = {row: marks[row][1] for row in list(marks)[:: max(1, len(marks) // _LABELLED)]}
    classes = []
    if labels is not None:
        counts = np.bincount(labels[labels >= 0])
        largest = [label for label in np.argsort(-counts, kind="stable")[:MOST_CLASSES] if counts[label] > 1]
        for label in largest:
            members = np.flatnonzero(labels == label)
            spaced = np.linspace(0, len(members) - 1, min(len(members), _LABELLED // len(largest)))
            classes.append([rows[at] for at in members[spaced.astype(int)]])
    return Order(count, digests, classes, sizes)


def values_of(value: Any) -> NDArray[np.float32] | None:
    """The numbers of an array, a tensor, a list or an image, flattened."""
    try:
        with np.errstate(over="ignore"):
            plain = value.detach().cpu().float() if hasattr(value, "detach") else value
            return np.asarray(plain, "<f4").ravel()
    except (ValueError, TypeError, OverflowError, RuntimeError):
        return None


def digest_of(value: Any) -> str:
    """Of a text's last line, or of an array's values whatever their type and layout. Otherwise empty."""
    if isinstance(value, str):
        line = value.strip().rpartition("\n")[2].strip()
        data = unicodedata.normalize("NFC", line).encode(errors="backslashreplace")
    elif (values := values_of(value)) is not None:
        data = np.sort(values + np.float32(0)).tobytes()
    else:
        return ""
    return hashlib.blake2b(data, digest_size=6).hexdigest()


def size_of(value: Any) -> float:
    if isinstance(value, str):
        return len(value)
    if (values := values_of(value)) is None or not len(values := values[np.isfinite(values)]):
        return 0
    return float(f"{values.mean(dtype=np.float64):.6g}")
