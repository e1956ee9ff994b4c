"""Texts as words, and as sparse rows of counts."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
from scipy import sparse
from sklearn.feature_extraction import FeatureHasher

from gradward._screening.quality.spaces import Indices, blocks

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


def presence(terms: Iterable[Sequence[str]]) -> sparse.csr_array:
    """A row for each list of terms, with a one in the column that each term hashes to."""
    hasher = FeatureHasher(2**_BITS, input_type="string", alternate_sign=False, dtype=np.float32)
    return sparse.csr_array(hasher.transform(terms)).sign()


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
    return sparse.vstack(parts, format="csr")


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
