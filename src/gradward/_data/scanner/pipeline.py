"""The `scan` function: reads a data set, screens it, and names the samples that were flagged."""

import contextlib
import dataclasses
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from rich import progress as bars
from rich.console import Console

from gradward._base.errors import ConfigError
from gradward._base.files import digest_of
from gradward._data.images import MAX_PIXELS
from gradward._data.readers.arrays import as_array, is_tensor
from gradward._data.readers.dispatch import read_path
from gradward._data.readers.objects import holds_tensors, is_pair, read_object
from gradward._data.readers.source import NO_LABEL, ReadOptions, Source
from gradward._data.scanner.collection import Collection, collect
from gradward._data.scanner.features import FeatureCollector, batch_caller, load_encoder
from gradward._data.scanner.findings import KINDS, NEED_LABELS, Backdoor, Finding, default_kinds, parse_kinds
from gradward._data.scanner.gallery import Previews
from gradward._data.scanner.labels import MULTI_LABEL, Label
from gradward._data.scanner.resizing import MAX_SIDE
from gradward._data.scanner.result import Scan
from gradward._data.screening.samples import Kind, Progress, Result, Samples

_ENCODER_SIDE = 256
# Mild findings of one kind are minor up to this number, or this share of the samples.
_MINOR_COUNT, _MINOR_SHARE = 2, 0.002

_QUIET_SECONDS = 10


def scan(
    data: Any,
    labels: Any = None,
    *,
    label: str | None = None,
    text: str | Iterable[str] = (),
    ignore_columns: str | Iterable[str] = (),
    features: Any = None,
    encoder: str | os.PathLike[str] | None = None,
    kinds: str | Iterable[str] | None = None,
    max_pixels: int = MAX_PIXELS,
    seed: int = 0,
    progress: bool | Progress = True,
) -> Scan:
    """Look for corrupt, duplicated, outlying, mislabelled and backdoored samples.

    `data` is a path, an array, a data frame or a map-style dataset, and `labels` replaces its labels.
    `label`, `text` and `ignore_columns` name columns, where the guess will not do. `features` is an array
    with a row for each sample, or a function from a batch to such rows. `encoder` names a Hugging Face model
    to compute them. If one of the `kinds` cannot be tested, the scan is not `clean`: see its `untested`.

    A clean verdict is no proof: docs/scan.md says what the tests miss.
    """
    wanted = default_kinds(label) if kinds is None else parse_kinds(kinds)
    if labels is None and is_pair(data):
        data, labels = data
    _check_arguments(labels, label, features, encoder, max_pixels, seed)
    side = None if callable(features) else _ENCODER_SIDE if encoder else 2 * MAX_SIDE
    texts, ignored = ((each,) if isinstance(each, str) else tuple(each) for each in (text, ignore_columns))
    is_path = isinstance(data, str | os.PathLike)
    with _progress_reporter(progress) as report:
        options = ReadOptions(NO_LABEL if labels is not None else label, texts, max_pixels, side, ignored)
        source = read_path(Path(os.path.expanduser(data)), options) if is_path else read_object(data, options)
        if ignored and not source.named_columns:
            raise ConfigError("This data has no named columns, so none can be ignored.")
        model = _feature_extractor(source, features, encoder, data)
        collection = collect(source, _label_list(labels), model, report)
        results = _screen(collection.samples, wanted, seed, report) if collection.samples else []
    if (order := collection.order) and is_path and os.path.isfile(file := os.path.expanduser(data)):
        order = dataclasses.replace(order, file=digest_of(Path(file))[0])
    findings = _findings(collection, results)
    warnings = [*source.warnings, *collection.warnings, *(note for each in results for note in each.notes)]
    # Unreadable samples are always reported: no other test has seen them.
    wanted = parse_kinds([*wanted, "corrupt"])
    untested = _untested(wanted, source, collection, results)
    return Scan(
        source=os.fspath(data) if is_path else type(data).__name__,
        form=source.form,
        samples=source.count,
        classes=len(collection.classes.names),
        kinds=wanted,
        findings=tuple(sorted(findings, key=lambda each: (KINDS.index(each.kind), -each.score))),
        backdoors=tuple(_backdoors(collection, results)),
        read=(*source.notes, *([f"Features: {os.fspath(encoder)}."] if encoder else [])),
        warnings=tuple(dict.fromkeys([*warnings, *untested.values()])),
        untested=untested,
        _order=order,
        _previews=Previews(collection, source.columns),
    )


