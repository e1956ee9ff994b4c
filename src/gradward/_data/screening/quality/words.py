"""Texts as words, and as sparse rows of counts."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
from scipy import sparse
from sklearn.feature_extraction import FeatureHasher

from gradward._data.screening.quality.spaces import Floats, Indices, blocks

LONGEST = 4000  # Characters. The label and outlier tests read no further.

# Chinese, Japanese and Thai are written without spaces, so each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|(?:[^\\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0dff])+")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
_BITS = 20


def folded(text: str) -> str:
    """Without the differences of case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).casefold().split())


def words_of(text: str) -> list[str]:
    return _WORD.findall(folded(text))


def pairs_of(words: Sequence[str]) -> list[str]:
    return [f"{first} {second}" for first, second in pairwise(["", *words, ""])]


def presence(lists: Iterable[Sequence[str]]) -> sparse.csr_array:
    """A row for each list of terms, with a one in the column that each term hashes to."""
    hasher = FeatureHasher(2**_BITS, input_type="string", alternate_sign=False, dtype=np.float32)
    return _compact(sparse.csr_array(hasher.transform(lists)).sign())


def runs(texts: Sequence[str], length: int) -> tuple[Indices, Indices]:
    """Every run of `length` characters, hashed to a column, and the text that each came from."""
    padded = [f" {text} ".ljust(length) for text in texts]
    codes = np.frombuffer("".join(padded).encode("utf-32-le", "surrogatepass"), np.uint32)
    owners = np.repeat(np.arange(len(texts)), [len(text) for text in padded])
    count = len(codes) - length + 1
    hashes = np.zeros(count, np.uint64)
    for offset in range(length):
        hashes = (hashes + codes[offset : offset + count]) * np.uint64(0x9E3779B97F4A7C15)
    whole = owners[:count] == owners[length - 1 :]
    return (hashes[whole] >> np.uint64(64 - _BITS)).astype(np.int32), owners[:count][whole].astype(np.int32)


def run_presence(texts: Sequence[str], length: int) -> sparse.csr_array:
    parts = []
    for block in blocks(len(texts), 512):
        columns, rows = runs(texts[block], length)
        shape = (block.stop - block.start, 2**_BITS)
        parts.append(sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape).sign())
    return _compact(sparse.vstack(parts, format="csr"))


def _compact(rows: sparse.csr_array) -> sparse.csr_array:
    """Without the columns that nothing hashed to, but with at least one."""
    used = np.zeros(rows.shape[1], bool)
    used[0] = used[rows.indices] = True
    columns = np.cumsum(used, dtype=np.int32) - 1
    return sparse.csr_array((rows.data, columns[rows.indices], rows.indptr), (rows.shape[0], columns[-1] + 1))


def holders(rows: sparse.csr_array) -> Indices:
    """How many rows have each column."""
    return np.bincount(rows.indices, minlength=rows.shape[1])


def weighted(rows: sparse.csr_array) -> sparse.csr_array:
    """Rare terms weigh more, those of a single text are dropped, and each row has unit length."""
    counts = holders(rows)
    shared = np.flatnonzero(counts > 1)
    rows = rows[:, shared]
    rows.data *= (1 + np.log(rows.shape[0] / counts[shared]))[rows.indices]
    lengths = np.sqrt(rows.power(2).sum(axis=1))
    rows.data /= np.repeat(lengths, np.diff(rows.indptr))
    return rows


def terms(texts: Sequence[str]) -> sparse.csr_array:
    """Words, pairs of words, and the runs of four characters in each text's opening, weighted."""
    whole = presence([*each, *pairs_of(each)] for each in (words_of(text[:LONGEST]) for text in texts))
    parts = run_presence([folded(text[:600]) for text in texts], 4)
    return sparse.hstack([weighted(whole), weighted(parts)], format="csr") * np.float32(0.5**0.5)


def topics(rows: sparse.csr_array, rng: np.random.Generator) -> Floats:
    """The texts along the main axes of their terms, at unit length."""
    points: Floats = rng.standard_normal((rows.shape[0], min(64, rows.shape[0] // 4)), np.float32)
    for _ in range(3):
        points = np.linalg.qr(rows @ (rows.T @ points))[0]
    # Through the terms once more, so that equal texts are equal points even where the axes run out.
    points = rows @ (rows.T @ points)
    return np.asarray(points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-9))


# Each measure, and a difference in it that is too small to matter.
MEASURES = {"length": 0.3, "rare runs of characters": 0.3, "words in no other text": 0.1, "repetition": 0.15}


def measures(texts: Sequence[str]) -> Floats:
    """The `MEASURES` of each text. A short text is odd by chance, so its oddness counts for less."""
    lengths = np.array([len(text) for text in texts])
    texts = [folded(text[:LONGEST])[:1000] for text in texts]
    triples, single = run_presence(texts, 3), presence(map(words_of, texts))
    surprise = np.log(len(texts) / (holders(triples) - 0.7).clip(0.3))
    distinct, vocabulary = np.diff(triples.indptr), np.maximum(np.diff(single.indptr), 1)
    columns = [np.log(lengths + 10)]
    for values, weight in (
        (triples @ surprise / distinct, distinct / 30),
        (single @ (holders(single) == 1) / vocabulary, vocabulary / 12),
        (np.log(np.array([len(text) + 1 for text in texts]) / distinct), 1),
    ):
        columns.append((values - np.median(values)) * np.sqrt(np.minimum(weight, 1)))
    return np.stack(columns, axis=1).astype(np.float32)
