"""The exclusion list: a text file that a scan writes, a person edits and a training job reads.

A list of row numbers also stores a fingerprint of the rows' order, so that it is never applied to a
shuffled or filtered copy of the data. A list for language data also stores each sample's digest, and so
holds in any order.
"""

import hashlib
import itertools
import json
import logging
import math
import operator
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._base.errors import ConfigError
from gradward._base.files import write_atomically
from gradward._base.text import printable

MAX_CLASSES = 16
_RECORDED_ROWS = 128

VERSION = 3  # A list without the contents that version 3 added is written as version 2.
HEADER = "# gradward exclusions, version 1"  # For a list without the records that version 2 added.
_MAX_BYTES = 256 << 20

_HEADER = re.compile(r"#\s*gradward exclusions, version (\d{1,9})")
_SOURCE = "# Source: "
_USAGE = "# One sample a line: a row, counted from 0, or a path. To keep a sample, delete its line."
_NOTICE = "# Leave the rest as it is. It lets a job check the rows' order, and a later scan keep your edits."
_ORDER, _LISTED, _CONTENT = "# Order: ", "# Listed: ", "# Content: "
_ROW = re.compile(r"[0-9]{1,18}")
_COMMENT = re.compile(r"(^|\s)#.*")
# Any other path is written as a JSON string, so that it is never taken for a number or a comment.
_PLAIN = re.compile(r"[^\W\d][^#\\]*(?<!\s)|\d[^#\\]*[./][^#\\]*[^\W\d]")
_NUMBER = re.compile(r"[-+]?[0-9][0-9.,;\s]*")


