"""The exclusion list: a text file that a scan writes, a person edits and a job reads."""

import json
import logging
import operator
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gradward._base.errors import ConfigError
from gradward._base.files import write_atomically
from gradward._base.text import printable
from gradward._data.intake.order import Order, Rows

VERSION = 2
HEADER = "# gradward exclusions, version 1"  # For a list without the records that version 2 added.
LARGEST = 256 << 20

_HEADER = re.compile(r"#\s*gradward exclusions, version (\d{1,9})")
_SOURCE = "# Source: "
_HOW = "# One sample a line: a row, counted from 0, or a path. To keep a sample, delete its line."
_RECORDS = "# Leave the rest as it is. It lets a job check the rows' order, and a later scan keep your edits."
_ORDER, _LISTED = "# Order: ", "# Listed: "
_ROW = re.compile(r"[0-9]{1,18}")
_COMMENT = re.compile(r"(^|\s)#.*")
# Any other path is written as a JSON string, so that it is never taken for a number or a comment.
_PLAIN = re.compile(r"[^\W\d][^#\\]*(?<!\s)|\d[^#\\]*[./][^#\\]*[^\W\d]")
_NUMBER = re.compile(r"[-+]?[0-9][0-9.,;\s]*")


@dataclass(frozen=True)
class Stored:
    """A list as it is in its file, less the lines that gradward writes around the samples."""

    lines: list[tuple[str, int | str | None]]  # Each with its sample, unless it is only a comment.
    order: Order | None
    listed: list[int | str] | None  # What scans have put on it. Any difference is a person's edit.


def write_exclusions(
    path: Path, lines: Iterable[str], source: str, listed: Sequence[int | str], order: Order | None
) -> None:
    head = [f"# gradward exclusions, version {VERSION}", _SOURCE + printable(source), _HOW]
    records = [
        _RECORDS,
        *([_ORDER + order.text()] if order else []),
        _LISTED + json.dumps(listed, separators=(",", ":")),
    ]
    write_atomically(path, "".join(f"{line}\n" for line in (*head, *lines, *records)).encode())


def read_exclusions(path: str | os.PathLike[str]) -> Rows:
    """The samples on the list. A list that was typed from scratch needs no header."""
    stored = read_stored(Path(path))
    if not Path(path).stat().st_size:
        logging.getLogger("gradward").warning("gradward: The exclusion list %s is empty.", printable(path))
    return Rows(dict.fromkeys(sample for _, sample in stored.lines if sample is not None), stored.order)


def read_stored(path: Path) -> Stored:
    lines, order, listed = [], None, None
    for number, line in enumerate(map(str.strip, _text(path).split("\n")), 1):
        if (header := _HEADER.match(line)) and not 0 < int(header[1]) <= VERSION:
            raise ConfigError(
                f"{printable(path)} is an exclusion list of version {header[1]}, and this gradward reads "
                f"versions up to {VERSION}. Upgrade gradward."
            )
        try:
            if line.startswith(_ORDER + "{"):
                order = _joined(order, Order.parse(line.removeprefix(_ORDER)), path)
            elif line.startswith(_LISTED + "["):
                listed = [
                    each for each in json.loads(line.removeprefix(_LISTED)) if isinstance(each, int | str)
                ]
            elif not (header or line in ("", _HOW, _RECORDS) or line.startswith(_SOURCE)):
                lines.append((line, _sample(line)))
        except (ValueError, RecursionError):
            fix = (
                "is damaged. Scan again, or delete the line."
                if line.startswith("#")
                else "is not a sample. Write one on each line: a row as plain digits, or a path, in double "
                "quotes if it is unusual."
            )
            raise ConfigError(f"{printable(path)}, line {number}: {printable(line[:80])} {fix}") from None
    return Stored(lines, order, listed)


def _joined(first: Order | None, second: Order, path: Path) -> Order:
    if (
        first
        and (first.count, first.digests) != (second.count, second.digests)
        and not second.continues(first)
    ):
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


def _sample(line: str) -> int | str | None:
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


def _text(path: Path) -> str:
    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise ConfigError(f"There is no exclusion list {printable(path)}. Give the path of a file.")
        if path.stat().st_size > LARGEST:
            raise ConfigError(
                f"{printable(path)} is over {LARGEST >> 20} MiB, too large for an exclusion list."
            )
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read the exclusion list {printable(path)}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{printable(path)} is not UTF-8 text. Save it as UTF-8.") from None
