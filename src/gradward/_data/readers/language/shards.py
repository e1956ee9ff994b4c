"""Reads the records in a stretch of a shard, so that several processes can share one file."""

import io
import json
import math
import re
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.text import printable
from gradward._data.image_folder import EXTENSIONS
from gradward._data.readers.delimited import delimited_table
from gradward._data.readers.files import (
    MAX_LINE,
    check_unpacked,
    detect_encoding,
    is_compressed,
    open_data,
    suffix_of,
    unreadable,
)
from gradward._data.readers.language.records import Fields, to_sample
from gradward._data.readers.language.tar_members import tar_members
from gradward._data.readers.language.token_files import decode_documents, token_count
from gradward._data.readers.record_files import column_values, import_pyarrow, json_problem, open_parquet
from gradward._data.readers.source import ReadOptions

FORMATS = dict.fromkeys((".jsonl", ".ndjson", ".json"), "json") | dict.fromkeys(
    (".parquet", ".pq"), "parquet"
)
FORMATS |= dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow") | dict.fromkeys((".tar", ".tgz"), "tar")
FORMATS |= dict.fromkeys((".csv", ".tsv"), "table") | dict.fromkeys((".bin", ".npy"), "tokens")

_BLOCK = 1 << 20
_MAX_VALUE = 256 << 20
_MAX_STRETCHES = 8  # Of a compressed file, since each reader has to unpack all that comes before its own.
_decode = json.JSONDecoder().raw_decode
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_TOO_LONG = f"It is over {MAX_LINE >> 20} MiB long."


class Unreadable(NamedTuple):
    """In place of a record."""

    cause: str


BLANK = Unreadable("")  # An empty line, which is counted as a line and not as a record.


@dataclass(frozen=True)
class Piece:
    """A stretch of a shard. `start` and `end` count bytes, row groups or tokens, as suits its `format`."""

    path: str
    name: str  # For the user.
    format: str
    size: int  # About how many bytes of text it has.
    start: int = 0
    end: int | None = None
    tokenizer: str = ""


# Each record comes with its line, counted from the piece's first, or else 0.
Records = Iterator[tuple[int, Any]]


