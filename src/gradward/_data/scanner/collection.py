"""Reads a source once: sets the corrupt items aside, and packs the rest into arrays for screening."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._base.errors import ConfigError
from gradward._base.text import plural
from gradward._data.characters import hidden_character
from gradward._data.exclusions import RowOrder, content_digest, content_size, record_order, rows_to_digest
from gradward._data.paths import canonical
from gradward._data.readers.files import UNDECODED
from gradward._data.readers.source import Item, Source
from gradward._data.scanner.features import FeatureCollector
from gradward._data.scanner.labels import Label, encode_labels, label_length, mark_tag_lists, parse_label
from gradward._data.scanner.resizing import PixelScale, downscale, stack_images
from gradward._data.screening.samples import Progress, Samples

_MAX_VALUES = 1 << 30

_MAX_FITTED = 5000
_MAX_IMPUTED_COLUMNS = 1000  # A wider table gets each column's median.
_FEW_VALUES = 50
_BLOCK = 8192


@dataclass(frozen=True)
class Collection:
    """Items are known by their place in the source. `places` has the place of each of the `samples`."""

    samples: Samples | None
    places: Sequence[int]
    names: Sequence[int | str]
    lines: Sequence[int | None]
    labels: Sequence[Label]
    classes: Sequence[Label]
    corrupt: dict[int, str]
    warnings: Sequence[str]
    not_classes: str
    order: RowOrder | None  # None where the names are paths.


def collect(
    source: Source, labels: Sequence[Any] | None, features: FeatureCollector | None, progress: Progress
) -> Collection:
    if labels is not None and len(labels) != source.count:
        raise ConfigError(f"There are {source.count:,} samples and {len(labels):,} labels.")
    names, lines, plain_labels, lengths = [], [], [], []
    digested, marks = rows_to_digest(source.count), {}
    values: dict[int, Any] = {}
    corrupt: dict[int, str] = {}
    for place, item in enumerate(source.items):
        if place % 64 == 0:
            progress("Reading", place, source.count)
        names.append(item.name)
        lines.append(item.line)
        label = item.label if labels is None else labels[place]
        # A folder is a class whatever it is called.
        is_folder = labels is None and isinstance(item.name, str)
        plain_labels.append(label and canonical(label) if is_folder else parse_label(label))
        lengths.append(label_length(label))
        if problem := item.problem or _corruption(item, source.has_gaps):
            corrupt[place] = problem
            continue
        if place in digested and isinstance(item.name, int):
            marks[place] = (
                content_digest(item.value if item.given is None else item.given),
                content_size(item.value),
            )
        if source.form == "images":
            values[place] = downscale(item.value, source.count)
        else:
            values[place] = item.value
        if source.form == "table" and item.value.size * source.count > _MAX_VALUES:
            raise ConfigError(
                f"{source.count:,} samples of {item.value.size:,} values are too many. "
                "Scan a part, or features from a model."
            )
        # Such a text stays in, since the character may be a backdoor's trigger.
        if source.form == "text" and (odd := hidden_character(item.value)):
            corrupt[place] = f"Its text {odd}."
        if features:
            features.add(place, item)
    progress("Reading", source.count, source.count)

    readable = list(values)
    have_paths = any(isinstance(name, str) for name in names[:1])
    plain_labels = mark_tag_lists(plain_labels, lengths)
    classes = encode_labels(
        [plain_labels[place] for place in readable],
        free_form=labels is None and have_paths,
        listed=2 * lengths.count(None) < len(lengths),
    )
    left_out = {readable[at]: cause for at, cause in classes.broken.items()}
    scale = PixelScale(list(values.values()) if source.form == "images" else [])
    left_out |= {readable[at]: cause for at, cause in scale.out_of_range().items()}
    left_out |= features.finish() if features else {}
    kept = [at for at, place in enumerate(readable) if place not in left_out]
    places = [readable[at] for at in kept]
    samples, codes = None, None
    if places:
        codes = None if classes.codes is None else classes.codes[kept]
        samples = _pack(source, [values.pop(at) for at in places], codes, scale, features, places)
    corrupt = left_out | corrupt
    marks = {place: mark for place, mark in marks.items() if place not in corrupt}
    order = None if have_paths else record_order(source.count, marks, places, codes)
    warnings = [*filter(None, [classes.not_classes]), *_missing_value_warnings(samples, source.columns)]
    return Collection(
        samples,
        places,
        names,
        lines,
        plain_labels,
        classes.names,
        corrupt,
        warnings,
        classes.not_classes,
        order,
    )


def _missing_value_warnings(samples: Samples | None, columns: Sequence[str]) -> list[str]:
    if samples is None or samples.gaps is None:
        return []
    counts = samples.gaps.sum(axis=0)
    most = [f"{columns[at][:40]!r} ({counts[at]:,})" for at in np.argsort(-counts)[:5] if counts[at]]
    rows = plural(int(samples.gaps.any(axis=1).sum()), "row")
    return [f"Values are missing in {rows}, most in {', '.join(most)}. The tests used estimates for them."]


def _corruption(item: Item, has_gaps: bool) -> str:
    value = item.value
    if isinstance(value, str):
        if found := UNDECODED.search(value):
            byte = ord(found[0]) - 0xDC00
            return f"Its text has the byte 0x{byte:02X}, which is not UTF-8. Save the data as UTF-8."
        return "" if value.strip() else "Its text is empty."
    if getattr(value, "mode", None) == "F":
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and not has_gaps:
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
    places: Sequence[int],
) -> Samples:
    learned = features.of(places) if features else None
    if source.form == "images":
        return Samples(codes, images=stack_images(values, scale), features=learned)
    if source.form == "text":
        return Samples(codes, texts=values, features=learned)
    table = np.stack(values, dtype=np.float32, casting="unsafe")
    gaps = _impute(table) if source.has_gaps else None
    return Samples(codes, table=table, features=learned, gaps=gaps)


def _impute(table: NDArray[np.float32]) -> NDArray[np.bool_] | None:
    """Replaces each NaN by what the row's other values predict, and returns where it did.

    One constant for all would make the rows share a value, as a trigger does, and would not fit their other
    columns, as in an outlier.
    """
    gaps = np.isnan(table)
    if not gaps.any():
        return None
    step, spoilt = 1 + len(table) // _MAX_FITTED, np.flatnonzero(gaps.any(axis=0)).tolist()
    known = {at: table[~gaps[:, at], at] for at in spoilt}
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
            for at in spoilt:
                scaled[missing[:, at], at] -= scaled[missing[:, at]] @ precision[at] / precision[at, at]
            table[block] = np.where(missing, np.clip(scaled * spread + centre, low, high), table[block])
    for at, values in known.items():
        if 0 < len(usual := np.unique(values).astype(np.float64)) <= _FEW_VALUES:
            table[gaps[:, at], at] = usual[
                np.searchsorted((usual[1:] + usual[:-1]) / 2, table[gaps[:, at], at])
            ]
    return gaps
