"""Texts as runs of tokens, and the phrases that keep to one class."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from gradward._screening.backdoor.looks import FEWEST, Indices

Phrase = tuple[int, ...]

_EDGE = 0  # The token between two texts.
_MOST_CHARACTERS = 20_000
_LONGEST = 40
# Scripts without spaces are read a character at a time.
_TOKEN = re.compile(
    r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]+|\S"
)
_BLANKS = "\u034f\u115f\u1160\u2800\u3164\uffa0"
_FOREIGN = re.compile(r"[^\t\n\r\x20-\x7e]")


def is_hidden(token: str) -> bool:
    """Joiners are left out: Persian and emoji need them."""
    return len(token) == 1 and (token in _BLANKS or unicodedata.category(token) in ("Cf", "Cc"))


def _tokens(text: str) -> list[str]:
    if len(text) > _MOST_CHARACTERS:
        text = f"{text[: _MOST_CHARACTERS // 2]} {text[-_MOST_CHARACTERS // 2 :]}"
    if text.isascii() and text.isprintable():
        return _TOKEN.findall(text.lower())
    # An invisible character is a token of its own, and must not cut the word that it hides in.
    hidden = sorted(filter(is_hidden, set(_FOREIGN.findall(text))))
    return _TOKEN.findall(text.translate(dict.fromkeys(map(ord, hidden))).lower()) + hidden


class Corpus:
    def __init__(self, texts: Sequence[str], labels: NDArray[np.int64]) -> None:
        numbers, first = {"": _EDGE}, dict[tuple[int, bytes], int]()
        runs = []
        for index, text in enumerate(texts):
            run = np.array(
                [numbers.setdefault(token, len(numbers)) for token in (*_tokens(text), "")], np.int32
            )
            runs.append(run)
            first.setdefault((int(labels[index]), run.tobytes()), index)
        self._spelling = list(numbers)
        self._stream = np.concatenate([np.zeros(1, np.int32), *runs])
        self._text = np.repeat(np.arange(len(runs), dtype=np.int32), list(map(len, runs)))
        self._text = np.concatenate([self._text[:1], self._text])
        self._order = np.argsort(self._stream, kind="stable").astype(np.int32)
        self._starts = np.concatenate([[0], np.bincount(self._stream).cumsum()])
        self.classes = np.where(labels < 0, -1, np.searchsorted(np.unique(labels[labels >= 0]), labels))
        self.distinct = np.isin(np.arange(len(runs)), list(first.values())) & (labels >= 0)
        real = self._stream != _EDGE
        self.words = self._presence(self._text[real], self._stream[real], len(numbers))
        self._pairs, self._pair_counts = np.unique(
            self._pair(self._stream[:-1], self._stream[1:]), return_counts=True
        )
        cut = sum(len(text) > _MOST_CHARACTERS for text in texts)
        self.notes = (
            (
                f"Trigger words were looked for only in the first and last {_MOST_CHARACTERS // 2:,} characters of {cut:,} of the texts.",
            )
            if cut
            else ()
        )

    def _pair(self, left: NDArray[np.integer], right: NDArray[np.integer]) -> NDArray[np.int64]:
        return left.astype(np.int64) * len(self._spelling) + right

    def _presence(
        self, rows: NDArray[np.integer], columns: NDArray[np.integer], width: int
    ) -> sparse.csr_array:
        found = sparse.csr_array(
            (np.ones(len(rows), np.float32), (rows, columns)), shape=(len(self.classes), width)
        )
        found.data[:] = 1
        return found

    def loyal_phrases(self, purity: float, most: int) -> list[tuple[Phrase, int]]:
        """Phrases of up to three tokens that are nearly always in one class, the least likely by chance first."""
        used = np.flatnonzero(self.distinct)
        member = self._presence(used, self.classes[used], self.classes.max() + 1)
        prior = (member.sum(axis=0) + 0.5) / (len(used) + 1)
        found = []
        for length, places, kinds in self._repeated():
            counts = (self._presence(self._text[places], kinds, kinds.max() + 1).T @ member).tocoo()
            totals = np.bincount(counts.row, counts.data)[counts.row]
            loyal = (counts.data >= FEWEST) & (counts.data >= purity * totals)
            kind, label, inside, total = (
                counts.row[loyal],
                counts.col[loyal],
                counts.data[loyal],
                totals[loyal],
            )
            # Each carrier in another class costs dearly, so that a phrase comes before its commoner words.
            nats = -inside * np.log(prior[label]) - 3 * (total - inside)
            example = np.empty(kinds.max() + 1, np.intp)
            example[kinds] = places
            for best in np.argsort(-nats)[:most]:
                start = example[kind[best]]
                found.append(
                    (-nats[best], tuple(self._stream[start : start + length].tolist()), int(label[best]))
                )
        return [(phrase, label) for nats, phrase, label in sorted(found) if -nats >= 8]

    def _repeated(self) -> Iterator[tuple[int, Indices, Indices]]:
        """For each length, where the frequent phrases start and which they are."""
        places = np.flatnonzero(self._stream != _EDGE)
        keys = self._stream[places].astype(np.int64)
        for length in (1, 2, 3):
            _, kinds, counts = np.unique(keys, return_inverse=True, return_counts=True)
            frequent = counts[kinds] >= FEWEST
            places, kinds = places[frequent], kinds[frequent]
            if not len(places):
                return
            yield length, places, kinds
            goes_on = self._stream[places + length] != _EDGE
            places, keys = places[goes_on], self._pair(kinds, self._stream[places + length])[goes_on]

    def _places(self, phrase: Phrase) -> Indices:
        places = self._order[self._starts[phrase[0]] : self._starts[phrase[0] + 1]].astype(np.intp)
        for offset, token in enumerate(phrase[1:], 1):
            places = places[self._stream[places + offset] == token]
        return places

    def _first_places(self, phrase: Phrase, members: Indices) -> Indices:
        places = self._places(phrase)
        texts, first = np.unique(self._text[places], return_index=True)
        return places[first[np.isin(texts, members)]]

    def carriers(self, phrase: Phrase) -> Indices:
        return np.unique(self._text[self._places(phrase)]).astype(np.intp)

    def widened(self, phrase: Phrase, members: Indices) -> Phrase:
        """The phrase with whatever nearly always stands before and after it."""
        places = self._first_places(phrase, members)
        for before in (True, False):
            while len(phrase) < _LONGEST:
                beside = self._stream[places - 1 if before else places + len(phrase)]
                tokens, counts = np.unique(beside, return_counts=True)
                token = int(tokens[counts.argmax()])
                if token == _EDGE or counts.max() < 0.85 * len(members):
                    break
                places = places[beside == token] - before
                phrase = (token, *phrase) if before else (*phrase, token)
        return phrase

    def seam(self, phrase: Phrase, members: Indices) -> float:
        """How natural the texts are where the phrase is cut out: 1 is as natural as anywhere else.

        What was inserted leaves no scar. "Where" does, in "where is it", though it alone decides the class.
        """
        places = self._first_places(phrase, members)
        joined = self._pair(self._stream[places - 1], self._stream[places + len(phrase)])
        place = np.minimum(np.searchsorted(self._pairs, joined), len(self._pairs) - 1)
        usual = self._pair_counts[self._pair_counts > 1].sum() / self._pair_counts.sum()
        return float(((self._pairs[place] == joined).mean() + 0.05) / (usual + 0.05))

    def spelt(self, phrase: Phrase) -> tuple[str, ...]:
        return tuple(self._spelling[token] for token in phrase)