@dataclass(frozen=True)
class RowOrder:
    """A fingerprint of the order in which a data set's rows were scanned.

    Content digests identify unchanged samples. Labels and sizes identify transformed ones.
    """

    count: int
    digests: Mapping[int, str]  # Of a few rows' content.
    classes: Sequence[Sequence[int]]  # A few rows of each of the largest classes.
    sizes: Mapping[int, float]  # Of a few rows: a text's length, or the mean of an array.
    file: str = ""  # The SHA-256 of the file, whose rows stay the same whichever columns are read.

    def text(self) -> str:
        return json.dumps(vars(self), separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> "RowOrder":
        """Reads what `text` wrote, or raises ValueError."""
        try:
            found = json.loads(text)
            digests = {int(row): str(digest) for row, digest in found["digests"].items()}
            classes = [list(map(int, rows)) for rows in found["classes"]]
            sizes = {int(row): float(size) for row, size in found["sizes"].items()}
            order = cls(int(found["count"]), digests, classes, sizes, str(found["file"]))
        except (KeyError, TypeError, AttributeError, RecursionError, OverflowError):
            raise ValueError(text) from None
        if not all(0 <= row < order.count for row in itertools.chain(digests, sizes, *classes)):
            raise ValueError(text)
        return order

    def continues(self, earlier: "RowOrder") -> bool:
        """Whether the earlier rows are still in their places. More may follow them."""
        both = self.digests.keys() & earlier.digests.keys()
        same = sum(self.digests[row] == earlier.digests[row] for row in both)
        return self.count >= earlier.count and (same > 0.9 * len(both) or self.file == earlier.file != "")


@dataclass(frozen=True)
class Contents:
    """What the listed samples of language data hold, and how their records were read."""

    text: tuple[str, ...]  # The fields that were chosen, and those that were ignored.
    ignore: tuple[str, ...]
    digests: Mapping[int | str, str]
    copies: Mapping[str, int]  # How many samples have a digest, where several do.

    def of(self, samples: Iterable[int | str]) -> "Contents":
        digests = {sample: self.digests[sample] for sample in samples if sample in self.digests}
        copies = {digest: self.copies[digest] for digest in digests.values() if digest in self.copies}
        return Contents(self.text, self.ignore, digests, copies)

    def joined(self, other: "Contents | None") -> "Contents":
        """With those of an earlier list whose records were read in the same way."""
        if other is None or (other.text, other.ignore) != (self.text, self.ignore):
            return self
        return Contents(
            self.text, self.ignore, {**other.digests, **self.digests}, {**other.copies, **self.copies}
        )

    def agrees_with(self, other: "Contents") -> bool:
        """Whether the samples that both name have the same content, as far as that can be told."""
        differ = any(other.digests.get(sample, digest) != digest for sample, digest in self.digests.items())
        return not differ or (other.text, other.ignore) != (self.text, self.ignore)

    def stored(self) -> str:
        return json.dumps(vars(self) | {"digests": list(self.digests.items())}, separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> "Contents":
        """Reads what `stored` wrote, or raises ValueError."""
        try:
            found = json.loads(text)
            digests = {sample: bytes.fromhex(digest).hex() for sample, digest in found["digests"]}
            copies = {digest: int(count) for digest, count in found["copies"].items()}
            return cls(tuple(map(str, found["text"])), tuple(map(str, found["ignore"])), digests, copies)
        except (KeyError, TypeError, AttributeError, RecursionError, OverflowError):
            raise ValueError(text) from None


class ExclusionList(list[int | str]):
    """A list of samples to exclude, with the order that its row numbers refer to, and any contents."""

    def __init__(
        self,
        samples: Iterable[int | str] = (),
        order: RowOrder | None = None,
        contents: Contents | None = None,
    ) -> None:
        super().__init__(samples)
        self.order, self.contents = order, contents


def rows_to_digest(count: int) -> set[int]:
    """The rows whose content is recorded.

    There are so many that a shuffle moves about 16 of them to where another was. A longer set picks much the
    same.
    """
    wanted = min(max(128, 4 * math.isqrt(count)), 4096)
    return set(np.flatnonzero(np.random.default_rng(0).random(count, np.float32) * count < wanted).tolist())


def record_order(
    count: int,
    summaries: Mapping[int, tuple[str, float]],
    rows: Sequence[int],
    labels: NDArray[np.int64] | None,
) -> RowOrder:
    """`summaries` are a few rows' digests and sizes. `labels` are those of the `rows`."""
    seen = Counter(digest for digest, _ in summaries.values())
    digests = {row: digest for row, (digest, _) in summaries.items() if digest and seen[digest] == 1}
    sizes = {row: summaries[row][1] for row in list(summaries)[:: max(1, len(summaries) // _RECORDED_ROWS)]}
    classes = []
    if labels is not None:
        counts = np.bincount(labels[labels >= 0])
        largest = [label for label in np.argsort(-counts, kind="stable")[:MAX_CLASSES] if counts[label] > 1]
        for label in largest:
            members = np.flatnonzero(labels == label)
            spaced = np.linspace(0, len(members) - 1, min(len(members), _RECORDED_ROWS // len(largest)))
            classes.append([rows[at] for at in members[spaced.astype(int)]])
    return RowOrder(count, digests, classes, sizes)


def flat_values(value: Any) -> NDArray[np.float32] | None:
    """The numbers of an array, a tensor, a list or an image, flattened."""
    try:
        with np.errstate(over="ignore"):
            plain = value.detach().cpu().float() if hasattr(value, "detach") else value
            return np.asarray(plain, "<f4").ravel()
    except (ValueError, TypeError, OverflowError, RuntimeError):
        return None


def content_digest(value: Any) -> str:
    """Hashes a text's last line, or an array's values whatever their type and layout. Otherwise empty."""
    if isinstance(value, str):
        line = value.strip().rpartition("\n")[2].strip()
        data = unicodedata.normalize("NFC", line).encode(errors="backslashreplace")
    elif (values := flat_values(value)) is not None:
        data = np.sort(values + np.float32(0)).tobytes()
    else:
        return ""
    return hashlib.blake2b(data, digest_size=6).hexdigest()


def content_size(value: Any) -> float:
    if isinstance(value, str):
        return len(value)
    if (values := flat_values(value)) is None or not len(values := values[np.isfinite(values)]):
        return 0
    return float(f"{values.mean(dtype=np.float64):.6g}")


@dataclass(frozen=True)
class ExclusionFile:
    """The content of an exclusion list's file, without the lines that gradward writes around the samples."""

    lines: list[tuple[str, int | str | None]]  # Each with its sample, unless it is only a comment.
    order: RowOrder | None
    listed: list[int | str] | None  # What scans have put on it. Any difference is a person's edit.
    contents: Contents | None = None


def write_exclusions(
    path: Path,
    lines: Iterable[str],
    source: str,
    listed: Sequence[int | str],
    order: RowOrder | None,
    contents: Contents | None = None,
) -> None:
    head = [
        f"# gradward exclusions, version {VERSION if contents else 2}",
        _SOURCE + printable(source),
        _USAGE,
    ]
    records = [
        _NOTICE,
        *([_ORDER + order.text()] if order else []),
        *([_CONTENT + contents.stored()] if contents else []),
        _LISTED + json.dumps(listed, separators=(",", ":")),
    ]
    write_atomically(path, "".join(f"{line}\n" for line in (*head, *lines, *records)).encode())


def read_exclusions(path: str | os.PathLike[str]) -> ExclusionList:
    """The samples on the list. A list that was typed from scratch needs no header."""
    stored = parse_exclusions(Path(path))
    if not Path(path).stat().st_size:
        logging.getLogger("gradward").warning("gradward: The exclusion list %s is empty.", printable(path))
    samples = dict.fromkeys(sample for _, sample in stored.lines if sample is not None)
    return ExclusionList(samples, stored.order, stored.contents)


def parse_exclusions(path: Path) -> ExclusionFile:
    lines, order, listed, contents = [], None, None, None
    for number, line in enumerate(map(str.strip, _read_text(path).split("\n")), 1):
        if (header := _HEADER.match(line)) and not 0 < int(header[1]) <= VERSION:
            raise ConfigError(
                f"{printable(path)} is an exclusion list of version {header[1]}, and this gradward reads "
                f"versions up to {VERSION}. Upgrade gradward."
            )
        try:
            if line.startswith(_ORDER + "{"):
                order = _merge_orders(order, RowOrder.parse(line.removeprefix(_ORDER)), path)
            elif line.startswith(_CONTENT + "{"):
                contents = Contents.parse(line.removeprefix(_CONTENT)).joined(contents)
            elif line.startswith(_LISTED + "["):
                recorded = json.loads(line.removeprefix(_LISTED))
                listed = [each for each in recorded if isinstance(each, int | str)]
            elif not (header or line in ("", _USAGE, _NOTICE) or line.startswith(_SOURCE)):
                lines.append((line, _parse_sample(line)))
        except (ValueError, RecursionError):
            fix = (
                "is damaged. Scan again, or delete the line."
                if line.startswith("#")
                else "is not a sample. Write one on each line: a row as plain digits, or a path, in double "
                "quotes if it is unusual."
            )
            raise ConfigError(f"{printable(path)}, line {number}: {printable(line[:80])} {fix}") from None
    return ExclusionFile(lines, order, listed, contents)


def _merge_orders(first: RowOrder | None, second: RowOrder, path: Path) -> RowOrder:
    if first is None or (first.count, first.digests) == (second.count, second.digests):
        return second
    if not second.continues(first):
        raise ConfigError(
            f"{printable(path)} joins lists of rows that were made for different data. Use one."
        )
    return second


def sample_line(sample: int | str) -> str:
    if not isinstance(sample, str):
        return str(operator.index(sample))
    if not sample.isprintable():
        return json.dumps(sample)
    return sample if _PLAIN.fullmatch(sample) else json.dumps(sample, ensure_ascii=False)


def _parse_sample(line: str) -> int | str | None:
    if line.startswith('"'):
        name, end = json.JSONDecoder().raw_decode(line)
        if _COMMENT.sub("", line[end:]).strip():
            raise ValueError(line)
        return str(name)
    line = _COMMENT.sub("", line).strip()
    if _ROW.fullmatch(line):
        return int(line)
    if _NUMBER.fullmatch(line) or line.startswith(("{", "[")):
        raise ValueError(line)
    return line.replace("\\", "/") or None


def _read_text(path: Path) -> str:
    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise ConfigError(f"There is no exclusion list {printable(path)}. Give the path of a file.")
        if path.stat().st_size > _MAX_BYTES:
            raise ConfigError(
                f"{printable(path)} is over {_MAX_BYTES >> 20} MiB, too large for an exclusion list."
            )
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read the exclusion list {printable(path)}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{printable(path)} is not UTF-8 text. Save it as UTF-8.") from None
