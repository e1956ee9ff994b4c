"""Reads files of records with named fields: JSON Lines and Parquet."""

import importlib
import json
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

from gradward._base.errors import ConfigError
from gradward._base.text import plural, printable
from gradward._data.readers.cells import chat_to_text
from gradward._data.readers.files import (
    MAX_LINE,
    TOO_LONG,
    check_size,
    check_unpacked,
    detect_encoding,
    read_lines,
    unreadable,
)
from gradward._data.readers.source import (
    ReadOptions,
    RecordFlattener,
    Row,
    Source,
    Table,
    check_count,
    count_and_sample,
    sample_rows,
)
from gradward._data.readers.tables import from_table

_BATCH_BYTES = 4 << 20


def read_json_lines(path: Path, options: ReadOptions) -> Source:
    return from_table(json_lines_table(path), options)


def json_lines_table(path: Path) -> Table:
    check_size(path, quoted=False)
    encoding, keys = detect_encoding(path), RecordFlattener()

    def rows() -> Iterator[Row]:
        for at, line in enumerate(read_lines(path, encoding), 1):
            if line == TOO_LONG:
                yield Row([], f"It is over {MAX_LINE >> 20} MiB long.", at)
            elif line := line.lstrip("\ufeff").strip():  # Concatenated files each bring a BOM.
                yield _parse_json_line(line, keys)._replace(line=at)

    count, probe = count_and_sample(rows())
    if count and 2 * sum(bool(row.problem) for row in probe) > len(probe):
        raise ConfigError(
            f"{printable(path)} is neither a JSON array nor JSON Lines, with an object on each line."
        )
    return Table(keys.names(), count, probe, rows)


def _parse_json_line(line: str, keys: RecordFlattener) -> Row:
    try:
        record: Any = json.loads(line)
        if isinstance(record, str):
            record = {"text": record}
        if not isinstance(record, dict):
            return Row([], "It is not a JSON object.")
        return Row(keys.cells(record))
    except (ValueError, RecursionError) as error:
        return Row([], json_problem(error))


def json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"It is not JSON: {error.msg.removesuffix(' at').lower()} at character {error.pos + 1}."
    return "It is nested too deeply, or holds a number with too many digits."


def read_parquet(path: Path, options: ReadOptions) -> Source:
    return read_parquet_shards([path], options)


def read_parquet_shards(paths: Sequence[Path], options: ReadOptions) -> Source:
    """Reads several files as one table, a few rows at a time. Rows are counted on from file to file."""
    files = [open_parquet(path) for path in paths]
    names = files[0].schema_arrow.names
    for path, file in zip(paths, files, strict=True):
        if file.schema_arrow.names != names:
            raise ConfigError(f"{printable(path)} has other columns than {printable(paths[0])}. Scan each.")
    count = sum(file.metadata.num_rows for file in files)
    check_count(count)

    def rows(only: Container[int] = range(count)) -> Iterator[Row]:
        first = 0
        for file in files:
            for group in range(file.num_row_groups):
                size = file.metadata.row_group(group).num_rows
                yield from _read_row_group(file, group, range(first, first + size), only)
                first += size

    notes = [f"{plural(len(paths), 'file')}, in the order of their names."] if len(paths) > 1 else []
    return from_table(Table(names, count, list(rows(set(sample_rows(count)))), rows, notes=notes), options)


def import_pyarrow() -> Any:
    try:
        import pyarrow

        importlib.import_module("pyarrow.parquet")
    except ImportError:
        raise ConfigError("Parquet and Arrow need an extra: pip install 'gradward[parquet]'") from None
    return pyarrow


def open_parquet(path: Path) -> Any:
    pyarrow = import_pyarrow()
    try:
        file = pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20)
    except (OSError, pyarrow.ArrowException) as error:
        raise unreadable(path, error) from None
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    check_unpacked(path, sum(group.total_byte_size for group in groups))
    return file


def _read_row_group(file: Any, group: int, places: range, only: Container[int]) -> Iterator[Row]:
    import pyarrow

    done, size = 0, max(1, file.metadata.row_group(group).total_byte_size)
    rows_at_once = max(16, min(2048, _BATCH_BYTES * len(places) // size))
    try:
        for batch in file.iter_batches(rows_at_once, [group], use_threads=False):
            wanted = [at for at in range(batch.num_rows) if places.start + done + at in only]
            part = batch if len(wanted) == len(batch) else batch.take(pyarrow.array(wanted, "int64"))
            rows = [Row(list(cells)) for cells in zip(*map(_column_cells, part.columns), strict=True)]
            done += batch.num_rows
            yield from rows
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        problem = f"Its part of the file is damaged: {str(error).strip().rstrip('.')[:100]}."
        yield from (Row([], problem) for at in places[done:] if at in only)


def _column_cells(column: Any) -> list[Any]:
    values = column_values(column)
    return [*map(chat_to_text, values)] if column.type.num_fields else values


def column_values(column: Any) -> list[Any]:
    from pyarrow import large_binary, types

    kind = column.type
    if types.is_string(kind) or types.is_large_string(kind):  # Decoded here, so a bad byte spoils one row.
        raw = column.cast(large_binary()).to_pylist()
        return [each if each is None else each.decode(errors="surrogateescape") for each in raw]
    if types.is_temporal(kind):
        return list(column.cast("string").to_pylist())
    plain = types.is_integer(kind) or types.is_floating(kind)
    if plain and not column.null_count:
        return list(column.to_numpy().tolist())
    return list(column.to_pylist())
