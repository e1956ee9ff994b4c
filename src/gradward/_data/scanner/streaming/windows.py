"""Reads a part of a corpus in windows of bounded size, and sorts their samples by shape."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from gradward._base.errors import ArtefactError
from gradward._data.characters import SOFT_HYPHEN, harmless_in_document, hidden_character
from gradward._data.readers.files import UNDECODED
from gradward._data.readers.language.corpus import read_samples
from gradward._data.readers.language.plain_chats import as_chat
from gradward._data.readers.language.records import Fields
from gradward._data.readers.language.samples import Sample
from gradward._data.readers.language.shards import BLANK, Piece
from gradward._data.screening.language.tokens import Places, Tokens, tokenise

EMPTY = "Its text is empty."
_MAX_CHARACTERS, _MAX_SAMPLES = 36 << 20, 200_000


@dataclass
class Group:
    """A window's samples of one shape, with their rows in the part."""

    samples: list[Sample] = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    is_chats: bool = False

    @functools.cached_property
    def rows(self) -> Places:
        return np.array(self.places, np.int64)

    @functools.cached_property
    def texts(self) -> list[str]:
        """One for each document. For each chat two: what the model is given, and what it learns to say."""
        if not self.is_chats:
            return [
                each.text() if each.prompt or each.system or each.calls else each.answer
                for each in self.samples
            ]
        texts = [""] * (2 * len(self.samples))
        texts[::2] = [
            f"{each.system}\n{each.prompt}" if each.system else each.prompt for each in self.samples
        ]
        texts[1::2] = [f"{each.calls}\n{each.answer}" if each.calls else each.answer for each in self.samples]
        return texts

    @functools.cached_property
    def tokens(self) -> Tokens:
        return tokenise(self.texts)

    def faults(self) -> Iterator[tuple[int, str]]:
        """The rows with a hidden character, and why. Those with harmless ones have no reason."""
        suspects = {*(self.tokens.odd // (1 + self.is_chats)).tolist()}
        if self.is_chats:
            pairs = [at for at, each in enumerate(self.samples) if each.rejected]
            suspects.update(
                pairs[at] for at in tokenise([self.samples[at].rejected or "" for at in pairs]).odd
            )
        for at in sorted(suspects):
            if hidden_character(text := self.samples[at].text()):
                yield (
                    self.places[at],
                    _fault(text, SOFT_HYPHEN if self.is_chats else harmless_in_document(text)),
                )


def _fault(text: str, allowed: str) -> str:
    if found := UNDECODED.search(text):
        byte = ord(found[0]) - 0xDC00
        return f"Its text has the byte 0x{byte:02X}, which is not UTF-8. Save the data as UTF-8."
    return f"Its text {odd}." if (odd := hidden_character(text, allowed)) else ""


@dataclass
class Window:
    documents: Group = field(default_factory=Group)
    chats: Group = field(default_factory=lambda: Group(is_chats=True))

    @functools.cached_property
    def for_chat_tests(self) -> Group:
        """The chats, and the documents that can be read as chats."""
        plain = [
            (chat, place)
            for sample, place in zip(self.documents.samples, self.documents.places, strict=True)
            if (chat := as_chat(sample.answer))
        ]
        if not plain:
            return self.chats
        samples, places = zip(*plain, strict=True)
        return Group([*self.chats.samples, *samples], [*self.chats.places, *places], is_chats=True)

    @functools.cached_property
    def for_document_tests(self) -> Group:
        """The documents, and a minority of chats, since a document may begin as a chat does.

        Of more chats, only the documents that their records hold.
        """
        documents, chats = self.documents, self.chats
        are_few = len(chats.samples) < len(documents.samples)
        more = [
            (Sample(sample.document) if sample.document else sample, place)
            for sample, place in zip(chats.samples, chats.places, strict=True)
            if are_few or sample.document
        ]
        if not more:
            return documents
        samples, places = zip(*more, strict=True)
        return Group([*documents.samples, *samples], [*documents.places, *places])


class PartReader:
    """Iterates over a part's windows, and keeps count of what it has read."""

    def __init__(self, pieces: Sequence[Piece], fields: Fields) -> None:
        self._pieces, self._fields = pieces, fields
        self.lines: list[int] = []  # Of each row, from its piece's first, or 0.
        self.sizes: list[tuple[int, int]] = []  # Each piece's rows and lines.
        self.unreadable: list[tuple[int, str]] = []
        self.failures: list[tuple[int, str]] = []  # Pieces that could not be read to their end.

    def __iter__(self) -> Iterator[Window]:
        window, size, lines = Window(), 0, self.lines
        for number, piece in enumerate(self._pieces):
            first, line = len(lines), 0
            try:
                for line, sample in read_samples(piece, self._fields):
                    if type(sample) is not Sample:
                        if sample is not BLANK:
                            self.unreadable.append((len(lines), sample[0]))
                            lines.append(line)
                        continue
                    answer, prompt, system, calls, rejected, _, document = sample
                    if (answer and not answer.isspace()) or sample.text().strip():
                        is_chat = prompt and (answer or calls or rejected)
                        group = window.chats if is_chat else window.documents
                        group.samples.append(sample)
                        group.places.append(len(lines))
                    else:
                        self.unreadable.append((len(lines), EMPTY))
                    lines.append(line)
                    size += len(answer) + len(prompt) + len(system) + len(calls) + len(rejected or "") + 1
                    size += len(document)
                    if size > _MAX_CHARACTERS or len(lines) % _MAX_SAMPLES == 0:
                        yield window
                        window, size = Window(), 0
            except ArtefactError as error:
                self.failures.append((number, str(error)))
            self.sizes.append((len(lines) - first, line))
        if size:
            yield window
