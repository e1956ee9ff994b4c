"""Runs through a source once: sets the corrupt items aside, and packs the rest for the tests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._errors import ConfigError
from gradward._intake.characters import odd_character
from gradward._scan import pictures
from gradward._scan.features import Features
from gradward._scan.labels import Label, classes_of, plain
from gradward._scan.readers.lines import UNDECODED
from gradward._scan.source import Item, Source
from gradward._screening.samples import Progress, Samples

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


def collect(
    source: Source, labels: Sequence[Any] | None, features: Features | None, progress: Progress
) -> Collection:
    if labels is not None and len(labels) != source.count:
        raise ConfigError(f"There are {source.count:,} samples and {len(labels):,} labels.")
    names, lines, plain_labels = [], [], []
    values: dict[int, Any] = {}
    corrupt: dict[int, str] = {}
    for place, item in enumerate(source.items):
        if place % 64 == 0:
            progress("Reading", place, source.count)
        names.append(item.name)
        lines.append(item.line)
        plain_labels.append(plain(item.label if labels is None else labels[place]))
        if problem := item.problem or _fault(item):
            corrupt[place] = problem
            continue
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
    in_folders = labels is None and any(isinstance(name, str) for name in names[:1])
    classes = classes_of([plain_labels[place] for place in readable], free_form=in_folders)
    left_out = {readable[at]: cause for at, cause in classes.broken.items()}
    scale = pictures.Scale(list(values.values()) if source.form == "images" else [])
    left_out |= {readable[at]: cause for at, cause in scale.out_of_range().items()}
    left_out |= features.finish() if features else {}
    kept = [at for at, place in enumerate(readable) if place not in left_out]
    places = [readable[at] for at in kept]
    samples = None
    if places:
        codes = None if classes.codes is None else classes.codes[kept]
        samples = _packed(source, [values.pop(at) for at in places], codes, scale, features, places)
    warnings = classes.warnings if places else ["No sample could be read, so no other test ran."]
    return Collection(
        samples, places, names, lines, plain_labels, classes.names, left_out | corrupt, warnings
    )


def _fault(item: Item) -> str:
    value = item.value
    if isinstance(value, str):
        if found := UNDECODED.search(value):
            byte = ord(found[0]) - 0xDC00
            return f"Its text has the byte 0x{byte:02X}, which is not UTF-8. Save the data as UTF-8."
        return "" if value.strip() else "Its text is empty."
    if getattr(value, "mode", None) == "F":
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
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
    return Samples(codes, table=np.stack(values, dtype=np.float32, casting="unsafe"), features=learned)
