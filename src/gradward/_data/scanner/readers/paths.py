"""Chooses the reader for a path."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path

from gradward._base.errors import ConfigError
from gradward._base.text import printable
from gradward._data.intake.folders import class_folders, hidden
from gradward._data.scanner.readers import idx
from gradward._data.scanner.readers.delimited import read_delimited
from gradward._data.scanner.readers.folder import read_folder
from gradward._data.scanner.readers.json_lines import read_json_lines
from gradward._data.scanner.readers.npz import read_npy, read_npz
from gradward._data.scanner.readers.opening import opened, suffix_of
from gradward._data.scanner.readers.parquet import read_parquet, read_shards
from gradward._data.scanner.source import NO_LABEL, Source, Wishes

_Reader = Callable[[Path, Wishes], Source]
_BY_SUFFIX: dict[str, _Reader] = {
    ".npz": read_npz,
    ".npy": read_npy,
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), read_delimited),
    **dict.fromkeys((".jsonl", ".ndjson"), read_json_lines),
}
_OFTEN_NO_DATA: dict[str, _Reader] = {
    **dict.fromkeys((".txt", ".data", ".dat"), read_delimited),
    ".json": read_json_lines,
}
_FORMATS = "a folder of images, .npz, .npy, IDX, CSV, Parquet or JSON Lines"
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|dev|eval|t10k|holdout)", re.IGNORECASE)
_SHARD = re.compile(r"\d+|[0-9a-f-]{16,}")


def read_path(path: Path, wishes: Wishes) -> Source:
    try:
        if path.is_dir():
            return _folder(path, wishes)
        if not path.is_file():  # Opening a pipe would wait for ever.
            what = "is not a regular file" if path.exists() else "does not exist"
            raise ConfigError(f"{printable(path)} {what}. Give {_FORMATS}.")
    except OSError as error:
        raise ConfigError(f"Cannot read {printable(path)}: {error.strerror}.") from None
    return _reader(path)(path, wishes)


def _reader(path: Path) -> _Reader:
    if suffix_of(path) in _BY_SUFFIX:
        return _BY_SUFFIX[suffix_of(path)]
    if idx.dimensions(path):
        return idx.read_idx
    with opened(path) as file:
        if file.read(4) == b"PAR1":
            return read_parquet
    if suffix_of(path) in _OFTEN_NO_DATA:
        return _OFTEN_NO_DATA[suffix_of(path)]
    raise ConfigError(f"{printable(path)} is not in a format that a scan reads. Give {_FORMATS}.")


def _folder(root: Path, wishes: Wishes) -> Source:
    listing = class_folders(root)
    files = [each for each in sorted(root.iterdir()) if not hidden(each.name) and each.is_file()]
    arrays = [each for each in files if idx.NAME.search(each.name) and idx.dimensions(each) > 1]
    tables = [each for each in files if suffix_of(each) in _BY_SUFFIX]
    if listing.paths and not arrays:
        if wishes.text or wishes.label not in (None, NO_LABEL):
            raise ConfigError("A folder of images has no columns. Leave out --label and --text.")
        source = read_folder(root, listing, wishes)
        return dataclasses.replace(source, warnings=[*source.warnings, *_not_scanned(tables)])
    # Torchvision keeps each IDX file both packed and unpacked.
    found = [each for each in arrays if each.with_name(f"{each.name}.gz") not in arrays]
    found = found or tables
    wanted = [each for each in found if "train" in each.name.lower()] or found
    if not wanted:
        raise ConfigError(f"{printable(root)} holds nothing to scan. Give {_FORMATS}.")
    if len(wanted) == 1:
        source = _reader(wanted[0])(wanted[0], wishes)
    elif len({_SHARD.sub("", each.name) for each in wanted}) == 1 and _reader(wanted[0]) is read_parquet:
        source = read_shards(wanted, wishes)
    else:
        raise ConfigError(f"{printable(root)} holds several data sets. Give one of: {_names(wanted)}.")
    others = [each for each in found if each not in wanted]
    skipped = _not_scanned([each for each in others if not _HELD_OUT.search(each.name)])
    chosen = [f"Read from {_names(wanted)}.", *source.chosen]
    warnings = [*source.warnings, *_not_scanned(others)]
    return dataclasses.replace(source, chosen=chosen, warnings=warnings, skipped="".join(skipped))


def _not_scanned(paths: list[Path]) -> list[str]:
    return [f"Not scanned: {_names(paths)}."] if paths else []


def _names(paths: list[Path]) -> str:
    return printable(", ".join(each.name for each in paths[:6])) + (" and more" if len(paths) > 6 else "")
