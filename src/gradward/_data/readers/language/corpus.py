"""Decides whether data is for a language model, and divides it into parts that can be scanned apart."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradward._base.errors import ArtefactError, ConfigError, unknown
from gradward._base.text import listed, plural
from gradward._data.readers.cells import is_list
from gradward._data.readers.columns import LABEL_NAMES, assign_roles, describe_columns, normalise_name
from gradward._data.readers.files import suffix_of
from gradward._data.readers.language.classes import (
    ABOUT_A_DOCUMENT,
    CATEGORIES,
    Classes,
    drawn_from,
    find_classes,
    may_be_sorted,
)
from gradward._data.readers.language.listing import Shards
from gradward._data.readers.language.records import Fields, is_answered_by_a_number, layout_of, to_sample
from gradward._data.readers.language.samples import Sample
from gradward._data.readers.language.shards import (
    BLANK,
    FORMATS,
    Piece,
    Unreadable,
    piece_count,
    read_piece,
    split_shard,
)
from gradward._data.readers.source import (
    NO_LABEL,
    ReadOptions,
    RecordFlattener,
    Row,
    Source,
    Table,
    count_and_sample,
)
from gradward._data.readers.tables import from_table

PART_BYTES = 32 << 20
_PROBED, _PROBED_SHARDS = 200, 20
_LABELS = {*itertools.chain(*LABEL_NAMES)} - CATEGORIES
_MAX_DRAWN_BYTES, _MAX_DRAWN_ROWS = (
    128 << 20,
    200_000,
)  # Larger data is not read through only to find classes.
_NO_TEXT = Unreadable("It has no text in the fields that the others have.")


@dataclass(frozen=True)
class Corpus:
    """Language data in files. Samples are numbered on from part to part."""

    parts: Sequence[Sequence[Piece]]
    fields: Fields
    notes: Sequence[str]
    warnings: Sequence[str] = ()
    skipped: str = ""
    classes: Classes | None = None  # With those, it is also tested as labelled text.

    @property
    def pieces(self) -> list[Piece]:
        return [piece for part in self.parts for piece in part]


def read_samples(piece: Piece, fields: Fields) -> Iterator[tuple[int, Sample | Unreadable]]:
    """Each record's line and sample. Raises ArtefactError where the shard turns out to be damaged."""
    if piece.format == "spool":
        return ((0, _from_spool(stored)) for _, stored in read_piece(piece))
    return ((line, sample_of(record, fields)) for line, record in read_piece(piece))


def _from_spool(stored: Any) -> Sample | Unreadable:
    return Sample(*stored) if len(stored) > 1 else Unreadable(*stored)


def sample_of(record: Any, fields: Fields) -> Sample | Unreadable:
    if type(record) is Unreadable:
        return record
    try:
        return to_sample(record, fields) or _NO_TEXT
    except RecursionError:
        return Unreadable("It is nested too deeply.")


def open_shards(shards: Shards, options: ReadOptions, tokenizer: str) -> Corpus | Source | None:
    """A Source if the records have classes or are no text. None if another reader is better for those."""
    pieces = [piece for file in shards.files for piece in split_shard(*file, PART_BYTES, tokenizer)]
    probe, failure = _probe([piece for piece in pieces if not piece.start])
    kinds = {piece.format for piece in pieces}
    is_single = len(shards.files) == 1
    has_reader = "table" in kinds or kinds == {"parquet"} or (is_single and _is_plain_json_lines(pieces[0]))
    has_reader |= is_single and kinds == {"lines"}  # With --label, it is a table after all.
    has_reader &= "table" in kinds or not any("/" in piece.name for piece in pieces)
    has_reader &= is_single or all(suffix_of(path) in FORMATS for path, *_ in shards.files)
    if not probe:
        if failure and not has_reader:
            raise failure
        return None
    notes = [f"{plural(len(shards.files), 'file')}, in the order of their names."] * (not is_single)
    is_small = sum(piece.size for piece in pieces) <= _MAX_DRAWN_BYTES

    def records() -> Iterator[Any]:
        return (record for piece in pieces if is_small for _, record in read_piece(piece))

    probe = _past_the_numbers(probe, records(), options)
    fields = choose_fields(probe, options, is_table=kinds == {"table"})
    classes = _classes(probe, records(), fields, options, is_table=kinds == {"table"})
    if fields is None or (classes and classes.is_all and is_small):
        if has_reader:
            return None
        source = from_table(_as_table(pieces, notes), options)
        return dataclasses.replace(
            source, warnings=[*source.warnings, *shards.warnings], skipped=shards.skipped
        )
    notes += [f"Decoded with {tokenizer}."] * bool(tokenizer) + ["Each line is a document."] * (
        "lines" in kinds
    )
    return Corpus(
        _parts(pieces),
        fields,
        [*notes, *_describe(probe, fields, classes)],
        shards.warnings,
        shards.skipped,
        classes,
    )


