"""The exclusion list: a text file that a scan writes, a person edits and a job reads."""

import json
import logging
import operator
import os
import re
from collections.abc import Iterable
from pathlib import Path

from gradward._errors import ConfigError
from gradward._files import write_atomically
from gradward._text import printable

VERSION = 1
HEADER = f"# gradward exclusions, version {VERSION}"
LARGEST = 256 << 20

_HEADER = re.compile(r"#\s*gradward exclusions, version (\d{1,9})")
_ROW = re.compile(r"[0-9]{1,18}")
_COMMENT = re.compile(r"(^|\s)#.*")
# Any other path is written as a JSON string, so that it is never taken for a number or a comment.
_PLAIN = re.compile(r"[^\W\d][^#\\]*(?<!\s)|\d[^#\\]*[./][^#\\]*[^\W\d]")
_NUMBER = re.compile(r"[-+]?[0-9][0-9.,;\s]*")


def write_exclusions(path: str | os.PathLike[str], samples: Iterable[int | str], source: str) -> None:
    """Write each sample once, in the order given: a row index, or a POSIX path relative to `source`."""
    lines = [
        HEADER,
        f"# Source: {printable(source)}",
        "# One sample a line: a row, counted from 0, or a path. To keep a sample, delete its line.",
        *dict.fromkeys(map(sample_line, samples)),
    ]
    write_atomically(Path(path), "".join(f"{line}\n" for line in lines).encode())


def read_exclusions(path: str | os.PathLike[str]) -> list[int | str]:
    """The samples on the list. A list that was typed from scratch needs no header."""
    samples: list[int | str] = []
    if not (text := _text(Path(path))):
        logging.getLogger("gradward").warning("gradward: The exclusion list %s is empty.", printable(path))
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip()
        if (header := _HEADER.match(line)) and int(header[1]) != VERSION:
            raise ConfigError(
                f"{printable(path)} is an exclusion list of version {header[1]}, and this gradward reads "
                f"version {VERSION}. Upgrade gradward."
            )
        try:
            if (sample := _sample(line)) is not None:
                samples.append(sample)
        except ValueError:
            raise ConfigError(
                f"{printable(path)}, line {number}: {printable(line[:80])} is not a sample. Write one on "
                "each line: a row as plain digits, or a path, in double quotes if it is unusual."
            ) from None
    return list(dict.fromkeys(samples))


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
