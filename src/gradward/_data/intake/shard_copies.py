"""Copies a file or a folder of shards without some of its records, each shard in its own format."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import os
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, cast

from gradward._base.errors import ConfigError, explaining_os_errors
from gradward._base.text import printable
from gradward._data.image_folder import walk
from gradward._data.readers.files import import_zstd, open_data, suffix_of
from gradward._data.readers.language.listing import list_shards
from gradward._data.readers.language.shards import (
    BLANK,
    Piece,
    arrow_batches,
    is_json_lines,
    member_key,
    read_piece,
    text_lines,
)
from gradward._data.readers.record_files import import_pyarrow, open_parquet

Keep = Callable[[Any], bool]


def copy_shards(source: Path, out: Path, keep: Keep, check: Callable[[], None]) -> None:
    """`out` appears only once `check` has passed. Files that a scan skips are copied whole."""
    if os.path.lexists(out) or out.resolve().is_relative_to(source.resolve()):
        raise ConfigError(f"{printable(out)} exists, or is inside the data. Give a new path elsewhere.")
    if not (shards := list_shards(source, "")):
        raise ConfigError(f"{printable(source)} is no file of records, and no folder of shards or texts.")
    if any(kind == "tokens" for *_, kind in shards.files):
        raise ConfigError(
            "Token files cannot be filtered. Apply the exclusions to the text, and tokenise it again."
        )
    with explaining_os_errors(f"Cannot write {printable(out)}"):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".gradward-", dir=out.parent) as temporary:
            (staged := Path(temporary, "copy")).mkdir()
            for path, name, kind in shards.files:
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                _WRITERS[kind](Piece(str(path), name, kind, 0), staged / name, keep)
            check()
            if source.is_dir():
                for name in {name for name, what in walk(str(source)) if what == "file"} - {
                    each[1] for each in shards.files
                }:
                    (staged / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source / name, staged / name)
            (staged if source.is_dir() else staged / source.name).rename(out)


@contextlib.contextmanager
def _created(path: Path) -> Iterator[IO[bytes]]:
    """Compressed as its name says."""
    ending = path.suffix.lower()
    opener: Any = (
        gzip.open
        if ending in (".gz", ".tgz")
        else import_zstd().open
        if ending in (".zst", ".zstd")
        else open
    )
    with opener(path, "wb") as file:
        yield cast(IO[bytes], file)


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


def _lines(piece: Piece, out: Path, keep: Keep) -> None:
    with _created(out) as file:
        for line, (_, record) in zip(text_lines(Path(piece.path), piece), read_piece(piece), strict=True):
            if record is not BLANK and keep(record) and line:
                file.write(_encoded(line.removesuffix("\n") + "\n"))


def _json(piece: Piece, out: Path, keep: Keep) -> None:
    if is_json_lines(Path(piece.path)):
        _lines(piece, out, keep)
        return
    with _created(out) as file:
        file.write(b"[")
        for at, record in enumerate(record for _, record in read_piece(piece) if keep(record)):
            file.write(_encoded(f"{',' * bool(at)}\n  {json.dumps(record, ensure_ascii=False)}"))
        file.write(b"\n]\n")


def _table(piece: Piece, out: Path, keep: Keep) -> None:
    with _created(out) as file, io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="") as text:
        writer = csv.writer(text, delimiter="," if suffix_of(out) == ".csv" else "\t")
        for at, record in enumerate(record for _, record in read_piece(piece) if keep(record)):
            rows = [record.keys(), record.values()] if not at and "0" not in record else [record.values()]
            if len(record) == 1 and suffix_of(out) == ".txt":
                text.writelines(f"{line}\n" for row in rows for line in row)
            else:
                writer.writerows(rows)


def _write_batches(batches: Iterator[Any], piece: Piece, writer: Any, keep: Keep) -> None:
    records, pyarrow = read_piece(piece), import_pyarrow()
    with writer:
        for batch in batches:
            mask = [keep(record) for _, record in itertools.islice(records, len(batch))]
            writer.write_batch(batch.filter(pyarrow.array(mask, "bool")))


def _parquet(piece: Piece, out: Path, keep: Keep) -> None:
    file = open_parquet(Path(piece.path))
    _write_batches(
        file.iter_batches(8192), piece, import_pyarrow().parquet.ParquetWriter(out, file.schema_arrow), keep
    )


def _arrow(piece: Piece, out: Path, keep: Keep) -> None:
    path, ipc = Path(piece.path), import_pyarrow().ipc
    with path.open("rb") as file:
        create = ipc.new_file if file.read(6) == b"ARROW1" else ipc.new_stream
    if (first := next(arrow_batches(path), None)) is None:
        shutil.copyfile(path, out)
    else:
        _write_batches(arrow_batches(path), piece, create(str(out), first.schema), keep)


def _tar(piece: Piece, out: Path, keep: Keep) -> None:
    records, key, stays = read_piece(piece), None, False
    with (
        open_data(Path(piece.path)) as packed,
        tarfile.open(fileobj=packed, mode="r|") as source,
        _created(out) as file,
        tarfile.open(fileobj=file, mode="w|") as copy,
    ):
        for member in source:
            if own := member_key(member):
                if own != key:
                    key, stays = own, keep(next(records)[1])
                if stays:
                    copy.addfile(member, source.extractfile(member))


def _document(piece: Piece, out: Path, keep: Keep) -> None:
    if keep(next(read_piece(piece))[1]):
        shutil.copyfile(piece.path, out)


_WRITERS = {"json": _json, "lines": _lines, "table": _table, "parquet": _parquet, "arrow": _arrow}
_WRITERS |= {"tar": _tar, "document": _document}