def _past_the_numbers(probe: list[Any], records: Iterable[Any], options: ReadOptions) -> list[Any]:
    """Records from all over the data, if the first have only numbers for answers. Words may follow."""
    is_hidden = len(probe) >= _PROBED and _count_numbered(probe, options.ignore) == len(probe)
    return (is_hidden and drawn_from(records)) or probe


def _count_numbered(records: Sequence[Any], ignore: tuple[str, ...]) -> int:
    named = (each for each in records if isinstance(each, Mapping))
    return sum(is_answered_by_a_number(each, layout_of(tuple(each), ignore)) for each in named)


def _classes(
    probe: Sequence[Any],
    records: Iterable[Any],
    fields: Fields | None,
    options: ReadOptions,
    *,
    is_table: bool,
) -> Classes | None:
    """All the `records` are read only if the first ones may mislead."""
    if fields is None or options.label is not None:
        return None

    def among(some: Sequence[Any]) -> Classes | None:
        samples = [each for record in some if isinstance(each := sample_of(record, fields), Sample)]
        return find_classes(some, samples, options, is_table=is_table)

    found = among(probe)
    # A mixture of tasks may also open with one whose answers are classes.
    misleads = len(probe) >= _PROBED and (may_be_sorted(probe) or (found and found.is_all))
    return among(drawn) if misleads and (drawn := drawn_from(records)) else found


def _is_plain_json_lines(piece: Piece) -> bool:
    if suffix_of(Path(piece.path)) == ".txt":
        return False
    with contextlib.suppress(ArtefactError):
        return piece.format == "json" and next(read_piece(piece), (1,))[0] > 0
    return suffix_of(Path(piece.path)) in (".jsonl", ".ndjson")


