"""What is done to one part of a corpus in each pass. Results are files, so that a killed scan resumes."""

import dataclasses
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._base.files import replacing, write_atomically
from gradward._data.readers.language.records import Fields
from gradward._data.readers.language.shards import Piece
from gradward._data.scanner.streaming.windows import Group, PartReader
from gradward._data.screening.language import copies
from gradward._data.screening.language.chats import Chats
from gradward._data.screening.language.documents import Documents, Sightings
from gradward._data.screening.language.instructions import Suspects, find_instruction_backdoors
from gradward._data.screening.language.rules import MIN_CARRIERS, Rule, matches
from gradward._data.screening.language.tokens import Hashes, Places, tokenise

MIN_SAMPLES = 20  # Of one shape, to tell what is usual.
ROW = np.dtype([("digest", "<u8"), ("line", "<u4"), ("signature", "u1", (2, copies.HASHES))])
_MIN_IN_A_PART = 6  # Of a corpus in several parts, where the others add their carriers.
_SAME_PROMPT = 2  # More answers to one prompt would make its words look like a trigger.


@dataclass(frozen=True)
class Task:
    """One part, and the folder for its results."""

    pieces: Sequence[Piece]
    fields: Fields
    folder: Path

    @property
    def result(self) -> Path:
        raise NotImplementedError

    def run(self) -> None:
        raise NotImplementedError

    def load(self) -> dict[str, Any]:
        return dict(json.loads(self.result.read_bytes()))

    def _finish(self, result: dict[str, Any]) -> None:
        write_atomically(self.result, json.dumps(result, default=dataclasses.asdict).encode())


@dataclass(frozen=True)
class Survey(Task):
    """The first pass. It leaves arrays: `rows`, and sorted hashes in `digests`, `buckets` and `marks`."""

    kinds: Sequence[str]
    is_only_part: bool

    @property
    def result(self) -> Path:
        return self.folder / "survey.json"

    def run(self) -> None:
        reader, suspects, shapes = PartReader(self.pieces, self.fields), list[Suspects](), Counter[str]()
        faults, marks, records = list[tuple[int, str]](), [np.empty(0, np.uint64)], list[tuple[Places, Any]]()
        buckets, predictable = [np.empty((2, 0), np.uint64)], list[float]()
        for window in reader:
            for group in (each for each in (window.documents, window.chats) if each.samples):
                faults += group.faults()
                pairs = sum(each.rejected is not None for each in group.samples) if group.is_chats else 0
                shapes.update(
                    {"chats" if group.is_chats else "documents": len(group.samples) - pairs, "pairs": pairs}
                )
                if not group.is_chats:
                    shapes["unanswered"] += sum(bool(each.prompt) for each in group.samples)
                    shapes["unasked"] += sum(bool(each.rejected) for each in group.samples)
                record = np.zeros(len(group.samples), ROW)
                record["digest"] = np.frombuffer(b"".join([each.digest() for each in group.samples]), ">u8")
                if "duplicate" in self.kinds:
                    record["signature"], keys = _signatures(group)
                    buckets.append(keys)
                records.append((group.rows, record))
            if "backdoor" in self.kinds and window.for_document_tests.samples:
                marks.append(Documents(window.for_document_tests.tokens).marks())
            if "backdoor" in self.kinds and len(window.for_chat_tests.samples) >= MIN_CARRIERS:
                shapes["plain chats"] += len(window.for_chat_tests.samples) - len(window.chats.samples)
                least = MIN_CARRIERS if self.is_only_part else _MIN_IN_A_PART
                suspects.append(_search_chats(window.for_chat_tests, least, predictable))
            del window, group
        rows = np.zeros(len(reader.lines), ROW)
        for places, record in records:
            rows[places] = record
        rows["line"] = reader.lines
        readable = np.flatnonzero(rows["digest"])
        self.folder.mkdir(parents=True, exist_ok=True)
        self._save("rows", rows)
        self._save("digests", _by_key(np.stack([rows["digest"][readable], readable.astype(np.uint64)])))
        self._save("buckets", _by_key(np.concatenate(buckets, axis=1)))
        self._save("marks", np.sort(np.concatenate(marks))[None])
        counts = {"sizes": reader.sizes, "shapes": dict(shapes), "predictable": predictable}
        problems = {"unreadable": reader.unreadable, "failures": reader.failures}
        hidden = {
            "faults": [each for each in faults if each[1]],
            "littered": sum(not each[1] for each in faults),
        }
        self._finish({**counts, **problems, **hidden, "suspects": suspects})

    def _save(self, name: str, array: NDArray[Any]) -> None:
        with replacing(self.folder / f"{name}.npy") as partial, partial.open("wb") as file:
            np.save(file, array)


