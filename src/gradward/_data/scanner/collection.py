"""Reads a source once: sets the corrupt items aside, and packs the rest into arrays for screening."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._base.errors import ConfigError
from gradward._base.text import plural
from gradward._data.characters import SOFT_HYPHEN, hidden_character
from gradward._data.exclusions import RowOrder, content_digest, content_size, record_order, rows_to_digest
from gradward._data.paths import canonical
from gradward._data.readers.files import UNDECODED
from gradward._data.readers.source import Item, Source
from gradward._data.scanner.features import FeatureCollector
from gradward._data.scanner.labels import (
    Classes,
    Label,
    encode_labels,
    label_length,
    mark_tag_lists,
    parse_label,
)
from gradward._data.scanner.resizing import PixelScale, downscale, stack_images
from gradward._data.screening.samples import Progress, Samples

_MAX_VALUES = 1 << 30

_MAX_FITTED = 5000
_MAX_IMPUTED_COLUMNS = 1000  # A wider table gets each column's median.
_FEW_VALUES = 50
_BLOCK = 8192


@dataclass(frozen=True)
class Collection:
    """A data set after it has been read: the usable samples, and what is known of every item.

    Items are known by their position in the source. `positions` has that of each of the `samples`.
    """

    samples: Samples | None
    positions: Sequence[int]
    names: Sequence[int | str]
    lines: Sequence[int | None]
    labels: Sequence[Label]
    classes: Classes
    corrupt: dict[int, str]
    warnings: Sequence[str]
    order: RowOrder | None  # None where the names are paths.


def collect(
    source: Source, labels: Sequence[Any] | None, features: FeatureCollector | None, progress: Progress
) -> Collection:
    """Reads every item. `labels`, if given, replace those of the source."""
    if labels is not None and len(labels) != source.count:
        raise ConfigError(f"There are {source.count:,} samples and {len(labels):,} labels.")
    names, lines, parsed_labels, lengths = [], [], [], []
    digested, summaries = rows_to_digest(source.count), {}
    values: dict[int, Any] = {}
    corrupt: dict[int, str] = {}
    for position, item in enumerate(source.items):
        if position % 64 == 0:
            progress("Reading", position, source.count)
        names.append(item.name)
        lines.append(item.line)
        label = item.label if labels is None else labels[position]
        # A folder is a class whatever it is called.
        is_folder = labels is None and isinstance(item.name, str) and not source.named_columns
        parsed_labels.append(label and canonical(label) if is_folder else parse_label(label))
        lengths.append(label_length(label))
        if problem := item.problem or _corruption(item, source.allows_missing):
            corrupt[position] = problem
            continue
        if position in digested and isinstance(item.name, int):
            stored = item.value if item.given is None else item.given
            summaries[position] = content_digest(stored), content_size(item.value)
        if source.form == "images":
            values[position] = downscale(item.value, source.count)
        else:
            values[position] = item.value
        if source.form == "table" and item.value.size * source.count > _MAX_VALUES:
            raise ConfigError(
                f"{source.count:,} samples of {item.value.size:,} values are too many. "
                "Scan a part, or features from a model."
            )
        # Such a text stays in, since the character may be a backdoor's trigger.
        if source.form == "text" and (odd := hidden_character(item.value, SOFT_HYPHEN)):
            corrupt[position] = f"Its text {odd}."
        if features:
            features.add(position, item)
    progress("Reading", source.count, source.count)

    readable = list(values)
    have_paths = any(isinstance(name, str) for name in names[:1])
    parsed_labels = mark_tag_lists(parsed_labels, lengths)
    classes = encode_labels(
        [parsed_labels[position] for position in readable],
        from_folders=labels is None and have_paths and not source.named_columns,
        from_lists=2 * lengths.count(None) < len(lengths),
    )
    left_out = {readable[at]: cause for at, cause in classes.invalid.items()}
    scale = PixelScale(list(values.values()) if source.form == "images" else [])
    left_out |= {readable[at]: cause for at, cause in scale.out_of_range().items()}
    left_out |= features.finish() if features else {}
    kept = [at for at, position in enumerate(readable) if position not in left_out]
    positions = [readable[at] for at in kept]
    samples, codes = None, None
    if positions:
        codes = None if classes.codes is None else classes.codes[kept]
        samples = _pack(source, [values.pop(at) for at in positions], codes, scale, features, positions)
    corrupt = left_out | corrupt
    summaries = {position: mark for position, mark in summaries.items() if position not in corrupt}
    order = None if have_paths else record_order(source.count, summaries, positions, codes)
    warnings = [*filter(None, [classes.limitation]), *_missing_value_warnings(samples, source.columns)]
    return Collection(samples, positions, names, lines, parsed_labels, classes, corrupt, warnings, order)


def _missing_value_warnings(samples: Samples | None, columns: Sequence[str]) -> list[str]:
    if samples is None or samples.gaps is None:
        return []
    counts = samples.gaps.sum(axis=0)
    most = [f"{columns[at][:40]!r} ({counts[at]:,})" for at in np.argsort(-counts)[:5] if counts[at]]
    rows = plural(int(samples.gaps.any(axis=1).sum()), "row")
    return [f"Values are missing in {rows}, most in {', '.join(most)}. The tests used estimates for them."]


def _corruption(item: Item, allows_missing: bool) -> str:
    value = item.value
    if isinstance(value, str):
        if found := UNDECODED.search(value):
            byte = ord(found[0]) - 0xDC00
            return f"Its text has the byte 0x{byte:02X}, which is not UTF-8. Save the data as UTF-8."
        return "" if value.strip() else "Its text is empty."
    if getattr(value, "mode", None) == "F":
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and not allows_missing:
        fine = np.isfinite(value) if value.itemsize <= 4 else np.abs(value) <= np.finfo(np.float32).max
        if not fine.all():
            return f"{fine.size - int(fine.sum()):,} of its {fine.size:,} values are NaN or infinite."
    return ""


def _pack(
    source: Source,
    values: list[Any],
    codes: NDArray[np.int64] | None,
    scale: PixelScale,
    features: FeatureCollector | None,
    positions: Sequence[int],
) -> Samples:
    from_model = features.of(positions) if features else None
    if source.form == "images":
        return Samples(codes, images=stack_images(values, scale), features=from_model)
    if source.form == "text":
        return Samples(codes, texts=values, features=from_model)
    table = np.stack(values, dtype=np.float32, casting="unsafe")
    gaps = _impute(table) if source.allows_missing else None
    return Samples(codes, table=table, features=from_model, gaps=gaps)


def _impute(table: NDArray[np.float32]) -> NDArray[np.bool_] | None:
    """Replaces each NaN by what the row's other values predict, and returns where it did.

    One constant for all would make the rows share a value, as a trigger does, and would not fit their other
    columns, as in an outlier.
    """
    gaps = np.isnan(table)
    if not gaps.any():
        return None
    step, incomplete = 1 + len(table) // _MAX_FITTED, np.flatnonzero(gaps.any(axis=0)).tolist()
    known = {at: table[~gaps[:, at], at] for at in incomplete}
    for at, values in known.items():
        table[gaps[:, at], at] = np.quantile(values, 0.5, method="lower") if len(values) else 0
    if table.shape[1] > _MAX_IMPUTED_COLUMNS:
        return gaps
    rows = np.flatnonzero(gaps.any(axis=1))
    low, high = np.quantile(table[::step].astype(np.float64), [0.01, 0.99], axis=0)
    for _ in range(3):  # Columns are often missing together, and then each estimate helps the others.
        fitted = np.clip(table[::step], low, high)
        centre, spread = fitted.mean(axis=0), fitted.std(axis=0) + 1e-30
        fitted = (fitted - centre) / spread
        precision = np.linalg.inv(fitted.T @ fitted / len(fitted) + 0.01 * np.eye(table.shape[1]))
        for block in np.split(rows, range(_BLOCK, len(rows), _BLOCK)):
            scaled, missing = (np.clip(table[block], low, high) - centre) / spread, gaps[block]
            for at in incomplete:
                scaled[missing[:, at], at] -= scaled[missing[:, at]] @ precision[at] / precision[at, at]
            table[block] = np.where(missing, np.clip(scaled * spread + centre, low, high), table[block])
    for at, values in known.items():
        if 0 < len(usual := np.unique(values).astype(np.float64)) <= _FEW_VALUES:
            nearest = np.searchsorted((usual[1:] + usual[:-1]) / 2, table[gaps[:, at], at])
            table[gaps[:, at], at] = usual[nearest]
    return gaps