def _check_arguments(
    labels: Any, label: Any, features: Any, encoder: Any, max_pixels: int, seed: Any
) -> None:
    if isinstance(labels, str) or not (label is None or isinstance(label, str)):
        raise ConfigError("`labels` takes a label for each sample, and `label` the name of a column.")
    if not (labels is None or isinstance(labels, Iterable)) or getattr(labels, "ndim", 1) == 0:
        raise ConfigError("`labels` takes a label for each sample, not a single value.")
    if labels is not None and label is not None:
        raise ConfigError("Give `labels` or `label`, not both.")
    if features is not None and encoder is not None:
        raise ConfigError("Give `features` or `encoder`, not both.")
    if max_pixels < 1 or not isinstance(seed, Integral) or int(seed) < 0:
        raise ConfigError("The limit on pixels must be at least 1, and the seed a whole number from 0.")


def _label_list(labels: Any) -> Sequence[Any] | None:
    if labels is None:
        return None
    return list(as_array(labels) if is_tensor(labels) or hasattr(labels, "__array__") else labels)


def _feature_extractor(source: Source, features: Any, encoder: Any, data: Any) -> FeatureCollector | None:
    if encoder is not None:
        return FeatureCollector(source.count, load_encoder(os.fspath(encoder), source.form))
    if callable(features):
        return FeatureCollector(source.count, batch_caller(features, holds_tensors(data)))
    return None if features is None else FeatureCollector(source.count, given=features)


def _screen(samples: Samples, kinds: Sequence[Kind], seed: int, progress: Progress) -> list[Result]:
    """Runs the tests. Importing them takes a second, which an error in reading should not wait for."""
    results = []
    if "backdoor" in kinds:
        from gradward._data.screening.backdoor.search import find_backdoors

        results.append(find_backdoors(samples, seed=seed, progress=progress))
    if faults := [kind for kind in kinds if kind not in ("backdoor", "corrupt")]:
        from gradward._data.screening.quality import find_faults

        results.append(find_faults(samples, kinds=faults, seed=seed, progress=progress))
    return results


def _untested(
    kinds: Sequence[Kind], source: Source, found: Collection, results: Sequence[Result]
) -> dict[Kind, str]:
    causes: dict[Kind, str] = dict.fromkeys(KINDS, source.skipped)
    if found.samples is None:
        causes |= {
            kind: "No sample could be read, so no other test ran." for kind in KINDS if kind != "corrupt"
        }
    for result in results:
        causes |= result.untested
    if found.classes.limitation:
        causes |= dict.fromkeys(NEED_LABELS, found.classes.limitation)
    return {kind: causes[kind] for kind in kinds if causes[kind]}


def _findings(found: Collection, results: Sequence[Result]) -> Iterable[Finding]:
    def label_at(position: int) -> Label:
        return None if found.labels[position] == MULTI_LABEL else found.labels[position]

    for at, cause in sorted(found.corrupt.items()):
        yield Finding(found.names[at], "corrupt", 1.0, cause, label_at(at), line=found.lines[at])
    flags = [flag for result in results for flag in result.flags]
    mild = Counter(flag.kind for flag in flags if flag.mild)
    usual = max(_MINOR_COUNT, _MINOR_SHARE * len(found.positions))
    for flag in flags:
        position = found.positions[flag.index]
        yield Finding(
            found.names[position],
            flag.kind,
            round(float(flag.score), 6),
            flag.reason,
            label_at(position),
            found.classes.name_of(flag.likely_label),
            tuple(found.names[found.positions[index]] for index in flag.related),
            found.lines[position],
            minor=flag.mild and mild[flag.kind] <= usual,
        )


def _backdoors(found: Collection, results: Sequence[Result]) -> Iterable[Backdoor]:
    for trigger in (trigger for result in results for trigger in result.triggers):
        samples = tuple(found.names[found.positions[index]] for index in trigger.members)
        yield Backdoor(found.classes.name_of(trigger.label), samples, tuple(trigger.tokens), trigger.pattern)


@contextlib.contextmanager
def _progress_reporter(wanted: bool | Progress) -> Iterator[Progress]:
    """Reports on standard error: a bar on a terminal, and otherwise a line now and then."""
    if callable(wanted):
        yield wanted
        return
    log = Console(stderr=True, markup=False, emoji=False, highlight=False)
    if not wanted:
        yield lambda *_: None
    elif not log.is_terminal:
        yield _ProgressLines(log)
    else:
        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
        )
        with bars.Progress(*columns, console=log, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("Opening", total=None)
            yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total)


class _ProgressLines:
    """Prints progress to a log: a line for each stage, and another every few seconds."""

    def __init__(self, log: Console) -> None:
        self._log, self._stage, self._printed_at = log, "", 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage or time.monotonic() - self._printed_at > _QUIET_SECONDS:
            self._stage, self._printed_at = stage, time.monotonic()
            self._log.print(f"{stage}: {done / total:.0%}" if done and total else stage, soft_wrap=True)