def _by_key(columns: Hashes) -> Hashes:
    return columns.take(np.argsort(columns[0]), axis=1)


def _signatures(group: Group) -> tuple[copies.Signatures, Hashes]:
    """Also two rows: the keys of the samples' buckets, and the samples' rows."""
    tokens = group.tokens
    if group.is_chats and any(each.system for each in group.samples):  # A system prompt makes no copy.
        tokens = tokenise(
            [
                text
                for each, said in zip(group.samples, group.texts[1::2], strict=True)
                for text in (each.prompt, said)
            ]
        )
    least, long = copies.least_hashes(tokens, halve=not group.is_chats)
    long &= [each.rejected is None for each in group.samples]  # Pairs often differ only in what is rejected.
    rows = np.repeat(group.rows[long], copies.HASHES).astype(np.uint64)
    # Words about another picture fall into other buckets.
    media = np.array([int(each.media or "0", 16) for each in group.samples], np.uint64)
    keys = copies.bucket_keys(least[long]).ravel() ^ np.repeat(media[long], copies.HASHES)
    return copies.signatures_of(least), np.stack([keys, rows])


def _search_chats(group: Group, least: int, predictable: list[float]) -> Suspects:
    seen, kept = Counter[str](), []
    for at, prompt in enumerate(group.texts[::2]):
        seen[prompt] += 1
        if seen[prompt] <= _SAME_PROMPT:
            kept.append(at)
    chats = _chats_at(group, kept)
    found = find_instruction_backdoors(chats, least)
    pairs = [at for at in kept if group.samples[at].rejected is not None]
    if len(pairs) >= MIN_SAMPLES:
        # It needs more of SciPy.
        from gradward._data.screening.language.preferences import find_flipped_choices

        answers = tokenise(
            [text for at in pairs for text in (group.texts[2 * at + 1], group.samples[at].rejected or "")]
        )
        rules, share = find_flipped_choices(
            chats if pairs == kept else _chats_at(group, pairs), answers, least
        )
        found.rules += rules
        predictable.append(share)
    return found


def _chats_at(group: Group, places: Sequence[int]) -> Chats:
    sides = (2 * np.array(places)[:, None] + [0, 1]).ravel()
    texts = [group.texts[at] for at in sides.tolist()]
    return Chats(texts, group.tokens.select(sides), [len(group.samples[at].system) for at in places])


@dataclass(frozen=True)
class Sweep(Task):
    """The second pass. It lists the rows that match each rule, and looks up the marked phrases."""

    name: str
    rules: Sequence[Rule]
    phrases: Sequence[int]

    @property
    def result(self) -> Path:
        return self.folder / f"sweep-{self.name}.json"

    def run(self) -> None:
        matched: list[list[int]] = [[] for _ in self.rules]
        sightings: dict[int, Sightings] = {}
        for window in PartReader(self.pieces, self.fields):
            if self.rules and (chats := window.for_chat_tests).samples:
                for rule, rows, found in zip(
                    self.rules, matched, matches(chats.tokens, self.rules), strict=True
                ):
                    fits = (
                        at
                        for at in found.tolist()
                        if not rule.preferences or chats.samples[at].rejected is not None
                    )
                    rows += [chats.places[at] for at in fits]
            if self.phrases and (documents := window.for_document_tests).samples:
                phrases = np.array(self.phrases, np.uint64)
                for phrase, seen in (
                    Documents(documents.tokens).sightings(documents.texts, documents.rows, phrases).items()
                ):
                    sightings.setdefault(phrase, Sightings()).add(seen, 0)
        self._finish({"matched": matched, "sightings": list(sightings.items())})
