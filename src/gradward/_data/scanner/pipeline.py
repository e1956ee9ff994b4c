"""The `scan` function: reads a data set, screens it, and names the samples that were flagged."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from gradward._data.readers.language.corpus import Corpus, open_object, open_shards
from gradward._data.readers.language.listing import list_shards
from gradward._data.readers.objects import holds_tensors, is_pair, read_object
from gradward._data.readers.source import NO_LABEL, ReadOptions, Source
from gradward._data.scanner.collection import Collection, collect
from gradward._data.scanner.features import FeatureCollector, batch_caller, load_encoder, text_encoder
from gradward._data.scanner.findings import (
    KINDS,
    NEED_LABELS,
    Backdoor,
    Finding,
    UsualKinds,
    default_kinds,
    minor_kinds,
    parse_kinds,
)
from gradward._data.scanner.gallery import Previews
from gradward._data.scanner.labels import MULTI_LABEL, Label
from gradward._data.scanner.resizing import MAX_SIDE
from gradward._data.scanner.result import Scan
from gradward._data.scanner.streaming.engines import Engine
from gradward._data.scanner.streaming.labelled import scan_classes
from gradward._data.scanner.streaming.report import report_corpus
from gradward._data.scanner.streaming.search import search_corpus
from gradward._data.scanner.streaming.workspace import workspace
from gradward._data.screening.samples import Kind, Progress, Result, Samples

_ENCODER_SIDE = 256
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
    tokenizer: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    executor: Callable[..., Any] | None = None,
) -> Scan:
    """Look for corrupt, duplicated, outlying, mislabelled and backdoored samples.

    `data` is a path, an array, a data frame or a map-style dataset, and `labels` replaces its labels.
    `label`, `text` and `ignore_columns` name columns, where the guess will not do. `features` is an array
    with a row for each sample, or a function from a batch to such rows. `encoder` names a Hugging Face model
    to compute them. If one of the `kinds` cannot be tested, the scan is not `clean`: see its `untested`.

    Text without classes (chats, preference pairs, documents, or ids of a `tokenizer`) is streamed, also from
    an iterable. That uses `workers` processes, by default one for each core, or the datatrove executor that
    `executor` makes. With a `work_dir`, which a cluster's machines must share, an interrupted scan resumes.

    A clean verdict is no proof: docs/scan.md says what the tests miss.
    """
    usual = kinds is None or isinstance(kinds, UsualKinds)
    asked = () if kinds is None or (usual and not kinds) else parse_kinds(kinds)
    if labels is None and is_pair(data):
        data, labels = data
    _check_arguments(labels, label, features, encoder, max_pixels, seed)
    _check_engine(workers, work_dir, executor)
    side = None if callable(features) else _ENCODER_SIDE if encoder else 2 * MAX_SIDE
    texts, ignored = ((each,) if isinstance(each, str) else tuple(each) for each in (text, ignore_columns))
    options = ReadOptions(NO_LABEL if labels is not None else label, texts, max_pixels, side, ignored)
    path = Path(os.path.expanduser(data)) if isinstance(data, str | os.PathLike) else None
    name = os.fspath(data) if path else type(data).__name__
    with _progress_reporter(progress) as report, workspace(work_dir) as folder:

        def in_memory(source: Source, kinds: Sequence[Kind]) -> tuple[Collection, Sequence[Result]]:
            # A streamed search for backdoors encodes only the prompts that it suspects.
            needed = kinds or "backdoor" not in wanted
            model = _feature_extractor(source, features, encoder, data) if needed else None
            collection = collect(source, _label_list(labels), model, report)
            return collection, _screen(collection.samples, kinds, seed, report) if collection.samples else []

        opened = _open(path or data, options, os.fspath(tokenizer or ""), folder, labels is None)
        if isinstance(opened, Corpus):
            wanted = parse_kinds([*(KINDS if usual else asked), "corrupt"])
            required = asked if features is None else parse_kinds([*asked, "outlier"])
            encode = text_encoder(os.fspath(encoder)) if encoder else None
            found = search_corpus(opened, wanted, Engine(workers, executor, folder, report), encode)

            def with_classes(column: str) -> Scan:
                source = _open(path or data, dataclasses.replace(options, label=column), "", folder, True)
                assert isinstance(source, Source)  # No corpus has a label that is named.
                usual_kinds = default_kinds(None) if usual else ()
                tests = [kind for kind in NEED_LABELS if kind in asked or kind in usual_kinds]
                return _report(name, None, source, *in_memory(source, tests), tests)

            labelled = scan_classes(opened, found, wanted, with_classes)
            return report_corpus(name, opened, found, wanted, required, in_memory, labelled)
        if ignored and not opened.named_columns:
            raise ConfigError("This data has no named columns, so none can be ignored.")
        wanted = parse_kinds([*asked, *default_kinds(label)]) if usual else asked
        collection, results = in_memory(opened, wanted)
    notes = [f"Features: {os.fspath(encoder)}."] if encoder else []
    return _report(
        name, path, dataclasses.replace(opened, notes=[*opened.notes, *notes]), collection, results, wanted
    )


def _open(data: Any, options: ReadOptions, tokenizer: str, folder: Path, may_stream: bool) -> Corpus | Source:
    if isinstance(data, Path):
        shards = list_shards(data.absolute(), tokenizer) if may_stream else None
        return (shards and open_shards(shards, options, tokenizer)) or read_path(data, options)
    if tokenizer:
        raise ConfigError("`tokenizer` is for token files. Give their path, or decode the samples first.")
    return (open_object(data, options, folder) if may_stream else None) or read_object(data, options)


def _report(
    name: str,
    path: Path | None,
    source: Source,
    collection: Collection,
    results: Sequence[Result],
    wanted: Sequence[Kind],
) -> Scan:
    if (order := collection.order) and path and path.is_file():
        order = dataclasses.replace(order, file=digest_of(path)[0])
    findings = _findings(collection, results)
    warnings = [*source.warnings, *collection.warnings, *(note for each in results for note in each.notes)]
    # Unreadable samples are always reported: no other test has seen them.
    wanted = parse_kinds([*wanted, "corrupt"])
    untested = _untested(wanted, source, collection, results)
    return Scan(
        source=name,
        form=source.form,
        samples=source.count,
        classes=len(collection.classes.names),
        kinds=tuple(wanted),
        findings=tuple(sorted(findings, key=lambda each: (KINDS.index(each.kind), -each.score))),
        backdoors=tuple(_backdoors(collection, results)),
        read=tuple(source.notes),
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


def _check_engine(workers: Any, work_dir: Any, executor: Any) -> None:
    if workers is not None and not (isinstance(workers, Integral) and int(workers) > 0):
        raise ConfigError("The number of workers must be a whole number from 1.")
    if executor is not None and not callable(executor):
        raise ConfigError(
            "`executor` takes a datatrove executor's class, or a functools.partial of it, not an instance."
        )
    if executor is not None and work_dir is None:
        raise ConfigError("An executor needs a `work_dir` that all its machines can read and write.")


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
    minor = minor_kinds(flags, len(found.positions))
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
            minor=flag.mild and flag.kind in minor,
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
