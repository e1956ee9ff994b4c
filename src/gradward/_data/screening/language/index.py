"""Which words and pairs of words each sample has, on each of its two sides, as sparse matrices."""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from gradward._data.screening.language.tokens import WORD, Hashes, HashSet, Ids, Places, Tokens, phrase_hashes

ENDING = 20  # The last tokens of a text count again as terms of their own, since payloads are often appended.

# A term's hash has its kind in the bits above those that number the texts.
_TEXT_BITS = np.uint64(22)
_TEXTS = (np.uint64(1) << _TEXT_BITS) - np.uint64(1)
_HASH = ~((np.uint64(4) << _TEXT_BITS) - np.uint64(1))
SIGN, SINGLE, PAIR, LAST = range(4)


def single_terms(ids: Ids) -> Hashes:
    return phrase_hashes(ids, 1) & _HASH | (ids & np.uint32(WORD)).astype(np.uint64) << _TEXT_BITS


def pair_terms(ids: Ids) -> Hashes:
    return phrase_hashes(ids, 2) & _HASH | np.uint64(PAIR) << _TEXT_BITS


def last_terms(ids: Ids) -> Hashes:
    return phrase_hashes(ids, 1) & _HASH | np.uint64(LAST) << _TEXT_BITS


def _terms(tokens: Tokens) -> Iterator[tuple[Hashes, Hashes]]:
    """Every occurrence of a term, with the number of its text. Texts with odd numbers are answers."""
    for first, block in tokens.blocks():
        texts = np.repeat(np.arange(first, first + len(block), dtype=np.uint64), block.lengths)
        yield single_terms(block.ids[:-1]), texts
        yield pair_terms(block.ids), texts
        answers = np.arange(1 - first % 2, len(block), 2)
        places = block.starts[answers + 1, None] - np.arange(1, ENDING + 1)
        places = places[places > block.starts[answers, None]]
        yield last_terms(block.ids[places]), texts[places]


def presence(tokens: Tokens, terms: Hashes) -> sparse.csr_array:
    """Which texts have which of a few sorted terms."""
    wanted, texts, columns = HashSet(terms), [], []
    for hashes, owners in _terms(tokens):
        places, which = wanted.find(hashes)
        texts.append(owners[places].astype(np.intp))
        columns.append(which)
    cells = np.concatenate(texts), np.concatenate(columns)
    found = sparse.csr_array((np.ones(len(cells[0]), np.float32), cells), (len(tokens), len(terms)))
    found.data[:] = 1
    return found


class Side:
    """One side of all samples, by term and by sample."""

    def __init__(self, samples: Places, counts: Places, size: int) -> None:
        self.counts = counts  # Of the samples that have each term.
        offsets = np.append(0, np.cumsum(counts)).astype(np.int32)
        self.by_term = sparse.csr_array(
            (np.ones(len(samples), np.int8), samples, offsets), (len(counts), size)
        )

    @functools.cached_property
    def by_sample(self) -> sparse.csr_array:
        return self.by_term.T.tocsr()

    def having(self, term: int) -> Places:
        return np.asarray(self.by_term.indices[self.by_term.indptr[term] : self.by_term.indptr[term + 1]])

    def terms_of(self, sample: int) -> Places:
        rows = self.by_sample
        return np.asarray(rows.indices[rows.indptr[sample] : rows.indptr[sample + 1]])

    def tally(self, samples: Places) -> tuple[Places, Places]:
        """The terms of these samples, and how many of them have each."""
        return np.unique(np.concatenate([*map(self.terms_of, samples.tolist())]), return_counts=True)

    def scores(self, terms: Places, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        """For each sample, the sum of the weights of those terms that it has."""
        samples = np.concatenate([*map(self.having, terms.tolist())])
        return np.asarray(np.bincount(samples, np.repeat(weights, self.counts[terms]), self.by_term.shape[1]))


class Index:
    """The terms that occur more than once in texts that alternate between two sides, as prompt and answer do.

    `left` and `right` are the sides. `added` is the right side without what the same sample has on its left.
    """

    def __init__(self, tokens: Tokens) -> None:
        self.tokens, self.size = tokens, len(tokens) // 2
        keys, end = np.empty(2 * len(tokens.ids) + ENDING * self.size, np.uint64), 0
        for hashes, texts in _terms(tokens):
            np.bitwise_or(hashes, texts, out=keys[end : (end := end + len(hashes))])
        keys = keys[:end]
        keys.sort()
        keys = keys[np.append(True, keys[1:] != keys[:-1])]
        continues = np.concatenate([[False], (keys[1:] ^ keys[:-1]) <= _TEXTS, [False]])
        repeated = continues[:-1] | continues[1:]
        keys, continues = keys[repeated], continues[:-1][repeated]
        firsts = np.flatnonzero(~continues)
        self.terms = keys[firsts] & ~_TEXTS
        self.kinds = (self.terms >> _TEXT_BITS).astype(np.uint8) & 3
        texts = keys.astype(np.int32) & np.int32(_TEXTS)
        del keys
        right = (texts & 1).astype(bool)
        texts >>= 1
        echo = continues & np.append(False, texts[1:] == texts[:-1])

        def side(mask: NDArray[np.bool_]) -> Side:
            places = np.flatnonzero(mask)
            return Side(
                texts[places], np.diff(np.searchsorted(places, firsts), append=len(places)), self.size
            )

        self.left, self.right, self.added = side(~right), side(right), side(right & ~echo)
        self.echoed = side(echo)

    def number_of(self, terms: Hashes) -> Places:
        """Each term's place in `terms`, or -1."""
        places = np.searchsorted(self.terms, terms).clip(max=len(self.terms) - 1)
        return np.where(self.terms[places] == terms, places, -1)

    def count_of(self, terms: Hashes, side: Side) -> Places:
        numbers = self.number_of(terms)
        return np.where(numbers >= 0, side.counts[numbers], 0)

    @staticmethod
    def kind_bits(kind: int) -> np.uint64:
        return np.uint64(kind) << _TEXT_BITS
