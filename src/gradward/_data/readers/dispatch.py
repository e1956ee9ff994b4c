"""Reads a path: a file by its format, and a folder as images or by the data files in it."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gradward._base.errors import ArtefactError, ConfigError, explaining_os_errors
from gradward._base.text import listed, printable
from gradward._data.image_folder import EXTENSIONS, Listing, is_hidden, list_image_folder, walk
from gradward._data.images import decode_image
from gradward._data.readers.annotations import Annotations, read_annotations
from gradward._data.readers.array_files import IDX_NAME, idx_dimensions, read_idx, read_npy, read_npz
from gradward._data.readers.delimited import read_delimited
from gradward._data.readers.files import HELD_OUT, open_data, suffix_of
from gradward._data.readers.language.listing import passed_over
from gradward._data.readers.record_files import read_json_lines, read_parquet, read_parquet_shards
from gradward._data.readers.source import NO_LABEL, Item, ReadOptions, Source

_Reader = Callable[[Path, ReadOptions], Source]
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
_FORMATS = "a folder of images, shards or texts, .npz, .npy, IDX, CSV, JSON, Parquet, Arrow or WebDataset"
_SHARD = re.compile(r"\d+|[0-9a-f-]{16,}")

_SPLIT = re.compile(
    r"(?:.*[-_ ])?(train|test|val|dev|eval)(?:ing|id|idation|uation)?"
    r"(?:[-_ ]?(?:set|data|images|split|\d+))?",
    re.IGNORECASE,
)
_OF_A_RUN = re.compile(
    r"(?<![a-z])(logs?|config|args|params|results?|metrics|history|stats|state|predictions)(?![a-z])",
    re.IGNORECASE,
)
_MAX_LOGOS = 7
_MAX_IMAGE_BYTES = 1 << 30


def read_path(path: Path, options: ReadOptions) -> Source:
    """Opens a file or a folder with the reader for its format."""
    with explaining_os_errors(f"Cannot read {printable(path)}"):
        if path.is_dir():
            return _read_folder(path, options)
        if not path.is_file():  # Opening a pipe would wait for ever.
            what = "is not a regular file" if path.exists() else "does not exist"
            raise ConfigError(f"{printable(path)} {what}. Give {_FORMATS}.")
    return _reader_for(path)(path, options)


def _reader_for(path: Path) -> _Reader:
    if suffix_of(path) in _BY_SUFFIX:
        return _BY_SUFFIX[suffix_of(path)]
    if idx_dimensions(path):
        return read_idx
    with open_data(path) as file:
        if file.read(4) == b"PAR1":
            return read_parquet
    if suffix_of(path) in _OFTEN_NO_DATA:
        return _OFTEN_NO_DATA[suffix_of(path)]
    raise ConfigError(f"{printable(path)} is not in a format that a scan reads. Give {_FORMATS}.")


def _read_folder(root: Path, options: ReadOptions) -> Source:
    listing = list_image_folder(root)
    files = [each for each in sorted(root.iterdir()) if not is_hidden(each.name) and each.is_file()]
    arrays = [each for each in files if IDX_NAME.search(each.name) and idx_dimensions(each) > 1]
    tables = [each for each in files if suffix_of(each) in _BY_SUFFIX]
    # A logo beside a table does not make a folder of images.
    is_decoration = len(listing.paths) <= _MAX_LOGOS and len({*(listing.labels or ())}) < 2
    is_decoration &= any("metadata" not in each.name for each in tables)
    if listing.paths and not (arrays or is_decoration):
        annotations = None if options.label == NO_LABEL else read_annotations(root, listing.paths, options)
        if options.text or (options.label not in (None, NO_LABEL) and not annotations):
            raise ConfigError("A folder of images has no columns. Leave out --label and --text.")
        source = _read_images(root, listing, options, annotations)
        rest = _passed_over(root, [*tables, *(annotations.files if annotations else ())], EXTENSIONS)
        tables = [each for each in tables if not (annotations and each in annotations.files)]
        return dataclasses.replace(source, warnings=[*source.warnings, *_not_scanned(root, tables), *rest])
    # Torchvision keeps each IDX file both packed and unpacked.
    found = [each for each in arrays if each.with_name(f"{each.name}.gz") not in arrays]
    found = found or tables
    wanted = [each for each in found if "train" in each.name.lower()] or found
    if not wanted:
        raise ConfigError(f"{printable(root)} holds nothing to scan. Give {_FORMATS}.")
    if len(wanted) == 1:
        source = _reader_for(wanted[0])(wanted[0], options)
    elif len({_SHARD.sub("", each.name) for each in wanted}) == 1 and _reader_for(wanted[0]) is read_parquet:
        source = read_parquet_shards(wanted, options)
    else:
        raise ConfigError(f"{printable(root)} holds several data sets. Give one of: {_names(wanted)}.")
    if not arrays:
        found = [*found, *(each for each in _data_files(root) if each not in found)]
    others = [each for each in found if each not in wanted]
    skipped = _not_scanned(
        root, [each for each in others if not HELD_OUT.search(str(each.relative_to(root)))]
    )
    notes = [f"Read from {_names(wanted)}.", *source.notes]
    warnings = [*source.warnings, *_not_scanned(root, others)]
    warnings += _passed_over(root, [*found, *(each for each in files if IDX_NAME.search(each.name))], ())
    return dataclasses.replace(source, notes=notes, warnings=warnings, skipped="".join(skipped))


def _data_files(root: Path) -> list[Path]:
    """At any depth. A type that often holds something else counts only if it is named for training."""
    paths = sorted(
        root / name for name, what in walk(str(root)) if what == "file" and not _OF_A_RUN.search(name)
    )
    return [
        each
        for each in paths
        if suffix_of(each) in _BY_SUFFIX
        or (suffix_of(each) in _OFTEN_NO_DATA and re.match(r"train(?![a-z])", each.name, re.IGNORECASE))
    ]


def _passed_over(root: Path, known: Sequence[Path], endings: tuple[str, ...]) -> list[str]:
    """Names the files that are not `known`, and have none of the `endings`."""
    names = (name for name, what in walk(str(root)) if what == "file" and not name.lower().endswith(endings))
    taken = {*known}
    return passed_over(sorted(name for name in names if root / name not in taken))


def _not_scanned(root: Path, paths: list[Path]) -> list[str]:
    names = [each.relative_to(root).as_posix() for each in paths]
    return [f"Not scanned: {printable(listed(names, 6))}."] if names else []


def _names(paths: list[Path]) -> str:
    return printable(", ".join(each.name for each in paths[:6])) + (" and more" if len(paths) > 6 else "")


def _read_images(
    root: Path, listing: Listing, options: ReadOptions, annotations: Annotations | None
) -> Source:
    trails = [folder.split("/") for folder in {path.rpartition("/")[0] for path in listing.paths} - {""}]
    depth = 0
    while _above_the_classes([trail[depth:] for trail in trails if len(trail) > depth]):
        depth += 1

    def items() -> Iterator[Item]:
        for path in listing.paths:
            folders = path.split("/")[:-1]
            label = folders[depth] if len(folders) > depth and options.label != NO_LABEL else None
            label = annotations.labels.get(path) if annotations else label
            try:
                data = _read_image_file(root / path)
                image = decode_image(data, max_pixels=options.max_pixels, draft=options.side)
                item = Item(path, image, label)
            except ArtefactError as error:
                item = Item(path, label=label, problem=str(error))
            yield item
        for path, cause in listing.problems:
            yield Item(path, problem=cause)

    above = sorted({"/".join(trail[:depth]) for trail in trails})
    notes = [f"Labels: the folders inside {', '.join(above[:6])}."] if depth else []
    count = len(listing.paths) + len(listing.problems)
    if annotations:
        named = [f"Labels: {annotations.source} in {_names(annotations.files)}."]
        warnings = [each for each in listing.warnings if each.startswith("Left out")]
        return Source("images", count, items(), named, warnings, named_columns=True)
    return Source("images", count, items(), notes, listing.warnings)


def _above_the_classes(trails: Sequence[Sequence[str]]) -> bool:
    """Whether the outermost of these folders are splits, or the one folder that an archive unpacks to."""
    names, deeper = {trail[0] for trail in trails}, any(len(trail) > 1 for trail in trails)
    splits = [found[1].lower() for name in names if (found := _SPLIT.fullmatch(name))]
    if len(names) == 1:
        return deeper or bool(splits)
    # "freight_train" and "night_train" are classes, and "extra" may stand beside "train" and "test".
    return len(set(splits)) > 1 and (len(splits) == len(names) or (deeper and 2 * len(splits) >= len(names)))


def _read_image_file(path: Path) -> bytes:
    with explaining_os_errors("It cannot be read", kind=ArtefactError):
        if path.stat().st_size > _MAX_IMAGE_BYTES:
            raise ArtefactError(f"The file is over {_MAX_IMAGE_BYTES >> 30} GiB.")
        return path.read_bytes()