def _probe(pieces: Sequence[Piece]) -> tuple[list[Any], ArtefactError | None]:
    """The first records of some of the shards, and the first failure."""
    records, failure = list[Any](), None
    for piece in pieces[:: 1 + len(pieces) // _PROBED_SHARDS]:
        try:
            for _, record in itertools.islice(read_piece(piece), 10 * _PROBED):
                if type(record) is not Unreadable:
                    records.append(record)
                    if len(records) % _PROBED == 0:
                        break
        except ArtefactError as error:
            failure = failure or error
    return records, failure


def choose_fields(probe: Sequence[Any], options: ReadOptions, *, is_table: bool) -> Fields | None:
    """None unless the records are text without classes. In a table, any column of few values may be those."""
    if options.label not in (None, NO_LABEL):
        return None
    keys = RecordFlattener()
    rows = [Row(keys.cells(each)) for each in probe if isinstance(each, Mapping)]
    known = {normalise_name(name) for key in keys.names() for name in (key, key.partition(".")[0])}
    if not rows and (options.text or options.ignore):
        raise ConfigError("This data has no named columns, so none can be chosen or ignored.")
    for name in (*options.text, *options.ignore):
        if normalise_name(name) not in known:
            raise unknown("column", name, keys.names()[:30])
    fields = Fields(options.text, options.ignore)
    samples = [each for record in probe if isinstance(each := sample_of(record, fields), Sample)]
    if _count_numbered(probe, fields.ignore) >= len(samples):
        samples = []  # With no words among them, they are classes or scores.
    answered = sum(bool(each.prompt and (each.answer or each.calls or each.rejected)) for each in samples)
    if 2 * answered > len(probe) and not options.text:
        return fields
    if 2 * len(rows) <= len(probe):
        return fields if 2 * len(samples) > len(probe) else None
    columns = describe_columns(Table(keys.names(), len(rows), rows, lambda: iter(rows), typed=not is_table))
    ignored = {*map(normalise_name, options.ignore)}
    columns = [
        each for each in columns if not {each.key, normalise_name(each.name.partition(".")[0])} & ignored
    ]
    others = [
        each for each in columns if each.name not in options.text and each.kind in ("number", "category")
    ]
    if options.label is None:
        only = [each for each in others if not ABOUT_A_DOCUMENT.search(each.key) and len(columns) <= 3]
        if any(each.key in _LABELS or each.key.endswith("_label") for each in columns):
            return None
        if (others if is_table else [each for each in only if each.could_be_classes()]) or any(
            each.key in ("tags", "topics", "genres", "categories") and len(columns) <= 3 for each in columns
        ):
            return None
    if any(each.kind == "image" for each in columns) and not options.text:
        return None
    if options.text or 2 * len(samples) > len(probe):
        return fields
    with contextlib.suppress(ConfigError):
        roles = assign_roles(columns, dataclasses.replace(options, label=NO_LABEL, ignore=()))
        if roles.is_text and roles.inputs[0].kind == "prose":
            return Fields((roles.inputs[0].name,), options.ignore)
    return None


def _describe(probe: Sequence[Any], fields: Fields, classes: Classes | None) -> list[str]:
    keys = Counter(tuple(each) for each in probe if isinstance(each, Mapping))
    if not keys:
        return []
    layout = layout_of(keys.most_common(1)[0][0], fields.ignore)
    used = list(fields.text) or [name for each in keys for name in layout_of(each, fields.ignore).used()]
    taken = [*used, *layout.media, classes and classes.column]
    unused = [name for each in keys for name in each if name not in taken]
    notes = [f"Text: {_names(used)}."] if used else []
    if layout.answer and layout.prompt and not (fields.text or layout.chat or layout.choices):
        notes = [
            f"Prompts: {_names([*layout.system, *layout.prompt])}.",
            f"Answers: {_names(layout.answer)}.",
            *[f"Also tested: {_names(layout.beside)}."] * bool(layout.beside),
        ]
    return notes + [f"Not used: {_names(unused)}."] * bool(unused and used)


def _names(keys: Iterable[Any]) -> str:
    return listed([repr(str(key)[:40]) for key in dict.fromkeys(keys)], 8)


def _parts(pieces: Sequence[Piece]) -> list[list[Piece]]:
    """Runs of pieces of about equal size. They do not depend on the number of workers, so findings do not."""
    total = sum(piece.size for piece in pieces)
    size, done, parts = total / piece_count(total, PART_BYTES) + 1, 0, dict[int, list[Piece]]()
    for piece in pieces:
        parts.setdefault(int((done + piece.size / 2) // size), []).append(piece)
        done += piece.size
    return list(parts.values())


def _as_table(pieces: Sequence[Piece], notes: list[str]) -> Table:
    keys = RecordFlattener()

    def rows() -> Iterator[Row]:
        for _, record in itertools.chain.from_iterable(map(read_piece, pieces)):
            if isinstance(record, Mapping):
                yield Row(keys.cells(record))
            elif isinstance(record, list):
                yield Row(keys.cells(dict(enumerate(record))))
            elif record is not BLANK:
                yield Row([], record.cause if type(record) is Unreadable else "It is not a JSON object.")

    count, probe = count_and_sample(rows())
    return Table(keys.names(), count, probe, rows, notes=notes)


def open_object(data: Any, options: ReadOptions, folder: Path) -> Corpus | Source | None:
    """Copies the samples of a dataset in Python to files in `folder`, where any process can read them."""
    splits = splits_of(data)
    if not splits or not all(map(_is_a_sequence, splits.values())):
        return None
    streams = {name: records_of(split) for name, split in splits.items()}
    first, leading = next(iter(streams)), list[Any]()
    for record in itertools.islice(streams[first], _PROBED):
        leading.append(record)
        if len(leading) == 3 and not any(map(_has_text, leading)):
            break
    probe = [each for each in leading if type(each) is not Unreadable]
    streams[first] = itertools.chain(leading, streams[first])
    can_reread = all(hasattr(split, "__len__") for split in splits.values())
    is_small = can_reread and len(splits[first]) <= _MAX_DRAWN_ROWS
    probe = _past_the_numbers(probe, records_of(splits[first]) if is_small else (), options)
    fields = (
        choose_fields(probe, options, is_table=hasattr(data, "iloc")) if any(map(_has_text, probe)) else None
    )
    again = records_of(splits[first]) if is_small else ()
    classes = _classes(probe, again, fields, options, is_table=hasattr(data, "iloc"))
    if classes and classes.is_metadata and not can_reread:
        classes = None
    if fields is None or (classes and (classes.is_all or not can_reread)):
        if "" in splits and (
            hasattr(data, "__len__") or not any(isinstance(each, Mapping) for each in probe)
        ):
            return None
        keys = RecordFlattener()
        records = itertools.chain.from_iterable(streams.values())
        rows = [
            Row(keys.cells(each)) if isinstance(each, Mapping) else Row([], "It is no dict.")
            for each in records
        ]
        return from_table(Table(keys.names(), *count_and_sample(iter(rows)), lambda: iter(rows)), options)
    pieces = [
        piece
        for name, stream in streams.items()
        for piece in split_shard(_spool(stream, fields, folder), name, "spool", PART_BYTES, "")
    ]
    notes = [f"Splits, in this order: {_names(splits)}."] * ("" not in splits)
    return Corpus(_parts(pieces), fields, [*notes, *_describe(probe, fields, classes)], classes=classes)


def splits_of(data: Any) -> dict[str, Any]:
    """A DatasetDict's splits, the training ones first. Any other data is one split, without a name."""
    if isinstance(data, Mapping) and data and all(hasattr(each, "features") for each in data.values()):
        return {str(name): data[name] for name in sorted(data, key=lambda name: "train" not in str(name))}
    return {"": data}


def _is_a_sequence(data: Any) -> bool:
    if isinstance(data, Mapping | bytes) or (hasattr(data, "dataset") and hasattr(data, "batch_size")):
        return False
    if hasattr(data, "shape") and not (hasattr(data, "iloc") or hasattr(data, "features")):
        return getattr(getattr(data, "dtype", None), "kind", "") in ("U", "O") and data.ndim == 1
    return hasattr(data, "__iter__") or (hasattr(data, "__len__") and hasattr(data, "__getitem__"))


def _has_text(record: Any) -> bool:
    if isinstance(record, Mapping):
        firsts = (each[0] if is_list(each) and len(each) else each for each in record.values())
        return any(isinstance(each, str | Mapping) for each in firsts)
    if is_list(record):
        return len(record) > 0 and isinstance(record[0], Mapping)
    return isinstance(record, str) and not record.lower().endswith((".jpg", ".jpeg", ".png"))


def records_of(data: Any) -> Iterator[Any]:
    """The records of a data frame, of a dataset with or without a length, or of any other iterable."""
    if hasattr(data, "itertuples"):
        names = [*map(str, data.columns)]
        yield from (dict(zip(names, row, strict=True)) for row in data.itertuples(index=False, name=None))
    elif hasattr(data, "features") and hasattr(data, "with_format"):
        yield from data.with_format(None)
    elif hasattr(data, "iloc") or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        yield from data
    else:
        for at in range(len(data)):
            try:
                record = data[at]
            except MemoryError:
                raise
            except Exception as error:  # The user's loader may raise anything on a bad file.
                record = Unreadable(
                    f"Loading it raised {type(error).__name__}: {str(error)[:200].rstrip('.')}."
                )
            yield record


def _spool(records: Iterable[Any], fields: Fields, folder: Path) -> Path:
    """The file is named after its content, so that a scan of the same data resumes."""
    folder.mkdir(parents=True, exist_ok=True)
    digest, partial = hashlib.sha256(), folder / "spool.partial"
    with partial.open("wb") as file:
        for record in records:
            line = json.dumps(sample_of(record, fields)).encode() + b"\n"
            digest.update(line)
            file.write(line)
    os.utime(partial, (0, 0))
    return partial.replace(folder / f"spool-{digest.hexdigest()[:16]}.jsonl")
