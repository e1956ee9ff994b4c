"""Copies a file or a folder of shards without some of its records, and changes nothing else."""

import codecs
import contextlib
import io
import itertools
import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from gradward._base.errors import ConfigError, explaining_os_errors
from gradward._base.text import printable
from gradward._data.image_folder import is_hidden, walk
from gradward._data.intake.json_cuts import without_records
from gradward._data.readers.delimited import delimited_table
from gradward._data.readers.files import compression_of, open_data
from gradward._data.readers.language.listing import HUGGING_FACE_CACHE, list_shards
from gradward._data.readers.language.shards import (
    BLANK,
    Piece,
    arrow_batches,
    is_json_lines,
    member_key,
    read_piece,
)
from gradward._data.readers.language.tar_members import tar_members
from gradward._data.readers.record_files import import_pyarrow, open_parquet
from gradward._data.readers.source import ReadOptions

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
    b"": "utf-8",
}
_HEAD = 1 << 20


def shards_to_copy(source: Path, out: Path) -> list[Piece]:
    """The shards that a scan reads, in its order. Refuses a copy that cannot be made."""
    if os.path.lexists(out) or out.resolve().is_relative_to(source.resolve()):
        raise ConfigError(f"{printable(out)} exists, or is inside the data. Give a new path elsewhere.")
    if not (shards := list_shards(source, "")):
        raise ConfigError(f"{printable(source)} is no file of records, and no folder of shards or texts.")
    if any(kind == "tokens" for *_, kind in shards.files):
        raise ConfigError(
            "Token files cannot be filtered. Apply the exclusions to the text, and tokenise it again."
        )
    return [Piece(str(path), name, kind, 0) for path, name, kind in shards.files]


def copy_shards(source: Path, out: Path, dropped: Mapping[Piece, set[int]]) -> None:
    """`dropped` has the rows that shards lose. Other files are copied byte for byte. `out` appears whole."""
    with explaining_os_errors(f"Cannot write {printable(out)}"):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".gradward-", dir=out.parent) as temporary:
            (staged := Path(temporary, "copy")).mkdir()
            if source.is_dir():
                _copy_folder(source, staged, {Path(piece.path) for piece in dropped} | _stale_caches(dropped))
            elif not dropped:
                shutil.copyfile(source, staged / source.name)
            for piece, rows in dropped.items():
                if piece.format != "document":
                    _WRITERS[piece.format](piece, staged / piece.name, rows)
            (staged if source.is_dir() else staged / source.name).rename(out)


def _stale_caches(changed: Iterable[Piece]) -> set[Path]:
    """What Hugging Face's `map` left beside the shards. It would give those rows again, with the excluded."""
    folders = {Path(piece.path).parent for piece in changed if piece.format == "arrow"}
    return {
        path for folder in folders for path in folder.iterdir() if HUGGING_FACE_CACHE.fullmatch(path.name)
    }


def _copy_folder(source: Path, out: Path, omitted: set[Path]) -> None:
    """Links are followed where a scan follows them."""
    folders = {"", *(name for name, what in walk(str(source)) if what == "folder" and not is_hidden(name))}
    for folder in folders:
        (out / folder).mkdir(parents=True, exist_ok=True)
        for path in (source / folder).iterdir():
            name = path.relative_to(source)
            if path in omitted or name.as_posix() in folders:
                continue
            if path.is_dir() and not path.is_symlink():
                shutil.copytree(path, out / name, symlinks=True)
            else:
                shutil.copy(path, out / name, follow_symlinks=path.is_file())


def _created(path: Path, like: Piece) -> IO[bytes]:
    """Compressed as the shard is."""
    file: IO[bytes] = (compression_of(Path(like.path)) or io).open(path, "wb")
    return file


@contextlib.contextmanager
def _as_text(piece: Piece, out: Path) -> Iterator[tuple[IO[str], IO[str]]]:
    """The shard and its copy. Text that passes from one to the other keeps its bytes."""
    with open_data(Path(piece.path)) as source, _created(out, piece) as copy:
        head = source.read(_HEAD)
        mark, encoding = next(each for each in _MARKS.items() if head.startswith(each[0]))
        source.seek(copy.write(mark))
        errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
        # Lines end where the format's reader ends them.
        newline = "\n" if encoding == "utf-8" and piece.format != "table" and b"\n" in head else ""
        with io.TextIOWrapper(copy, encoding, errors, "") as written:
            yield io.TextIOWrapper(source, encoding, errors, newline), written


def _without_lines(piece: Piece, out: Path, spans: Mapping[int, int]) -> None:
    """`spans` has the first line of each record that goes, and the line after its last."""
    with _as_text(piece, out) as (source, copy):
        resume = 0
        for at, line in enumerate(source, 1):
            if at >= (resume := spans.get(at, resume)):
                copy.write(line)


def _lines(piece: Piece, out: Path, rows: set[int]) -> None:
    lines = (line for line, record in read_piece(piece) if record is not BLANK)
    _without_lines(piece, out, {line: line + 1 for at, line in enumerate(lines) if at in rows})


def _json(piece: Piece, out: Path, rows: set[int]) -> None:
    if is_json_lines(Path(piece.path)):
        _lines(piece, out, rows)
        return
    with _as_text(piece, out) as (source, copy):
        copy.writelines(without_records(source.read(), rows))


def _table(piece: Piece, out: Path, rows: set[int]) -> None:
    table, spans = delimited_table(Path(piece.path), ReadOptions(None, (), 1, None)), {}
    for at, (row, following) in enumerate(itertools.pairwise(itertools.chain(table.rows(), [None]))):
        if at in rows and row and row.line:
            end = row.line + 1 + sum(cell.count("\n") for cell in row.cells)
            spans[row.line] = ((following and following.line) or sys.maxsize) if row.problem else end
    _without_lines(piece, out, spans)


def _write_batches(batches: Iterator[Any], writer: Any, rows: set[int]) -> None:
    numbers, pyarrow = itertools.count(), import_pyarrow()
    with writer:
        for batch in batches:
            mask = [row not in rows for row in itertools.islice(numbers, len(batch))]
            writer.write_batch(batch.filter(pyarrow.array(mask, "bool")))


def _parquet(piece: Piece, out: Path, rows: set[int]) -> None:
    file = open_parquet(Path(piece.path))
    _write_batches(
        file.iter_batches(8192), import_pyarrow().parquet.ParquetWriter(out, file.schema_arrow), rows
    )


def _arrow(piece: Piece, out: Path, rows: set[int]) -> None:
    path, ipc = Path(piece.path), import_pyarrow().ipc
    with path.open("rb") as file:
        create = ipc.new_file if file.read(6) == b"ARROW1" else ipc.new_stream
    _write_batches(arrow_batches(path), create(str(out), next(arrow_batches(path)).schema), rows)


def _tar(piece: Piece, out: Path, rows: set[int]) -> None:
    key, row = None, -1
    with (
        open_data(Path(piece.path)) as packed,
        _created(out, piece) as file,
        tarfile.open(fileobj=file, mode="w|") as copy,
    ):
        for member, content in tar_members(packed):
            if (own := member_key(member)) and own != key:
                key, row = own, row + 1
            if not own or row not in rows:
                copy.addfile(member, content)


_WRITERS = {
    "json": _json,
    "lines": _lines,
    "table": _table,
    "parquet": _parquet,
    "arrow": _arrow,
    "tar": _tar,
}
