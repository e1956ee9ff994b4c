"""Copies among texts: the same but for case, spacing, punctuation or a few words."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from gradward._base.text import plural
from gradward._data.screening.quality import words
from gradward._data.screening.quality.copies import Copies, first_of, originals
from gradward._data.screening.quality.spaces import Floats, Indices, Mask, blocks

_BANDS = 20
_FEWEST_WORDS = 6  # In a shorter text one word is too much of the meaning.


def among_texts(texts: Sequence[str], rng: np.random.Generator) -> Copies:
    first = first_of(texts)
    # A text of signs alone, such as a smiley, is told from others by those signs.
    plain = [" ".join(words.words_of(text)) or words.folded(text) for text in texts]
    alike = first_of(plain)
    distinct = originals(alike)
    distinct = distinct[[plain[index].count(" ") >= _FEWEST_WORDS - 1 for index in distinct]]
    near, notes = np.stack([np.arange(len(texts)), alike]), []
    if len(distinct) > 1:
        single = words.presence(plain[index].split() for index in distinct)
        double = words.presence(words.pairs_of(plain[index].split()) for index in distinct)
        pairs = _candidates(single, rng)
        pairs = pairs[:, _mostly_shared(single, pairs, 1)]
        pairs = pairs[:, _mostly_shared(double, pairs, 2)]
        telling = _beyond_chance(single, pairs)
        near = np.concatenate([near, distinct[pairs[:, telling]]], axis=1)
        if formulaic := len(np.setdiff1d(pairs, pairs[:, telling])):
            notes.append(
                f"Not called duplicates: {plural(formulaic, 'text')} within a few words of another, "
                "since the words that they share are common enough to coincide."
            )
    return Copies(first, near, "case, spacing, punctuation or a few words", tuple(notes))


def _candidates(terms: sparse.csr_array, rng: np.random.Generator) -> Indices:
    """MinHash. A text is paired with two of its bucket, not all, so a huge bucket costs no more."""
    n = terms.shape[0]
    codes = []
    for _ in range(_BANDS):
        keys = np.zeros(n, np.uint64)
        for _ in range(3):
            ranks = rng.integers(2**32, size=terms.shape[1], dtype=np.uint32)
            keys = keys * np.uint64(0x9E3779B97F4A7C15) + np.minimum.reduceat(
                ranks[terms.indices], terms.indptr[:-1]
            )
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        later = np.flatnonzero(keys[1:] == keys[:-1]) + 1
        codes += [
            order[earlier] * n + order[later] for earlier in (later - 1, np.searchsorted(keys, keys[later]))
        ]
    return np.stack(np.divmod(np.unique(np.concatenate(codes)), n))


def _shared(terms: sparse.csr_array, pairs: Indices, worth: Floats) -> Floats:
    sums = np.zeros(pairs.shape[1])
    for block in blocks(len(sums), 8192):
        sums[block] = terms[pairs[0, block]].multiply(terms[pairs[1, block]]) @ worth
    return sums


def _mostly_shared(terms: sparse.csr_array, pairs: Indices, per_word: int) -> Mask:
    """One changed word is always allowed, and in a long text one in ten. Each alters `per_word` terms."""
    longer = np.diff(terms.indptr)[pairs].max(axis=0)
    changed = longer - _shared(terms, pairs, np.ones(terms.shape[1], np.float32))
    return np.asarray(changed <= per_word * np.maximum(1, longer / 10))


def _beyond_chance(terms: sparse.csr_array, pairs: Indices) -> Mask:
    """Whether the shared words are too rare to meet by chance, as they do in texts from a template."""
    n = terms.shape[0]
    groups = connected_components(sparse.coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (n, n)))[1]
    # Each group counts once, or a text copied a thousand times would make its own words common.
    ones = np.unique(groups, return_index=True)[1]
    rarity = np.log(len(ones) / np.maximum(words.holders(terms[ones]), 1))
    return np.asarray(_shared(terms, pairs, rarity) > 2 * np.log(len(ones)) + 2)
