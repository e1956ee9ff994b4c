"""Runs through a source once: sets the corrupt items aside, and packs the rest for the tests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._base.errors import ConfigError
from gradward._base.text import plural
from gradward._data.intake.characters import odd_character
from gradward._data.intake.order import Order, digest_of, order_of, rows_to_digest, size_of
from gradward._data.provenance.names import canonical
from gradward._data.scanner import pictures
from gradward._data.scanner.features import Features
from gradward._data.scanner.gaps import fill_gaps
from gradward._data.scanner.labels import Label, as_tags, classes_of, length_of, plain
from gradward._data.scanner.readers.lines import UNDECODED
from gradward._data.scanner.source import Item, Source
from gradward._data.screening.samples import Progress, Samples

_MOST_VALUES = 1 << 30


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
    order: Order | None  # None where the names are paths.


def collect(
    source: Source, labels: Sequence[Any] | None, features: Features | None, progress: Progress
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
        plain_labels.append(label and canonical(label) if is_folder else plain(label))
        lengths.append(length_of(label))
        if problem := item.problem or _fault(item, source.has_gaps):
            corrupt[place] = problem
            continue
        if place in digested and isinstance(item.name, int):
            marks[place] = digest_of(item.value if item.given is None else item.given), size_of(item.value)
        if source.form == "images":
            values[place] = pictures.small(item.value, source.count)
        else:
            values[place] = item.value
        if source.form == "table" and item.value.size * source.count > _MOST_VALUES:
            raise ConfigError(
                f"{source.count:,} samples of {item.value.size:,} values are too many. "
                "Scan a part, or features from a model."
            )
        # Such a text stays in, since the character may be a backdoor's trigger.
        if source.form == "text" and (odd := odd_character(item.value)):
            corrupt[place] = f"Its text {odd}."
        if features:
            features.add(place, item)
    progress("Reading", source.count, source.count)

    readable = list(values)
    have_paths = any(isinstance(name, str) for name in names[:1])
    plain_labels = as_tags(plain_labels, lengths)
    classes = classes_of(
        [plain_labels[place] for place in readable],
        free_form=labels is None and have_paths,
        listed=2 * lengths.count(None) < len(lengths),
    )
    left_out = {readable[at]: cause for at, cause in classes.broken.items()}
    scale = pictures.Scale(list(values.values()) if source.form == "images" else [])
    left_out |= {readable[at]: cause for at, cause in scale.out_of_range().items()}
    left_out |= features.finish() if features else {}
    kept = [at for at, place in enumerate(readable) if place not in left_out]
    places = [readable[at] for at in kept]
    samples, codes = None, None
    if places:
        codes = None if classes.codes is None else classes.codes[kept]
        samples = _packed(source, [values.pop(at) for at in places], codes, scale, features, places)
    corrupt = left_out | corrupt
    marks = {place: mark for place, mark in marks.items() if place not in corrupt}
    order = None if have_paths else order_of(source.count, marks, places, codes)
    warnings = [*filter(None, [classes.not_classes]), *_gaps(samples, source.columns)]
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


def _gaps(samples: Samples | None, columns: Sequence[str]) -> list[str]:
    if samples is None or samples.gaps is None:
        return []
    counts = samples.gaps.sum(axis=0)
    most = [f"{columns[at][:40]!r} ({counts[at]:,})" for at in np.argsort(-counts)[:5] if counts[at]]
    rows = plural(int(samples.gaps.any(axis=1).sum()), "row")
    return [f"Values are missing in {rows}, most in {', '.join(most)}. The tests used estimates for them."]


def _fault(item: Item, has_gaps: bool) -> str:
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


def _packed(
    source: Source,
    values: list[Any],
    codes: NDArray[np.int64] | None,
    scale: pictures.Scale,
    features: Features | None,
    places: Sequence[int],
) -> Samples:
    learned = features.of(places) if features else None
    if source.form == "images":
        return Samples(codes, images=pictures.stacked(values, scale), features=learned)
    if source.form == "text":
        return Samples(codes, texts=values, features=learned)
    table = np.stack(values, dtype=np.float32, casting="unsafe")
    gaps = fill_gaps(table) if source.has_gaps else None
    return Samples(codes, table=table, features=learned, gaps=gaps)