def split_shard(path: Path, name: str, kind: str, most: int, tokenizer: str) -> list[Piece]:
    """Pieces of about `most` bytes of text, or less. A shard that cannot be opened fails when it is read."""
    size, cuts = 0, [0]
    try:
        size = path.stat().st_size * (3 if is_compressed(path) else 1)
        if kind == "parquet":
            size, cuts = _row_group_cuts(path, most)
        elif kind == "tokens":
            size = 4 * (count := token_count(path, tokenizer))
            cuts = _even_cuts(count, piece_count(size, most))
        elif size > most and kind == "arrow":
            cuts = _even_cuts(sum(map(len, arrow_batches(path))), piece_count(size, most))
        elif size > most and _has_lines(path, kind):
            count = piece_count(size, most)
            cuts = _even_cuts(size, min(count, _MAX_STRETCHES) if is_compressed(path) else count)
    except (ArtefactError, OSError):
        cuts = [0]
    ends = [*cuts[1:], None]
    return [
        Piece(str(path), name, kind, size // len(cuts), *span, tokenizer)
        for span in zip(cuts, ends, strict=True)
    ]


def _has_lines(path: Path, kind: str) -> bool:
    """Whether a record ends at each byte that is a line feed."""
    by_lines = kind in ("lines", "spool") or (kind == "json" and is_json_lines(path))
    return by_lines and detect_encoding(path) not in ("utf-16", "utf-32")


def piece_count(size: int, most: int) -> int:
    """One, or an even number, which leaves fewer cores idle at the end."""
    return 1 if size <= most else 2 * math.ceil(size / most / 2)


def _even_cuts(total: int, count: int) -> list[int]:
    return sorted({total * at // count for at in range(count)})


def read_piece(piece: Piece) -> Records:
    """Raises ArtefactError where the shard turns out to be damaged."""
    return _READERS[piece.format](Path(piece.path), piece)


def text_lines(path: Path, piece: Piece) -> Iterator[str | None]:
    """The lines that start in the piece. None stands for one that is too long."""
    encoding, place = detect_encoding(path), piece.start
    with open_data(path) as file:
        if encoding in ("utf-16", "utf-32"):
            text = io.TextIOWrapper(file, encoding, "replace")
            while line := text.readline(MAX_LINE):
                check_unpacked(path, place := place + len(line), MAX_LINE)
                yield line
            return
        if place:
            file.seek(place - 1)
            place += _skip_line(file, path) - 1
        while (piece.end is None or place < piece.end) and (
            block := file.read(_BLOCK if piece.end is None else min(_BLOCK, piece.end - place))
        ):
            rest = b"" if block.endswith(b"\n") else file.readline(MAX_LINE)
            check_unpacked(path, place := place + len(block) + len(rest), MAX_LINE)
            lines = (
                (block + rest)
                .decode(encoding, "surrogateescape")
                .split("\n" if b"\n" in block + rest else "\r")
            )
            yield from lines[:-1]
            if len(rest) == MAX_LINE and lines[-1]:
                place += _skip_line(file, path)
                yield None
            elif lines[-1]:
                yield lines[-1]


def _skip_line(file: IO[bytes], path: Path) -> int:
    size = 0
    while part := file.readline(_BLOCK):
        check_unpacked(path, size := size + len(part), MAX_LINE)
        if part.endswith(b"\n"):
            break
    return size


def _plain_lines(path: Path, piece: Piece) -> Records:
    for at, line in enumerate(text_lines(path, piece), 1):
        yield at, Unreadable(_TOO_LONG) if line is None else line.rstrip("\r\n") if line.strip() else BLANK


def _json_lines(path: Path, piece: Piece) -> Records:
    return enumerate(map(parse_line, text_lines(path, piece)), 1)


def parse_line(line: str | None) -> Any:
    if line is None:
        return Unreadable(_TOO_LONG)
    if not (line := line.strip().lstrip("\ufeff")):  # Concatenated files each bring a BOM.
        return BLANK
    try:
        record, end = _decode(line)
        return record if end == len(line) else json.loads(line)
    except (ValueError, RecursionError) as error:
        return Unreadable(json_problem(error))


def is_json_lines(path: Path) -> bool:
    """Either ending is used for both JSON and JSON Lines, so the first lines decide."""
    with open_data(path) as file:
        head = file.read(_BLOCK).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    lines = [line.rstrip() for line in head.replace(b"\r", b"\n").split(b"\n", 40)[:40] if line.strip()]
    if len(lines) < 2:
        return suffix_of(path) != ".json" and not (head.startswith(b"[") and b'"role"' not in head[:20])
    whole = sum(line[:1] + line[-1:] in (b"{}", b"[]", b'""') for line in lines)
    return 2 * whole > len(lines) or not (
        head.startswith(b"[") or lines[0] == b"{" or suffix_of(path) == ".json"
    )


def _json(path: Path, piece: Piece) -> Records:
    if piece.start or piece.end or is_json_lines(path):
        return _json_lines(path, piece)
    return ((0, record) for record in _json_values(path))


def _json_values(path: Path) -> Iterator[Any]:
    """The items of an array, one at a time; or else objects one after another; or one object's only list."""
    encoding, size = detect_encoding(path), 0
    with open_data(path) as file:
        text = io.TextIOWrapper(
            file, encoding, "replace" if encoding[:5] in ("utf-1", "utf-3") else "surrogateescape"
        )
        buffer, count = text.read(_BLOCK).lstrip(), 0
        at = int(in_array := buffer.startswith("["))
        while True:
            at = match.end() if (match := _BETWEEN.match(buffer, at)) else at
            if in_array and buffer.startswith("]", at):
                in_array, at = False, at + 1
                continue
            if not in_array and buffer.startswith("[", at):
                in_array, at = True, at + 1
                continue
            try:
                value, at = _decode(buffer, at)
            except (ValueError, RecursionError) as error:
                more = text.read(max(_BLOCK, len(buffer) - at)) if len(buffer) - at < _MAX_VALUE else ""
                if not more and at == len(buffer) and not in_array:
                    return
                if not more:
                    cause = getattr(error, "msg", "nested too deeply").removesuffix(" at").lower()
                    raise ArtefactError(
                        f"{printable(path)} is not JSON after {count:,} records: {cause}. "
                        "Correct the next record, or fetch the file again if it was cut short."
                    ) from None
                check_unpacked(path, size := size + len(more), MAX_LINE)
                buffer, at = buffer[at:] + more, 0
                continue
            yield from [value] if in_array or count else unwrapped(value)
            count += 1


def unwrapped(value: Any) -> list[Any]:
    """The records of {"data": [...]}. A chat's turns are one record."""
    lists = (
        [each for each in value.values() if isinstance(each, list) and each]
        if isinstance(value, dict)
        else []
    )
    if len(lists) == 1 and isinstance(first := lists[0][0], dict) and not first.keys() & {"role", "from"}:
        return lists[0]
    return [value]


def _row_group_cuts(path: Path, most: int) -> tuple[int, list[int]]:
    file = open_parquet(path)
    sizes = [file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups)]
    return sum(sizes), _even_cuts(len(sizes), piece_count(sum(sizes), most))


def _parquet(path: Path, piece: Piece) -> Records:
    file, errors = open_parquet(path), (OSError, ValueError, import_pyarrow().ArrowException)
    for group in range(file.num_row_groups)[piece.start : piece.end]:
        left = file.metadata.row_group(group).num_rows
        try:
            for batch in file.iter_batches(512, [group], use_threads=False):
                yield from _batch_records(batch)
                left -= len(batch)
        except errors as error:
            damaged = Unreadable(f"Its part of the file is damaged: {str(error).strip().rstrip('.')[:100]}.")
            yield from [(0, damaged)] * left


def _batch_records(batch: Any) -> list[tuple[int, Any]]:
    names, rows = batch.schema.names, zip(*map(column_values, batch.columns), strict=True)
    return [(0, dict(zip(names, row, strict=True))) for row in rows]


def arrow_batches(path: Path) -> Iterator[Any]:
    """From Arrow's file format, or from its stream format, which Hugging Face saves."""
    pyarrow = import_pyarrow()
    try:
        with pyarrow.OSFile(str(path)) as file:
            is_file = file.read(6) == b"ARROW1"
            file.seek(0)
            if is_file:
                reader = pyarrow.ipc.open_file(file)
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:
                yield from pyarrow.ipc.open_stream(file)
    except (OSError, pyarrow.ArrowException) as error:
        raise unreadable(path, error) from None


def _arrow(path: Path, piece: Piece) -> Records:
    first = 0
    for batch in arrow_batches(path):
        end = len(batch) if piece.end is None else min(len(batch), piece.end - first)
        for at in range(max(0, piece.start - first), end, 512):
            yield from _batch_records(batch.slice(at, min(512, end - at)))
        first += len(batch)
        if piece.end is not None and first >= piece.end:
            return


def _tar(path: Path, _: Piece) -> Records:
    """WebDataset: neighbouring files with one name and different endings are one record."""
    key, size, has_others = None, 0, False
    record: dict[str, Any] | Unreadable = {}
    try:
        with open_data(path) as file:
            for member, content in tar_members(file):
                if not (own := member_key(member)):
                    has_others |= member.size > 0
                    continue
                check_unpacked(path, size := size + member.size, MAX_LINE)
                if key not in (None, own):
                    yield 0, record
                    record = {}
                key = own
                if isinstance(record, dict) and content:
                    record = _with_member(record, member.name[len(own) + 1 :].lower(), content, member.size)
    except tarfile.TarError as error:
        raise unreadable(path, error) from None
    if key:
        yield 0, record
    elif has_others:
        raise ArtefactError(f"{printable(path)} is no WebDataset. Unpack it, and scan the folder.")


def member_key(member: tarfile.TarInfo) -> str | None:
    """What the files of one WebDataset record share: their path up to the first dot of the name."""
    found = re.fullmatch(r"((?:.*/)?[^./]+)\.[^/]+", member.name)
    return found[1] if found and member.isfile() else None


def _with_member(
    record: dict[str, Any], ending: str, content: IO[bytes], size: int
) -> dict[str, Any] | Unreadable:
    name, _, kind = ending.rpartition(".")
    if size > MAX_LINE:
        return Unreadable(_TOO_LONG)
    if f".{kind}" in EXTENSIONS:
        return {name or "image": content.read(), **record}
    if kind not in ("txt", "text", "json", "cls"):
        return record
    text = content.read().decode("utf-8-sig", "surrogateescape")
    if kind != "json":
        return record | {name or ("label" if kind == "cls" else "text"): text}
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        return Unreadable(json_problem(error))
    if not name and isinstance(value, list):
        name = "messages" if to_sample(value, Fields()) else "json"  # A whole shard is no chat.
    return (value if isinstance(value, dict) and not name else {name or "messages": value}) | record


def _table(path: Path, _: Piece) -> Records:
    try:
        table = delimited_table(path, ReadOptions(None, (), 1, None))
    except ConfigError as error:  # Among other shards, an empty one is damage and no wrong usage.
        raise ArtefactError(str(error)) from None
    for row in table.rows():
        yield (
            row.line or 0,
            Unreadable(row.problem) if row.problem else dict(zip(table.columns, row.cells, strict=False)),
        )


def _document(path: Path, _: Piece) -> Records:
    try:
        with open_data(path) as file:
            data = file.read(MAX_LINE + 1)
        text = data.decode("utf-8-sig" if data.isascii() else detect_encoding(path), "surrogateescape")
        yield 0, Unreadable(_TOO_LONG) if len(data) > MAX_LINE else text
    except (ArtefactError, UnicodeError) as error:
        yield 0, Unreadable(str(error))


def _tokens(path: Path, piece: Piece) -> Records:
    return ((0, text) for text in decode_documents(path, piece.tokenizer, piece.start, piece.end))


_READERS: dict[str, Callable[[Path, Piece], Records]] = {
    "json": _json,
    "spool": _json_lines,
    "lines": _plain_lines,
    "parquet": _parquet,
    "arrow": _arrow,
    "tar": _tar,
    "table": _table,
    "document": _document,
    "tokens": _tokens,
}
