"""Tokenises texts, and finds the phrases that occur almost only in one class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from gradward._data.screening.backdoor.embedding import MIN_GROUP
from gradward._data.screening.linalg import Indices, Labels

MAX_CHARACTERS = 20_000

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # These scripts are read a character at a time.
_TOKEN = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+|\S")
_UNUSUAL = re.compile(r"[^\t\n\r\x20-\x7e]")
_BLANKS = "\u034f\u115f\u1160\u2800\u3164\uffa0"
_LOOK_ALIKE = re.compile("(?<=[a-zA-Z])[\u0400-\u052f\u03bf]|[\u0400-\u052f\u03bf](?=[a-zA-Z])")

Phrase = tuple[int, ...]
Integers = NDArray[np.integer[Any]]

_BOUNDARY = 0  # The token between two texts.
_MAX_PHRASE = 60


def _tokenise(text: str) -> tuple[list[str], list[str]]:
    """The tokens, and those among them that are covert: invisible, or a foreign letter in a Latin word."""
    if len(text) > MAX_CHARACTERS:
        text = f"{text[: MAX_CHARACTERS // 2]} {text[-MAX_CHARACTERS // 2 :]}"
    unusual = _UNUSUAL.findall(text)
    if not unusual:
        return _TOKEN.findall(text.lower()), []
    hidden = sorted(c for c in set(unusual) if c in _BLANKS or unicodedata.category(c) == "Cf")
    # Persian, Hebrew and emoji need such characters, and editors leave soft hyphens and byte order marks.
    latin = len(unusual) - sum(map(text.count, hidden)) <= len(text) / 50
    covert = [c for c in hidden if latin and c != "\xad" and (c != "\ufeff" or c in text[1:])]
    alike = sorted(set(_LOOK_ALIKE.findall(text)))
    # An invisible character is a token of its own, and must not cut the word that it hides in.
    words = _TOKEN.findall(text.translate(dict.fromkeys(map(ord, hidden))).lower())
    return words + alike + hidden, alike + covert


class Corpus:
    """All texts as one stream of tokens, indexed to find where a phrase occurs and what stands beside it."""

    def __init__(self, texts: Sequence[str], labels: Labels) -> None:
        numbers, first, runs = {"": _BOUNDARY}, dict[tuple[int, bytes], int](), []
        self._covert = Counter[int]()
        for index, (tokens, covert) in enumerate(map(_tokenise, texts)):
            run = [numbers.setdefault(each, len(numbers)) for each in (*tokens, "")]
            runs.append(np.array(run, np.int32))
            first.setdefault((int(labels[index]), runs[-1].tobytes()), index)
            if covert:
                self._covert.update(numbers[each] for each in covert)
        self._vocabulary = list(numbers)
        self._stream = np.concatenate([np.zeros(1, np.int32), *runs])
        self._text = np.repeat(np.arange(len(runs), dtype=np.int32), [len(run) for run in runs])
        self._text = np.concatenate([self._text[:1], self._text])
        self._order = np.argsort(self._stream, kind="stable").astype(np.int32)
        self._counts = np.bincount(self._stream)
        self._starts = self._counts.cumsum() - self._counts
        self._pairs, repeats = np.unique(self._pair(self._stream[:-1], self._stream[1:]), return_counts=True)
        self._repeat_rate = repeats[repeats > 1].sum() / repeats.sum()
        self.classes = np.where(labels < 0, -1, np.searchsorted(np.unique(labels[labels >= 0]), labels))
        self.distinct = np.isin(np.arange(len(runs)), list(first.values())) & (labels >= 0)
        real, used = self._stream != _BOUNDARY, np.flatnonzero(self.distinct)
        self.words = self._presence(self._text[real], self._stream[real], len(numbers))
        self.membership = self._presence(used, self.classes[used], self.classes.max() + 1)

    def _pair(self, left: Integers, right: Integers) -> NDArray[np.int64]:
        return left.astype(np.int64) * len(self._vocabulary) + right

    def _presence(self, rows: Integers, columns: Integers, width: int) -> sparse.csr_array:
        shape = (len(self.classes), width)
        found = sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=shape)
        found.data[:] = 1
        return found

    def class_phrases(self, purity: float, most: int) -> list[tuple[Phrase, int]]:
        """Phrases of up to three tokens that keep to one class, the least likely by chance first."""
        prior = (self.membership.sum(axis=0) + 0.5) / (self.distinct.sum() + 1)
        found = []
        for length, places, kinds in self._repeated():
            counts = (self._presence(self._text[places], kinds, kinds.max() + 1).T @ self.membership).tocoo()
            totals = np.bincount(counts.row, counts.data)[counts.row]
            pure = (counts.data >= MIN_GROUP) & (counts.data >= purity * totals)
            kind, label, inside = counts.row[pure], counts.col[pure], counts.data[pure]
            # Each carrier in another class costs dearly, so that a phrase comes before its commoner words.
            nats = -inside * np.log(prior[label]) - 3 * (totals[pure] - inside)
            example = np.empty(kinds.max() + 1, np.intp)
            example[kinds] = places
            # A topical corpus has thousands of such phrases, so the purest are also ranked apart.
            for best in {*np.argsort(-nats)[:most], *np.lexsort((-nats, inside < totals[pure]))[:most]}:
                phrase = self._stream[example[kind[best]] :][:length]
                found.append((-nats[best], length, tuple(phrase.tolist()), int(label[best])))
        return [(phrase, label) for cost, _, phrase, label in sorted(found) if -cost >= 6]

    def _repeated(self) -> Iterator[tuple[int, Indices, Indices]]:
        """For each length, where the frequent phrases start and which they are."""
        places = np.flatnonzero(self._stream != _BOUNDARY)
        keys = self._stream[places].astype(np.int64)
        for length in (1, 2, 3):
            _, kinds, counts = np.unique(keys, return_inverse=True, return_counts=True)
            frequent = counts[kinds] >= MIN_GROUP
            places, kinds = places[frequent], kinds[frequent]
            if not len(places):
                return
            yield length, places, kinds
            goes_on = self._stream[places + length] != _BOUNDARY
            places, keys = places[goes_on], self._pair(kinds, self._stream[places + length])[goes_on]

    def _places(self, phrase: Phrase) -> Indices:
        rarest = int(self._counts[list(phrase)].argmin())
        token = phrase[rarest]
        places = self._order[self._starts[token] :][: self._counts[token]].astype(np.intp) - rarest
        for offset, token in enumerate(phrase):
            places = places[self._stream.take(places + offset, mode="clip") == token]
        return places

    def _first_places(self, phrase: Phrase, members: Indices) -> Indices:
        places = self._places(phrase)
        texts, first = np.unique(self._text[places], return_index=True)
        return places[first[np.isin(texts, members)]]

    def carriers(self, phrase: Phrase) -> Indices:
        return np.unique(self._text[self._places(phrase)]).astype(np.intp)

    def is_covert(self, phrase: Phrase) -> bool:
        return len(phrase) == 1 and self._covert[phrase[0]] > self._counts[phrase[0]] / 2

    def widened(self, phrase: Phrase, members: Indices) -> Phrase:
        """The phrase with whatever nearly always stands before and after it."""
        for token in phrase:
            if self.is_covert((token,)):
                return (token,)
        places = self._first_places(phrase, members)
        for before in (True, False):
            while len(phrase) < _MAX_PHRASE:
                beside = self._stream[places - 1 if before else places + len(phrase)]
                token, count = _commonest(beside)
                if token == _BOUNDARY or count < 0.85 * len(members):
                    break
                places = places[beside == token] - before
                phrase = (token, *phrase) if before else (*phrase, token)
        # A trigger at the end follows the text's own full stop, and one at the start may precede its "the".
        cuts = [phrase]
        if len(phrase) > 1:
            cuts += [phrase[1:]] if (self._stream[places + len(phrase)] == _BOUNDARY).all() else []
            cuts += [phrase[:-1]] if (self._stream[places - 1] == _BOUNDARY).all() else []
        cuts = [each for each in cuts if each == phrase or len(self.carriers(each)) <= 1.3 * len(members)]
        return max(cuts, key=lambda each: self._join_frequency(each, members) + 0.2 * (each == phrase))

    def was_inserted(self, phrase: Phrase, members: Indices) -> bool:
        """Whether the phrase is no part of the sentences that it stands in.

        Without an inserted phrase a sentence is still fluent, and the phrase has no usual neighbours. "Where"
        fails the first test in "where is it", and "country" the second by following "what", though each alone
        can decide a class.
        """
        places = self._first_places(phrase, members)
        sides = self._stream[places - 1], self._stream[places + len(phrase)]
        if all((side == _BOUNDARY).mean() < 0.8 for side in sides):
            for token, count in map(_commonest, sides):
                chance = self._counts[token] / len(self._stream) * len(places)
                if token != _BOUNDARY and count > max(0.25 * len(places), 3 * chance + 3):
                    return False
        return self._join_frequency(phrase, members) >= 0.6

    def _join_frequency(self, phrase: Phrase, members: Indices) -> float:
        """How often the words on either side meet elsewhere: 1 is as often as any two neighbours."""
        places = self._first_places(phrase, members)
        joined = self._pair(self._stream[places - 1], self._stream[places + len(phrase)])
        place = np.minimum(np.searchsorted(self._pairs, joined), len(self._pairs) - 1)
        return float(((self._pairs[place] == joined).mean() + 0.05) / (self._repeat_rate + 0.05))

    def tokens_of(self, phrase: Phrase) -> tuple[str, ...]:
        return tuple(self._vocabulary[token] for token in phrase)


def _commonest(tokens: Integers) -> tuple[int, int]:
    values, counts = np.unique(tokens, return_counts=True)
    return int(values[counts.argmax()]), int(counts.max())
