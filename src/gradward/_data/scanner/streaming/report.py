"""Makes a `Scan` of a corpus: runs the streamed tests, adds those that need memory, and names the samples."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gradward._base.errors import ConfigError
from gradward._base.text import plural
from gradward._data.exclusions import (
    Contents,
    RowOrder,
    content_digest,
    content_size,
    record_order,
    rows_to_digest,
)
from gradward._data.readers.language.corpus import Corpus
from gradward._data.readers.language.samples import Sample
from gradward._data.readers.source import Item, Source, check_count
from gradward._data.scanner.collection import Collection
from gradward._data.scanner.findings import KINDS, Backdoor, Finding, minor_kinds
from gradward._data.scanner.gallery import Previews, shown_samples
from gradward._data.scanner.result import Scan
from gradward._data.scanner.streaming.search import Outcome
from gradward._data.screening.samples import Kind, Result

# A corpus up to this size is also given the tests that hold all texts in memory.
SMALL_SAMPLES, SMALL_BYTES = 10_000, 16 << 20
_NOUNS = {"chats": "chat", "pairs": "preference pair", "documents": "document"}
_EXCERPT = 160
_MAX_FLOODS = 20

InMemory = Callable[[Source, Sequence[Kind]], tuple[Collection, Sequence[Result]]]


def report_corpus(
    source: str,
    corpus: Corpus,
    found: Outcome,
    kinds: Sequence[Kind],
    required: Sequence[Kind],
    in_memory: InMemory,
    labelled: Scan | None,
) -> Scan:
    """`kinds` are tested if they suit the corpus. `required` ones that do not are reported untested.

    `labelled` is a scan of the same rows with their classes.
    """
    if not found.count:
        raise ConfigError("The data has no samples.")
    is_small, by_class = fits_in_memory(corpus, found), labelled.kinds if labelled else ()
    kinds = [
        kind
        for kind in kinds
        if kind in required or kind in by_class or (kind != "label" and (is_small or kind != "outlier"))
    ]
    if "label" in kinds and not labelled and "label" not in found.untested:
        found.untested["label"] = (
            "Flipped labels were not looked for: the data has none. Name them with --label NAME."
        )
    collection, texts = None, {}
    if is_small or "outlier" in kinds:
        check_count(found.count)
        texts = found.locator.samples(range(found.count))
        collection = _test_in_memory(
            found, texts, [kind for kind in kinds if kind in ("duplicate", "outlier")], in_memory
        )
    findings, backdoors = _findings(found), _backdoors(found)
    involved = {flag.index for flag in found.flags} | {row for flag in found.flags for row in flag.related}
    if labelled:
        findings, backdoors = _with_classes(findings, backdoors, labelled, found)
        involved |= {int(row) for each in findings for row in (each.sample, *each.related)}
        found.untested = {**labelled.untested, **found.untested}
        found.warnings += labelled.warnings
    flagged = sorted(involved)
    rows = {found.locator.name(row): row for row in flagged}
    if not texts:
        shown = [rows[sample] for sample in shown_samples(findings, backdoors)]
        texts = found.locator.samples([*shown, *(int(each[0]) for each in found.floods[:_MAX_FLOODS])])
    findings = _with_floods(findings, found, texts)
    untested = {kind: cause for kind in kinds if (cause := found.untested.get(kind, corpus.skipped))}
    shapes = ", ".join(
        plural(found.shapes[shape], noun) for shape, noun in _NOUNS.items() if found.shapes[shape]
    )
    labels = [f"Labels: {corpus.classes.column!r}."] if labelled and corpus.classes else []
    plain = found.shapes["plain chats"]
    also = [f"Also tested as chats: {plural(plain, 'document')}."] if plain else []
    return Scan(
        source=source,
        form="text",
        samples=found.count,
        classes=labelled.classes if labelled else 0,
        kinds=tuple(kinds),
        findings=tuple(findings),
        backdoors=tuple(backdoors),
        read=(*corpus.notes, *labels, f"Read as {shapes or 'no samples'}.", *also),
        warnings=tuple(dict.fromkeys([*corpus.warnings, *found.warnings, *untested.values()])),
        untested=untested,
        _order=None if found.locator.has_paths else _order(found, collection),
        _previews=Previews(
            collection, (), {found.locator.name(row): texts[row] for row in flagged if row in texts}
        ),
        _contents=_contents(corpus, found, rows),
    )


def fits_in_memory(corpus: Corpus, found: Outcome) -> bool:
    return found.count <= SMALL_SAMPLES and sum(piece.size for piece in corpus.pieces) <= SMALL_BYTES


def _with_classes(
    findings: list[Finding], backdoors: list[Backdoor], labelled: Scan, found: Outcome
) -> tuple[list[Finding], list[Backdoor]]:
    """Adds what only the tests of labelled text found."""
    taken = {(each.sample, each.kind) for each in findings}
    more = [
        dataclasses.replace(each, file=found.locator.file(int(each.sample)))
        for each in labelled.findings
        if each.kind != "corrupt" and (each.sample, each.kind) not in taken
    ]
    fresh = {each.sample for each in more if each.kind == "backdoor"}
    return (
        sorted([*findings, *more], key=lambda each: (KINDS.index(each.kind), -each.score)),
        [*backdoors, *(each for each in labelled.backdoors if fresh.intersection(each.samples))],
    )


def _test_in_memory(
    found: Outcome, texts: dict[int, Sample], kinds: Sequence[Kind], run: InMemory
) -> Collection:
    def item(row: int) -> Item:
        if row not in texts:
            return Item(row, problem="It cannot be read.")
        return Item(row, texts[row]._replace(system="").text() or texts[row].system)

    collection, results = run(Source("text", found.count, map(item, range(found.count))), kinds)
    taken = {(flag.index, flag.kind) for flag in found.flags if not flag.mild}
    found.flags = [
        flag for flag in found.flags if not flag.mild
    ]  # These tests find near copies more exactly.
    for result in results:
        for flag in result.flags:
            row, related = (
                collection.positions[flag.index],
                tuple(collection.positions[at] for at in flag.related),
            )
            own = texts[row].system, texts[row].media
            others = [each for each in related if (texts[each].system, texts[each].media) != own]
            if (row, flag.kind) not in taken and not others:
                found.flags.append(dataclasses.replace(flag, index=row, related=related))
        found.warnings += result.notes
        found.untested = {**result.untested, **found.untested}
    return collection


def _findings(found: Outcome) -> list[Finding]:
    name, minor = found.locator.name, minor_kinds(found.flags, found.count)
    rules = {row: rule for rule, rows in found.backdoors for row in rows}
    lines = found.surveyed.rows(np.array([flag.index for flag in found.flags], np.int64))["line"].tolist()
    findings = []
    for flag, line in zip(found.flags, lines, strict=True):
        rule = rules[flag.index] if flag.kind == "backdoor" else None
        findings.append(
            Finding(
                name(flag.index),
                flag.kind,
                round(float(flag.score), 6),
                flag.reason,
                related=tuple(map(name, flag.related)),
                line=found.locator.line(flag.index, line),
                minor=flag.mild and flag.kind in minor,
                file=found.locator.file(flag.index),
                trigger=" | ".join(dict.fromkeys(rule.triggers)) or None if rule else None,
                payload=rule.payload if rule else None,
            )
        )
    return sorted(findings, key=lambda each: (KINDS.index(each.kind), -each.score))


def _with_floods(findings: list[Finding], found: Outcome, texts: dict[int, Sample]) -> list[Finding]:
    """A flood's payload is the text that is copied."""
    payloads: dict[int | str, str] = {}
    for rows in found.floods:
        if sample := texts.get(int(rows[0])):
            payloads |= dict.fromkeys(map(found.locator.name, rows.tolist()), sample.text()[:_EXCERPT])
    return [
        dataclasses.replace(each, payload=payloads[each.sample])
        if each.kind == "duplicate" and each.sample in payloads
        else each
        for each in findings
    ]


