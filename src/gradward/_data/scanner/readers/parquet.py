"""Parquet, a few rows at a time."""

from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

from gradward._base.errors import ConfigError
from gradward._base.text import plural, printable
from gradward._data.scanner.arrays import spread
from gradward._data.scanner.chats import conversation
from gradward._data.scanner.readers.opening import check_unpacked, unreadable
from gradward._data.scanner.source import Source, Wishes, check_count
from gradward._data.scanner.table import Row, Table
from gradward._data.scanner.tabular import from_table

_BATCH_BYTES = 4 << 20


def read_parquet(path: Path, wishes: Wishes) -> Source:
    return read_shards([path], wishes)


def read_shards(paths: Sequence[Path], wishes: Wishes) -> Source:
    """Rows are counted on from one file to the next."""
    files = [_open(path) for path in paths]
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
                yield from _group(file, group, range(first, first + size), only)
                first += size

    chosen = [f"{plural(len(paths), 'file')}, in the order of their names."] if len(paths) > 1 else []
    return from_table(Table(names, count, list(rows(set(spread(count)))), rows, chosen=chosen), wishes)


def _open(path: Path) -> Any:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise ConfigError("Parquet needs an extra: pip install 'gradward[parquet]'") from None
    try:
        file = parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20)
    except (OSError, pyarrow.ArrowException) as error:
        raise unreadable(path, error) from None
    check_unpacked(
        path, sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups))
    )
    return file


def _group(file: Any, group: int, places: range, only: Container[int]) -> Iterator[Row]:
    import pyarrow

    done, size = 0, max(1, file.metadata.row_group(group).total_byte_size)
    rows_at_once = max(16, min(2048, _BATCH_BYTES * len(places) // size))
    try:
        for batch in file.iter_batches(rows_at_once, [group], use_threads=False):
            wanted = [at for at in range(batch.num_rows) if places.start + done + at in only]
            part = batch if len(wanted) == len(batch) else batch.take(pyarrow.array(wanted, "int64"))
            rows = [Row(list(cells)) for cells in zip(*map(_cells, part.columns), strict=True)]
            done += batch.num_rows
            yield from rows
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        problem = f"Its part of the file is damaged: {str(error).strip().rstrip('.')[:100]}."
        yield from (Row([], problem) for at in places[done:] if at in only)


def _cells(column: Any) -> list[Any]:
    from pyarrow import large_binary, types

    kind = column.type
    if types.is_string(kind) or types.is_large_string(kind):  # Or one bad byte would spoil the batch.
        raw = column.cast(large_binary()).to_pylist()
        return [each if each is None else each.decode(errors="surrogateescape") for each in raw]
    if types.is_temporal(kind):
        return list(column.cast("string").to_pylist())
    plain = types.is_integer(kind) or types.is_floating(kind)
    if plain and not column.null_count:
        return list(column.to_numpy().tolist())
    return [conversation(each) for each in column.to_pylist()]