def _backdoors(found: Outcome) -> list[Backdoor]:
    return [
        Backdoor(
            None,
            tuple(map(found.locator.name, rows)),
            tuple(dict.fromkeys(rule.triggers)),
            payload=rule.payload,
        )
        for rule, rows in found.backdoors
    ]


def _order(found: Outcome, collection: Collection | None) -> RowOrder:
    """For a dataset whose samples have been transformed, so that their content cannot be matched."""
    if collection and collection.order:
        return collection.order
    rows = sorted(rows_to_digest(min(found.count, SMALL_SAMPLES // 10)))
    texts = {row: sample.text() for row, sample in found.locator.samples(rows).items()}
    summaries = {row: (content_digest(text), content_size(text)) for row, text in texts.items()}
    return record_order(found.count, summaries, [], None)


def _contents(corpus: Corpus, found: Outcome, rows: dict[int | str, int]) -> Contents:
    def digests(wanted: Sequence[int]) -> Iterator[str]:
        return (
            f"{digest:016x}" for digest in found.surveyed.rows(np.array(wanted, np.int64))["digest"].tolist()
        )

    known = {
        name: digest
        for name, digest in zip(rows, digests(list(rows.values())), strict=True)
        if int(digest, 16)
    }
    later = Counter(found.exact[0].tolist())
    copies = dict(zip(digests(list(later)), (count + 1 for count in later.values()), strict=True))
    return Contents(corpus.fields.text, corpus.fields.ignore, known, copies)
